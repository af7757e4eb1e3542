import random

import pytest
import torch

from tests.lattice.samples import sample_of
from tests.reference import lattice as sums
from tests.reference import words as reference
from tests.words.samples import large_lattices, padded, small_lattices
from torchext import lattice


@pytest.mark.parametrize("seed", range(5))
def test_it_is_the_least_over_all_paths(seed, device):
    rng, sample = random.Random(seed), sample_of(small_lattices(seed), device)
    sequences = [{reference.words_of(edges, path) for path in sums.paths(edges)} for edges in sample.items]
    for most in (0, 2, 5, 40):
        given = [[rng.randint(0, 4) for _ in range(rng.randint(0, most))] for _ in sequences]
        expected = [
            min(reference.distance(words, right) for words in own)
            for own, right in zip(sequences, given, strict=True)
        ]
        assert lattice.oracle_errors(sample.lattices, *padded(given, device)).tolist() == expected


@pytest.mark.parametrize("length", [7, 31, 32, 33, 100, 5000])
def test_large_lattices(length, device):
    rng, sample = random.Random(length), sample_of(large_lattices(length), device)
    given = [[rng.randint(1, 7) for _ in range(length - item)] for item in range(3)]
    expected = list(map(reference.oracle, sample.items, given))
    assert lattice.oracle_errors(sample.lattices, *padded(given, device)).tolist() == expected


def test_an_empty_lattice_misses_every_word(device):
    batch = sample_of([[], []], device).lattices
    assert lattice.oracle_errors(batch, *padded([[4, 5, 6], []], device)).tolist() == [3, 0]


def test_bad_references_are_named():
    batch = sample_of(small_lattices(0)[:2]).lattices
    words, lengths = padded([[1, 2], [3]], "cpu")
    for arguments, message in [
        ((words[:1], lengths), r"references: expected shape \[2, 2\], got \[1, 2\]"),
        ((words, lengths[:1]), r"reference_lengths: expected shape \[2\], got \[1\]"),
        ((words, torch.tensor([1, 3])), "reference_lengths: expected 0 to 2, got 3 for .*utt1"),
    ]:
        with pytest.raises(ValueError, match=message):
            lattice.oracle_errors(batch, *arguments)
