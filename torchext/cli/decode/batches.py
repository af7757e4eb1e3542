"""An archive's scores or lattices, in batches for `torchext decode`."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from torchext.structures import Lattice

# A batch has enough items to keep the device busy, unless its padded scores would be more than this many.
_BATCH_SCORES = 1 << 27
_BATCH_EDGES = 1 << 22
_GPU_ITEMS, _THREAD_ITEMS = 512, 8


class Batch(NamedTuple):
    keys: list[str]
    scores: Tensor
    lengths: Tensor


def _most_items(device: torch.device) -> int:
    return _GPU_ITEMS if device.type == "cuda" else _THREAD_ITEMS * torch.get_num_threads()


def _padded(items: list[tuple[str, Tensor]], width: int, device: torch.device) -> Batch:
    keys, matrices = map(list, zip(*items, strict=True))
    dtype = reduce(torch.promote_types, (matrix.dtype for matrix in matrices))
    lengths = [len(matrix) for matrix in matrices]
    scores = torch.empty(len(items), max(lengths), width, dtype=dtype, device=device)
    for row, matrix in zip(scores, matrices, strict=True):
        row[: len(matrix)] = matrix.reshape(len(matrix), width)
    return Batch(keys, scores, torch.tensor(lengths, device=device))


def score_batches(
    matrices: Iterable[tuple[str, Tensor]],
    least_width: int,
    device: torch.device,
    refuse: Callable[[int], str | None],
) -> Iterator[Batch]:
    """In the archive's order. What precedes a fault is still decoded. `refuse` says why a width is wrong."""
    most = _most_items(device)
    items: list[tuple[str, Tensor]] = []
    width, longest = None, 0
    try:
        for key, matrix in matrices:
            # Kaldi's empty matrix has no columns.
            if len(matrix):
                width = matrix.shape[1] if width is None else width
                if matrix.shape[1] != width:
                    raise ValueError(f"{key!r}: expected {width} columns as before, got {matrix.shape[1]}")
                if problem := refuse(width):
                    raise ValueError(f"{key!r}: {problem}")
            longest = max(longest, len(matrix))
            if items and (len(items) == most or (len(items) + 1) * longest * (width or 0) > _BATCH_SCORES):
                yield _padded(items, width or least_width, device)
                items, longest = [], len(matrix)
            items.append((key, matrix))
    except (OSError, ValueError):
        if items:
            yield _padded(items, width or least_width, device)
        raise
    if items:
        yield _padded(items, width or least_width, device)


def lattice_batches(
    lattices: Iterable[tuple[str, Lattice]], device: torch.device
) -> Iterator[list[tuple[str, Lattice]]]:
    """In the archive's order. What precedes a fault is still decoded."""
    items: list[tuple[str, Lattice]] = []
    edges = 0
    try:
        for item in lattices:
            if items and (len(items) == _most_items(device) or edges + item[1].num_edges > _BATCH_EDGES):
                yield items
                items, edges = [], 0
            items.append(item)
            edges += item[1].num_edges
    except (OSError, ValueError):
        if items:
            yield items
        raise
    if items:
        yield items
