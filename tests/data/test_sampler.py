import numpy as np
import pytest
import torch

from torchext.data import BucketSampler


@pytest.mark.parametrize("seed", range(30))
def test_each_index_once_within_the_bound(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(0, random.integers(1, 500), random.integers(0, 400))
    max_frames = int(random.integers(1, 3000))
    sampler = BucketSampler(lengths, max_frames, seed=seed)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        batches = list(sampler)
        assert len(batches) == len(sampler)
        assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
        assert all(len(batch) == 1 or len(batch) * lengths[batch].max() <= max_frames for batch in batches)


def test_batches_are_full_and_have_little_padding():
    lengths = np.random.default_rng(0).integers(100, 1500, 5000)
    batches = list(BucketSampler(lengths, max_frames=20_000))
    assert lengths.sum() > 0.97 * sum(len(batch) * lengths[batch].max() for batch in batches)
    assert lengths.sum() > 0.93 * 20_000 * len(batches)


def test_the_shuffle_follows_seed_and_epoch():
    lengths = torch.arange(100, 400)

    def batches(seed, epoch):
        sampler = BucketSampler(lengths, 1000, seed=seed)
        sampler.set_epoch(epoch)
        assert list(sampler) == list(sampler)
        return list(sampler)

    assert batches(1, 2) == batches(1, 2)
    assert batches(1, 2) != batches(2, 1)
    assert sorted(map(sorted, batches(1, 2))) != sorted(map(sorted, batches(1, 3)))


def test_without_shuffle():
    assert list(BucketSampler([5, 2, 50, 2, 4], 10, shuffle=False)) == [[1, 3], [4, 0], [2]]
    assert list(BucketSampler([], 10)) == []


def test_bad_arguments():
    with pytest.raises(ValueError, match="max_frames"):
        BucketSampler([1], 0)
    for lengths in ([-1], [1.5], [[1]]):
        with pytest.raises(ValueError, match="lengths"):
            BucketSampler(lengths, 10)
    for rank in (-1, 2):
        with pytest.raises(ValueError, match=f"rank: expected 0 to 1, as world_size is 2, got {rank}"):
            BucketSampler([1], 10, rank=rank, world_size=2)
    with pytest.raises(ValueError, match="world_size: expected at least 1"):
        BucketSampler([1], 10, world_size=0)
    for start in (-1, 2):
        with pytest.raises(ValueError, match="start: expected 0 to the epoch's 1 batches"):
            BucketSampler([1], 10).set_epoch(0, start)


@pytest.mark.parametrize("seed", range(30))
def test_ranks_share_each_batch(seed):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 500, random.integers(0, 5 if seed % 3 == 0 else 300))
    max_frames, world_size = int(random.integers(1, 6000)), int(random.integers(2, 9))
    options = {"seed": seed, "shuffle": bool(seed % 4)}
    whole = BucketSampler(lengths, max_frames, **options)
    ranks = [
        BucketSampler(lengths, max_frames, **options, rank=r, world_size=world_size)
        for r in range(world_size)
    ]
    for sampler in (whole, *ranks):
        sampler.set_epoch(seed)
        assert len(sampler) == len(whole)
    for batch, *shares in zip(whole, *ranks, strict=True):
        assert sorted(index for share in shares for index in share) == sorted(batch)
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert np.ptp([sum(map(len, sampler)) for sampler in ranks]) <= 1


def test_resuming_an_epoch():
    sampler = BucketSampler(range(100, 130), 500, rank=1, world_size=2)
    sampler.set_epoch(3)
    batches = list(sampler)
    for start in range(len(batches) + 1):
        sampler.set_epoch(3, start)
        iter(sampler)  # as a DataLoader with workers does
        assert list(sampler) == batches[start:] and len(sampler) == len(batches)
        assert list(sampler) == batches
    sampler.set_epoch(3)
    assert list(sampler) == batches


def test_the_shuffle_never_changes():
    """A checkpoint holds only a step, so it relies on this."""
    sampler = BucketSampler([5, 5, 5, 5, 5, 5, 9, 20], 15, seed=1)
    sampler.set_epoch(2)
    assert list(sampler) == [[6], [3, 4, 2], [7], [5, 0, 1]]
