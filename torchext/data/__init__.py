"""Training data from Kaldi's and HTK's features, lattices and alignments. See docs/data.md."""

from torchext.data._batch import Batch, Utterance, collate
from torchext.data._dataset import LatticeDataset
from torchext.data._prefetch import prefetch
from torchext.data._sampler import BucketSampler
from torchext.data._word_dataset import WordLatticeDataset

__all__ = [
    "Batch",
    "BucketSampler",
    "LatticeDataset",
    "Utterance",
    "WordLatticeDataset",
    "collate",
    "prefetch",
]
