"""Batches of lattices that are made where their arrays are, on any device."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops import native
from torchext.structures._batch import SIZE_BIAS, Labels
from torchext.structures._tables import TENSOR_COUNT, Ends
from torchext.structures.lattice_batch import LatticeBatch


class FrameLattices(NamedTuple):
    """Lattices whose edges take one frame or none. States and edges are listed item by item, in any order.

    State 0 starts, and an item's last state ends: a final score is a frameless edge into it. An item has a
    complete path, or else no states and edges.
    """

    #: `[B]`, like the next.
    state_counts: Tensor
    edge_counts: Tensor
    #: `[S]`: the frames taken on reaching each state.
    state_frames: Tensor
    #: `[E]`, like the rest. States count within their item.
    sources: Tensor
    targets: Tensor
    words: Tensor
    graph_scores: Tensor
    acoustic_scores: Tensor
    #: -1 for an edge that takes no frame.
    pdfs: Tensor
    phones: Tensor | None = None
    #: The graph's input labels.
    labels: Tensor | None = None
    #: As in `LatticeArrays`.
    needs_model: bool = False


def unknown_tensors(like: Tensor, items: int) -> list[Tensor]:
    """For a fake kernel: the tensors of a batch whose sizes depend on the data, on the device of `like`."""
    unknown = torch.library.get_ctx().new_dynamic_size
    shapes: list[Any] = [(len(Ends._fields), items), (unknown(),), (0,), (0,)]
    tensors = [like.new_empty(shape, dtype=torch.int32) for shape in shapes]
    tensors.append(like.new_empty(0, dtype=torch.float64))
    while len(tensors) < TENSOR_COUNT:
        tensors.append(like.new_empty(unknown(min=SIZE_BIAS), 0, dtype=torch.int32))
    return tensors


@native
def _lattice_build(state_counts: Tensor) -> list[Tensor]:
    items = state_counts.shape[0]
    return [*unknown_tensors(state_counts, items), state_counts.new_empty(2, items)]


def _build(arrays: FrameLattices) -> list[Tensor]:
    def plain(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        return value.detach() if value.is_floating_point() else value.int().contiguous()

    tensors: list[Tensor] = _lattice_build(*map(plain, arrays))
    return tensors


def build_tensors(arrays: FrameLattices) -> list[Tensor]:
    """The `tensors()` of `build_lattices`."""
    return _build(arrays)[:TENSOR_COUNT]


def build_lattices(arrays: FrameLattices, keys: Iterable[str] | None = None) -> LatticeBatch:
    """A batch on the arrays' device. It waits for sizes, and no lattice crosses to the host."""
    *tensors, needs = _build(arrays)
    return LatticeBatch(tensors, Labels(keys, *needs.tolist()))
