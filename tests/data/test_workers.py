"""Ranks and workers."""

import io
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader

from tests.data.corpus import FRAMES, dataset
from torchext.data import Batch, BucketSampler, collate

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.mark.parametrize(("world_size", "workers"), [(2, 2), (9, 0)])
def test_each_utterance_is_read_once(tmp_path, world_size, workers):
    found, ranks = dataset(tmp_path), []
    for rank in range(world_size):
        sampler = BucketSampler(found.lengths, 40, rank=rank, world_size=world_size)
        context = "fork" if workers else None
        loader = DataLoader(
            found,
            batch_sampler=sampler,
            collate_fn=collate,
            num_workers=workers,
            multiprocessing_context=context,
        )
        ranks.append(list(loader))
    batches = [batch for step in zip(*ranks, strict=True) for batch in step]
    assert sorted(key for batch in batches for key in batch.keys) == list(FRAMES)
    assert {batch.features.shape for batch in batches if not batch.keys} == {(0, FRAMES["u0"], 2)}


def numbered(numbers):
    (number,) = numbers
    return Batch([], torch.full([1000 + 7 * number], number), torch.tensor([number]), None, None)


def test_a_workers_memory_is_used_again_only_once_nothing_refers_to_it(monkeypatch):
    def noting(size):
        made.value += 1
        return share(size)

    made, share = multiprocessing.get_context("fork").Value("i"), torch.Tensor.share_memory_
    monkeypatch.setattr(torch.Tensor, "share_memory_", noting)
    loader = DataLoader(range(60), collate_fn=numbered, num_workers=1, multiprocessing_context="fork")
    kept = {}
    for number, batch in enumerate(loader):
        assert batch.features.tolist() == [number] * (1000 + 7 * number)
        if number % 10 == 0:
            kept[number] = batch.features[5:9].numpy() if number % 20 else batch.lengths.expand(4)
    assert {number: values.tolist() for number, values in kept.items()} == {
        n: [n] * 4 for n in range(0, 60, 10)
    }
    assert len(kept) < made.value < 40


def extras():
    return {
        "transposed": torch.arange(6, dtype=torch.int16).reshape(2, 3).T,
        "expanded": torch.tensor([True]).expand(3),
        "scalar": torch.tensor(1.5, dtype=torch.bfloat16),
        "learnt": torch.ones(2, requires_grad=True),
        "empty": torch.ones(0, 3),
    }


def with_extras(items):
    batch = collate(items)
    batch.extras = extras()
    return batch


def test_a_workers_batch_comes_in_one_piece_and_acts_like_any_other(tmp_path):
    found = dataset(tmp_path)
    batch, other = DataLoader(found, 4, collate_fn=with_extras, num_workers=1, multiprocessing_context="fork")
    expected = with_extras(found[index] for index in range(4))
    torch.testing.assert_close(batch.extras, extras(), rtol=0, atol=0)
    assert batch.extras["learnt"].requires_grad

    tensors = [x for x in (batch.features, batch.targets.pdfs, *batch.lattices.tensors()) if x.numel()]
    places = [tensor.data_ptr() for tensor in tensors]
    assert max(places) - min(places) < sum(tensor.nbytes + 64 for tensor in tensors) + 128
    assert len(pickle.dumps(batch)) < 1.1 * len(pickle.dumps(expected))
    torch.save([batch.lattices, batch.features], io.BytesIO())
    other.features.zero_()
    assert torch.equal(pickle.loads(ForkingPickler.dumps(batch)).features, expected.features)
