"""Batches of similar lengths."""

import operator
from collections.abc import Iterator

import numpy as np
import torch.distributed as dist
from torch.utils.data import Sampler

from torchext.structures._arrays import Integers, id_array

# Batches of one size trade utterances if their lengths lie within about this ratio.
_BUCKET_RATIO = 1.1


class BucketSampler(Sampler[list[int]]):
    """Yields batches of indices, for `DataLoader(batch_sampler=...)`, each index once an epoch.

    The number of batches is the same in every epoch, and their order and content depend only on `seed` and
    `set_epoch`. With several ranks, each batch is dealt out among them. So a step covers the same items
    however many ranks there are, and every rank has as many batches: where the items run out, its is empty.

    Args:
        lengths: `[N]`, each item's frames, such as `dataset.lengths`.
        max_frames: bounds a batch's items times its longest length, for all ranks together. An item that is
            longer by itself makes a batch alone.
        shuffle: without it, batches go from short to long.
        seed: of the shuffle. All ranks must give the same.
        rank, world_size: this process's share. By default it is everything, which is an error in a process
            group of several. Pass `rank=0, world_size=1` where something else shares the batches out.
    """

    #: The batches that the next iteration leaves out.
    _start = 0

    def __init__(
        self,
        lengths: Integers,
        max_frames: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if not max_frames >= 1:
            raise ValueError(f"max_frames: expected at least 1, got {max_frames}")
        self._rank = None if rank is None else operator.index(rank)
        if rank is None and world_size == 1:
            self._rank = 0
        self._world_size = 1 if world_size is None else operator.index(world_size)
        if self._world_size < 1:
            raise ValueError(f"world_size: expected at least 1, got {world_size}")
        if not 0 <= self._own_rank() < self._world_size:
            raise ValueError(
                f"rank: expected 0 to {self._world_size - 1}, as world_size is {self._world_size}, got {rank}"
            )
        self._shuffle, self._seed, self._epoch = shuffle, operator.index(seed), 0
        frames = np.maximum(id_array(lengths, "lengths"), 1)
        self._lengths = frames
        ascending = np.sort(frames)

        bounds = [0]
        for position, length in enumerate(ascending.tolist()):
            if position > bounds[-1] and (position + 1 - bounds[-1]) * length > max_frames:
                bounds.append(position)
        #: Batch b takes the sorted positions from `_bounds[b]` up to `_bounds[b + 1]`.
        self._bounds = np.array([*bounds, len(frames)] if len(frames) else bounds)

        sizes = np.diff(self._bounds)
        bands = np.floor(np.log(ascending[self._bounds[1:] - 1]) / np.log(_BUCKET_RATIO))
        opens_bucket = (np.diff(sizes, prepend=0) != 0) | (np.diff(bands, prepend=0) != 0)
        self._buckets = np.repeat(np.cumsum(opens_bucket), sizes)

    def _own_rank(self) -> int:
        # Trainers start the process group after the sampler is made, so each epoch asks again.
        if self._rank is None and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            raise ValueError(
                f"rank: expected one in a group of {dist.get_world_size()} processes, or each would get the "
                "same utterances. Under DistributedDataParallel (DDP) or Lightning, pass "
                "rank=dist.get_rank(), world_size=dist.get_world_size(). Under Accelerate or Hugging Face's "
                "Trainer, which shard the batches themselves, pass rank=0, world_size=1"
            )
        return self._rank or 0

    @property
    def sampler(self) -> "BucketSampler":
        """Itself. Lightning and Accelerate reshuffle through `batch_sampler.sampler.set_epoch`."""
        return self

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Chooses the shuffle of the iterations that start from now on.

        Args:
            epoch: any integer.
            start: batches that the next iteration alone leaves out, to resume an epoch. `len` still counts
                them.
        """
        if not 0 <= operator.index(start) <= len(self):
            raise ValueError(f"start: expected 0 to the epoch's {len(self)} batches, got {start}")
        self._epoch, self._start = operator.index(epoch), operator.index(start)

    def __len__(self) -> int:
        return len(self._bounds) - 1

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, so that the iterators that DataLoader makes and never uses do not use up `start`.
        count, rank = len(self._lengths), self._own_rank()
        start, self._start = self._start, 0
        if self._shuffle:
            random = np.random.default_rng([self._seed % 2**64, self._epoch % 2**64])
            order = np.lexsort((random.random(count), self._lengths))
            order = order[np.lexsort((random.random(count), self._buckets))]
            batches = random.permutation(len(self))
        else:
            order, batches = np.argsort(self._lengths, kind="stable"), np.arange(len(self))
        # One deal runs through all the batches, so no rank gets the odd item more often than another.
        mine = np.arange(count) % self._world_size == rank
        for batch in batches[start:]:
            span = slice(*self._bounds[batch : batch + 2])
            yield order[span][mine[span]].tolist()
