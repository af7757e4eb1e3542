"""The lattices of the search."""

import math

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.decode.samples import PDFS, build, on, random_graph, random_options, random_scores, wide_graph
from tests.graph import samples as graphs
from tests.reference.decode import search
from torchext import Graph, LatticeBatch, decode, graph, lattice
from torchext.decode import DecodingGraph, _search


def edges_of(item):
    columns = (item.sources, item.targets, item.words, item.graph_scores, item.acoustic_scores)
    return list(zip(*(column.tolist() for column in columns), item.pdfs, strict=True))


def reference_edges(arcs, final, scores, lattice_beam, options):
    """States are in order of frame and graph state. A state's edges are in the order of its arcs."""
    expected = search(arcs, final, scores, **options)
    prior = options.get("log_prior")
    x = (scores - (0 if prior is None else prior)).tolist()
    kept = [
        key for key, slack in expected.slacks.items() if slack <= lattice_beam + 1e-9 and slack < math.inf
    ]
    states = {node: number for number, node in enumerate(sorted({(t, source) for t, _, source in kept}))}
    edges = []
    for t, index, source in kept:
        if index is None:
            edge = (len(states), 0, final[source] if expected.reached_final else 0.0, 0.0, [])
            edges.append((states[t, source], 2, 0, edge))
        else:
            _, target, pdf, score, word = arcs[index]
            frames = (0.0, []) if pdf < 0 else (x[t][pdf], [pdf])
            edges.append(
                (states[t, source], pdf < 0, index, (states[t + (pdf >= 0), target], word, score, *frames))
            )
    return [(source, *rest) for source, _, _, rest in sorted(edges)], expected


def assert_is_reference(device, arcs, final, scores, lengths, lattice_beam, options):
    inputs = scores.to(device), build(arcs, final).to(device), lengths.to(device)
    lattices = decode.make_lattices(*inputs, lattice_beam=lattice_beam, **on(device, options))
    assert lattices.device == inputs[0].device
    totals = []
    for item, length in enumerate(lengths.tolist()):
        edges, expected = reference_edges(arcs, final, scores[item, :length], lattice_beam, options)
        assert edges_of(lattices[item]) == edges
        totals.append(expected.score)
    scales = on(
        device, {name: x for name, x in options.items() if name.endswith(("scale", "penalty", "prior"))}
    )
    assert_near(lattice.best_path(inputs[0], lattices, **scales).score, totals, 1e-12)
    scales.pop("log_prior", None)
    assert_near(lattice.best_path(None, lattices, **scales).score, totals, 1e-12)


@pytest.mark.parametrize("whole", [False, True], ids=["real", "ties"])
@pytest.mark.parametrize("memory", [_search._LATTICE_MEMORY, 0], ids=["roomy", "cramped"])
def test_every_edge_is_the_references(device, whole, memory, monkeypatch):
    monkeypatch.setattr(_search, "_LATTICE_MEMORY", memory)
    for seed in range(36):
        arcs, final = random_graph(seed, [4, 30, 120][seed % 3], whole)
        scores, lengths = random_scores([3, 0, 40 if seed % 5 == 0 else 8, 1], seed, whole)
        lattice_beam = [0.0, 2.0, 5.0, math.inf][seed % 4]
        assert_is_reference(device, arcs, final, scores, lengths, lattice_beam, random_options(seed, whole))


def test_frames_of_thousands_of_states(device):
    arcs, _ = random_graph(1, 5000)
    arcs += [(0, state, state % PDFS, -1.0, 0) for state in range(0, 5000, 2)]
    assert_is_reference(
        device, arcs, dict.fromkeys(range(5000), 0.0), *random_scores([4, 2]), 9.0, {"max_active": 2500}
    )


def test_an_arc_that_was_not_taken_is_kept_between_active_states(device):
    arcs = [
        (0, 1, 0, 0.0, 1),
        (0, 1, 0, -3.0, 2),
        (0, 2, 0, -3.0, 3),
        (1, 3, -1, 0.0, 0),
        (1, 3, -1, -2.0, 4),
    ]
    inputs = torch.zeros(1, 1, 1), build(arcs, {2: 0.0, 3: 0.0}), torch.tensor([1])
    found = decode.make_lattices(*(x.to(device) for x in inputs), beam=1.0, min_active=0, lattice_beam=4.0)
    assert sorted(found[0].words.tolist()) == [0, 0, 1, 2, 4]


def test_a_long_chain_of_frameless_arcs(device):
    count = 1500
    arcs = [(state, state + 1, -1, 0.0, 1) for state in range(count)] + [(count, 0, 0, 0.0, 0)]
    inputs = torch.zeros(1, 1, 1), build(arcs, {count: 0.0}), torch.tensor([1])
    found = decode.make_lattices(*(x.to(device) for x in inputs))
    assert found.num_edges == 2 * count + 2
    assert lattice.best_path(None, found).word_lengths.tolist() == [2 * count]


def test_a_state_far_below_the_lattice_enters_it_by_frameless_arcs_that_gain(device):
    """The backward pass first leaves such states out."""
    arcs = [(0, 0, 0, 0.0, 1), (0, 1, 1, -30.0, 2), (30, 0, -1, 1.0, 0)]
    arcs += [(state, state + 1, -1, 1.0, 0) for state in range(1, 30)]
    scores, lengths = random_scores([5, 2])
    assert_is_reference(device, arcs, {0: 0.0}, scores, lengths, 3.0, {"beam": 50.0})


@pytest.mark.parametrize("offset", [0, 1e4, -1e6])
def test_rounding_never_cuts_the_best_path(device, offset):
    shared = wide_graph(500, 4).to(device)
    scores, lengths = (
        torch.randn(2, 300, PDFS, device=device) * 7 + offset,
        torch.tensor([300, 111], device=device),
    )
    best = decode.best_path(scores.double(), shared, lengths, acoustic_scale=0.3)
    found = decode.make_lattices(scores, shared, lengths, acoustic_scale=0.3, lattice_beam=0.0)
    assert_near(lattice.best_path(None, found, acoustic_scale=0.3).score, best.score, 1e-12)


@pytest.mark.parametrize("seed", range(4))
def test_without_pruning_it_is_the_exact_lattice(device, seed):
    arcs, final = random_graph(seed, 20, frameless=0)
    sources, targets, pdfs, weights, words = map(list, zip(*arcs, strict=True))
    exact = Graph.from_arcs(sources, targets, pdfs, weights, final=final, words=words).to(device)
    scores, lengths = (x.to(device) for x in random_scores([12, 5], seed))
    expected = graph.make_lattices(scores, exact, lengths, beam=4.0)
    options = {"beam": math.inf, "max_active": None, "allow_partial": False, "lattice_beam": 4.0}
    found = decode.make_lattices(scores, DecodingGraph.from_graph(exact), lengths, **options)
    for function in (lattice.log_partition, lattice.posteriors):
        assert_near(function(scores, found), function(scores, expected), 1e-12)


def test_the_losses_take_it_and_give_the_whole_graphs_gradient(device):
    exact = graphs.build(graphs.random_spec(3, 9)).to(device)
    scores = torch.randn(2, 8, PDFS, dtype=torch.float64, device=device, requires_grad=True)
    lengths, targets = torch.tensor([8, 5], device=device), torch.randint(PDFS, (2, 8), device=device)
    targets[1, 5:] = -100
    options = {"beam": math.inf, "lattice_beam": math.inf}
    found = decode.make_lattices(scores, DecodingGraph.from_graph(exact), lengths, **options)
    assert isinstance(found, LatticeBatch) and not any(x.requires_grad for x in found.tensors())
    assert {phone for phones in found[0].phones for phone in phones} == set(exact._arrays.phones.tolist())
    losses = lattice.smbr_loss(scores, found, targets), graph.smbr_loss(scores, exact, targets, lengths)
    assert_near(*losses, 1e-9)
    assert_near(*(torch.autograd.grad(loss, scores)[0] for loss in losses), 1e-6)


@pytest.mark.parametrize("flat", [False, True], ids=["random", "flat"])
def test_any_batch_memory_and_device_give_the_same_bits(device, flat, monkeypatch):
    shared, options = wide_graph(20_000, 5, flat=flat), {"max_active": 1500, "lattice_beam": 2.0}
    scores, lengths = torch.randn(4, 25, PDFS) * (0 if flat else 0.5), torch.tensor([25, 7, 0, 24])
    expected = decode.make_lattices(scores, shared, lengths, **options)
    assert expected.num_edges > 1000
    scores, shared, lengths = scores.to(device), shared.to(device), lengths.to(device)
    for memory in (_search._LATTICE_MEMORY, 1 << 19):
        monkeypatch.setattr(_search, "_LATTICE_MEMORY", memory)
        found = decode.make_lattices(scores, shared, lengths, **options)
        assert [edges_of(item) for item in found] == [edges_of(item) for item in expected]
    assert edges_of(decode.make_lattices(scores[1:2, :7], shared, lengths[1:2], **options)[0]) == edges_of(
        expected[1]
    )


def test_no_path_gives_an_empty_lattice(device):
    shared = build([(0, 1, 0, 0.0, 0)], {1: 0.0}).to(device)
    scores, lengths = torch.zeros(3, 2, 1, device=device), torch.tensor([2, 1, 0], device=device)
    found = decode.make_lattices(scores, shared, lengths, allow_partial=False)
    assert [item.num_edges for item in found] == [0, 2, 0]
    assert_same_bits(lattice.log_partition(scores, found).cpu(), torch.tensor([-math.inf, 0, -math.inf]))
    assert decode.make_lattices(scores[:1], shared, lengths[:1]).num_edges == 0


def test_nan_is_refused(device):
    scores = torch.zeros(2, 3, 1, device=device)
    scores[1, 1] = math.nan
    with pytest.raises(ValueError, match=r"scores: .* NaN .* item 1"):
        decode.make_lattices(
            scores, build([(0, 0, 0, 0.0, 0)], {0: 0.0}).to(device), torch.tensor([3, 3], device=device)
        )


def test_a_lattice_beyond_the_limit_is_refused_before_it_is_stored(device, monkeypatch):
    monkeypatch.setattr(_search, "_LATTICE_MEMORY", 1 << 24)
    count, frames = 1 << 14, (1 << 12) + 1
    zeros = torch.zeros(count, dtype=torch.long)
    shared = DecodingGraph.from_arcs(zeros, zeros, zeros, final={0: 0.0}).to(device)
    with pytest.raises(ValueError, match=r"lattice_beam: .* 2\^26 edges.* item 0"):
        decode.make_lattices(
            torch.zeros(1, frames, 1, device=device), shared, torch.tensor([frames], device=device)
        )
