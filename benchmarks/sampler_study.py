"""A paired study of three samplers on the simulated practice track.

    python -m benchmarks.sampler_study DIRECTORY

For each seed, the runs share their initial weights, data, schedule and augmentation, and differ only in the
sampler. The practice server scores each detector's raw boxes. Run it again to resume.
"""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from scipy import stats

from engine import api
from engine.structures.sampling import Method
from guards.score_formula import MEAN_AP, get_ap_key

SAMPLERS: tuple[Method, ...] = ("uniform", "e-irfs", "ga-eirfs")
SEEDS, EPOCHS = (1, 2, 3), 3
RECIPE = '[other_classes]\nsource = "{}"\n[frames]\nsource = "twin"\nstages = [{{ op = "pick" }}]\n'


def train_and_score(
    directory: Path, sampler: Method, seed: int
) -> tuple[dict[str, float | None], dict[str, float]]:
    """Train and upload one detector. Return the server's scores and each class's exposure in training."""
    workspace, name = api.Workspace(directory), f"{sampler}-{seed}"
    train_result = api.train(
        workspace,
        "twin",
        name,
        config="cpu",
        sampling=api.Sampling(sampler),
        val="val",
        epochs=EPOCHS,
        seed=seed,
    )
    (recipe := directory / f"{name}-raw.toml").write_text(RECIPE.format(name))
    build_result = api.build(workspace, recipe)
    if not build_result.forecast.exact:
        api.record(workspace, build_result.name, api.submit_practice(directory, build_result.zip).file)
    print(f"{name} is done", flush=True)
    return api.predict(workspace, build_result.name).scores, {
        row.name: row.exposure for row in train_result.classes.rows
    }


def format_confidence_interval(differences: np.ndarray) -> str:
    low, high = stats.ttest_1samp(differences, 0).confidence_interval(0.95)
    return f"{differences.mean():+.3f} ({low:+.3f} to {high:+.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    directory = parser.parse_args().directory
    api.create_practice(directory, uploads_per_day=20)
    os.environ["OMP_NUM_THREADS"] = "1"  # parallel single-threaded runs have the best throughput
    runs = list(product(SAMPLERS, SEEDS))
    with ProcessPoolExecutor(min(os.cpu_count() or 1, len(runs)), get_context("spawn")) as pool:
        results = dict(
            zip(
                runs,
                pool.map(train_and_score, [directory] * len(runs), *zip(*runs, strict=True)),
                strict=True,
            )
        )

    exposures = results["ga-eirfs", SEEDS[0]][1]
    print(
        "| AP, simulated | Uniform | E-IRFS | GA-EIRFS | E-IRFS - uniform | GA-EIRFS - uniform | Exposure |"
    )
    print("| --- " * 7 + "|")
    for name, key in {"Mean": MEAN_AP, **{name: get_ap_key(name) for name in exposures}}.items():
        ap = np.array([[results[sampler, seed][0][key] for seed in SEEDS] for sampler in SAMPLERS])
        cells = [
            name,
            *(f"{mean_ap:.3f}" for mean_ap in ap.mean(axis=1)),
            *(format_confidence_interval(seed_aps - ap[0]) for seed_aps in ap[1:]),
        ]
        print(f"| {' | '.join(cells)} | {f'{exposures[name]:.2f}' if name in exposures else ''} |")
    e_irfs_aps, ga_eirfs_aps = (
        np.array([results[sampler, seed][0][MEAN_AP] for seed in SEEDS]) for sampler in SAMPLERS[1:]
    )
    print(f"\nMean AP, GA-EIRFS - E-IRFS: {format_confidence_interval(ga_eirfs_aps - e_irfs_aps)}")


if __name__ == "__main__":
    main()
