"""Time post-processing on a GPU and on the CPU, and check that both give the same components.

    ENGINE_TEST_DATA=DIR python -m benchmarks.devices [--torch-on-cpu]

`make cuda` runs this, the CUDA tests, and `benchmarks.detector`, which times inference and training on both.
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import inputs
from benchmarks.table import time_box_stages
from engine.geometry.device import CPU, Device, is_cuda_available, make_torch_device
from guards.identity import compute_class_identity


def compare_devices(name: str, case: inputs.BenchmarkCase, other_device: Device) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        workspace = inputs.create_workspace(case, Path(scratch))
        runs = [
            min((time_box_stages(workspace, case, device) for _ in range(3)), key=lambda run: run[0])
            for device in (CPU, other_device)
        ]
    cpu_ids, device_ids = (
        [compute_class_identity(part, workspace.track.test_ids, boxes) for part, boxes in run[1].items()]
        for run in runs
    )
    if cpu_ids != device_ids:
        raise SystemExit(f"{name}: the two devices give different components.")
    print(
        f"{name}: NumPy {runs[0][0]:.2f} s, torch on {other_device.name} {runs[1][0]:.2f} s, "
        f"the same components"
    )


if __name__ == "__main__":
    if not (torch_on_cpu := "--torch-on-cpu" in sys.argv) and not is_cuda_available():
        raise SystemExit("No CUDA device is available. Pass --torch-on-cpu to run without one.")
    device, entry = make_torch_device("cpu" if torch_on_cpu else "cuda"), inputs.load_entry_case()
    compare_devices("The box stages of `paper`", entry, device)
    large_case = entry._replace(detector=inputs.replicate_boxes(entry.detector, 400_000))
    compare_devices("The box stages on 400,000 boxes", large_case, device)
