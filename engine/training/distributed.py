"""Distributed training under `torchrun`. Only the main rank, rank 0, writes the run's files."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import cast

import torch
from torch import Tensor, distributed

from engine.geometry.device import Device
from guards.errors import InputError, Refusal

_COLLECTIVE_TIMEOUT = timedelta(hours=2)  # other ranks wait while rank 0 measures a dataset or validates


@dataclass(frozen=True)
class DistributedContext:
    rank: int
    world_size: int
    device: torch.device
    geometry_device: Device

    def run_on_main_rank[T](self, function: Callable[[], T]) -> T | None:
        """Call `function` on rank 0. Other ranks return None, and all ranks raise its Refusal or OSError."""
        result, failure = None, None
        try:
            result = function() if self.rank == 0 else None
        except (Refusal, OSError) as error:
            failure = error
        if failure := self._sync_from_main_rank(failure):
            raise failure
        return result

    def run_and_broadcast[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0, and return its result, or raise its error, on every rank."""
        return cast(T, self._sync_from_main_rank(self.run_on_main_rank(function)))

    def _sync_from_main_rank[T](self, value: T) -> T:
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values)
        return values[0]

    def is_equal_across_ranks(self, value: object) -> bool:
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return all(gathered == value for gathered in values)

    def average_across_ranks(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            distributed.all_reduce(values)
        return values / self.world_size


@contextmanager
def join_process_group(device: Device) -> Iterator[DistributedContext]:
    """Join the process group that the environment describes, unless one is already initialised."""
    torch_device = torch.device(device.name)
    if torch_device.type == "cuda":
        torch_device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
        if torch_device.index >= (gpu_count := torch.cuda.device_count()):
            raise InputError(
                f"This machine has {gpu_count} GPUs. Give torchrun --nproc-per-node {gpu_count} or fewer."
            )
        torch.cuda.set_device(torch_device)
    with ExitStack() as stack:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized():
            distributed.init_process_group(
                "nccl" if torch_device.type == "cuda" else "gloo", timeout=_COLLECTIVE_TIMEOUT
            )
            stack.callback(distributed.destroy_process_group)
        rank, world_size = (
            (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
        )
        yield DistributedContext(rank, world_size, torch_device, device)
