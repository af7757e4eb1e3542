"""One lattice, on the host."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchext._ops import host_operator
from torchext.structures._arrays import Integers, Reals, edge_scores, id_lists, ids
from torchext.structures._edges import EdgeAttributes
from torchext.structures._picture import Drawable
from torchext.structures._record import Record
from torchext.structures._state import check_version

_FORMAT_VERSION = 2
MOST_EDGES = 1 << 26  # kMostEdges of csrc/structures/lattice/draft.h
_check = host_operator("_lattice_check")
_prepare = host_operator("_lattice_prepare")
_unpack_frames = host_operator("_lattice_unpack_frames")


class LatticeArrays(NamedTuple):
    """A lattice's logical content, as readers make it and pickles hold it.

    State 0 starts and state `num_states - 1` ends. Tensors are contiguous, on the CPU, and int32 apart from
    the two float64 scores.
    """

    num_states: int
    sources: Tensor
    targets: Tensor
    words: Tensor
    graph_scores: Tensor
    acoustic_scores: Tensor
    #: Edge e's frames are the entries `frame_ends[e - 1]:frame_ends[e]` of the next three.
    frame_ends: Tensor
    pdfs: Tensor
    phones: Tensor | None = None
    #: The labels of the file that it came from; None stands for pdf + 1. A label tells its pdf and phone.
    labels: Tensor | None = None
    #: How many of the last edges stand for a file's final weights.
    num_finals: int = 0
    #: Whether it was made from a graph of transition-ids, so that writing it takes the transition model.
    needs_model: bool = False


def unpack(
    record: Record, slot_cells: Tensor | None = None, piece_scores: Tensor | None = None
) -> LatticeArrays:
    """A record's arrays. That of a word lattice needs its share of what `align_edges` found."""
    return LatticeArrays(*record.graph(piece_scores), *_unpack_frames(record.data, slot_cells))


class Lattice(EdgeAttributes, Drawable):
    """An acyclic graph from state 0 to the highest state, all of whose paths cover the same frames.

    Each edge has a graph score, a stored acoustic score, a word (0 for none), and a pdf and perhaps a phone
    for each frame that it covers. Make one with `from_edges`, `from_paths` or `torchext.io.read_lattices`.
    """

    def __init__(self, arrays: LatticeArrays) -> None:
        self._arrays = arrays
        self._num_states, self._num_edges = arrays.num_states, len(arrays.sources)
        graph = arrays.num_states, arrays.sources, arrays.targets, arrays.words, arrays.frame_ends
        self._places, self._num_frames, self._most_words = _check(
            *graph, arrays.pdfs, arrays.phones, arrays.labels
        )

    # A lattice starts with one of the next two, and derives the other when it is first needed.
    @cached_property
    def _arrays(self) -> LatticeArrays:  # type: ignore[override]
        return unpack(self._prepared)

    @cached_property
    def _prepared(self) -> Record:
        return Record(*_prepare(*self._arrays, self._places, self._most_words))

    def _record(self) -> Tensor:
        """The whole lattice and its plan, as bytes of `_record.LAYOUT_VERSION`."""
        return self._prepared.data

    @classmethod
    def _from_record(cls, data: Tensor) -> "Lattice":
        """The lattice whose `_record()` this is. It shares the bytes, which must be aligned to 16."""
        item = cls.__new__(cls)
        item._prepared = record = Record.of(data)
        item._num_states, item._num_edges, item._num_frames = record.states, record.edges, record.frames
        return item

    @classmethod
    def from_edges(
        cls,
        sources: Integers,
        targets: Integers,
        pdfs: Sequence[Integers] | Tensor,
        graph_scores: Reals | None = None,
        *,
        acoustic_scores: Reals | None = None,
        words: Integers | None = None,
        phones: Sequence[Integers] | Tensor | None = None,
    ) -> "Lattice":
        """Builds a lattice from its edges.

        Args:
            sources, targets: `[E]` states, in any order. State 0 starts, and the highest ends.
            pdfs: for each edge, a list with a pdf for each of its frames, perhaps empty.
            graph_scores, acoustic_scores: `[E]` natural logs, by default 0. They are copied, and get no
                gradient: pass what is learned as the functions' `edge_scores`.
            words: `[E]` ids, with 0 for none.
            phones: lists like `pdfs`.
        """
        source_ids = ids(sources, "sources")
        count = len(source_ids)
        target_ids = ids(targets, "targets", count)
        pdf_ids, frame_ends = id_lists(pdfs, "pdfs", count)
        phone_ids = None
        if phones is not None:
            phone_ids, phone_ends = id_lists(phones, "phones", count)
            if not torch.equal(phone_ends, frame_ends):
                edge = int((phone_ends != frame_ends).nonzero()[0])
                raise ValueError(
                    f"phones[{edge}]: expected {len(pdfs[edge])} as in pdfs, got {len(phones[edge])}"
                )
        return cls(
            LatticeArrays(
                num_states=int(torch.maximum(source_ids, target_ids).max()) + 1 if count else 0,
                sources=source_ids,
                targets=target_ids,
                words=ids([0] * count if words is None else words, "words", count),
                graph_scores=edge_scores(graph_scores, "graph_scores", count),
                acoustic_scores=edge_scores(acoustic_scores, "acoustic_scores", count),
                frame_ends=frame_ends,
                pdfs=pdf_ids,
                phones=phone_ids,
            )
        )

    @classmethod
    def from_paths(
        cls,
        pdfs: Sequence[Integers] | Tensor,
        graph_scores: Reals | None = None,
        *,
        words: Sequence[Integers] | Integers | None = None,
        phones: Sequence[Integers] | Tensor | None = None,
    ) -> "Lattice":
        """Builds a lattice from an n-best list whose paths all have one length.

        Edge i is path i, with its first word. Further words follow on frameless edges, after the paths' own.

        Args:
            pdfs: for each of N paths, a pdf for each frame.
            graph_scores: `[N]` natural logs, by default 0. They are copied, and get no gradient.
            words: for each path, one word or a list, in which zeros are padding.
            phones: lists like `pdfs`.
        """
        count = len(pdfs)
        for index, path in enumerate(pdfs):
            if len(path) != len(pdfs[0]):
                raise ValueError(
                    f"pdfs[{index}]: expected {len(pdfs[0])} frames as in pdfs[0], got {len(path)}"
                )
        sentences: list[list[int]] = [[]] * count
        if words is not None:
            if len(words) != count:
                raise ValueError(f"words: expected {count} entries, one for each path, got {len(words)}")
            listed = (
                ids(entry.reshape(-1) if isinstance(entry, Tensor) else np.ravel(entry), "words").tolist()
                for entry in words
            )
            sentences = [[word for word in sentence if word] for sentence in listed]

        further = sum(len(sentence[1:]) for sentence in sentences)
        end = further + 1
        sources, targets, edge_words = [0] * count, [end] * count, [0] * count
        for index, sentence in enumerate(sentences):
            edge = index
            for position, word in enumerate(sentence):
                if position:
                    targets[edge] = state = len(sources) - count + 1
                    edge = len(sources)
                    sources.append(state)
                    targets.append(end)
                    edge_words.append(0)
                edge_words[edge] = word
        frameless: list[Any] = [[]] * further
        return cls.from_edges(
            sources,
            targets,
            [*pdfs, *frameless],
            torch.nn.functional.pad(edge_scores(graph_scores, "graph_scores", count), (0, further)),
            words=edge_words,
            phones=None if phones is None else [*phones, *frameless],
        )

    @property
    def num_frames(self) -> int:
        """The frames that each complete path covers; 0 if there is no such path."""
        return int(self._num_frames)

    @property
    def pdfs(self) -> list[list[int]]:
        """Each edge's pdfs."""
        return self._by_edge(self._arrays.pdfs)

    @property
    def phones(self) -> list[list[int]] | None:
        """Each edge's phones, if the lattice has them."""
        return None if self._arrays.phones is None else self._by_edge(self._arrays.phones)

    def _by_edge(self, values: Tensor) -> list[list[int]]:
        flat, ends = values.tolist(), self._arrays.frame_ends.tolist()
        return [flat[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION, **self._arrays._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") == 1:
            state = state | {"version": 2, "needs_model": False}
        check_version(state, "Lattice", _FORMAT_VERSION)
        # torch.load(map_location=...) moves every tensor, but a single lattice lives on the host.
        fields: list[Any] = [state[name] for name in LatticeArrays._fields]
        Lattice.__init__(self, LatticeArrays._make(x.cpu() if isinstance(x, Tensor) else x for x in fields))

    def __repr__(self) -> str:
        return f"Lattice(frames={self.num_frames}, states={self.num_states}, edges={self.num_edges})"


# Stored files name the class, so it goes by its public name, which never moves.
Lattice.__module__ = "torchext"
torch.serialization.add_safe_globals([Lattice])
