"""The tensors of a batch of lattices, and what both kinds of batch do with them."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from torchext._ops import host_operator
from torchext._ops.library import constants
from torchext.structures._batch import SIZE_BIAS, Batch, Labels
from torchext.structures._record import Record

Item = TypeVar("Item")
_collate = host_operator("_lattice_collate")


class LatticeTensors(NamedTuple):
    """Field of csrc/structures/lattice/tensors.h."""

    #: int32, with a row for each field of `Ends` and a column for each item.
    ends: Tensor
    #: int32: the items' records, side by side.
    records: Tensor
    #: These three are empty unless `align_edges` made the batch.
    slot_cells: Tensor
    holder_pieces: Tensor
    piece_scores: Tensor
    #: The rest are sizes, which `size` reads.
    frames: Tensor
    edges: Tensor
    states: Tensor
    pieces: Tensor
    cells: Tensor
    longest: Tensor
    most_words: Tensor
    pdf_count: Tensor
    has_phones: Tensor

    @property
    def items(self) -> int:
        return self.ends.shape[1]


class WordTensors(NamedTuple):
    """What follows the `LatticeTensors` of a word batch."""

    slots: Tensor
    holders: Tensor
    options: Tensor
    #: float64: the HMMs' log transition matrices.
    transitions: Tensor


class Ends(NamedTuple):
    """Where each item's rows end, for Table of csrc/structures/lattice/layout.h."""

    frames: Any
    edges: Any
    states: Any
    pieces: Any
    cells: Any
    slots: Any
    holders: Any
    options: Any
    #: Of the records.
    blocks: Any


TENSOR_COUNT = len(LatticeTensors._fields)
(_BLOCK_BYTES,) = constants("lattice_block_bytes")


def size(carrier: Tensor) -> int:
    """A size that a batch carries as a tensor's shape. It is symbolic under torch.compile."""
    return carrier.shape[0] - SIZE_BIAS


def named(tensors: Sequence[Tensor]) -> LatticeTensors:
    return LatticeTensors(*tensors[:TENSOR_COUNT])


def collate(
    records: Sequence[Record], keys: Iterable[str] | None, notes: Sequence[dict[str, Any]] | None = None
) -> tuple[list[Tensor], Labels]:
    """A batch of records. Those of word lattices have notes."""
    labels = Labels(keys, [item.frames for item in records], [item.pdfs for item in records], notes or ())
    return _collate(torch.empty(0, device="cpu"), [item.data for item in records], notes is not None), labels


class TableBatch(Batch, Generic[Item]):
    """Lattices of either kind. `batch[i]` is one of them, on the host, and iterating gives each."""

    @property
    def lengths(self) -> Tensor:
        """`[B]`: each lattice's frames."""
        return self._offsets("frames").diff()

    @property
    def edge_offsets(self) -> Tensor:
        """`[B + 1]`: item b's edges are `edge_offsets[b]:edge_offsets[b + 1]` of an `[E]` tensor."""
        return self._offsets("edges")

    @property
    def num_edges(self) -> int:
        """E, the edges of all items."""
        return size(named(self._tensors).edges)

    def _offsets(self, table: str) -> Tensor:
        return torch.nn.functional.pad(named(self._tensors).ends[Ends._fields.index(table)].long(), (1, 0))

    def __getitem__(self, index: int) -> Item:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"index: expected one of the {len(self)} lattices, got {index}")
        index, tensors = operator.index(index) % len(self), named(self._tensors)
        bounds = tensors.ends[:, max(index - 1, 0) : index + 1].tolist()
        rows = Ends(*(slice(pair[0] if index else 0, pair[-1]) for pair in bounds))
        data = tensors.records.view(torch.uint8).view(-1, _BLOCK_BYTES)[rows.blocks].flatten()
        return self._item(index, Record.of(data.to("cpu", copy=True)), rows)

    def __iter__(self) -> Iterator[Item]:
        return map(self.to("cpu").__getitem__, range(len(self)))

    def _item(self, index: int, record: Record, rows: Ends) -> Item:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"{type(self).__name__}(items={len(self)}, edges={self.num_edges}, device={self.device})"
