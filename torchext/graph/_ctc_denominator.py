"""The denominator that lets a CTC model train with lattice-free MMI."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from torchext._ops.arguments import integer
from torchext.structures import Graph
from torchext.structures._arrays import Integers, id_array

_END = -1
_MOST_ARCS = 1 << 27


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


def ctc_denominator(
    transcripts: Iterable[Integers], num_tokens: int, *, blank: int = 0, order: int = 2
) -> Graph:
    """A graph of CTC's frames, scored by an n-gram of the transcripts' tokens, without smoothing.

    Args:
        transcripts: each a list or a tensor of token ids, without blanks or padding.
        num_tokens: V, the model's classes, the blank included.
        blank: the blank's class.
        order: a token is predicted from the `order - 1` before it.
    """
    if not 0 <= integer(blank, "blank") < integer(num_tokens, "num_tokens"):
        raise ValueError(f"blank: expected a class from 0 to {num_tokens - 1}, got {blank}")
    if integer(order, "order") < 1:
        raise ValueError(f"order: expected a whole number, 1 or more, got {order}")
    counts = _ngrams(transcripts, num_tokens, blank, order)

    # A state is a history and the last frame's class. Those of the blank come first, and the start leads.
    ngrams = sorted(counts, key=lambda ngram: (ngram[:-1], ngram[-1]))
    histories = {history: at for at, history in enumerate(dict.fromkeys(ngram[:-1] for ngram in ngrams))}
    states = {(history, blank): history for history in histories.values()}
    rows = []
    for ngram in ngrams:
        token, after = ngram[-1], ngram[max(len(ngram) + 1 - order, 0) :]
        target = _END if token == _END else states.setdefault((histories[after], token), len(states))
        rows.append((histories[ngram[:-1]], token, target, counts[ngram]))
    owners, tokens, targets, seen = np.array(rows).T
    scores = np.log(seen / np.bincount(owners, seen)[owners])
    history, last = np.array(list(states)).T

    # Each state has its history's n-grams. The same class again is no new token: that needs a blank first.
    sizes = np.bincount(owners)
    if (arcs := sizes[history].sum() + 2 * len(states)) > _MOST_ARCS:
        raise ValueError(
            f"order: expected one that needs at most {_MOST_ARCS} arcs, got one that needs {arcs}"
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
