"""Isolation of an installed pcdet's exceptions, printing and use of the global random state."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import import_module
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch

from engine.detector.precision import disable_tf32, use_deterministic_cudnn
from guards.errors import InputError

_IMPORT_RESULTS_HINT = (
    "run the model in OpenPCDet elsewhere and give its result.pkl to `engine import detections`"
)
_SEED = 0


class PcdetModules(NamedTuple):
    datasets: Any
    models: Any
    config_type: Any  # EasyDict, the type of pcdet's configs


def import_pcdet() -> PcdetModules:
    with wrap_pcdet_errors(
        "The pcdet back end cannot import OpenPCDet",
        f"Install it in the engine's environment, or {_IMPORT_RESULTS_HINT}.",
    ):
        modules = import_module("pcdet.datasets"), import_module("pcdet.models")
        pcdet = PcdetModules(*modules, import_module("easydict").EasyDict)
    with wrap_pcdet_errors(
        "OpenPCDet's models run only on CUDA, which fails here",
        f"Use a GPU machine, or {_IMPORT_RESULTS_HINT}.",
    ):
        torch.zeros(1).cuda()
    return pcdet


@contextmanager
def wrap_pcdet_errors(context: str, hint: str) -> Iterator[None]:
    """Convert any exception to an InputError, and redirect standard output to standard error."""
    try:
        with redirect_stdout(sys.stderr):  # standard output is reserved for --json
            yield
    except Exception as error:  # pcdet validates nothing, so bad input surfaces as any type
        cause = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(":.")
        raise InputError(f"{context} ({cause}). {hint}") from error


@contextmanager
def patch_numpy_aliases() -> Iterator[None]:
    """Temporarily define `np.int`, which NumPy has removed and OpenPCDet 0.6 uses to build backbones."""
    with patch.object(np, "int", int, create=True):
        yield


@contextmanager
def seed_global_generators() -> Iterator[None]:
    """Seed the global generators, which pcdet samples from, and restore their state on exit.

    TF32 and non-deterministic cuDNN algorithms are also disabled.
    """
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with (
            torch.random.fork_rng(range(torch.cuda.device_count())),
            disable_tf32(),
            use_deterministic_cudnn(),
        ):
            np.random.seed(_SEED)  # noqa: NPY002
            torch.manual_seed(_SEED)
            yield
    finally:
        np.random.set_state(numpy_state)  # noqa: NPY002
