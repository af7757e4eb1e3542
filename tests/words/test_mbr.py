import math

import pytest
import torch

from tests.lattice.samples import build, sample_of
from tests.reference import lattice as sums
from tests.reference import words as reference
from tests.reference.lattice import Edge
from tests.words.samples import large_lattices, padded, rows, sausage, small_lattices
from torchext import LatticeBatch, lattice
from torchext.lattice._mbr import slot_posteriors

SCALES = {"acoustic_scale": 0.1, "graph_scale": 0.5, "word_penalty": 0.3}


def check(items, lattices, scores=None, **scales):
    """Returns how many items' words are not those of the best path."""
    found = lattice.mbr_decode(scores, lattices, **scales)
    best = lattice.best_path(scores, lattices, **scales)
    assert found.words.shape == (len(items), found.word_lengths.max())
    starts = rows(best.words, best.word_lengths)
    words, confidences, frames = (rows(field, found.word_lengths) for field in found[:3])
    for item, edges in enumerate(items):
        w = sums.weights(None if scores is None else scores[item].cpu(), edges, **scales)
        expected = reference.mbr(w, edges, starts[item])
        assert words[item] == expected[0]
        assert confidences[item] == pytest.approx(expected[1], abs=1e-9)
        assert frames[item] == pytest.approx(expected[2], abs=0.5 + 1e-6)
        assert found.expected_errors[item].item() == pytest.approx(expected[3], abs=1e-8)
    return sum(a != b for a, b in zip(words, starts, strict=True))


def check_stored(items, device, **scales):
    return check(items, LatticeBatch.from_lattices(map(build, items)).to(device), **scales)


def test_small_lattices(device):
    sample = sample_of([edges for seed in range(25) for edges in small_lattices(seed)], device)
    assert check(sample.items, sample.lattices, sample.scores, **SCALES) > 20


@pytest.mark.parametrize("seed", range(2))
def test_large_lattices(seed, device):
    assert check_stored(large_lattices(seed), device, **SCALES) > 0


def test_expected_errors_bound_those_of_all_paths(device):
    sample = sample_of(small_lattices(3), device)
    found = lattice.mbr_decode(None, sample.lattices, **SCALES)
    for edges, words, bound in zip(
        sample.items, rows(found.words, found.word_lengths), found.expected_errors.tolist(), strict=True
    ):
        sequences = reference.all_sequences(sums.weights(None, edges, **SCALES), edges)
        shares = torch.stack([paths.logsumexp(0) for paths in sequences.values()]).softmax(0).tolist()
        mean = sum(p * reference.distance(other, words) for p, other in zip(shares, sequences, strict=True))
        assert mean - 1e-12 <= bound <= mean + 0.5


def test_words_that_no_path_has(device):
    """The paths are 1 2, 3 4 and 3 5, which outweigh it together, and 6 4."""
    edges = [
        Edge(source, target, [0] * frames, [1] * frames, math.log(probability), word=word)
        for source, target, frames, probability, word in [
            *((0, 1, 2, 0.35, 1), (1, 5, 8, 1, 2)),
            *((0, 2, 4, 0.2, 3), (2, 5, 6, 1, 7)),
            *((0, 3, 5, 0.2, 3), (3, 5, 5, 1, 5)),
            *((0, 4, 9, 0.25, 6), (4, 5, 1, 1, 2)),
        ]
    ]
    found = lattice.mbr_decode(None, LatticeBatch.from_lattices([build(edges)]).to(device))
    assert (found.words.tolist(), found.word_frames.tolist()) == ([[3, 2]], [[0, 5]])
    assert found.confidences[0].tolist() == pytest.approx([0.4, 0.6])
    assert found.expected_errors.item() == pytest.approx(1.0)


def test_a_tie_keeps_the_best_path_s_word(device):
    batch = LatticeBatch.from_lattices([build(sausage([{5: 0.5, 9: 0.5}, {9: 0.5, 5: 0.5}]))]).to(device)
    assert lattice.mbr_decode(None, batch).words.tolist() == [[5, 9]]


def long_sausage(count, seed):
    generator = torch.Generator().manual_seed(seed)
    words = torch.randint(1, 40, (count, 2), generator=generator).tolist()
    shares = (3 * torch.randn(count, 3, generator=generator, dtype=torch.float64)).softmax(1).tolist()
    return sausage([{a: p, b: q, 0: r} for (a, b), (p, q, r) in zip(words, shares, strict=True)])


@pytest.mark.parametrize("detour", [None, 0.3, 1e-9])
def test_a_transcript_longer_than_a_row(detour, device):
    """A detour around 150 slots leaves any narrow window of columns."""
    edges = long_sausage(280, 0)
    if detour:
        edges.append(Edge(100, 250, [0] * 150, [1] * 150, math.log(detour), word=0))
    check_stored([edges, long_sausage(30, 1)], device)


def test_given_words_stay_and_get_their_posteriors(device):
    sample = sample_of([*small_lattices(2), []], device)
    given = [[1, 2, 2], [], [2, 77, 1, 1, 2, 1, 2], [3], [1]]
    words, lengths = padded(given, device)
    found = rows(slot_posteriors(sample.lattices, words, lengths, **SCALES), lengths)
    for edges, own, confidences in zip(sample.items[:-1], given, found, strict=False):
        slots = reference.slot_statistics(sums.weights(None, edges, **SCALES), edges, own)[1][1::2]
        assert confidences == pytest.approx(
            [slot[w][0] for slot, w in zip(slots, own, strict=True)], abs=1e-9
        )
    assert found[-1] == [0]


def test_impossible_edges_empty_lattices_and_nan(device):
    edges = small_lattices(0)[0]
    some = [edge._replace(graph=-math.inf) if index % 4 == 0 else edge for index, edge in enumerate(edges)]
    check_stored([some], device, **SCALES)
    bonus = torch.tensor([-math.inf, math.nan, 0], device=device).repeat_interleave(len(edges))
    found = lattice.mbr_decode(None, sample_of([[], edges, edges, edges], device).lattices, edge_scores=bonus)
    assert found.word_lengths[:3].tolist() == [0, 0, 0] and found.word_lengths[3] > 0
    assert found.expected_errors[:3].tolist() == pytest.approx([0, 0, math.nan], nan_ok=True)
    assert not any(field[:3].any() for field in found[:3])
