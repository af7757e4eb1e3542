"""Lattices, ready for the operators."""

from collections.abc import Iterable

import torch

from torchext.structures._record import Record
from torchext.structures._tables import Ends, TableBatch, collate, named
from torchext.structures.lattice import Lattice, unpack


class LatticeBatch(TableBatch[Lattice]):
    """A batch of lattices on one device. Make one with `from_lattices`, and move it with `to`.

    `lattices[i]` is a whole `Lattice` on the host, and iterating gives each.
    """

    @classmethod
    def from_lattices(cls, items: Iterable[Lattice], keys: Iterable[str] | None = None) -> "LatticeBatch":
        """Puts lattices into a batch, on the CPU.

        Args:
            items: the lattices. Each is prepared for the kernels the first time that it joins a batch.
            keys: a name for each, by which error messages call it.
        """
        records = []
        for index, item in enumerate(items):
            if not isinstance(item, Lattice):
                raise TypeError(f"items[{index}]: expected a Lattice, got {type(item).__name__}")
            records.append(item._prepared)
        return cls(*collate(records, keys))

    def _item(self, index: int, record: Record, rows: Ends) -> Lattice:
        tensors = named(self._tensors)
        if not len(tensors.slot_cells):
            return Lattice._from_record(record.data)
        return Lattice(
            unpack(record, tensors.slot_cells[rows.slots].cpu(), tensors.piece_scores[rows.pieces].cpu())
        )


LatticeBatch.__module__ = "torchext"
torch.serialization.add_safe_globals([LatticeBatch])
