"""What is particular to graphs with a schedule. test_rescaled.py and test_viterbi.py cover them too."""

import random

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.graph.samples import PDFS, build, random_spec
from tests.graph.test_rescaled import was_rescaled
from torchext import Graph, GraphBatch, graph
from torchext.structures import _graph_tables


def with_twins(seed, states, extra, pdfs):
    """Each state has a twin with the same arcs but other words. A few twins differ in their final score."""
    rng = random.Random(seed)
    spec = random_spec(seed, states, extra)
    count = spec.states
    arcs = [(r, s + count * rng.randrange(2), rng.randrange(pdfs), *rest) for r, s, _, *rest in spec.arcs]
    arcs += [(r + count, s, pdf, score, [r + 1], phone) for r, s, pdf, score, _, phone in arcs]
    final = {s + count * k: -1.0 - (k if s % 5 == 0 else 0) for s in range(0, count, 2) for k in (0, 1)}
    return spec._replace(states=2 * count, arcs=arcs, initial={0: -0.5, count: -1.0, 3: -2.0}, final=final)


@pytest.mark.parametrize(
    ("states", "extra", "pdfs", "items"), [(30, 2100, 1, 3), (600, 2000, 900, 2), (900, 30_000, 3, 71)]
)
def test_states_of_one_future(device, states, extra, pdfs, items):
    """On a GPU the last has more arcs than shared memory holds, and two items for each block."""
    items = items if device.type == "cuda" else min(items, 3)
    item = build(with_twins(states, states, extra, pdfs))
    shared, each = item.to(device), GraphBatch.from_graphs([item] * items).to(device)
    scores = 3 * torch.randn(items, 9, pdfs, device=device)
    lengths = torch.tensor([(9 + 3 * n) % 10 for n in range(items)], device=device)
    for leak in (0.0, 0.01):
        assert all(was_rescaled(scores, shared, lengths, leaky_hmm=leak))
        for function in (graph.log_partition, graph.posteriors):
            expected = function(scores.double(), each, lengths, leaky_hmm=leak)
            assert_near(function(scores, shared, lengths, leaky_hmm=leak), expected, 1e-6)
    # Whole scores make ties, which both must break alike.
    whole = item._arrays._replace(scores=item._arrays.scores.round())
    tables = [[x.to(device) for x in _graph_tables.graph_tables([whole] * n)] for n in (1, items)]
    assert_same_bits(*(tuple(graph.best_path(scores.round(), x, lengths)) for x in tables))


def test_items_that_are_left_take_turns(device, monkeypatch):
    """Rows for all would take 2 GB, since the batch is padded so far."""
    monkeypatch.setattr(_graph_tables, "LEAST_ARCS", 1)
    ends = {0: 0.0, 1: 0.0}
    item = Graph.from_arcs([0, 1, 3999], [0, 1, 3999], [0, 1, 0], initial=ends, final=ends)
    scores = torch.randn(8, 4000, PDFS)
    scores[1:, :4, 1] += torch.tensor([-900, 900, 900, -900])
    scores[1:, 0, 0] += 900
    scores, lengths = scores.to(device), torch.tensor([5, 4, 5, 6, 4, 5, 6, 7], device=device)
    assert was_rescaled(scores, item.to(device), lengths) == [True] + [False] * 7
    for function in (graph.log_partition, graph.posteriors):
        expected = function(scores[:, :7].double(), item.to(device), lengths)
        actual = function(scores, item.to(device), lengths)
        assert_near(actual if actual.dim() == 1 else actual[:, :7], expected, 1e-5)
