"""Lattices whose words are worth comparing, and the results of the functions as lists."""

import random

import torch

from tests.lattice.samples import random_edges, random_frame_edges
from tests.reference.lattice import Edge


def reworded(edges, seed, vocabulary=3, wordless=0.4):
    """With so few words that many paths have the same ones."""
    rng = random.Random(seed)
    return [e._replace(word=0 if rng.random() < wordless else rng.randint(1, vocabulary)) for e in edges]


def small_lattices(seed):
    """Few enough paths to list them all."""
    return [
        reworded(random_edges(10 * seed, 12), seed),
        reworded(random_edges(10 * seed + 1, 3, states=3, extra=21), seed, vocabulary=9),
        reworded(random_frame_edges(10 * seed + 2, 2, width=2, extra=1)[0], seed, vocabulary=2),
        reworded(random_edges(10 * seed + 3, 20, states=12, extra=6), seed, wordless=0.7),
    ]


def large_lattices(seed):
    """States with more edges than a warp has lanes, levels wider than a block, and rows of several warps."""
    return [
        reworded(random_edges(10 * seed, 30, states=12, extra=900), seed, vocabulary=6),
        reworded(random_frame_edges(10 * seed + 1, 100)[0], seed, vocabulary=5, wordless=0.6),
        reworded(random_frame_edges(10 * seed + 2, 4, width=60, extra=400)[0], seed, wordless=0.8),
    ]


def sausage(slots):
    """A lattice from a list of {word: probability}, each of which takes a frame."""
    return [
        Edge(t, t + 1, [0], [1], graph=torch.tensor(probability, dtype=torch.float64).log().item(), word=word)
        for t, slot in enumerate(slots)
        for word, probability in slot.items()
    ]


def edges_of(item):
    """A Lattice, as the references take it."""
    columns = item.sources, item.targets, item.graph_scores, item.acoustic_scores, item.words
    return [
        Edge(source, target, pdfs, pdfs, *rest)
        for pdfs, source, target, *rest in zip(item.pdfs, *(x.tolist() for x in columns), strict=True)
    ]


def rows(values, lengths):
    """Without the padding, which must be 0."""
    values, lengths = values.tolist(), lengths.tolist()
    assert not any(x for row, n in zip(values, lengths, strict=True) for x in row[n:])
    return [row[:n] for row, n in zip(values, lengths, strict=True)]


def hypotheses(best, item):
    """[(words, score)], without the padding."""
    found = list(
        zip(
            map(tuple, rows(best.words[item], best.word_lengths[item])),
            best.score[item].tolist(),
            strict=True,
        )
    )
    count = sum(score > -torch.inf for _, score in found)
    assert found[count:] == [((), -torch.inf)] * (len(found) - count)
    return found[:count]


def padded(references, device):
    width = max(map(len, references), default=0)
    ids = torch.tensor([[*row, *[-1] * (width - len(row))] for row in references], dtype=torch.long)
    return ids.to(device), torch.tensor(list(map(len, references)), device=device)
