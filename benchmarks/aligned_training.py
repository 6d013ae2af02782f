"""Measure whether training on an aligned twin reduces detection scores, on the simulated practice track.

    python -m benchmarks.aligned_training DIRECTORY [SEED ...]

For each seed, two detectors are trained with the same settings, on the twin and on its aligned copy, and
each is uploaded once.
"""

import argparse
from pathlib import Path

from engine import api

SEEDS = (614, 715, 816)


def compare_detectors(directory: Path, seed: int) -> None:
    api.create_practice(directory, seed=seed)
    workspace = api.Workspace(directory)
    api.align_dataset(workspace, "twin", "aligned")
    for dataset, recipe in (("twin", "paper"), ("aligned", "recommended")):
        api.train(workspace, dataset, f"on-{dataset}", config="cpu", val="val", epochs=3, seed=seed)
        workspace.bind("detector", f"on-{dataset}")
        result = api.build(workspace, recipe)
        scores = api.submit_practice(directory, result.zip).scores
        score_cells = " | ".join(
            f"{scores[key]:.4f}" for key in ("mAP_3d_0.5_R40", "score_realism", "score_combined")
        )
        print(
            f"| {seed} | {dataset} | {recipe} | {score_cells} | {result.representation.represents} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("seeds", type=int, nargs="*", default=SEEDS)
    arguments = parser.parse_args()
    print("| Seed | Trained on | Recipe | mAP | Realism | Combined | Represents |")
    for seed in arguments.seeds:
        compare_detectors(arguments.directory / f"seed{seed}", seed)
