"""Automata that are built as they are explored, and their graphs.

An automaton is a function from a state, which may be any hashable value, to its final score and its arcs.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from torchext.structures import Graph


class Arc(NamedTuple):
    #: A word, a phone or a pdf.
    label: int
    target: Any
    score: float
    word: int = 0


Step = tuple[float, list[Arc]]
Automaton = Callable[[Any], Step]


def deterministic(automaton: Automaton) -> Automaton:
    """Each sequence of labels once, without scores or words. A state is a sorted tuple of given states."""

    def step(states: tuple[Any, ...]) -> Step:
        steps = [automaton(state) for state in states]
        targets = defaultdict(set)
        for _, arcs in steps:
            for arc in arcs:
                targets[arc.label].add(arc.target)
        final = 0.0 if any(score > -math.inf for score, _ in steps) else -math.inf
        return final, [Arc(label, tuple(sorted(group)), 0.0) for label, group in targets.items()]

    return step


class _Index:
    """A denominator's arcs by source and pdf."""

    def __init__(self, graph: Graph) -> None:
        arrays = graph._arrays
        starts = zip(arrays.initial_states.tolist(), arrays.initial_scores.tolist(), strict=True)
        self.initial = {state: score for state, score in starts if score != -math.inf}
        self.final = np.full(graph.num_states, -np.inf)
        np.logaddexp.at(self.final, arrays.final_states.numpy(), arrays.final_scores.numpy())
        self.arcs: dict[tuple[int, int], list[tuple[int, float]]] = {}
        columns = arrays.sources, arrays.pdfs, arrays.targets, arrays.scores
        for source, pdf, target, score in zip(*(column.tolist() for column in columns), strict=True):
            if score != -math.inf:
                self.arcs.setdefault((source, pdf), []).append((target, score))


# One denominator serves all of a corpus's numerators.
_INDEXES: "weakref.WeakKeyDictionary[Graph, _Index]" = weakref.WeakKeyDictionary()


def within(denominator: Graph, allowed: Automaton, start: Any) -> Graph:
    """The denominator's paths whose pdfs a deterministic automaton allows."""
    if denominator not in _INDEXES:
        _INDEXES[denominator] = _Index(denominator)
    index = _INDEXES[denominator]

    def step(state: tuple[Any, int]) -> Step:
        final, arcs = allowed(state[0])
        return index.final[state[1]] if final > -math.inf else -math.inf, [
            Arc(arc.label, (arc.target, target), score)
            for arc in arcs
            for target, score in index.arcs.get((state[1], arc.label), ())
        ]

    return as_graph(step, {(start, state): score for state, score in index.initial.items()})


def as_graph(automaton: Automaton, initial: dict[Any, float]) -> Graph:
    """Numbers the states that lie on a path from start to end. Labels are the pdfs of a `Lexicon`."""
    states = list(initial)
    numbers = {state: number for number, state in enumerate(states)}
    rows, scores, finals = [], [], {}
    for source, state in enumerate(states):
        final, arcs = automaton(state)
        if final > -math.inf:
            finals[source] = final
        for arc in arcs:
            if arc.target not in numbers:
                numbers[arc.target] = len(states)
                states.append(arc.target)
            rows.append((source, numbers[arc.target], arc.label, arc.word))
            scores.append(arc.score)

    table = np.array(rows, dtype=np.int64).reshape(-1, 4)
    live = _leading_to(finals, rows, len(states))
    renumbered, kept = live.cumsum() - 1, live[table[:, 1]]
    sources, targets, pdfs, words = table[kept].T

    def by_state(entries: Iterable[tuple[int, float]]) -> dict[int, float]:
        return {int(renumbered[state]): score for state, score in entries if live[state]}

    return Graph.from_arcs(
        renumbered[sources],
        renumbered[targets],
        pdfs,
        np.array(scores)[kept],
        final=by_state(finals.items()),
        initial=by_state(enumerate(initial.values())),
        words=words,
        phones=pdfs // 2 + 1,
    )


def _leading_to(ends: Iterable[int], arcs: Iterable[tuple[int, ...]], states: int) -> npt.NDArray[np.bool_]:
    """Which states have a path to one of `ends`. An arc begins with its source and target."""
    entering = defaultdict(list)
    for arc in arcs:
        entering[arc[1]].append(arc[0])
    found, waiting = np.zeros(states, dtype=np.bool_), list(ends)
    while waiting:
        state = waiting.pop()
        found[state] = True
        waiting += entering.pop(state, ())
    return found
