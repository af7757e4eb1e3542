"""One graph, which a whole batch can share."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchext.structures._arrays import Integers, Reals, id_lists, ids, log_scores
from torchext.structures._graph_tables import GraphArrays, graph_tables
from torchext.structures._picture import Drawable
from torchext.structures._state import check_version

_FORMAT_VERSION = 2
# Kaldi's chain training averages the distribution over this many steps.
_CHUNK_STEPS = 100


def _scores(values: Any, name: str, count: int) -> Tensor:
    scores = log_scores(values, name, count)
    for index in np.flatnonzero(~(scores.numpy() < np.inf))[:1]:
        raise ValueError(f"{name}: expected finite scores or -inf, got {scores[index]} at index {index}")
    return scores


def _entries(scores: Mapping[int, float], name: str) -> tuple[Tensor, Tensor]:
    if not isinstance(scores, Mapping):
        raise TypeError(f"{name}: expected a mapping from states to scores, got {type(scores).__name__}")
    return ids(list(scores), name), _scores(list(scores.values()), name, len(scores))


def _word_lists(words: Any, count: int) -> tuple[Tensor, Tensor]:
    """Each arc's words, without zeros: their concatenation, and each arc's end in it."""
    if words is None:
        return ids([], "words"), torch.zeros(count, dtype=torch.int32, device="cpu")
    if isinstance(words, (Tensor, np.ndarray)) and words.ndim == 1:
        flat, ends = ids(words, "words", count), torch.arange(1, count + 1, device="cpu")
    else:
        flat, ends = id_lists([np.atleast_1d(entry) for entry in words], "words", count)
    kept = torch.nn.functional.pad((flat != 0).cumsum(0), (1, 0))
    return flat[flat != 0], kept[ends].int()


class Graph(Drawable):
    """States and arcs, perhaps with cycles. Each arc consumes one frame, and has a pdf, a score and words.

    Make one with `from_arcs` or `torchext.io.read_graph`.
    """

    def __init__(self, arrays: GraphArrays) -> None:
        self._arrays = arrays
        self._tensors = graph_tables([arrays])

    @classmethod
    def from_arcs(
        cls,
        sources: Integers,
        targets: Integers,
        pdfs: Integers,
        scores: Reals | None = None,
        *,
        final: Mapping[int, float],
        initial: Mapping[int, float] | None = None,
        words: Integers | Sequence[Integers] | None = None,
        phones: Integers | None = None,
    ) -> "Graph":
        """Builds a graph of A arcs, on the CPU. Its scores are constants: finite or -inf, with no gradient.

        Args:
            sources: `[A]`, the state that each arc leaves. States count from 0.
            targets: `[A]`, the state that it enters.
            pdfs: `[A]`, the column of the network's scores that it reads.
            scores: `[A]`, its own log score. By default 0.
            final: the log score of each state where a path may end.
            initial: the log score of each state where a path may start. By default state 0 starts.
            words: for each arc a word (0 for none), or a list of words.
            phones: `[A]`, each arc's phone, for the lattices that are made from the graph.
        """
        source_ids = ids(sources, "sources")
        count = len(source_ids)
        target_ids = ids(targets, "targets", count)
        initial_states, initial_scores = _entries({0: 0.0} if initial is None else initial, "initial")
        final_states, final_scores = _entries(final, "final")
        states = torch.cat([source_ids, target_ids, initial_states, final_states])
        return cls(
            GraphArrays(
                int(states.max()) + 1 if len(states) else 0,
                source_ids,
                target_ids,
                ids(pdfs, "pdfs", count),
                _scores(scores, "scores", count),
                None if phones is None else ids(phones, "phones", count),
                *_word_lists(words, count),
                initial_states,
                initial_scores,
                final_states,
                final_scores,
                *_word_lists(None, len(final_states)),
            )
        )

    @property
    def num_states(self) -> int:
        return self._arrays.num_states

    @property
    def num_arcs(self) -> int:
        return len(self._arrays.sources)

    @property
    def num_pdfs(self) -> int:
        """The largest pdf plus 1, which is the least width of the scores."""
        return int(self._arrays.pdfs.numpy().max(initial=-1)) + 1

    @property
    def sources(self) -> Tensor:
        """A copy on the CPU, with an entry for each arc, as are `targets`, `pdfs` and `scores`."""
        return self._arrays.sources.long()

    @property
    def targets(self) -> Tensor:
        return self._arrays.targets.long()

    @property
    def pdfs(self) -> Tensor:
        return self._arrays.pdfs.long()

    @property
    def scores(self) -> Tensor:
        return self._arrays.scores.clone()

    @property
    def device(self) -> torch.device:
        return self._tensors[0].device

    def tensors(self) -> list[Tensor]:
        """The graph as `torch.ops.torchext` takes it. The list is opaque: pass it on unchanged."""
        return list(self._tensors)

    def for_chunks(self) -> "Graph":
        """The same arcs, as Kaldi's chain denominator: a path may start and end anywhere.

        Every final score is 0. The initial scores are the log of the states' mean probability over the first
        100 steps from the start.
        """
        arrays, states = self._arrays, self.num_states
        sources, targets = arrays.sources.numpy(), arrays.targets.numpy()
        log_totals = np.full(states, -np.inf)
        np.logaddexp.at(log_totals, sources, arrays.scores.numpy())
        np.logaddexp.at(log_totals, arrays.final_states.numpy(), arrays.final_scores.numpy())
        moves = np.exp(arrays.scores.numpy() - np.nan_to_num(log_totals, neginf=0)[sources])

        step, total = np.zeros(states), np.zeros(states)
        step[arrays.initial_states.numpy()] = arrays.initial_scores.softmax(0).numpy()
        for taken in range(_CHUNK_STEPS):
            if not step.sum() > 0:
                raise ValueError(
                    f"for_chunks: expected a graph with paths of {_CHUNK_STEPS - 1} frames, as a "
                    f"denominator's cycles give, got one with none of {taken}"
                )
            step /= step.sum()
            total += step
            step = np.bincount(targets, step[sources] * moves, states).astype(np.float64)

        everywhere = torch.arange(states, dtype=torch.int32, device="cpu")
        final_words, final_word_ends = _word_lists(None, states)
        chunked = arrays._replace(
            initial_states=everywhere,
            initial_scores=torch.from_numpy(total / _CHUNK_STEPS).log(),
            final_states=everywhere,
            final_scores=torch.zeros(states, dtype=torch.float64, device="cpu"),
            final_words=final_words,
            final_word_ends=final_word_ends,
        )
        return Graph(chunked).to(self.device)

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Graph":
        """The graph on `device`. `non_blocking` is as for a tensor."""
        target = torch.device(device)
        return self._with([tensor.to(target, non_blocking=non_blocking) for tensor in self._tensors])

    def pin_memory(self) -> "Graph":
        return self._with([tensor.pin_memory() if tensor.numel() else tensor for tensor in self._tensors])

    def _with(self, tensors: list[Tensor]) -> "Graph":
        graph = object.__new__(Graph)
        graph._arrays, graph._tensors = self._arrays, tensors
        return graph

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _FORMAT_VERSION, **self._arrays._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state.get("version") == 1:
            state = state | {"version": 2, "transition_ids": None}
        check_version(state, "Graph", _FORMAT_VERSION)
        fields: list[Any] = [state[name] for name in GraphArrays._fields]
        Graph.__init__(self, GraphArrays._make(x.cpu() if isinstance(x, Tensor) else x for x in fields))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Graph":
        """Stays on its device, as a module that holds it expects. A pickled graph loads on the CPU."""
        return self._with(copy.deepcopy(self._tensors, memo))

    def __repr__(self) -> str:
        return f"Graph(states={self.num_states}, arcs={self.num_arcs}, device={self.device})"


# Stored files name the class, so it goes by its public name, which never moves.
Graph.__module__ = "torchext"
torch.serialization.add_safe_globals([Graph])
