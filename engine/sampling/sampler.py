"""A PyTorch sampler that draws frames by their probabilities."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import distributed
from torch.utils.data import Sampler

from engine.structures.sampling import Sampling
from guards.errors import InputError

_OFFSET_BITS = 24  # small enough that a draw index plus the offset is exact in float64


class RepeatFactorSampler(Sampler[int]):
    """A sampler that draws frame i floor or ceil of `num_samples * probabilities[i]` times per epoch.

    The draws are shuffled, so equal probabilities give a plain shuffle. `num_samples` is the number of draws
    per epoch over all replicas, and defaults to the number of frames. Call `set_epoch` before each epoch.
    """

    def __init__(
        self,
        probabilities: ArrayLike,
        *,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        num_samples: int | None = None,
    ) -> None:
        self._weights = _to_relative_weights(probabilities)
        in_group = distributed.is_available() and distributed.is_initialized()
        if num_replicas is None:
            num_replicas = distributed.get_world_size() if in_group else 1
        if rank is None:
            if num_replicas > 1 and not in_group:
                raise InputError(f"The sampler has {num_replicas} replicas and no rank. Give rank too.")
            rank = distributed.get_rank() if in_group and num_replicas > 1 else 0
        self.num_replicas = _require_at_least(1, num_replicas, "num_replicas")
        if not 0 <= rank < num_replicas:
            raise InputError(f"The sampler's rank cannot be {rank}. Give 0 to {num_replicas - 1}.")
        self.rank, self.seed, self.epoch = rank, _require_at_least(0, seed, "seed"), 0
        draw_count = len(self._weights) if num_samples is None else num_samples
        self.num_samples = _require_at_least(1, draw_count, "num_samples")

    @classmethod
    def from_infos(
        cls,
        infos: str | Path,
        sampling: Sampling | None = None,
        *,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        num_samples: int | None = None,
        **options: Any,
    ) -> Self:
        """Create a sampler over an OpenPCDet infos file. `options` are passed to `weigh_infos`."""
        from engine.sampling.openpcdet import weigh_infos  # slow to import, and needed only here

        probabilities = weigh_infos(infos, sampling, **options).probabilities
        return cls(probabilities, seed=seed, num_replicas=num_replicas, rank=rank, num_samples=num_samples)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = _require_at_least(0, epoch, "epoch")

    def __len__(self) -> int:
        return -(-self.num_samples // self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        padded = np.resize(self._draw_indices(), len(self) * self.num_replicas)
        shard: list[int] = padded[self.rank :: self.num_replicas].tolist()
        return iter(shard)

    def _draw_indices(self) -> NDArray[np.intp]:
        """Draw by systematic sampling: evenly spaced, randomly offset positions in the cumulative weights."""
        # A bit generator's raw stream is the same in every NumPy release; `permutation` need not be.
        bit_generator = np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=[self.epoch]))

        def draw_permutation(length: int) -> NDArray[np.intp]:
            return np.argsort(bit_generator.random_raw(length), kind="stable")

        order = draw_permutation(len(self._weights))  # decorrelates frames a fixed distance apart
        cumulative_weights = np.cumsum(self._weights[order])
        offset = ((bit_generator.random_raw() >> (64 - _OFFSET_BITS)) + 0.5) / 2**_OFFSET_BITS
        positions = (np.arange(self.num_samples) + offset) * (cumulative_weights[-1] / self.num_samples)
        indices: NDArray[np.intp] = order[np.searchsorted(cumulative_weights[:-1], positions, side="right")]
        return indices.take(draw_permutation(self.num_samples))


def _to_relative_weights(probabilities: ArrayLike) -> NDArray[np.float64]:
    """Divide by the maximum, so that equal weights are exactly 1 and sum without rounding error."""
    weights = np.asarray(probabilities, np.float64)
    if weights.ndim != 1 or not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise InputError(
            "The sampler cannot draw by these probabilities. Give one finite number for each frame, none "
            "negative and at least one above 0."
        )
    return weights / float(weights.max())


def _require_at_least(minimum: int, value: int, name: str) -> int:
    if value < minimum:
        raise InputError(f"The sampler's {name} cannot be {value}. Give an integer >= {minimum}.")
    return value
