"""Lists of sequences and of words."""

import random
import tracemalloc

import numpy as np
import pytest
import torch

from tests.align.samples import AMINO_ACIDS, BLOSUM62, padded, related_pairs, tensors
from torchext import align
from torchext.align import _lists

PROTEIN = {"matrix": BLOSUM62, "gap_open": 12, "gap_extend": 1}


@pytest.fixture
def uneven(monkeypatch):
    """Two lists that are divided into several groups."""
    monkeypatch.setattr(_lists, "_FREE_PADDING", 0)
    shapes = [(3, 200), (0, 5), (150, 2), (40, 33), (7, 0), (5, 6), (9, 20), (2, 1), (1, 3)]
    return related_pairs(shapes, AMINO_ACIDS)


def test_groups_give_what_one_padded_batch_gives(uneven, device):
    a, b = uneven
    for x, y in ((a, b), (a[2:3], b), (a, b[:1])):
        whole = tensors(x, y, torch.int64, device)
        for sides in ((x, y), (whole[0], y, whole[2]), (x, whole[1], None, whole[3])):
            for all_pairs in (False, True):
                found = align.local_score(*sides, all_pairs=all_pairs, device=device, **PROTEIN)
                assert torch.equal(found, align.local_score(*whole, all_pairs=all_pairs, **PROTEIN))
            counts = align.error_counts(*sides, device=device)
            assert torch.equal(torch.stack(counts), torch.stack(align.error_counts(*whole)))
            paths, expected = align.traceback(*sides, device=device), align.traceback(*whole)
            assert paths == expected and list(map(str, paths)) == list(map(str, expected))


def test_errors_name_the_item_of_the_whole_list(uneven, monkeypatch):
    monkeypatch.setattr(_lists, "_SYMBOLS_CHECKED_AT_ONCE", 16)
    a, b = uneven
    symbols, lengths = padded(a, torch.int64, "cpu")
    lengths[6] = -1
    for function in (align.edit_distance, align.error_counts, align.traceback):
        with pytest.raises(ValueError, match=r"got -1 for item 6$"):
            function(symbols, b, lengths)
    b[5][0] = ord("?")
    with pytest.raises(
        ValueError, match=r"b: the matrix has no symbol '\?' \(63\), found in item 5 at position 0"
    ):
        align.local_score(a, b, **PROTEIN)


@pytest.mark.parametrize(
    "call",
    [
        lambda query, proteins: align.local_score([query], proteins, **PROTEIN),
        lambda query, proteins: align.edit_distance(proteins, [query] * 2, all_pairs=True),
        lambda query, proteins: align.error_counts([query] * len(proteins), proteins),
        lambda query, proteins: align.traceback(proteins, [query], mode="local", **PROTEIN),
    ],
    ids=["local_score", "all_pairs", "error_counts", "traceback"],
)
def test_one_long_item_does_not_pad_the_others(call):
    proteins = ["ACDEFGHIKL" * 20] * 1000 + ["MNPQ" * 10_000]
    tracemalloc.start()
    try:
        call("GHIK", proteins)
        assert tracemalloc.get_traced_memory()[1] < 5_000_000  # Padded, they are 40 MB.
    finally:
        tracemalloc.stop()


def test_lists_of_words(device):
    heard, said = [["a", "cafe\u0301", "open", "now"], []], [["the", "café", "is", "open"], ("yes",)]
    counts = align.error_counts(heard, said, device=device)
    assert [kind.tolist() for kind in counts] == [[1, 0], [1, 0], [1, 1]]
    assert align.edit_distance(heard, said, device=device).tolist() == [3, 1]
    first, second = align.traceback(heard, said, device=device)
    assert (first.operations, second.operations) == ("X=D=I", "D")
    assert str(first) == "a   cafe\u0301 -- open now\n.   |       |       \nthe café is open ---"
    assert (
        str(align.traceback([["x", "b", "\x1b"]], [["b", "\x1b"]], mode="local")[0])
        == "b \\x1b\n| |   \nb \\x1b"
    )
    assert align.error_counts([[]], [["a", "b"]]).deletions.tolist() == [2]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([["a", "b"]], ["a b"]),
        ([["a"]], [[1]]),
        ([["a", 1]], [["a"]]),
        ([["a"], "b"], [["a"], ["b"]]),
        ([["a"]], torch.tensor([[0]])),
        ([{1: 2}], [[1]]),
        ([[1], {1}], [[1], [1]]),
    ],
)
def test_sides_that_cannot_be_compared(a, b):
    for function in (align.error_counts, align.traceback):
        with pytest.raises(TypeError, match="expected"):
            function(a, b)


def test_word_error_rate_of_other_containers():
    assert align.word_error_rate({"v": "c", "u": "a x"}, {"u": "a b", "v": ["c"]}) == 1 / 3
    tokens = torch.tensor([4, 5, 6])
    for sentence in (list(tokens), tokens.numpy(), list(tokens.numpy()), iter([4, 5, 6])):
        assert align.word_error_rate([sentence], [[4, 5, 7]]) == 1 / 3
    assert align.word_error_rate(tokens[None], [list(tokens)]) == 0
    assert align.word_error_rate(np.array(["a b", "é"]), iter([b"a c", "e\u0301".encode()])) == 1 / 3
    assert align.word_error_rate([list("a b")], [list("a c")]) == 1 / 3


@pytest.mark.parametrize(
    ("hypotheses", "references", "message"),
    [
        ({"u": "a"}, {"u": "a", "v": "b"}, "hypotheses: .* 'v' is missing"),
        ({"u": "a"}, ["a"], "two dicts or two lists"),
        ({"u": "a b"}.items(), ["a b"], "expected a list of sentences"),
        ({"a", "b"}, ["a", "b"], "expected a list of sentences"),
        (["a b"], [["a b"]], "references, item 0: expected single words, got 'a b'"),
        ([("u", "a b")], ["a b"], "expected single words"),
        ([("u", ["a"])], ["a"], "got list, str"),
        ([[["a"]]], ["a"], "got list"),
        ([{"text": "a"}], ["a"], "expected words for item 0, got dict"),
        (["a", None], ["a", "b"], "expected words for item 1, got NoneType"),
        ([[object()]], [["a"]], "got object"),
        ([torch.ones(2, 1, dtype=torch.long)], [[1, 1]], "got list"),
        (torch.tensor([1, 2]), [[1], [2]], "expected words for item 0, got int"),
        ([[1, 2]], ["1 2"], "item 0: expected only words or only token ids"),
    ],
)
def test_word_error_rate_refuses_what_it_would_miscount(hypotheses, references, message):
    with pytest.raises((TypeError, ValueError), match=message):
        align.word_error_rate(hypotheses, references)


def test_error_counts_of_words_sum_to_the_rate():
    draw = random.Random(1)
    heard, said = ([draw.choices("abcé", k=draw.randrange(30)) for _ in range(50)] for _ in range(2))
    errors = int(sum(align.error_counts(heard, said)).sum())
    assert errors == sum(align.edit_distance(list(map("".join, heard)), list(map("".join, said))))
    assert errors / sum(map(len, said)) == align.word_error_rate(heard, said)


def test_another_default_device(uneven, device):
    a, b = uneven
    codes, lengths = padded(a, torch.int64, device)

    def results():
        matrix = align.SubstitutionMatrix.named("BLOSUM62")
        return (
            align.local_score(codes, b, lengths.tolist(), matrix=matrix, gap_open=9).tolist(),
            align.edit_distance(a, b, all_pairs=True).tolist(),
            align.error_counts(a, b, device=device).deletions.tolist(),
            align.traceback(codes, b, lengths, mode="local", matrix=matrix, gap_open=9),
            align.word_error_rate(a, b),
        )

    expected = results()
    with torch.device("cuda" if device.type == "cuda" else "meta"):
        assert results() == expected


def test_lengths_in_a_list_compile():
    a, b = torch.tensor([[1, 2, 3], [4, 5, 6]]), torch.tensor([[1, 2, 4]])
    compiled = torch.compile(lambda a, b: align.edit_distance(a, b, [3, 1]), fullgraph=True, backend="eager")
    assert compiled(a, b).tolist() == [1, 2]
