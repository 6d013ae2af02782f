"""Compare tuning and planning with the untuned `paper` recipe on the simulated practice test set.

    python -m benchmarks.tuning_study DIRECTORY --seeds 211 312 413

Each seed has its own track and detector, and five uploads: `paper`, at most three planned ones, and `final`.
If DIRECTORY/seedN exists, it must be an unused practice track with a source `detector`.
"""

import argparse
import time
from pathlib import Path

from engine import api
from guards.score_formula import COMBINED, MEAN_AP, get_ap_key

EPOCHS, PLANNED_UPLOADS = 3, 3


def run_study(directory: Path, seed: int) -> None:
    if not directory.exists():
        api.create_practice(directory, seed=seed)
        api.train(api.Workspace(directory), "twin", "detector", config="cpu", epochs=EPOCHS, seed=seed)
    workspace = api.Workspace(directory)
    if workspace.load_history().uploads or api.list_analyses(workspace):
        raise SystemExit(f"{directory} already has uploads or analyses. Pass a new directory.")

    def upload_zip(zip_path: str) -> dict[str, float | None]:
        return api.record(workspace, zip_path, api.submit_practice(directory, zip_path).file).scores

    paper_scores = upload_zip(api.build(workspace, "paper").zip)
    start = time.perf_counter()
    api.tune(workspace, "paper", "real", "val")
    tuning_end = time.perf_counter()
    planned = api.plan(workspace, uploads=PLANNED_UPLOADS).uploads
    durations = f"tuning {tuning_end - start:.0f} s, planning {time.perf_counter() - tuning_end:.0f} s"
    for upload in planned:
        upload_zip(upload.zip)
    result = api.build(workspace, "final", exact=True)
    final_scores = upload_zip(result.zip)

    print(f"Seed {seed} (simulated): {len(planned) + 2} uploads; {durations}")
    for key in (COMBINED, MEAN_AP, *map(get_ap_key, workspace.load_history().get_classes_with_truth())):
        print(
            f"  {key:<28} {paper_scores[key]:.4f} -> {final_scores[key]:.4f}  "
            f"{final_scores[key] - paper_scores[key]:+.4f}"
        )
    print(
        f"  forecast error {abs(result.forecast.scores[COMBINED] - final_scores[COMBINED]):.0e}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[211, 312, 413])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        run_study(arguments.directory / f"seed{seed}", seed)


if __name__ == "__main__":
    main()
