"""Word lattices and their HMMs, ready to be aligned."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from torchext._ops.library import checked
from torchext.structures._batch import Labels, TableBatch, concatenate
from torchext.structures.hmm_set import HmmSet
from torchext.structures.word_lattice import WordLattice

_ALWAYS_WRONG = -2  # kAlwaysWrong of csrc/lattice/batch/layout.h
_prepare = checked("_lattice_prepare_words")


def _tables(item: WordLattice, hmms: HmmSet, silent: list[int]) -> tuple[Tensor, int, int]:
    item._require_units()
    arrays = item._arrays
    names, ends = arrays.unit_models.numpy(), arrays.unit_ends.numpy()
    for index, name in enumerate(arrays.model_names):
        if name not in hmms and len(uses := np.flatnonzero(names == index)):
            edge = int(np.searchsorted(ends, uses[0], side="right"))
            raise ValueError(f"{item._where(edge)}: the model {name!r} is not in the HMM set")
    known = [
        (hmms._index(name), hmms.phone_id(name)) if name in hmms else (0, 0) for name in arrays.model_names
    ]
    models, phones = np.array(known, dtype=np.int32).reshape(-1, 2).T.take(names, axis=1)
    alone = ends[np.diff(ends, prepend=0) == 1] - 1
    phones[alone[np.isin(models[alone], silent)]] = _ALWAYS_WRONG

    units = (arrays.unit_ends, torch.from_numpy(models), torch.from_numpy(phones), arrays.unit_frames)
    states = (hmms._arrays.state_ends, hmms._arrays.matrix_starts, hmms._arrays.senones)
    prepared: tuple[Tensor, int, int] = _prepare(*arrays[:6], *units, *states)
    return prepared


class WordLatticeBatch(TableBatch):
    """A batch of word lattices on one device. `torchext.lattice.align_edges` makes a `LatticeBatch` of it."""

    @classmethod
    def from_lattices(
        cls,
        items: Iterable[WordLattice],
        hmms: HmmSet,
        silence_models: Iterable[str] = ("sil",),
        keys: Iterable[str] | None = None,
    ) -> "WordLatticeBatch":
        """Lists the lattices' distinct units and the cells that they could use, on the CPU.

        Every frame is wrong on an edge that is exactly one of `silence_models`, of which the HMM set may
        lack some. Error messages name an item by its key.
        """
        if not isinstance(hmms, HmmSet):
            raise TypeError(f"hmms: expected an HmmSet, got {type(hmms).__name__}")
        names = [silence_models] if isinstance(silence_models, str) else silence_models
        silent = [hmms._index(name) for name in names if name in hmms]
        items = list(items)
        labels = Labels(keys, [0] * len(items), [0] * len(items))
        prepared = []
        for index, item in enumerate(items):
            if not isinstance(item, WordLattice):
                raise TypeError(f"items[{index}]: expected a WordLattice, got {type(item).__name__}")
            try:
                prepared.append(_tables(item, hmms, silent))
            except ValueError as error:
                raise ValueError(f"{labels.name(index)}: {error}") from None
        tables, frames, pdf_counts = zip(*prepared, strict=True) if prepared else ((), (), ())
        # A copy, because sending a batch between processes moves its tensors to shared memory.
        tensors = [*concatenate(list(tables), words=True), hmms._arrays.transitions.clone()]
        return cls(tensors, Labels(labels.keys, frames, pdf_counts))


WordLatticeBatch.__module__ = "torchext"
torch.serialization.add_safe_globals([WordLatticeBatch])
