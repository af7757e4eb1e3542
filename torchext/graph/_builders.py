"""Graphs from a lexicon and transcripts: see docs/graph-builders.md.

`_spoken` turns an automaton of words into one of phones, and `_timed` turns that into one of frames.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from numbers import Integral
from typing import Any

from torchext.graph._automata import Arc, Automaton, Step, as_graph, deterministic, within
from torchext.graph._lexicon import Lexicon, Transcript
from torchext.structures import Graph

# After each frame, a phone is as likely to end as to go on.
_TRANSITION = math.log(0.5)
_END = 0


def numerator_graph(lexicon: Lexicon, transcript: Transcript, denominator: Graph | None = None) -> Graph:
    """The ways to say one transcript.

    Args:
        lexicon: the words' pronunciations.
        transcript: a list of words, or a string of them with ASCII white space between.
        denominator: for `mmi_loss`. The result is then its paths that say the transcript, each once and with
            its score there, so that the loss is never negative. They carry no words. Without one, for forced
            alignment, paths carry the words and are scored by the lexicon.
    """
    _require_lexicon(lexicon)
    words = lexicon._ids(transcript, "transcript")

    def sentence(position: int) -> Step:
        return (0.0, []) if position == len(words) else (-math.inf, [Arc(words[position], position + 1, 0.0)])

    phones, start = _spoken(lexicon, sentence), _between_words(0)
    if denominator is None:
        return as_graph(_timed(phones), {(start, 0): 0.0})
    if not isinstance(denominator, Graph):
        raise TypeError(f"denominator: expected a Graph or None, got {type(denominator).__name__}")
    graph = within(denominator, cache(_timed(deterministic(phones))), ((start,), 0))
    if not graph.num_states:
        raise ValueError(
            "transcript: the denominator has no path that says it; "
            "build the denominator from the same lexicon, and from transcripts that include this one"
        )
    return graph


def denominator_graph(lexicon: Lexicon, transcripts: Iterable[Transcript], order: int = 2) -> Graph:
    """A phone n-gram of the transcripts, without smoothing. It has phones and no words.

    Args:
        lexicon: the words' pronunciations. Counts are expected ones, over these and optional silences.
        transcripts: each a list of words, or a string of them.
        order: a phone is predicted from the `order - 1` before it.
    """
    _require_lexicon(lexicon)
    if not isinstance(order, Integral) or order < 1:
        raise ValueError(f"order: expected a whole number, 1 or more, got {order!r}")
    counts: defaultdict[tuple[int, ...], defaultdict[int, float]] = defaultdict(lambda: defaultdict(float))

    def after(history: tuple[int, ...], phone: int) -> tuple[int, ...]:
        return (*history, phone)[max(len(history) + 2 - order, 0) :]

    chance = lexicon._silence_probability
    pause: list[tuple[tuple[int, ...], float]]
    pause = [((), 1 - chance), (lexicon.silence_phones, chance)] if chance else [((), 1.0)]
    for words in _sentences(lexicon, transcripts):
        choices = [pause]
        for variants in map(lexicon._pronunciations.__getitem__, words):
            choices += [[(phones, 1 / len(variants)) for phones in variants], pause]
        choices.append([((_END,), 1.0)])
        histories: dict[tuple[int, ...], float] = {(): 1.0}
        for choice in choices:
            before, histories = histories, defaultdict(float)
            for first, weight in before.items():
                for phones, share in choice:
                    history = first
                    for phone in phones:
                        counts[history][phone] += weight * share
                        history = after(history, phone)
                    histories[history] += weight * share

    def ngram(history: tuple[int, ...]) -> Step:
        scores = _log_shares(counts[history])
        final = scores.pop(_END, -math.inf)
        return final, [Arc(phone, after(history, phone), score) for phone, score in scores.items()]

    return as_graph(_timed(ngram), {((), 0): 0.0})


def decoding_graph(lexicon: Lexicon, transcripts: Iterable[Transcript]) -> Graph:
    """Any sequence of the transcripts' words, scored by their unigram. It has words and phones.

    Args:
        lexicon: the words' pronunciations.
        transcripts: each a list of words, or a string of them.
    """
    _require_lexicon(lexicon)
    counts = Counter(word for words in _sentences(lexicon, transcripts) for word in (*words, _END))
    scores = _log_shares(counts)
    unigram = scores.pop(_END), [Arc(word, 0, score) for word, score in scores.items()]
    return as_graph(_timed(_spoken(lexicon, lambda _: unigram)), {(_between_words(0), 0): 0.0})


def _require_lexicon(lexicon: object) -> None:
    if not isinstance(lexicon, Lexicon):
        raise TypeError(
            f"lexicon: expected a torchext.graph.Lexicon(pronunciations), got {type(lexicon).__name__}"
        )


def _sentences(lexicon: Lexicon, transcripts: Iterable[Transcript]) -> Iterator[list[int]]:
    if isinstance(transcripts, str | Mapping):
        raise TypeError(f"transcripts: expected a list of transcripts, got a {type(transcripts).__name__}")
    index = -1
    for index, transcript in enumerate(transcripts):
        yield lexicon._ids(transcript, f"transcripts[{index}]")
    if index < 0:
        raise ValueError("transcripts: expected at least one, got none")


def _log_shares(counts: Mapping[int, float]) -> dict[int, float]:
    total = sum(counts.values())
    return {key: math.log(count / total) for key, count in sorted(counts.items()) if count}


def _between_words(state: int, paused: bool = False) -> tuple[int, tuple[int, ...], bool]:
    return state, (), paused


def _spoken(lexicon: Lexicon, grammar: Automaton) -> Automaton:
    """From words to phones. A state is the grammar's, a word's remaining phones, and whether silence came."""
    chance = lexicon._silence_probability

    @cache
    def step(state: tuple[int, tuple[int, ...], bool]) -> Step:
        place, left, paused = state
        if left:
            return -math.inf, [Arc(left[0], (place, left[1:], False), 0.0)]
        final, words = grammar(place)
        arcs, go_on = [], 0.0
        if chance and not paused:
            arcs.append(Arc(lexicon.silence_phones[0], _between_words(place, True), math.log(chance)))
            go_on = math.log1p(-chance)
        for word in words:
            variants = lexicon._pronunciations[word.label]
            score = go_on + word.score - math.log(len(variants))
            arcs += [
                Arc(phones[0], (word.target, phones[1:], False), score, word.label) for phones in variants
            ]
        return go_on + final, arcs

    return step


def _timed(phones: Automaton) -> Automaton:
    """From phones to pdfs. A state is the given one and the phone that led there, or 0 at the start."""

    def step(state: tuple[Any, int]) -> Step:
        place, phone = state
        final, arcs = phones(place)
        leave = _TRANSITION if phone else 0.0
        timed = [Arc(2 * arc.label - 2, (arc.target, arc.label), leave + arc.score, arc.word) for arc in arcs]
        if phone:
            timed.append(Arc(2 * phone - 1, state, _TRANSITION))
        return leave + final, timed

    return step
