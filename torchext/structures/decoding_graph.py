"""A graph of any size, for beam search."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchext._ops import host_operator
from torchext.structures._arrays import LARGEST_ID, Integers, Reals, _vector, ids
from torchext.structures._batch import SIZE_BIAS
from torchext.structures._decoding_arcs import MOST_STATES, DecodingArcs, final_scores, unfold
from torchext.structures._state import check_version
from torchext.structures.graph import Graph, _entries, _scores

_FORMAT_VERSION = 1
_sort_arcs = host_operator("_decode_sort_arcs")


class DecodingTables(NamedTuple):
    """The tensors of csrc/decode/graph.h: int32, apart from the scores, which are float32 or float64."""

    #: `[2 S + 1]`. State s has the arcs from entry 2 s up to entry 2 s + 2, frameless from entry 2 s + 1 on.
    offsets: Tensor
    targets: Tensor
    pdfs: Tensor
    scores: Tensor
    words: Tensor
    #: `[S]`, -inf for a state that is not final.
    finals: Tensor
    #: One for each arc, or none, like the next.
    phones: Tensor
    transition_ids: Tensor
    #: The lowest and the highest finite arc score, in float64.
    score_range: Tensor
    pdf_count: Tensor


def _narrowed(scores: Tensor) -> Tensor:
    """In float32, if that loses nothing."""
    narrow = scores.float()
    return (
        narrow if scores.dtype == torch.float32 or np.array_equal(narrow.numpy(), scores.numpy()) else scores
    )


def _tables(arrays: Sequence[Tensor]) -> list[Tensor]:
    """Adds the two tensors that are derived from the others."""
    _, _, pdfs, scores, *_ = (array.numpy() for array in arrays)
    extremes = [scores.min(initial=0, where=scores > -np.inf), scores.max(initial=0)]
    score_range = torch.from_numpy(np.array(extremes, dtype=np.float64))
    return [*arrays, score_range, arrays[0].new_empty(int(pdfs.max(initial=-1)) + 1 + SIZE_BIAS, 0)]


def _frame_ids(values: Integers, name: str, count: int) -> Tensor:
    array = _vector(values, name, count)
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name}: expected integers, got {array.dtype}")
    for extreme in (array.min(initial=0), array.max(initial=0)):
        if not -1 <= extreme <= LARGEST_ID:
            raise ValueError(f"{name}: expected -1, for no frame, or 0 to {LARGEST_ID}, got {extreme}")
    return torch.from_numpy(array.astype(np.int32))


def _phone_ids(values: Integers, pdfs: Tensor) -> Tensor:
    phones = _frame_ids(values, "phones", len(pdfs))
    for arc in np.flatnonzero((phones.numpy() < 0) & (pdfs.numpy() >= 0))[:1]:
        raise ValueError(f"phones: expected 0 or more on an arc that consumes a frame, got -1 on arc {arc}")
    return phones


def _spellings(symbols: Sequence[str]) -> list[str]:
    # A dict would give its keys, and a path its letters.
    if isinstance(symbols, str | Mapping):
        raise TypeError(f"symbols: expected a list of str, indexed by word, got a {type(symbols).__name__}")
    spellings = list(symbols)
    for symbol in spellings:
        if not isinstance(symbol, str):
            raise TypeError(f"symbols: expected a list of str, got one that holds {type(symbol).__name__}")
    return spellings


class DecodingGraph:
    """States and arcs for `torchext.decode`. State 0 starts, and an arc consumes one frame or none.

    Make one with `from_arcs`, `from_graph`, `ctc_graph` or `io.read_decoding_graph`, and move it with `to`.
    """

    def __init__(self, arcs: DecodingArcs, symbols: list[str] | None = None) -> None:
        offsets, order, on_cycle = _sort_arcs(arcs.sources, arcs.targets, arcs.pdfs, len(arcs.finals))
        if on_cycle >= 0:
            state = {0: arcs.start, arcs.start: 0}.get(on_cycle, on_cycle)
            raise ValueError(f"expected no cycle of frameless arcs, got one through state {state}")
        if symbols is not None and (largest := int(arcs.words.numpy().max(initial=-1))) >= len(symbols):
            raise ValueError(f"symbols: expected one for each word up to {largest}, got {len(symbols)}")

        def in_order(values: Tensor | None) -> Tensor:
            return order.new_empty(0) if values is None else values.index_select(0, order)

        columns = map(in_order, (arcs.targets, arcs.pdfs, _narrowed(arcs.scores), arcs.words))
        labels = map(in_order, (arcs.phones, arcs.transition_ids))
        self._tensors = _tables([offsets, *columns, _narrowed(arcs.finals), *labels])
        #: `symbols[i]` spells word i, if the graph knows its words' spellings.
        self.symbols = symbols

    @classmethod
    def from_arcs(
        cls,
        sources: Integers,
        targets: Integers,
        pdfs: Integers,
        scores: Reals | None = None,
        *,
        final: Mapping[int, float],
        words: Integers | None = None,
        phones: Integers | None = None,
        symbols: Sequence[str] | None = None,
    ) -> "DecodingGraph":
        """Builds a graph of A arcs, on the CPU. Its scores are constants: finite or -inf, with no gradient.

        Args:
            sources: `[A]`, the state that each arc leaves. States count from 0, which starts.
            targets: `[A]`, the state that it enters.
            pdfs: `[A]`, the column of the network's scores that it reads, or -1 if it consumes no frame.
                Such arcs may not form a cycle.
            scores: `[A]`, its own log score. By default 0.
            final: the log score of each state where a path may end.
            words: `[A]`, its word, or 0 for none.
            phones: `[A]`, its phone, for the graph's lattices. A frameless arc may have -1.
            symbols: the spelling of each word, by id.
        """
        source_ids = ids(sources, "sources")
        count = len(source_ids)
        target_ids = ids(targets, "targets", count)
        final_states, final_values = _entries(final, "final")
        states = 1 + max(int(part.numpy().max(initial=0)) for part in (source_ids, target_ids, final_states))
        if states > MOST_STATES:
            raise ValueError(f"expected at most 2^29 states, got state {states - 1}")
        pdf_ids = _frame_ids(pdfs, "pdfs", count)
        arcs = DecodingArcs(
            source_ids,
            target_ids,
            pdf_ids,
            source_ids.new_zeros(count, dtype=torch.float32)
            if scores is None
            else _scores(scores, "scores", count),
            torch.zeros_like(source_ids) if words is None else ids(words, "words", count),
            final_scores(states, final_states, final_values),
            None if phones is None else _phone_ids(phones, pdf_ids),
        )
        return cls(arcs, None if symbols is None else _spellings(symbols))

    @classmethod
    def from_graph(cls, graph: Graph) -> "DecodingGraph":
        """The same paths, scores and words, on the same device.

        Frameless arcs stand for what a `DecodingGraph` lacks: initial scores, and several words on one arc.

        Args:
            graph: a `Graph`.
        """
        if not isinstance(graph, Graph):
            raise TypeError(f"graph: expected a Graph, got {type(graph).__name__}")
        return cls(unfold(graph._arrays)).to(graph.device)

    @property
    def num_states(self) -> int:
        return len(DecodingTables(*self._tensors).finals)

    @property
    def num_arcs(self) -> int:
        """Frameless arcs included."""
        return len(DecodingTables(*self._tensors).targets)

    @property
    def num_pdfs(self) -> int:
        """The largest pdf plus 1, which is the least width of the scores."""
        return len(DecodingTables(*self._tensors).pdf_count) - SIZE_BIAS

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    def tensors(self) -> list[Tensor]:
        """The graph as `torch.ops.torchext` takes it. The list is opaque: pass it on unchanged."""
        return list(self._tensors)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "DecodingGraph":
        target = torch.device(device)
        return self._with([tensor.to(target, non_blocking=non_blocking) for tensor in self._tensors])

    def pin_memory(self) -> "DecodingGraph":
        return self._with([tensor.pin_memory() if tensor.numel() else tensor for tensor in self._tensors])

    def _with(self, tensors: list[Tensor]) -> "DecodingGraph":
        graph = object.__new__(DecodingGraph)
        graph._tensors, graph.symbols = tensors, self.symbols
        return graph

    def __getstate__(self) -> dict[str, Any]:
        stored = zip(DecodingTables._fields[:-2], self._tensors, strict=False)
        return {"version": _FORMAT_VERSION, "symbols": self.symbols} | {name: x.cpu() for name, x in stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state, "DecodingGraph", _FORMAT_VERSION)
        self._tensors = _tables([state[name].cpu() for name in DecodingTables._fields[:-2]])
        self.symbols = state["symbols"]

    def __deepcopy__(self, memo: dict[int, Any]) -> "DecodingGraph":
        """Stays on its device, as a module that holds it expects. A pickled graph loads on the CPU."""
        graph = self._with(copy.deepcopy(self._tensors, memo))
        graph.symbols = copy.deepcopy(self.symbols, memo)
        return graph

    def __repr__(self) -> str:
        return f"DecodingGraph(states={self.num_states}, arcs={self.num_arcs}, device={self.device})"


# Stored files name the class, so it goes by its public name, which never moves.
DecodingGraph.__module__ = "torchext.decode"
torch.serialization.add_safe_globals([DecodingGraph])
