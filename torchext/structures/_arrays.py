"""Turns what users pass to constructors (lists, arrays, tensors) into checked CPU tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchext._ops.arguments import constant

Integers = Sequence[int] | npt.NDArray[Any] | Tensor
Reals = Sequence[float] | npt.NDArray[Any] | Tensor

LARGEST_ID = 2**31 - 2


def _numbers(values: Tensor, name: str) -> npt.NDArray[Any]:
    values = constant(values, name).cpu()
    return (values.double() if values.is_floating_point() else values).numpy()


def _vector(values: Any, name: str, count: int | None) -> npt.NDArray[Any]:
    if isinstance(values, Tensor):
        values = _numbers(values, name)
    elif isinstance(values, list | tuple) and Tensor in {
        base for kind in set(map(type, values)) for base in kind.__mro__
    }:
        values = [_numbers(value, name) if isinstance(value, Tensor) else value for value in values]
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name}: expected a flat list of numbers") from error
    if array.ndim != 1:
        raise ValueError(f"{name}: expected a flat list of numbers, got shape {list(array.shape)}")
    if count is not None and len(array) != count:
        raise ValueError(f"{name}: expected {count} values, got {len(array)}")
    return array


def id_array(values: Any, name: str, count: int | None = None) -> npt.NDArray[np.int32]:
    """A new int32 array of ids, which are never negative."""
    array = _vector(values, name, count)
    if array.size:
        if array.dtype.kind not in "iu":
            raise ValueError(f"{name}: expected integers, got {array.dtype}")
        for extreme in (array.min(), array.max()):
            if not 0 <= extreme <= LARGEST_ID:
                raise ValueError(f"{name}: expected integers from 0 to {LARGEST_ID}, got {extreme}")
    return array.astype(np.int32)


def ids(values: Any, name: str, count: int | None = None) -> Tensor:
    return torch.from_numpy(id_array(values, name, count))


def id_lists(lists: Any, name: str, count: int) -> tuple[Tensor, Tensor]:
    """`count` lists of ids, as their concatenation and the end of each."""
    if len(lists) != count:
        raise ValueError(f"{name}: expected {count} lists, got {len(lists)}")
    rows = [_vector(row, f"{name}[{index}]", None) for index, row in enumerate(lists)]
    ends = ids(np.cumsum([len(row) for row in rows], dtype=np.int64), f"the length of {name}")
    filled = [row for row in rows if row.size]
    return ids(np.concatenate(filled) if filled else [], name), ends


def log_scores(values: Any, name: str, count: int) -> Tensor:
    """A new float64 tensor of scores; zeros for None."""
    if values is None:
        return torch.zeros(count, dtype=torch.float64, device="cpu")
    array = _vector(values, name, count)
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name}: expected numbers, got {array.dtype}")
    return torch.from_numpy(array.astype(np.float64))


def edge_scores(values: Any, name: str, count: int) -> Tensor:
    """`log_scores` that a lattice keeps, among which only -inf may be other than finite."""
    scores = log_scores(values, name, count)
    if len(wrong := np.flatnonzero(~(scores.numpy() < np.inf))):
        raise ValueError(
            f"{name}: expected finite scores or -inf, got {scores[wrong[0]]} for edge {wrong[0]}"
        )
    return scores
