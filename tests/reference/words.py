"""Words from a lattice, by plain recursions in float64. It shares nothing with the product.

A lattice is a list of tests.reference.lattice's Edge, and `w` holds each edge's whole score.
"""

import collections
import math

import numpy as np
import torch

from tests.reference.lattice import by_source, end_state, paths

TIE = 1e-9
#: Far below every test's tolerance. Following less probability than this takes minutes.
NOTHING = 1e-16


def words_of(edges, path):
    return tuple(edges[index].word for index in path if edges[index].word)


def distance(a, b):
    row = list(range(len(b) + 1))
    for x in a:
        last, row[0] = row[0], row[0] + 1
        for j, y in enumerate(b, 1):
            last, row[j] = row[j], min(row[j] + 1, row[j - 1] + 1, last + (x != y))
    return row[-1]


def all_sequences(w, edges):
    """Each word sequence's paths' scores, by listing every path. They are differentiable in `w`."""
    found = collections.defaultdict(list)
    for path in paths(edges):
        if (score := w[path].sum()) > -math.inf:
            found[words_of(edges, path)].append(score)
    return {words: torch.stack(scores) for words, scores in found.items()}


def n_best(w, edges, n):
    """[(words, score)], best first, for lattices with too many paths to list."""
    w, reached, pruned = w.tolist(), collections.defaultdict(dict, {0: {(): 0.0}}), {}

    def best(state):
        if state not in pruned:
            pruned[state] = sorted(reached[state].items(), key=lambda pair: -pair[1])[:n]
        return pruned[state]

    for index in by_source(edges):
        edge = edges[index]
        known = reached[edge.target]
        for words, score in best(edge.source):
            longer = (*words, edge.word) if edge.word else words
            if score + w[index] > known.get(longer, -math.inf):
                known[longer] = score + w[index]
    return best(end_state(edges))


def path_sum(w, edges, words):
    """The log of the sum over the paths that have just these words."""
    w, sums = w.tolist(), collections.defaultdict(dict, {0: {0: 0.0}})
    for index in by_source(edges):
        edge = edges[index]
        known = sums[edge.target]
        for done, score in sums[edge.source].items():
            if edge.word == 0 or (done < len(words) and words[done] == edge.word):
                place = done + (edge.word != 0)
                known[place] = np.logaddexp(known.get(place, -math.inf), score + w[index])
    return sums[end_state(edges)].get(len(words), -math.inf)


def oracle(edges, reference):
    reference, steps = np.array(reference, dtype=np.int64), np.arange(len(reference) + 1)
    rows = {0: steps}
    for edge in (edges[index] for index in by_source(edges)):
        if (row := rows.get(edge.source)) is None:
            continue
        if edge.word:
            taken = np.concatenate(
                [row[:1] + 1, np.minimum(row[1:] + 1, row[:-1] + (reference != edge.word))]
            )
            row = np.minimum.accumulate(taken - steps) + steps
        rows[edge.target] = np.minimum(rows.get(edge.target, row), row)
    return int(rows.get(end_state(edges), steps)[-1])


def slot_statistics(w, edges, words):
    """Xu et al.: the expected errors, and for each slot {word: [posterior, that times frame]}."""
    slots = np.zeros(2 * len(words) + 2, dtype=np.int64)  # from 1
    slots[2::2] = words
    skipped = np.cumsum(slots != 0).astype(float)
    w, alpha, frames, used = w.tolist(), {0: 0.0}, {0: 0}, []
    for index in by_source(edges):
        edge = edges[index]
        if edge.source in alpha and w[index] > -math.inf:
            used.append(index)
            alpha[edge.target] = np.logaddexp(
                alpha.get(edge.target, -math.inf), alpha[edge.source] + w[index]
            )
            frames[edge.target] = frames[edge.source] + len(edge.pdfs)

    def share(index):
        return math.exp(alpha[edges[index].source] + w[index] - alpha[edges[index].target])

    def choices(edge):
        row = costs[edge.source]
        filling = np.concatenate([[math.inf], row[:-1] + (slots[1:] != edge.word)])
        slotless = row + (1 + 1e-5) * (edge.word != 0)
        return filling, slotless, np.minimum.accumulate(np.minimum(filling, slotless) - skipped) + skipped

    # Rounding in a large alpha must not make the shares of a state sum to other than 1.
    totals = collections.Counter()
    for index in used:
        totals[edges[index].target] += share(index)
    shares = {index: share(index) / totals[edges[index].target] for index in used}
    costs = collections.defaultdict(float, {0: skipped})
    for index in used:
        costs[edges[index].target] += shares[index] * choices(edges[index])[2]

    end, last = end_state(edges), len(slots) - 1
    flows = collections.defaultdict(collections.Counter, {end: collections.Counter({last: 1.0})})
    statistics = [collections.defaultdict(lambda: np.zeros(2)) for _ in slots]
    for index in reversed(used):
        edge = edges[index]
        filling, slotless, least = (row.tolist() for row in choices(edge))
        for q, flow in flows[edge.target].items():
            flow *= shares[index]
            if flow < NOTHING:
                continue
            while min(filling[q], slotless[q]) > least[q] + TIE:
                statistics[q][0] += flow, 0
                q -= 1
            if filling[q] <= least[q] + TIE:
                statistics[q][edge.word] += flow, flow * frames[edge.source]
                q -= 1
            flows[edge.source][q] += flow
    for q, flow in flows[0].items():
        for slot in statistics[1 : q + 1]:
            slot[0] += flow, 0
    return float(costs[end][last]), statistics[1:]


def mbr(w, edges, words):
    """Starting from `words`: the words, their confidences, their mean frames, and the expected errors."""
    while True:
        errors, statistics = slot_statistics(w, edges, words)
        chosen = [max(slot, key=lambda word: slot[word][0]) for slot in statistics]
        if chosen == [0, *(entry for word in words for entry in (word, 0))]:
            rated = [slot[word] for slot, word in zip(statistics[1::2], words, strict=True)]
            return list(words), [p for p, _ in rated], [frames / p for p, frames in rated], errors
        words = [word for word in chosen if word]
