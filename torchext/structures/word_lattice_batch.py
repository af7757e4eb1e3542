"""Word lattices and their HMMs, ready to be aligned."""

import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from torchext._ops import host_operator
from torchext.structures._batch import Labels
from torchext.structures._record import Record
from torchext.structures._tables import Ends, TableBatch, collate
from torchext.structures.hmm_set import HmmSet
from torchext.structures.word_lattice import WordLattice, WordLatticeArrays, keep_symbols, restore_symbols

_prepare = host_operator("_lattice_prepare_words")
_unpack_units = host_operator("_lattice_unpack_units")


class _Prepared(NamedTuple):
    #: Whatever else the record depends on.
    settings: tuple[object, ...]
    record: Record
    #: What a record does not hold of a word lattice.
    notes: dict[str, Any]


def _describe_names(item: WordLattice, hmms: HmmSet, silent: list[int]) -> torch.Tensor:
    """`[3, names]`: each one's model, its phone, and whether it is silence."""
    arrays = item._arrays
    rows = []
    for index, name in enumerate(arrays.model_names):
        if name in hmms:
            model = hmms._index(name)
            rows.append((model, hmms.phone_id(name), model in silent))
        elif len(uses := np.flatnonzero(arrays.unit_models.numpy() == index)):
            edge = int(np.searchsorted(arrays.unit_ends.numpy(), uses[0], side="right"))
            raise ValueError(f"{item._where(edge)}: the model {name!r} is not in the HMM set")
        else:
            rows.append((0, 0, False))
    return torch.from_numpy(np.array(rows, dtype=np.int32).reshape(-1, 3).T.copy())


def _prepared(item: WordLattice, hmms: HmmSet, silent: list[int]) -> _Prepared:
    """A lattice keeps what was prepared for it last."""
    settings = hmms, silent, dict(item.header)
    known: _Prepared | None = item._prepared
    if known is not None and known.settings == settings:
        return known
    item._require_units()
    arrays = item._arrays
    units = arrays.unit_ends, arrays.unit_models, arrays.unit_frames, _describe_names(item, hmms, silent)
    models = hmms._arrays.state_ends, hmms._arrays.matrix_starts, hmms._arrays.senones
    record = Record(*_prepare(*item._scored_graph(), *units, *models))
    fields: dict[str, Any] = {"model_names": arrays.model_names, "num_frames": arrays.num_frames}
    if arrays.pronunciation_scores is not None:
        fields |= {"graph_scores": arrays.graph_scores, "pronunciation_scores": arrays.pronunciation_scores}
    notes = {"fields": fields, "header": dict(item.header), **keep_symbols(item)}
    item._prepared = known = _Prepared(settings, record, notes)
    return known


def _unpacked(record: Record, notes: dict[str, Any], symbols: Sequence[str]) -> WordLattice:
    graph: list[Any] = [*record.graph(), (), *_unpack_units(record.data), 0]
    fields: Any = {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in notes["fields"].items()}
    return WordLattice(WordLatticeArrays(*graph)._replace(**fields), symbols, dict(notes["header"]))


def _silent(hmms: HmmSet, names: Iterable[str]) -> list[int]:
    return [hmms._index(name) for name in ([names] if isinstance(names, str) else names) if name in hmms]


def to_bytes(item: WordLattice, hmms: HmmSet, silence_models: Iterable[str]) -> bytes:
    """For the cache: the lattice as it is prepared for these HMMs, without its symbols."""
    _, record, notes = _prepared(item, hmms, _silent(hmms, silence_models))
    rest = json.dumps(
        {name: notes[name] for name in ("fields", "header")}, default=torch.Tensor.tolist
    ).encode()
    return b"".join([record.data.numpy().data, rest, len(rest).to_bytes(8, "little")])


def from_bytes(
    data: npt.NDArray[np.uint8], hmms: HmmSet, silence_models: Iterable[str], symbols: Sequence[str]
) -> WordLattice:
    """The lattice of `to_bytes`, which a batch with the same HMMs need not prepare again."""
    end = len(data) - 8 - int.from_bytes(data[-8:].data, "little")
    record, notes = Record.of(torch.from_numpy(data[:end])), json.loads(data[end:-8].tobytes())
    for name, value in notes["fields"].items():
        if isinstance(value, list):
            notes["fields"][name] = (
                tuple(value) if name == "model_names" else torch.from_numpy(np.array(value))
            )
    item = _unpacked(record, notes, symbols)
    settings = hmms, _silent(hmms, silence_models), dict(item.header)
    item._prepared = _Prepared(settings, record, notes | keep_symbols(item))
    return item


class WordLatticeBatch(TableBatch[WordLattice]):
    """A batch of word lattices on one device. `torchext.lattice.align_edges` makes a `LatticeBatch` of it.

    `words[i]` is a `WordLattice` on the host, and iterating gives each.
    """

    @classmethod
    def from_lattices(
        cls,
        items: Iterable[WordLattice],
        hmms: HmmSet,
        silence_models: Iterable[str] = ("sil",),
        keys: Iterable[str] | None = None,
    ) -> "WordLatticeBatch":
        """Lists the lattices' distinct units and the cells that they could use, on the CPU.

        Args:
            items: the lattices. Each keeps its lists for the next batch with the same HMMs.
            hmms: the models that their units name.
            silence_models: every frame is wrong on an edge that is exactly one of these, if the set has it.
            keys: a name for each lattice, by which error messages call it.
        """
        if not isinstance(hmms, HmmSet):
            raise TypeError(f"hmms: expected an HmmSet, got {type(hmms).__name__}")
        silent = _silent(hmms, silence_models)
        items = list(items)
        labels = Labels(keys, [0] * len(items), [0] * len(items))
        prepared = []
        for index, item in enumerate(items):
            if not isinstance(item, WordLattice):
                raise TypeError(f"items[{index}]: expected a WordLattice, got {type(item).__name__}")
            try:
                prepared.append(_prepared(item, hmms, silent))
            except ValueError as error:
                raise ValueError(f"{labels.name(index)}: {error}") from None
        tensors, labels = collate([x.record for x in prepared], labels.keys, [x.notes for x in prepared])
        # A copy, because sending a batch between processes moves its tensors to shared memory.
        return cls([*tensors, hmms._arrays.transitions.clone()], labels)

    def _item(self, index: int, record: Record, rows: Ends) -> WordLattice:
        notes = self._labels.notes[index]
        return _unpacked(record, notes, restore_symbols(notes))


WordLatticeBatch.__module__ = "torchext"
torch.serialization.add_safe_globals([WordLatticeBatch])
