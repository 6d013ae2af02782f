"""Numerical precision and determinism settings."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from engine.geometry.device import Device
from guards.errors import InputError


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Disable TF32, which has a 10-bit mantissa, and restore the previous settings on exit."""
    cudnn: Any = torch.backends.cudnn
    convolution, matmul = cudnn.conv, torch.backends.cuda.matmul
    previous = convolution.fp32_precision, matmul.fp32_precision
    try:
        convolution.fp32_precision = matmul.fp32_precision = "ieee"
        yield
    finally:
        convolution.fp32_precision, matmul.fp32_precision = previous


@contextmanager
def use_deterministic_cudnn() -> Iterator[None]:
    """Restrict cuDNN to deterministic algorithms, and restore the previous settings on exit."""
    cudnn = torch.backends.cudnn
    previous = cudnn.deterministic, cudnn.benchmark
    try:
        cudnn.deterministic, cudnn.benchmark = True, False
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = previous


def choose_precision(choice: str, device: Device) -> str:
    """Return the name of the convolutions' training dtype. `choice` is auto, mixed or float32."""
    if choice not in ("auto", "mixed", "float32"):
        raise InputError(f"'{choice}' is not a precision. Use auto, mixed or float32.")
    if device.name != "cuda":
        return "bfloat16" if choice == "mixed" else "float32"
    if choice == "float32":
        return choice
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
