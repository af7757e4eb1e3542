"""Objects without a format version of their own open as the first release pickled them."""

import pickle

import pytest

from torchext import Lattice, LatticeBatch, data, nn

#: The module under which the first release's pickles name each class.
MODULES = {
    "_graph": ["LatticeFreeMMILoss"],
    "_lattice": ["MMILoss", "MPFELoss", "SMBRLoss"],
    "_matrix": ["BlockDiagonalLinear", "GroupPNorm", "Splice"],
    "attention": ["AdditiveAttention", "LayerNorm"],
    "mwer": ["MWERLoss"],
}


def test_a_saved_network_finds_its_modules():
    for module, names in MODULES.items():
        for name in names:
            assert pickle.loads(f"ctorchext.nn.{module}\n{name}\n.".encode()) is getattr(nn, name)


def test_a_sampler_that_was_never_given_an_epoch():
    sampler = data.BucketSampler([3, 4, 5], 8)
    old = data.BucketSampler.__new__(data.BucketSampler)
    kept = ("_rank", "_world_size", "_shuffle", "_seed", "_epoch", "_lengths", "_bounds", "_buckets")
    vars(old).update({name: vars(sampler)[name] for name in kept})
    assert list(old) == list(sampler)


def test_an_old_batch_says_to_store_its_items():
    batch = LatticeBatch.from_lattices([Lattice.from_paths([[0]])])
    with pytest.raises(ValueError, match="store the items"):
        batch.__setstate__({"version": 1, "tensors": batch.tensors(), "labels": {}})
