"""Best paths and lattices over one large shared graph, beside those over a copy of it for each item."""

import functools
import math
import random

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.graph.samples import PDFS, build, mixed_spec
from tests.graph.test_make_lattices import kept_by_hand
from torchext import GraphBatch, graph
from torchext.structures import _graph_tables


@pytest.fixture(autouse=True, params=["tiled", "resident"])
def either_sweep(monkeypatch, request):
    if request.param == "tiled":
        monkeypatch.setattr(_graph_tables, "MOST_SCHEDULED_ARCS", 0)


@functools.cache
def large_spec(whole_scores=False):
    """Of over 4,096 arcs, where the sweeps of csrc/graph/viterbi and resident take over."""
    spec = mixed_spec(0, 350)
    assert len(spec.arcs) > 4096
    if not whole_scores:
        return spec
    return spec._replace(
        arcs=[(*arc[:3], round(arc[3]), *arc[4:]) for arc in spec.arcs], initial={0: 0, 2: 0}
    )


def both_ways(spec, items, device):
    item = build(spec)
    return item.to(device), GraphBatch.from_graphs([item] * items).to(device)


def contents(item):
    return item.sources, item.targets, item.words, item.graph_scores, item.acoustic_scores


@pytest.mark.parametrize("items", [2, 3, 7, 37])
@pytest.mark.parametrize("ties", [False, True])
def test_the_same_bits_as_the_general_sweep(device, items, ties):
    lengths = [9, 0, 1, *(random.Random(item).randint(2, 7) for item in range(items))][:items]
    scores = 3 * torch.randn(items, 10, PDFS + 2)
    scores[0, 3, 4] = -math.inf
    scores[:, :, 2] = math.nan  # which no arc has
    for item, length in enumerate(lengths):
        scores[item, length:] = math.nan
    options = {} if ties else {"acoustic_scale": 0.7, "log_prior": torch.randn(PDFS + 2, device=device)}
    scores, lengths = (scores.round() if ties else scores).to(device), torch.tensor(lengths, device=device)
    paths, lattices = [], []
    for graphs in both_ways(large_spec(ties), items, device):
        paths.append(tuple(graph.best_path(scores, graphs, lengths, **options)))
        made = graph.make_lattice_list(scores, graphs, lengths, beam=2.5, **options)
        lattices.append(list(map(contents, made)))
    assert paths[0][0].isfinite().all()
    assert_same_bits(*paths)
    assert_same_bits(*lattices)


def test_one_item_against_a_plain_search(device):
    spec, scores = large_spec(), 3 * torch.randn(1, 5, PDFS + 1, dtype=torch.float64)
    arguments = scores.to(device), build(spec).to(device), torch.tensor([5], device=device)
    (item,) = graph.make_lattice_list(*arguments, beam=2.0)
    fields = item.graph_scores.tolist(), item.pdfs, item.phones, item.words.tolist()
    edges = zip(*fields, item.acoustic_scores.tolist(), strict=True)
    assert sorted(edges) == kept_by_hand(scores[0].tolist(), spec, 2.0)
    best = kept_by_hand(scores[0].tolist(), spec, 0)
    path = graph.best_path(*arguments)
    assert_near(path.score[0], sum(edge[0] + edge[4] for edge in best), 1e-12)
    assert sorted(path.pdfs[0].tolist()) == sorted(pdf for edge in best for pdf in edge[1])


def test_bad_items_do_not_touch_their_neighbours(device, monkeypatch):
    spec = large_spec()
    spec = spec._replace(arcs=[*spec.arcs, (spec.states - 1, 0, 2, 0.0, [], 1)])  # which no path reaches
    scores = torch.randn(1, 4, PDFS + 1, device=device).repeat(5, 1, 1)
    scores[1, :, 2] = scores[2, 1, 1] = math.nan
    scores[3, 2] = -math.inf
    scores[4, 1, 1] = math.inf
    lengths = torch.full((5,), 4, device=device)
    shared, each = both_ways(spec, 5, device)
    path = graph.best_path(scores, shared, lengths)
    assert_same_bits(
        path.score, torch.tensor([*[path.score[0]] * 2, math.nan, -math.inf, math.nan]).to(device)
    )
    assert_same_bits(tuple(path), tuple(graph.best_path(scores, each, lengths)))
    with pytest.raises(ValueError, match=r"expected a finite best path.*item 2"):
        graph.make_lattices(scores, shared, lengths)
    assert graph.best_path(scores[:, :0], shared, 0 * lengths).score.isfinite().all()

    monkeypatch.setenv("TORCHEXT_CHECK", "1")
    with pytest.raises(ValueError, match="expected 0 to 4 frames, got 5"):
        graph.best_path(scores, shared, lengths + 1)
