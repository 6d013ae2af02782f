import math

import numpy as np
import pytest
from torch import distributed
from torch.utils.data import DataLoader

from engine.sampling.sampler import RepeatFactorSampler
from guards.errors import InputError

PROBABILITIES = np.array([0.02, 0.4, 0, 0.13, 0.05, 0.33, 0.07])


def draw_epoch(epoch, probabilities=PROBABILITIES, **options):
    sampler = RepeatFactorSampler(probabilities, **options)
    sampler.set_epoch(epoch)
    indices = list(sampler)
    assert len(indices) == len(sampler)
    return indices


@pytest.mark.parametrize("draw_count", [3, 7, 50])
def test_drawn_frequencies_match_the_probabilities(draw_count):
    epoch_count, expected = 3000, draw_count * PROBABILITIES
    indices = np.array([draw_epoch(epoch, num_samples=draw_count) for epoch in range(epoch_count)])
    counts = (indices[:, :, None] == np.arange(7)).sum(axis=1)
    assert ((counts >= np.floor(expected)) & (counts <= np.ceil(expected))).all()
    four_sigma = 4 * 0.5 / math.sqrt(epoch_count)
    assert counts.mean(axis=0) == pytest.approx(expected, abs=four_sigma)
    assert np.bincount(indices[:, 0]) / epoch_count == pytest.approx(PROBABILITIES, abs=four_sigma)


@pytest.mark.parametrize("frame_count", [1, 49, 28_130])
def test_equal_probabilities_give_every_frame_once(frame_count):
    assert sorted(draw_epoch(3, np.full(frame_count, 1 / frame_count))) == list(range(frame_count))


def test_draw_depends_only_on_seed_and_epoch():
    sampler = RepeatFactorSampler(np.ones(30), seed=1)
    assert list(sampler) == list(sampler) == draw_epoch(0, np.ones(30), seed=1)
    assert (
        len({tuple(draw_epoch(epoch, np.ones(30), seed=seed)) for epoch in range(3) for seed in range(3)})
        == 9
    )


def test_draw_is_stable_across_releases():
    assert draw_epoch(2, seed=5) == [5, 1, 6, 0, 3, 1, 5]


def test_shards_interleave_one_draw_padded_from_its_start():
    unsharded = draw_epoch(4)
    shards = [draw_epoch(4, num_replicas=3, rank=rank) for rank in range(3)]
    assert np.transpose(shards).ravel().tolist() == unsharded + unsharded[:2]
    assert draw_epoch(0, [1], num_replicas=4, rank=3) == [0]


def test_process_group_sets_default_shard(monkeypatch):
    unsharded = draw_epoch(0)
    for name, value in {"is_initialized": True, "get_world_size": 2, "get_rank": 1}.items():
        monkeypatch.setattr(distributed, name, lambda value=value: value)
    assert draw_epoch(0) == [*unsharded[1::2], unsharded[0]]
    assert draw_epoch(0, num_replicas=1) == unsharded


def test_sampler_works_with_data_loader():
    loader = DataLoader(range(7), batch_size=4, sampler=RepeatFactorSampler(PROBABILITIES))
    assert [index for batch in loader for index in batch.tolist()] == draw_epoch(0)


@pytest.mark.parametrize(
    "arguments",
    [
        *({"probabilities": probabilities} for probabilities in ([], [0, 0], [1, -1], [1, math.nan], [[1]])),
        {"seed": -1}, {"epoch": -1}, {"num_samples": 0}, {"num_replicas": 0}, {"num_replicas": 2},
        {"num_replicas": 2, "rank": 2},
    ],
)  # fmt: skip
def test_invalid_arguments_are_rejected(arguments):
    with pytest.raises(InputError, match="Give"):
        draw_epoch(**{"epoch": 0} | arguments)
