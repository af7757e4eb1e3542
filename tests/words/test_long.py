"""An hour of speech as one lattice, whose answers follow slot by slot."""

import functools
import math

import pytest
import torch

from tests.words.samples import hypotheses, padded
from torchext import Lattice, LatticeBatch, lattice

SLOTS, FRAMES = 7200, 25
#: Of each slot's edges: a word with two timings, and a word with one.
CHOICES = torch.tensor([0, 0, 1])


@functools.cache
def hour():
    """The batch, and by slot and choice: the word, its best edge's log probability, and its whole one."""
    generator = torch.Generator().manual_seed(0)
    # No word comes back within 500 slots.
    words = 1 + 2 * (torch.arange(SLOTS)[:, None] % 500) + torch.arange(2)
    scores = (2 * torch.randn(SLOTS, 3, generator=generator, dtype=torch.float64)).log_softmax(1)
    sources = torch.arange(SLOTS).repeat_interleave(3)
    pdfs = torch.arange(3).repeat(SLOTS)[:, None].expand(-1, FRAMES)
    item = Lattice.from_edges(sources, sources + 1, pdfs, scores.flatten(), words=words[:, CHOICES].flatten())
    best, whole = (torch.stack([x(scores[:, :2], 1), scores[:, 2]], 1) for x in (torch.amax, torch.logsumexp))
    return LatticeBatch.from_lattices([item]), words, best, whole


def test_n_best(device):
    batch, words, best, whole = hour()
    first = best.argmax(1)
    losses, slots = (best[:, 0] - best[:, 1]).abs().topk(6, largest=False)
    changes = torch.cartesian_prod(*[torch.arange(2)] * 6)
    changes = changes[(changes * losses).sum(1).argsort()[:6]]
    chosen = first.repeat(6, 1)
    chosen[:, slots] ^= changes
    sequences = [tuple(row) for row in words.T.gather(0, chosen).tolist()]
    for sum_paths, table in ((False, best), (True, whole)):
        bonus = torch.zeros(3 * SLOTS, dtype=torch.float64, device=device, requires_grad=True)
        found = lattice.n_best(None, batch.to(device), 6, sum_paths=sum_paths, edge_scores=bonus)
        expected = dict(zip(sequences, table.T.gather(0, chosen).sum(1).tolist(), strict=True))
        assert dict(hypotheses(found, 0)) == pytest.approx(expected, abs=1e-8)
        (gradient,) = torch.autograd.grad(found.score.sum(), bonus)
        assert gradient[2::3].tolist() == pytest.approx(chosen.sum(0).tolist(), abs=1e-9)
        assert gradient.view(-1, 3).sum(1).tolist() == pytest.approx([6] * SLOTS, abs=1e-9)


def test_mbr(device):
    batch, words, best, whole = hour()
    found = lattice.mbr_decode(None, batch.to(device))
    posteriors, chosen = whole.exp().max(1)
    assert (chosen != best.argmax(1)).sum() > 100
    assert found.words[0].tolist() == words[range(SLOTS), chosen].tolist()
    assert found.confidences[0].tolist() == pytest.approx(posteriors.tolist(), abs=1e-9)
    assert found.word_frames[0].tolist() == list(range(0, SLOTS * FRAMES, FRAMES))
    assert found.expected_errors.item() == pytest.approx(math.fsum((1 - posteriors).tolist()), abs=1e-6)


def test_oracle(device):
    batch, words, _, _ = hour()
    right = words[range(SLOTS), torch.randint(2, (SLOTS,))].tolist()
    right[100::1000] = [5000] * 8
    del right[3300:3340]
    right[6500:6500] = [5001] * 3
    assert lattice.oracle_errors(batch.to(device), *padded([right], device)).tolist() == [8 + 40 + 3]
