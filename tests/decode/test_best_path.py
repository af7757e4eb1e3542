"""The rules of the search, seen through its best paths."""

import math

import pytest
import torch

from tests.checks import assert_same_bits
from tests.decode.samples import (
    PDFS,
    build,
    on,
    random_graph,
    random_options,
    random_scores,
    wide_graph,
    words_of,
)
from tests.graph import samples as graphs
from tests.reference.decode import search
from torchext import decode, graph
from torchext.decode import DecodingGraph, _search


def decoded(device, arcs, final, rows, **options):
    scores = torch.tensor([rows], dtype=torch.float64, device=device)
    lengths = torch.tensor([len(rows)], device=device)
    return decode.best_path(scores, build(arcs, final).to(device), lengths, **options)


def assert_is_reference(device, arcs, final, scores, lengths, options):
    best = decode.best_path(
        scores.to(device), build(arcs, final).to(device), lengths.to(device), **on(device, options)
    )
    for item, length in enumerate(lengths.tolist()):
        expected = search(arcs, final, scores[item, :length], **options)
        pdfs = [arcs[index][2] for _, index in expected.path if arcs[index][2] >= 0]
        words = [(arcs[index][4], t) for t, index in expected.path if arcs[index][4]]
        assert best.score[item].item() == expected.score
        assert best.reached_final[item].item() == expected.reached_final
        assert best.pdfs[item].tolist() == pdfs + [-100] * (scores.shape[1] - len(pdfs))
        assert best.word_lengths[item].item() == len(words)
        found = list(zip(best.words[item].tolist(), best.word_frames[item].tolist(), strict=True))
        assert found == words + [(0, 0)] * (len(found) - len(words))


@pytest.mark.parametrize("whole", [False, True], ids=["real", "ties"])
@pytest.mark.parametrize("memory", [_search._PATH_MEMORY, 0], ids=["roomy", "cramped"])
def test_the_bits_and_the_path_are_the_references(device, whole, memory, monkeypatch):
    """With no memory every buffer starts too small, and long items need checkpoints."""
    monkeypatch.setattr(_search, "_PATH_MEMORY", memory)
    for seed in range(40):
        arcs, final = random_graph(seed, [4, 30, 120][seed % 3], whole)
        scores, lengths = random_scores([3, 0, 60 if seed % 4 == 0 else 9, 1], seed, whole)
        assert_is_reference(device, arcs, final, scores, lengths, random_options(seed, whole))


@pytest.mark.parametrize("whole", [False, True], ids=["real", "ties"])
def test_frames_of_thousands_of_states(device, whole):
    """More than a GPU block has threads, or room for in shared memory."""
    arcs, final = random_graph(1, 4000, whole)
    arcs += [(0, state, state % PDFS, -1.0, 0) for state in range(0, 4000, 2)]
    scores, lengths = random_scores([3, 1], 0, whole)
    for options in ({"max_active": 2100}, {"beam": 1.0, "min_active": 1500}, {"max_active": None}):
        assert_is_reference(device, arcs, final, scores, lengths, options)


def test_the_lower_state_wins_a_tie_at_max_active(device):
    arcs = [(0, state, 0, 0.0, state) for state in (3, 1, 2)]
    best = decoded(device, arcs, {1: -2.0, 2: -1.0, 3: 0.0}, [[0.0]], max_active=2)
    assert (words_of(best), best.score.item()) == ([[2]], -1)


def test_the_cutoff_moves_to_the_worst_state_that_is_kept(device):
    arcs = [
        (0, 1, 0, 0.0, 0),
        (0, 2, 0, -2.0, 0),
        (0, 3, 0, -9.0, 0),
        (1, 4, -1, -3.0, 0),
        (1, 5, -1, -9.0, 0),
    ]

    def reaches(state, **options):
        return decoded(device, arcs, {state: 0.0}, [[0.0]], beam=5.0, **options).reached_final.item()

    assert reaches(4, min_active=0) and not reaches(5, min_active=0)
    assert reaches(4, min_active=2, max_active=2)
    assert not reaches(4, max_active=1)
    assert reaches(5, min_active=3)


def test_no_final_state(device):
    arcs, rows = [(0, 1, 0, -1.0, 7), (1, 2, 0, 0.0, 0)], [[0.5]]
    partial = decoded(device, arcs, {2: 0.0}, rows)
    assert (partial.score.item(), words_of(partial), partial.reached_final.item()) == (-0.5, [[7]], False)
    for none in (
        decoded(device, arcs, {2: 0.0}, rows, allow_partial=False),
        decoded(device, arcs, {2: 0.0}, rows * 3),
    ):
        assert (none.score.item(), words_of(none), none.reached_final.item()) == (-math.inf, [[]], False)
        assert (none.pdfs == -100).all()


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_nan_spoils_only_an_item_that_reads_it(device, bad):
    shared = build([(0, 0, 0, 0.0, 1), (0, 0, 1, -50.0, 2)], {0: 0.0}).to(device)
    scores = torch.zeros(3, 4, 3, device=device)
    scores[0, 2, 1] = scores[1, 2, 2] = bad
    best = decode.best_path(scores, shared, torch.tensor([4, 4, 4], device=device), min_active=0)
    assert_same_bits(best.score.cpu(), torch.tensor([math.nan, 0, 0]))
    assert words_of(best) == [[], [1] * 4, [1] * 4]
    assert best.pdfs[0].tolist() == [-100] * 4


@pytest.mark.parametrize("scale", [1.0, 0.0, -1.0])
def test_what_is_impossible_stays_so_under_any_scale(device, scale):
    arcs = [
        (0, 1, 0, -math.inf, 1),
        (0, 1, 1, 0.0, 2),
        (0, 1, 2, 0.0, 3),
        (0, 1, 3, -1.0, 4),
        (0, 2, 3, 0.0, 5),
    ]
    prior = torch.tensor([0, 0, -math.inf, 0], device=device)
    options = {"acoustic_scale": scale, "graph_scale": scale, "log_prior": prior, "beam": math.inf}
    best = decoded(device, arcs, {1: 0.0}, [[0.0, -math.inf, 0.0, -1.0]], **options)
    assert (words_of(best), best.score.item()) == ([[4]], -2 * scale)


def test_a_huge_mask_or_prior_rules_out_as_in_the_lattice_functions(device):
    arcs, lowest = [(0, 0, 0, 0.0, 1), (0, 0, 1, -1.0, 2)], torch.finfo(torch.float32).min
    assert words_of(decoded(device, arcs, {0: 0.0}, [[lowest, 0.0], [0.0, 0.0]])) == [[2, 1]]
    assert decoded(device, arcs, {0: 0.0}, [[lowest, lowest], [0.0, 0.0]]).score.item() == -math.inf
    prior = torch.tensor([lowest, 0.0], device=device)
    assert words_of(decoded(device, arcs, {0: 0.0}, [[0.0, 0.0]], log_prior=prior)) == [[2]]


def test_float64_tells_close_paths_apart_after_large_scores(device):
    arcs = [(0, 1, 0, 0.0, 0), (1, 2, 0, -0.1, 1), (1, 2, 0, -0.1 + 1e-9, 2)]
    assert words_of(decoded(device, arcs, {2: 0.0}, [[-1e5], [0.0]])) == [[2]]


def test_a_long_chain_of_frameless_arcs_with_more_words_than_frames(device):
    count = 3000
    arcs = [(state, state + 1, -1, 0.0, state + 1) for state in range(count)] + [(count, 0, 0, 0.0, 0)]
    best = decoded(device, arcs, {count: 0.0}, [[0.0]])
    assert words_of(best) == [2 * list(range(1, count + 1))]
    assert best.word_frames[0].tolist() == [0] * count + [1] * count


def test_frameless_routes_that_keep_improving(device):
    """Each state is reached at once, and then again by every longer route."""
    count = 150
    arcs = [(0, state, -1, -0.01 * state, 0) for state in range(1, count + 1)]
    arcs += [(state, state + 1, -1, 0.0, 1) for state in range(1, count)]
    scores, lengths = torch.zeros(1, 0, 1, device=device), torch.tensor([0], device=device)
    best = decode.best_path(scores, build(arcs, {count: 0.0}).to(device), lengths)
    assert words_of(best) == [[1] * (count - 1)]


@pytest.mark.parametrize("seed", range(6))
def test_without_pruning_it_is_the_exact_search(device, seed):
    exact = graphs.build(graphs.random_spec(seed, 12)).to(device)
    scores = torch.randn(3, 11, graphs.PDFS, dtype=torch.float64, device=device)
    lengths = torch.tensor([11, 0, 4], device=device)
    expected = graph.best_path(scores, exact, lengths, acoustic_scale=0.7)
    options = {"beam": math.inf, "max_active": None, "allow_partial": False, "acoustic_scale": 0.7}
    best = decode.best_path(scores, DecodingGraph.from_graph(exact), lengths, **options)
    torch.testing.assert_close(best.score, expected.score, rtol=0, atol=1e-12)
    width = best.words.shape[1]
    assert_same_bits(
        best[1:5],
        (expected.pdfs, expected.words[:, :width], expected.word_frames[:, :width], expected.word_lengths),
    )


@pytest.mark.parametrize("flat", [False, True], ids=["random", "flat"])
def test_any_batch_memory_and_device_give_the_same_bits(device, flat, monkeypatch):
    """Flat scores tie everywhere, and stay at max_active."""
    shared = wide_graph(20_000, 5, flat=flat)
    scores, lengths = torch.randn(5, 40, PDFS) * (0 if flat else 0.5), torch.tensor([40, 7, 25, 0, 39])
    expected = decode.best_path(scores, shared, lengths, max_active=3000)
    assert expected.score.isfinite().all()
    scores, shared, lengths = scores.to(device), shared.to(device), lengths.to(device)
    for memory in (_search._PATH_MEMORY, 1 << 20):
        monkeypatch.setattr(_search, "_PATH_MEMORY", memory)
        assert_same_bits(
            [x.cpu() for x in decode.best_path(scores, shared, lengths, max_active=3000)], list(expected)
        )
    alone = decode.best_path(scores[2:3, :25], shared, lengths[2:3], max_active=3000)
    assert (alone.score.item(), words_of(alone)) == (expected.score[2].item(), words_of(expected)[2:3])


def test_more_items_than_workers_and_more_pdfs_than_shared_memory_holds(device):
    shared, scores = wide_graph(300, 4, pdfs=700), torch.randn(400, 6, 700)
    lengths = torch.randint(7, (400,))
    best = decode.best_path(scores.to(device), shared.to(device), lengths.to(device))
    for item in range(0, 400, 7):
        alone = decode.best_path(scores[item, None], shared, lengths[item, None])
        assert_same_bits((best.score[item].cpu(), best.pdfs[item].cpu()), (alone.score[0], alone.pdfs[0]))


def test_an_hour_in_a_megabyte(device, monkeypatch):
    monkeypatch.setattr(_search, "_PATH_MEMORY", 1 << 20)
    frames = 180_000 if device.type == "cpu" else 60_000
    arcs = [(source, pdf, pdf, -0.25, (pdf + 1) * (source != pdf)) for source in range(3) for pdf in range(3)]
    scores = torch.randn(1, frames, 3, device=device)
    shared = build(arcs, dict.fromkeys(range(3), 0.0)).to(device)
    best = decode.best_path(scores, shared, torch.tensor([frames], device=device))
    assert torch.equal(best.pdfs, scores.argmax(2))
    assert best.score.item() == pytest.approx(scores.double().amax(2).sum().item() - 0.25 * frames, rel=1e-7)
