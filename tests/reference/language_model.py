"""N-grams and CTC's readings, by listing every case. A model maps a tuple of words to (score, backoff)."""

import itertools
import math
from collections import defaultdict


def order_of(model):
    return max(map(len, model))


def backoff(model, history):
    return model[history][1] if history in model and len(history) < order_of(model) else 0.0


def conditional(model, history, word):
    if (*history, word) in model:
        return model[(*history, word)][0]
    return backoff(model, history) + conditional(model, history[1:], word)


def sentence_score(model, words):
    words = ("<s>", *words, "</s>")
    return sum(conditional(model, words[:at], words[at]) for at in range(1, len(words)))


def with_histories(model):
    missing = {ngram[:size] for ngram in model for size in range(1, len(ngram))} - model.keys()
    return model | {ngram: (conditional(model, ngram[:-1], ngram[-1]), 0.0) for ngram in missing}


def routes(model, words, history=("<s>",)):
    """The score of each way through a model that has its histories, where backing off is always open.

    A number among the words is the score of one that leaves and re-enters the empty history.
    """
    while history and (history not in model or len(history) == order_of(model)):
        history = history[1:]
    word = words[0] if words else "</s>"
    if not isinstance(word, str) and not history:
        yield from (word + rest for rest in routes(model, words[1:], ()))
    elif (ngram := (*history, word)) in model:
        yield from (model[ngram][0] + rest for rest in (routes(model, words[1:], ngram) if words else [0.0]))
    if history:
        yield from (backoff(model, history) + rest for rest in routes(model, words, history[1:]))


def spans(frames, blank):
    """(token, start, end) of each token that CTC leaves."""
    found, start = [], 0
    for token, run in itertools.groupby(frames):
        end = start + len(list(run))
        found += [(token, start, end)] * (token != blank)
        start = end
    return found


def partitions(tokens, meanings):
    """Each way to cut tokens into words, as a list of (meaning, number of tokens)."""
    if not tokens:
        yield []
    for size in range(1, len(tokens) + 1):
        for meaning in meanings(tuple(tokens[:size])):
            yield from ([(meaning, size), *rest] for rest in partitions(tokens[size:], meanings))


def readings(log_probs, blank, delimiter, meanings, score_words):
    """For each text, its paths: (score, [(start, end), ...], meanings). A meaning's first entry is its text.

    `score_words` gives a score for each route of a list of meanings.
    """
    found, known = defaultdict(list), {}
    for frames in itertools.product(range(len(log_probs[0])), repeat=len(log_probs)):
        heard = sum(row[token] for row, token in zip(log_probs, frames, strict=True))
        timed = spans(frames, blank)
        tokens = tuple(token for token, _, _ in timed)
        if tokens not in known:
            if delimiter is None:
                cuts = list(partitions(tokens, meanings))
            else:
                words = [tuple(x) for spare, x in itertools.groupby(tokens, delimiter.__eq__) if not spare]
                cuts = list(itertools.product(*([(x, len(word)) for x in meanings(word)] for word in words)))
            known[tokens] = [(cut, score_words([meaning for meaning, _ in cut])) for cut in cuts]
        timed = [span for span in timed if span[0] != delimiter]
        for cut, scores in known[tokens]:
            bounds = itertools.pairwise(itertools.accumulate((size for _, size in cut), initial=0))
            times = [(timed[begin][1], timed[end - 1][2]) for begin, end in bounds]
            meant = [meaning for meaning, _ in cut]
            for score in scores:
                if heard + score > -math.inf:
                    found[" ".join(x[0] for x in meant)].append((heard + score, times, meant))
    return found
