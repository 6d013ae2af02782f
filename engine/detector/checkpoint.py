"""Strict loading of OpenPCDet checkpoints, without executing pickled code."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from engine.detector.origin import ORIGIN_KEY, TrainingOrigin, decode_origin
from engine.io.torch_files import read_torch_file
from guards.errors import InputError, format_truncated_list


def load_weights(network: nn.Module, path: Path, class_count: int) -> TrainingOrigin | None:
    """Load the checkpoint into `network`. Its keys and shapes must match, and its values must be valid.

    Return the training origin if the engine trained the checkpoint, else None.
    """
    (contents, state), expected = read_checkpoint(path), network.state_dict()
    stored = {key: _convert_kernel_layout(value, expected.get(key)) for key, value in state.items()}
    if errors := list(_find_mismatches(stored, expected)):
        raise InputError(
            f"{path} does not fit the config: {'; '.join(errors)}. Give the config that it was trained with."
        )
    network.load_state_dict(stored)
    # Checked after the cast to float32, which can itself overflow.
    if errors := list(_find_invalid_values(network.state_dict(), class_count)):
        raise InputError(
            f"{path} has unusable weights: {format_truncated_list(errors)}. Training diverged or the file "
            "is damaged; use an earlier checkpoint."
        )
    return decode_origin(contents.get(ORIGIN_KEY), path)


def strip_optimiser_state(path: Path) -> bytes:
    """Return the checkpoint with only weights, numbers and strings, so it loads with `weights_only`."""
    contents, state = read_checkpoint(path)
    converted = {
        key: value.item() if isinstance(value, np.generic) else value for key, value in contents.items()
    }
    scalars = {key: value for key, value in converted.items() if isinstance(value, str | int | float)}
    return serialize_checkpoint({**scalars, "model_state": state})


def serialize_checkpoint(contents: Mapping[str, object]) -> bytes:
    torch.save(contents, file := io.BytesIO())
    return file.getvalue()


def read_checkpoint(path: Path) -> tuple[Mapping[str, object], dict[str, Tensor]]:
    """Return the checkpoint's contents, and its `model_state` on the CPU."""
    contents = read_torch_file(path)
    if not (isinstance(contents, Mapping) and isinstance(state := contents.get("model_state"), Mapping)):
        raise InputError(
            f"{path} has no 'model_state' mapping. Give a checkpoint that OpenPCDet saved, "
            "or save a state dict as {'model_state': state}."
        )
    if invalid_keys := [str(key) for key, value in state.items() if not _is_plain_tensor(value)]:
        raise InputError(
            f"{path} has entries that are not plain tensors: {format_truncated_list(invalid_keys)}. "
            "Give a checkpoint that OpenPCDet saved."
        )
    return contents, {str(key): value for key, value in state.items()}


def _is_plain_tensor(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_complex() or value.is_quantized)


def _convert_kernel_layout(stored: Tensor, expected: Tensor | None) -> Tensor:
    """Permute a sparse kernel to the expected shape. spconv 2 has two layouts, and spconv 1 a third."""
    if expected is None or stored.ndim != 5:
        return stored
    layouts = (stored, stored.transpose(3, 4), stored.permute(4, 0, 1, 2, 3))
    return next((layout for layout in layouts if layout.shape == expected.shape), stored)


def _find_mismatches(stored: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> Iterator[str]:
    if missing := [key for key in expected if key not in stored]:
        yield f"it lacks {format_truncated_list(missing)}"
    if unexpected := [key for key in stored if key not in expected]:
        yield f"it has the unexpected keys {format_truncated_list(unexpected)}"
    if mismatches := [
        f"{key} is {_describe_tensor(stored[key])} instead of {_describe_tensor(tensor)}"
        for key, tensor in expected.items()
        if key in stored and _describe_tensor(stored[key]) != _describe_tensor(tensor)
    ]:
        yield format_truncated_list(mismatches, 3)


def _describe_tensor(tensor: Tensor) -> str:
    return f"{'float' if tensor.is_floating_point() else 'integer'} {list(tensor.shape)}"


def _find_invalid_values(state: Mapping[str, Tensor], class_count: int) -> Iterator[str]:
    for key, tensor in state.items():
        if not tensor.isfinite().all():
            yield f"{key} is not finite"
        elif key.endswith("running_var") and (tensor < 0).any():
            yield f"{key} is negative"
        elif key.endswith("head_label_indices") and ((tensor < 1) | (tensor > class_count)).any():
            yield f"{key} is {tensor.tolist()}, outside the labels 1 to {class_count}"
