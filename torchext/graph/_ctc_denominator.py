"""The denominator that lets a CTC model train with lattice-free MMI."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from torchext._ops.arguments import integer, number
from torchext.structures import Graph
from torchext.structures._arrays import Integers, id_array

_END = -1
_MOST_ORDER = 16
_MOST_ARCS = 1 << 25
# Smoothing lists every n-gram. It is the default up to the first number, and refused above the second.
_FEW_NGRAMS, _MOST_NGRAMS = 1 << 18, 1 << 22
_SMOOTHING = 1e-3


def _ngrams(
    transcripts: Iterable[Integers], num_tokens: int, blank: int, order: int
) -> Counter[tuple[int, ...]]:
    """Each token, and each end, after the `order - 1` before it, or as many as its transcript has."""
    if isinstance(transcripts, str | Mapping):
        raise TypeError(f"transcripts: expected lists of token ids, got a {type(transcripts).__name__}")
    counts: Counter[tuple[int, ...]] = Counter()
    for index, transcript in enumerate(transcripts):
        tokens = id_array(transcript, f"transcripts[{index}]")
        for token in tokens[(tokens == blank) | (tokens >= num_tokens)][:1]:
            raise ValueError(
                f"transcripts[{index}]: expected tokens below {num_tokens} that are not the blank, "
                f"got {token}"
            )
        ended = (*tokens.tolist(), _END)
        counts.update(ended[max(stop - order, 0) : stop] for stop in range(1, len(ended) + 1))
    if not counts:
        raise ValueError("transcripts: expected at least one, got none")
    return counts


def _added_counts(
    smoothing: float | None, num_tokens: int, blank: int, order: int
) -> dict[tuple[int, ...], float]:
    """What smoothing adds to each n-gram's count."""
    # A unigram's graph is as large as a bigram's, since a state must know its last class.
    size = num_tokens ** max(order, 2)
    if smoothing is None:
        smoothing = _SMOOTHING if size <= _FEW_NGRAMS else 0.0
    if not 0 <= number(smoothing, "smoothing") < math.inf:
        raise ValueError(f"smoothing: expected a finite count of 0 or more, got {smoothing}")
    if smoothing == 0:
        return {}
    if size > _MOST_NGRAMS:
        raise ValueError(
            f"smoothing: expected 0, as {num_tokens} tokens at order {order} have more than 2^22 n-grams, "
            f"got {smoothing}"
        )
    tokens = [token for token in range(num_tokens) if token != blank]
    ngrams = (itertools.product(*[tokens] * known, [*tokens, _END]) for known in range(order))
    return dict.fromkeys(itertools.chain(*ngrams), float(smoothing))


def ctc_denominator(
    transcripts: Iterable[Integers],
    num_tokens: int,
    *,
    blank: int = 0,
    order: int = 2,
    smoothing: float | None = None,
) -> Graph:
    """A graph of CTC's frames, scored by an n-gram of the transcripts' tokens.

    Args:
        transcripts: each a list or a tensor of token ids, without blanks or padding.
        num_tokens: V, the model's classes, the blank included.
        blank: the blank's class.
        order: a token is predicted from the `order - 1` before it.
        smoothing: added to the count of every possible n-gram, so that any transcript has a path. With 0 the
            graph has only those that occur. None is 0.001 if there are at most 2^18, as for a bigram of 512
            tokens, and otherwise 0.
    """
    num_tokens, blank, order = (
        integer(num_tokens, "num_tokens"),
        integer(blank, "blank"),
        integer(order, "order"),
    )
    if not 0 <= blank < num_tokens:
        raise ValueError(f"blank: expected a class from 0 to {num_tokens - 1}, got {blank}")
    if not 1 <= order <= _MOST_ORDER:
        raise ValueError(f"order: expected 1 to {_MOST_ORDER}, got {order}")
    counts = _added_counts(smoothing, num_tokens, blank, order)
    for ngram, count in _ngrams(transcripts, num_tokens, blank, order).items():
        counts[ngram] = counts.get(ngram, 0) + count

    # A state is a history and the last frame's class. Those of the blank come first, and the start leads.
    ngrams = sorted(counts, key=lambda ngram: (ngram[:-1], ngram[-1]))
    histories = {history: at for at, history in enumerate(dict.fromkeys(ngram[:-1] for ngram in ngrams))}
    states = {(history, blank): history for history in histories.values()}
    rows = []
    for ngram in ngrams:
        token, after = ngram[-1], ngram[max(len(ngram) + 1 - order, 0) :]
        target = _END if token == _END else states.setdefault((histories[after], token), len(states))
        rows.append((histories[ngram[:-1]], token, target))
    owners, tokens, targets = np.array(rows).T
    seen = np.array([counts[ngram] for ngram in ngrams])
    scores = np.log(seen / np.bincount(owners, seen)[owners])
    history, last = np.array(list(states)).T

    # Each state has its history's n-grams. The same class again is no new token: that needs a blank first.
    sizes = np.bincount(owners)
    if (arcs := sizes[history].sum() + 2 * len(states)) > _MOST_ARCS:
        raise ValueError(
            f"transcripts: expected n-grams that need at most 2^25 arcs, got {arcs} at order {order}"
        )
    sources = np.arange(len(states)).repeat(sizes[history])
    chosen = np.arange(len(sources)) + (sizes.cumsum()[history] - sizes[history].cumsum())[sources]
    ends = tokens[chosen] == _END
    final = dict(zip(sources[ends].tolist(), scores[chosen[ends]].tolist(), strict=True))
    new = ~ends & (tokens[chosen] != last[sources])
    every, spoken = np.arange(len(states)), np.flatnonzero(last != blank)
    columns = (
        np.concatenate([sources[new], every, spoken]),
        np.concatenate([targets[chosen[new]], history, spoken]),
        np.concatenate([tokens[chosen[new]], np.full(len(states), blank), last[spoken]]),
        np.pad(scores[chosen[new]], (0, len(states) + len(spoken))),
    )
    # ctc_graphs finds an arc by its source and pdf.
    in_order = np.lexsort((columns[2], columns[0]))
    return Graph.from_arcs(*(column[in_order] for column in columns), final=final)
