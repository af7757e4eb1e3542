"""Lattices go into a batch and come out whole, and batches are built from arrays on either device."""

import pickle
import random

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.lattice.samples import (
    HMMS,
    PDFS,
    build,
    build_words,
    content,
    frame_arrays,
    random_edges,
    random_frame_edges,
    random_word_edges,
)
from tests.reference import lattice as reference
from tests.reference.lattice import Edge
from torchext import Lattice, LatticeBatch, WordLatticeBatch, io, lattice
from torchext.structures._build import build_lattices

EMPTY = [], []


def with_labels(item, seed):
    """Like transition-ids, these tell the pdfs and phones, and do not follow from them."""
    pdfs, phones = item._arrays.pdfs % 1000, item._arrays.phones
    choices = torch.randint(2, pdfs.shape, generator=torch.Generator().manual_seed(seed))
    labels = 100 * pdfs + 2 * (0 if phones is None else phones) + choices
    return Lattice(item._arrays._replace(labels=labels.int(), num_finals=seed % 2, needs_model=seed % 3 == 0))


@pytest.mark.parametrize("seed", range(6))
def test_a_batch_gives_its_lattices_back(device, seed):
    plain = [
        build(random_edges(seed, 40)),
        build(random_edges(seed, 1), phones=False),
        build(random_frame_edges(seed, 9)[0]),
        build([]),
        Lattice.from_edges([0, 1], [1, 1 + 1], [[], [3]], [-torch.inf, 1e300], words=[0, 2**31 - 2]),
        Lattice.from_edges([0, 2], [1, 3], [[1, 2], [2**31 - 2]], [0.5, -0.0]),  # no complete path
        Lattice.from_edges([0, 0, 1], [3, 1, 2], [[5], [6], [7]]),  # a dead end past the last frame
        Lattice.from_edges([0] * 9000 + [2], [1] * 9000 + [3], [[]] * 9001),
    ]
    implied = Lattice(plain[0]._arrays._replace(labels=plain[0]._arrays.pdfs + 1))
    items = [*plain, implied, *(with_labels(item, seed) for item in plain)]
    batch = LatticeBatch.from_lattices(items).to(device)
    assert [content(item) for item in batch] == [content(item) for item in items]
    assert (
        content(batch[-1]) == content(pickle.loads(pickle.dumps(batch[len(items) - 1]))) == content(items[-1])
    )
    assert [(x.num_frames, x.num_states, x.num_edges) for x in batch] == [
        (x.num_frames, x.num_states, x.num_edges) for x in items
    ]
    assert lattice.log_partition(None, batch).cpu().isneginf().tolist()[:8] == [0, 0, 0, 1, 1, 1, 0, 1]
    with pytest.raises(IndexError, match=f"one of the {len(items)} lattices, got {len(items)}"):
        batch[len(items)]


def test_kaldis_lattices_keep_their_transition_ids(data):
    items = [
        item
        for _, item in zip(
            range(5), io.read_lattices(data / "an4/train/lat.1.gz", data / "an4/final.mdl"), strict=False
        )
    ]
    batch = LatticeBatch.from_lattices(item for _, item in items)
    assert [content(item) for item in batch] == [content(item) for _, item in items]


@pytest.mark.parametrize(("name", "copies", "limit"), [("utterances", 1, 20e6), ("frames", 4, 60e6)])
def test_a_batch_is_small(data, name, copies, limit):
    items = [item for _, item in io.read_lattices(data / "bench" / f"{name}.lat.gz")]
    assert sum(tensor.nbytes for tensor in LatticeBatch.from_lattices(items * copies).tensors()) < limit


def test_a_record_is_repeatable_and_checked():
    first, second = (build(random_edges(0, 30))._record() for _ in range(2))
    assert_same_bits(first, second)
    assert content(Lattice._from_record(first)) == content(build(random_edges(0, 30)))
    for damaged in (first[:-16], first[:64], torch.cat([first, first]), torch.zeros_like(first)):
        with pytest.raises(ValueError, match="record is damaged"):
            Lattice._from_record(damaged)


@pytest.mark.parametrize("seed", range(4))
def test_a_word_batch_gives_its_lattices_back(device, seed):
    items = [build_words(random_word_edges(10 * seed + n, frames)) for n, frames in enumerate((9, 1, 30))]
    items[1].header = {"lmscale": 2.0}
    items[1]._arrays = items[1]._arrays._replace(
        pronunciation_scores=-torch.rand(items[1].num_edges).double()
    )
    words = pickle.loads(pickle.dumps(WordLatticeBatch.from_lattices(items, HMMS))).to(device)
    for back, item in zip(words, items, strict=True):
        assert (content(back), back.symbols, back.header) == (content(item), item.symbols, item.header)


@pytest.mark.parametrize("seed", range(4))
def test_an_aligned_lattice_has_the_pdfs_that_were_found(device, seed):
    items = [build_words(random_word_edges(10 * seed + n, frames)) for n, frames in enumerate((9, 30))]
    scores = torch.randn(2, 30, PDFS, dtype=torch.float64, device=device)
    aligned = lattice.align_edges(scores, WordLatticeBatch.from_lattices(items, HMMS).to(device))
    plain = LatticeBatch.from_lattices(aligned).to(device)
    possible = lattice.edge_acoustic_scores(scores, aligned) > -torch.inf
    assert possible.any()
    assert not possible.all()
    assert torch.cat([item.graph_scores for item in aligned]).isfinite().tolist() == possible.tolist()
    values = torch.rand(aligned.num_edges, dtype=torch.float64, device=device) * possible
    # Frames without a place in time are given pdf 0, and belong to edges that no path uses.
    values *= lattice.edge_posteriors(scores, aligned) > 0
    assert_near(
        lattice.scatter_edges(values, plain, PDFS), lattice.scatter_edges(values, aligned, PDFS), 1e-12
    )
    assert {phone for item in aligned for row in item.phones for phone in row} <= set(
        range(len(HMMS.phones) + 1)
    )


def results(scores, batch):
    targets = torch.zeros(scores.shape[:2], dtype=torch.int64, device=scores.device)
    scores = scores.clone().requires_grad_()
    loss = lattice.smbr_loss(scores, batch, targets, reduction="none", word_penalty=0.3, silence_phones=[1])
    return [
        loss,
        *torch.autograd.grad(loss[loss.isfinite()].sum(), scores),
        *lattice.best_path(scores, batch),
        lattice.edge_posteriors(None, batch),
        batch.lengths,
        batch.edge_offsets,
    ]


@pytest.mark.parametrize("seed", range(5))
def test_built_batches_are_like_those_of_the_host(device, seed):
    shapes = [(7, 3, 4), (0, 2, 1), (3, 90, 3000), (40, 2, 0), (2, 700, 0)]
    items = [EMPTY, *(random_frame_edges(10 * seed + n, *shape) for n, shape in enumerate(shapes)), EMPTY]
    random.Random(seed).shuffle(items)
    arrays = frame_arrays(items, device)
    built = build_lattices(arrays._replace(labels=2 * arrays.pdfs + 1, needs_model=True), "abcdefg")
    hosts = [build(edges) for edges, _ in items]
    host = LatticeBatch.from_lattices(hosts, "abcdefg").to(device)
    assert built.device == host.device
    assert vars(built._labels) == vars(host._labels)
    scores = torch.randn(len(items), 41, PDFS, dtype=torch.float64, device=device)
    assert_same_bits(results(scores, built), results(scores, host))
    for back, item in zip(built, hosts, strict=True):
        labels = [2 * pdf + 1 for pdf in content(item)["pdfs"]]
        assert content(back) == content(item) | {"labels": labels, "needs_model": True}


def test_a_built_batch_sums_like_the_reference(device):
    edges, times = random_frame_edges(0, 6)
    scores = torch.randn(1, 6, PDFS, dtype=torch.float64)
    built = build_lattices(frame_arrays([(edges, times)], device))
    expected = reference.edge_posteriors(reference.weights(scores[0], edges), edges)
    assert_near(lattice.edge_posteriors(scores.to(device), built), expected, 1e-12)


def test_a_built_batch_may_have_dead_states(device):
    edges = [Edge(0, 1, [2], [1], -1.0), Edge(1, 4, [], [], -2.0), Edge(0, 2, [3], [1]), Edge(3, 1, [4], [1])]
    built = build_lattices(frame_arrays([(edges, [0, 1, 1, 0, 1])], device))
    assert lattice.log_partition(None, built).tolist() == [-3.0]
    assert lattice.edge_posteriors(None, built).tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("count", [0, 2])
def test_a_built_batch_may_be_empty(device, count):
    built = build_lattices(frame_arrays([EMPTY] * count, device))
    assert lattice.log_partition(None, built).tolist() == [-torch.inf] * count
    assert [item.num_edges for item in built] == [0] * count


def test_arrays_that_are_no_lattices_raise(device):
    loop = [Edge(0, 1, [], []), Edge(1, 2, [], []), Edge(2, 1, [], []), Edge(2, 3, [], [])]
    with pytest.raises(ValueError, match="cycle of frameless edges"):
        build_lattices(frame_arrays([(loop, [0] * 4)], device))
    arrays = frame_arrays([random_frame_edges(0, 2)], device)
    with pytest.raises(ValueError, match=r"counts that add up to the \d+ edges"):
        build_lattices(arrays._replace(edge_counts=arrays.edge_counts - 1))
