"""A DecodingGraph's arcs in any order, as its makers give them."""

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchext._ops.library import constants
from torchext.structures._graph_tables import GraphArrays

(MOST_STATES,) = constants("decode_most_states")

Array = npt.NDArray[Any]


class DecodingArcs(NamedTuple):
    """Contiguous CPU tensors: int32, apart from the scores, which are float32 or float64, and below +inf."""

    sources: Tensor
    targets: Tensor
    #: -1 on a frameless arc.
    pdfs: Tensor
    scores: Tensor
    words: Tensor
    #: One score for each state.
    finals: Tensor
    phones: Tensor | None = None
    transition_ids: Tensor | None = None
    #: The number that state 0 had before `starting_at`, for messages.
    start: int = 0

    def starting_at(self, start: int) -> "DecodingArcs":
        """Swaps the numbers of `start` and state 0, in place."""
        if start > 0:
            for states in (self.sources.numpy(), self.targets.numpy()):
                was_zero = states == 0
                states[states == start] = 0
                states[was_zero] = start
            finals = self.finals.numpy()
            finals[[0, start]] = finals[[start, 0]]
        return self._replace(start=max(start, 0))


def final_scores(count: int, states: Tensor, scores: Tensor) -> Tensor:
    """A score for each of `count` states, from those of the final ones."""
    return scores.new_full((count,), -torch.inf).index_put_((states,), scores)


class _Unfolding:
    """Collects arcs that have one word each, and numbers the states that this adds."""

    def __init__(self, states: int) -> None:
        self.states = states
        self.columns: list[list[Array]] = []

    def new_states(self, count: int) -> Array:
        self.states += count
        return np.arange(self.states - count, self.states)

    def add(self, sources: Array, targets: Array, **fields: Any) -> None:
        rest = {"pdfs": -1, "scores": 0.0, "words": 0, "phones": 0, "transition_ids": 0} | fields
        self.columns.append([np.broadcast_to(x, len(targets)) for x in (sources, targets, *rest.values())])

    def spell(self, sources: Array, words: Array, ends: Array) -> tuple[Array, Array]:
        """Puts all but each list's last word on frameless arcs. Gives where they lead, and that word."""
        sources, sizes = sources.copy(), np.diff(ends, prepend=0)
        for position in range(sizes.max(initial=0) - 1):
            longer = np.flatnonzero(sizes > position + 1)
            targets = self.new_states(len(longer))
            self.add(sources[longer], targets, words=words[ends[longer] - sizes[longer] + position])
            sources[longer] = targets
        return sources, np.where(sizes > 0, np.append(0, words)[ends], 0)


def unfold(graph: GraphArrays) -> DecodingArcs:
    """The paths of a Graph. Its states keep their numbers, but for the start's swap."""
    fields: list[Any] = [x.numpy() if isinstance(x, Tensor) else x for x in graph]
    old: Any = GraphArrays(*fields)
    new = _Unfolding(old.num_states)
    labels = {name: x for name in ("phones", "transition_ids") if (x := getattr(old, name)) is not None}
    sources, words = new.spell(old.sources, old.words, old.word_ends)
    new.add(sources, old.targets, pdfs=old.pdfs, scores=old.scores, words=words, **labels)

    # A final entry with words, or one of several, gets a state of its own.
    states, words = new.spell(old.final_states, old.final_words, old.final_word_ends)
    apart = (words != 0) | (np.bincount(states)[states] > 1)
    ends = new.new_states(int(apart.sum()))
    new.add(states[apart], ends, words=words[apart])
    states[apart] = ends

    if len(old.initial_states) == 1 and old.initial_scores[0] == 0:
        start = old.initial_states
    else:
        start = new.new_states(1)
        new.add(start, old.initial_states, scores=old.initial_scores)

    def column(index: int, dtype: Any = np.int32) -> Tensor:
        return torch.from_numpy(np.concatenate([arcs[index] for arcs in new.columns]).astype(dtype))

    return DecodingArcs(
        column(0),
        column(1),
        column(2),
        column(3, np.float64),
        column(4),
        final_scores(new.states, torch.from_numpy(states), graph.final_scores),
        column(5) if "phones" in labels else None,
        column(6) if "transition_ids" in labels else None,
    ).starting_at(int(start[0]))
