"""Back end selection: the native PointPillars, or an installed pcdet."""

from pathlib import Path
from typing import Literal, get_args

from engine.detector.batch_inference import DetectorBackend
from engine.geometry.device import CPU, Device
from guards.errors import InputError, suggest_closest_match

Backend = Literal["native", "pcdet"]


def open_detector(config: Path, checkpoint: Path, backend: Backend, device: Device = CPU) -> DetectorBackend:
    """Load a detector, importing torch.

    `backend` is always explicit, so that the installed packages cannot change a source's boxes.
    """
    if backend == "native":
        from engine.detector.inference import Detector

        return Detector(config, checkpoint, device)
    if backend == "pcdet":
        from engine.detector.openpcdet.model import PcdetModel

        return PcdetModel(config, checkpoint)
    raise InputError(f"'{backend}' is not a back end. {suggest_closest_match(backend, get_args(Backend))}")
