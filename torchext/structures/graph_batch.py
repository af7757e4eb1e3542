"""A graph for each item."""

from collections.abc import Iterable

import torch

from torchext.structures._batch import Batch, Labels
from torchext.structures._graph_tables import graph_tables
from torchext.structures.graph import Graph


class GraphBatch(Batch):
    """A batch of graphs on one device. Make one with `from_graphs`, and move it with `to`."""

    _noun = "graph"

    @classmethod
    def from_graphs(cls, items: Iterable[Graph], keys: Iterable[str] | None = None) -> "GraphBatch":
        """Concatenates graphs, on the CPU.

        Args:
            items: B graphs, on any device.
            keys: B names, by which error messages and lattices then know the items.
        """
        arrays, pdf_counts = [], []
        for index, item in enumerate(items):
            if not isinstance(item, Graph):
                raise TypeError(f"items[{index}]: expected a Graph, got {type(item).__name__}")
            arrays.append(item._arrays)
            pdf_counts.append(item.num_pdfs)
        return cls(graph_tables(arrays), Labels(keys, [0] * len(arrays), pdf_counts))

    def __repr__(self) -> str:
        return f"GraphBatch(items={len(self)}, device={self.device})"


GraphBatch.__module__ = "torchext"
torch.serialization.add_safe_globals([GraphBatch])
