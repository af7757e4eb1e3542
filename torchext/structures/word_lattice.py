"""One word lattice, on the host."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchext.structures._arrays import Integers, Reals, edge_scores, ids
from torchext.structures._edges import EdgeAttributes
from torchext.structures._picture import Drawable
from torchext.structures._state import check_version
from torchext.structures.lattice import Lattice, LatticeArrays

_FORMAT_VERSION = 2
_MOST_EDGE_FRAMES = 1 << 29
# A vocabulary of more words is shared, and a lattice stores only the spellings that it uses.
_MOST_COPIED_SYMBOLS = 1000
#: The spelling of word 0, which is no word.
NULL_WORD = "!NULL"

Header = dict[str, str | int | float]
Units = Iterable[tuple[str, int]]


class WordLatticeArrays(NamedTuple):
    """A word lattice's logical content, as readers make it and pickles hold it.

    State 0 starts and state `num_states - 1` ends. Tensors are contiguous, on the CPU, and int32 apart from
    the float64 scores.
    """

    num_states: int
    sources: Tensor
    targets: Tensor
    words: Tensor
    graph_scores: Tensor
    acoustic_scores: Tensor
    model_names: tuple[str, ...]
    #: Edge e's units are the entries `unit_ends[e - 1]:unit_ends[e]` of the next two.
    unit_ends: Tensor
    #: Indices into `model_names`.
    unit_models: Tensor
    unit_frames: Tensor
    num_frames: int
    #: None stands for zeros.
    pronunciation_scores: Tensor | None = None
    #: The first edge that lacks the units that alignment needs, or -1.
    bare_edge: int = -1


class Provenance(NamedTuple):
    """Where a lattice was read, for messages."""

    #: The file and the key.
    name: str
    #: Each edge's line, as int64.
    lines: Tensor
    #: Whether the file calls edge e `J=e`.
    numbered: bool


def _unit_arrays(units: Sequence[Units]) -> tuple[tuple[str, ...], Tensor, Tensor, Tensor]:
    names: dict[str, int] = {}
    ends, models, frames = [], [], []
    for edge, row in enumerate(units):
        for unit in row:
            if not isinstance(unit, tuple | list) or len(unit) != 2 or not isinstance(unit[0], str):
                raise ValueError(f"units[{edge}]: expected (model name, frames) pairs, got {unit!r}")
            models.append(names.setdefault(str(unit[0]), len(names)))
            frames.append(unit[1])
        ends.append(len(models))
    return tuple(names), ids(ends, "units"), ids(models, "units"), ids(frames, "the frames in units")


def _lattice(graph: Sequence[Any], frame_ends: Tensor) -> Lattice:
    """A lattice of these states, sources, targets, words and scores, with pdf 0 on every frame."""
    pdfs = torch.zeros(int(frame_ends[-1]) if len(frame_ends) else 0, dtype=torch.int32, device="cpu")
    return Lattice(LatticeArrays._make([*graph, frame_ends, pdfs, *LatticeArrays._field_defaults.values()]))


class _SomeSymbols(Sequence[str]):
    """A vocabulary in which only some words have kept their spelling. The others read as ""."""

    def __init__(self, spellings: dict[int, str], count: int) -> None:
        self._spellings, self._words = spellings, range(count)

    def __len__(self) -> int:
        return len(self._words)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[word] for word in self._words[index]]
        return self._spellings.get(self._words[index], "")


def keep_symbols(item: "WordLattice") -> dict[str, Any]:
    """What is stored of a lattice's symbols."""
    symbols = item.symbols
    if len(symbols) <= _MOST_COPIED_SYMBOLS:
        return {"symbols": symbols if isinstance(symbols, list) else list(symbols)}
    used = np.union1d(item._arrays.words.numpy(), [0]).tolist()
    return {
        "symbols": {word: symbols[word] for word in used if word < len(symbols)},
        "num_symbols": len(symbols),
    }


def restore_symbols(state: dict[str, Any]) -> Sequence[str]:
    symbols: Any = state["symbols"]
    return _SomeSymbols(symbols, state["num_symbols"]) if isinstance(symbols, dict) else symbols


class WordLattice(EdgeAttributes, Drawable):
    """An acyclic graph from state 0 to the highest state, whose edges hold HMMs and durations, not pdfs.

    Each edge has a graph score, a stored acoustic score, a word (0 for none), and units: (model name, frames)
    pairs. Make one with `from_edges`, `from_units` or `torchext.io.read_slf`.
    """

    def __init__(
        self,
        arrays: WordLatticeArrays,
        symbols: Sequence[str],
        header: Header | None = None,
        provenance: Provenance | None = None,
    ) -> None:
        self._arrays: WordLatticeArrays = arrays
        self._num_states, self._num_edges = arrays.num_states, len(arrays.sources)
        self._provenance = provenance
        self._prepared: Any = None  # by WordLatticeBatch
        #: `symbols[word]` is a word's spelling.
        self.symbols = symbols
        #: The fields of an SLF file's header, such as `lmscale`. No scale in it has been applied to scores.
        self.header = {} if header is None else header

    @classmethod
    def from_edges(
        cls,
        sources: Integers,
        targets: Integers,
        units: Sequence[Units],
        graph_scores: Reals | None = None,
        *,
        acoustic_scores: Reals | None = None,
        words: Integers | None = None,
        symbols: Sequence[str] | None = None,
    ) -> "WordLattice":
        """Builds a lattice from its edges.

        Args:
            sources, targets: `[E]` states, in any order. State 0 starts, and the highest ends.
            units: for each edge, a list of (model name, frames) pairs, perhaps empty.
            graph_scores, acoustic_scores: `[E]` natural logs, by default 0. They are copied, and get no
                gradient: pass what is learned as the functions' `edge_scores`.
            words: `[E]` ids, with 0 for none.
            symbols: each word's spelling, starting with word 0. Without it only that word has one.
        """
        source_ids = ids(sources, "sources")
        count = len(source_ids)
        target_ids = ids(targets, "targets", count)
        word_ids = ids([0] * count if words is None else words, "words", count)
        if symbols is not None and count and int(word_ids.max()) >= len(symbols):
            raise ValueError(f"words: expected ids of the {len(symbols)} symbols, got {int(word_ids.max())}")
        if len(units) != count:
            raise ValueError(f"units: expected {count} lists, got {len(units)}")
        arrays = WordLatticeArrays(
            int(torch.maximum(source_ids, target_ids).max()) + 1 if count else 0,
            source_ids,
            target_ids,
            word_ids,
            edge_scores(graph_scores, "graph_scores", count),
            edge_scores(acoustic_scores, "acoustic_scores", count),
            *_unit_arrays(units),
            num_frames=0,
        )
        totals = np.concatenate([[0], np.cumsum(arrays.unit_frames.numpy(), dtype=np.int64)])
        if totals[-1] > _MOST_EDGE_FRAMES:
            raise ValueError(f"units: expected at most {_MOST_EDGE_FRAMES} frames in all, got {totals[-1]}")
        # This refuses a cycle, and paths of unequal length.
        frames = _lattice(arrays[:6], ids(totals[arrays.unit_ends.numpy()], "units")).num_frames
        symbols = [NULL_WORD] if symbols is None else symbols
        shared = len(symbols) > _MOST_COPIED_SYMBOLS
        return cls(arrays._replace(num_frames=frames), symbols if shared else list(symbols))

    @classmethod
    def from_units(
        cls, units: Units, *, words: Integers | None = None, symbols: Sequence[str] | None = None
    ) -> "WordLattice":
        """Builds a lattice of one path, with an edge, and perhaps a word, for each (model name, frames).

        Args:
            units: the path's (model name, frames) pairs.
            words: an id for each unit, with 0 for none.
            symbols: as in `from_edges`.
        """
        edges = [[unit] for unit in units]
        count = len(edges)
        return cls.from_edges(range(count), range(1, count + 1), edges, words=words, symbols=symbols)

    def to_lattice(self) -> Lattice:
        """The same graph, words and scores on frameless edges, for the operators with `scores=None`."""
        return _lattice(self._scored_graph(), torch.zeros_like(self._arrays.sources))

    def _scored_graph(self) -> tuple[Any, ...]:
        """States, sources, targets, words and scores, such that `graph_scale=lmscale` counts prscale * r."""
        arrays = self._arrays
        weight = float(self.header.get("prscale", 1)) / (float(self.header.get("lmscale", 1)) or 1)
        if arrays.pronunciation_scores is not None and weight:
            arrays = arrays._replace(graph_scores=arrays.graph_scores + weight * arrays.pronunciation_scores)
        return arrays[:6]

    @property
    def num_frames(self) -> int:
        """The frames from the start to the end; 0 if a file gives no times."""
        return self._arrays.num_frames

    @property
    def pronunciation_scores(self) -> Tensor:
        """An SLF file's `r=`, unscaled. Batches and `to_lattice` add it to `l=`, times prscale / lmscale."""
        scores = self._arrays.pronunciation_scores
        return torch.zeros_like(self._arrays.graph_scores) if scores is None else scores.clone()

    @property
    def units(self) -> list[list[tuple[str, int]]]:
        """Each edge's (model name, frames) pairs."""
        arrays = self._arrays
        names = [arrays.model_names[model] for model in arrays.unit_models.tolist()]
        flat, ends = list(zip(names, arrays.unit_frames.tolist(), strict=True)), arrays.unit_ends.tolist()
        return [flat[begin:end] for begin, end in zip([0, *ends], ends, strict=False)]

    def _where(self, edge: int) -> str:
        """An edge, for messages: its file, key and line if it was read."""
        if self._provenance is None:
            return f"edge {edge}"
        name, lines, numbered = self._provenance
        return f"{name}, line {int(lines[edge])}" + (f" (link J={edge})" if numbered else "")

    def _require_units(self) -> None:
        """Raises a ValueError unless the lattice can be aligned."""
        edge = self._arrays.bare_edge
        if edge < 0:
            return
        if len(self._arrays.unit_models):
            raise ValueError(
                f"{self._where(edge)}: the link has no d= with durations, which alignment needs "
                "unless its nodes have the same time"
            )
        raise ValueError(
            f"{self._where(edge)}: the lattice has no d= fields with durations, so it cannot be "
            "aligned. HVite writes them under -m with a d in -q; to_lattice() gives the stored scores"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {
            "version": _FORMAT_VERSION,
            **keep_symbols(self),
            "header": self.header,
            "provenance": self._provenance and tuple(self._provenance),
            **self._arrays._asdict(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") != 1:  # which differs only in never having left symbols out
            check_version(state, "WordLattice", _FORMAT_VERSION)
        # torch.load(map_location=...) moves every tensor, but a single lattice lives on the host.
        fields: list[Any] = [state[name] for name in WordLatticeArrays._fields]
        arrays = WordLatticeArrays._make(x.cpu() if isinstance(x, Tensor) else x for x in fields)
        provenance = state["provenance"] and Provenance._make(state["provenance"])
        provenance = provenance and provenance._replace(lines=provenance.lines.cpu())
        WordLattice.__init__(self, arrays, restore_symbols(state), state["header"], provenance)

    def __repr__(self) -> str:
        return f"WordLattice(frames={self.num_frames}, states={self.num_states}, edges={self.num_edges})"


# Stored files name the class, so it goes by its public name, which never moves.
WordLattice.__module__ = "torchext"
torch.serialization.add_safe_globals([WordLattice])
