"""Building, batching and storing lattices."""

import copy
import io
import pickle
from pathlib import Path

import pytest
import torch

from tests.checks import assert_same_bits
from tests.lattice.samples import build, random_edges, random_sample
from torchext import Alignment, Lattice, LatticeBatch, lattice


def content(item):
    tensors = (item.sources, item.targets, item.words, item.graph_scores, item.acoustic_scores)
    return [
        item.num_frames,
        item.num_states,
        item.pdfs,
        item.phones,
        *(tensor.tolist() for tensor in tensors),
    ]


def test_a_lattice_keeps_what_it_was_given():
    edges = random_edges(0, 12)
    sources, targets, pdfs, phones, graph, stored, words = map(list, zip(*edges, strict=True))
    assert content(build(edges)) == [12, 10, pdfs, phones, sources, targets, words, graph, stored]
    assert build(edges).num_edges == len(edges)


def test_a_lattice_does_not_share_its_inputs():
    graph = torch.tensor([-1.0], dtype=torch.float64)
    item = Lattice.from_edges(torch.tensor([0]), torch.tensor([1]), torch.tensor([[4, 5]]), graph)
    graph += 1
    item.graph_scores.add_(1)
    assert item.graph_scores.tolist() == [-1]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (None, [[], [], []]),
        ([7, 0, 9], [[7], [], [9]]),
        ([[4, 5, 6], [], [8, 0, 9, 0]], [[4, 5, 6], [], [8, 9]]),
    ],
)
def test_n_best_lists(words, expected):
    item = Lattice.from_paths([[0, 0], [1, 1], [2, 2]], [-1.0, -2.0, -3.0], words=words, phones=[[1, 1]] * 3)
    batch = LatticeBatch.from_lattices([item] * 3)
    scores = 5 * torch.eye(3)[:, None].expand(3, 2, 3)
    best = lattice.best_path(scores, batch)
    assert [
        row[:count] for row, count in zip(best.words.tolist(), best.word_lengths, strict=True)
    ] == expected
    assert best.score.tolist() == [9, 8, 7]
    torch.testing.assert_close(
        lattice.edge_posteriors(scores, batch)[:3], torch.tensor([9.0, -2, -3]).softmax(0)
    )
    with pytest.raises(ValueError, match=r"pdfs\[1\]: expected 2 frames as in pdfs\[0\], got 1"):
        Lattice.from_paths([[0, 0], [1]])


def test_batch_attributes(device):
    items = [build(random_edges(0, 5)), build([]), Lattice.from_paths([[1, 2]])]
    batch = LatticeBatch.from_lattices(items, ["a", "b", "c"]).to(device)
    assert (len(batch), batch.keys, batch.device.type) == (3, ("a", "b", "c"), device.type)
    assert batch.lengths.tolist() == [5, 0, 2]
    assert batch.edge_offsets.tolist() == [0, 23, 23, 24]
    assert {tensor.device.type for tensor in batch.tensors()} == {device.type}
    with pytest.raises(ValueError, match="keys: expected 3, one for each item, got 1"):
        LatticeBatch.from_lattices(items, ["a"])
    with pytest.raises(TypeError, match=r"items\[0\]: expected a Lattice, got tuple"):
        LatticeBatch.from_lattices([("a", items[0])])


def test_stacked_alignments():
    stacked = Alignment.stack([Alignment([1, 2], [3, 4]), Alignment([]), Alignment([5], [6])])
    assert stacked.pdfs.tolist() == [[1, 2], [-100, -100], [5, -100]]
    assert stacked.phones.tolist() == [[3, 4], [-100, -100], [6, -100]]
    assert Alignment.stack([Alignment([1], [2]), Alignment([1])]).phones is None
    with pytest.raises(ValueError, match=r"phones: expected shape \[2\], got \[1\]"):
        Alignment([1, 2], [1])


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(
    "store", [through_torch_save, lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy]
)
def test_storing(store):
    sample = random_sample(0)
    item = build(sample.items[0])
    assert content(store(item)) == content(item)
    batch = store(sample.lattices)
    assert batch.keys == sample.lattices.keys
    expected = lattice.mpfe_loss(sample.scores, sample.lattices, sample.targets)
    assert_same_bits(lattice.mpfe_loss(sample.scores, batch, store(sample.targets)), expected)


def test_version_1_of_the_stored_form_opens():
    """The first release wrote this file."""
    stored = torch.load(Path(__file__).with_name("version-1.pt"), weights_only=True)
    pdfs, phones = [[0, 0, 1], [2, 2, 1], [3]], [[1, 1, 2], [3, 3, 2], [4]]
    edges = [0, 0, 1], [1, 1, 2], [7, 8, 9], [-1, -0.5, 0], [-2, -3, -4]
    assert content(stored["built"]) == [4, 3, pdfs, phones, *edges]
    read = LatticeBatch.from_lattices([stored["read"]])[0]
    assert content(read) == [3, 3, [[2, 3], [8]], None, [0, 1], [1, 2], [5, 0], [-1.5, -0.25], [-2.5, -0.5]]
    assert (read._arrays.labels.tolist(), read._arrays.num_finals, read._arrays.needs_model) == (
        [3, 4, 9],
        1,
        False,
    )
    words = stored["words"]
    assert (words.units, words.symbols, words.header["lmscale"]) == ([[("a", 3)]], ["!NULL", "GO"], 2)
    assert [x.item() for x in (words.graph_scores, words.acoustic_scores, words.pronunciation_scores)] == [
        -1,
        -5,
        -0.5,
    ]
    assert stored["alignment"].pdfs.tolist() == [[0, 1], [3, -100]]
    assert stored["alignment"].phones.tolist() == [[1, 2], [4, -100]]


def test_another_version_raises():
    sample = random_sample(0)
    for value in (build(sample.items[0]), sample.targets):
        with pytest.raises(ValueError, match="pickled in version 99"):
            value.__setstate__(value.__getstate__() | {"version": 99})


@pytest.mark.cuda
def test_pinned_memory():
    sample = random_sample(0)
    batch, targets = sample.lattices.pin_memory(), sample.targets.pin_memory()
    assert all(
        tensor.is_pinned() for tensor in (*batch.tensors(), targets.pdfs, targets.phones) if tensor.numel()
    )
    moved = (value.to("cuda", non_blocking=True) for value in (sample.scores, batch, targets))
    torch.testing.assert_close(
        lattice.smbr_loss(*moved).cpu(), lattice.smbr_loss(sample.scores, batch, targets)
    )
