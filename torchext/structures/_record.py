"""One lattice with its plan, packed into bytes as csrc/structures/lattice/layout.h describes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops import host_operator

#: A record is read only by the layout that wrote it.
LAYOUT_VERSION: int = host_operator("_lattice_layout_version")(torch.empty(0, device="cpu"))
_sizes = host_operator("_lattice_sizes")
_unpack_edges = host_operator("_lattice_unpack_edges")


class Record(NamedTuple):
    #: uint8, on the CPU.
    data: Tensor
    states: int
    edges: int
    frames: int
    #: The largest pdf + 1.
    pdfs: int

    @classmethod
    def of(cls, data: Tensor) -> "Record":
        """Raises `ValueError` if the bytes have another version or size than their header says."""
        return cls(data, *_sizes(data))

    def graph(self, piece_scores: Tensor | None = None) -> list[Any]:
        """The fields that both kinds of lattice begin with: states, sources, targets, words and scores."""
        return [self.states, *_unpack_edges(self.data, piece_scores)]
