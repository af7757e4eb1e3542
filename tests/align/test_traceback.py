"""traceback, error_counts and word_error_rate."""

import itertools
import pickle

import pytest
import torch

from tests.align.samples import AMINO_ACIDS, BLOSUM62, FUNCTIONS, recorded_cases, related_pairs, tensors
from tests.reference import align as reference
from torchext import align
from torchext.align import _paths

GAPS = [(1, 1), (3, 1), (1, 3), (2, 0), (0, 0)]


def assert_rescores(found, a, b, mode, match=0, mismatch=0, matrix=None, gap_open=1, gap_extend=1):
    sign = -1 if mode == "edit" else 1
    a, b = a[found.a_start : found.a_end], b[found.b_start : found.b_end]
    substitution = reference.uniform(sign * match, sign * mismatch)
    if matrix is not None:
        a, b = ((side if isinstance(side, str) else bytes(side).decode()).upper() for side in (a, b))
        substitution = lambda x, y: matrix[x, y]  # noqa: E731
    assert sign * reference.rescore(a, b, found.operations, substitution, gap_open, gap_extend) == found.score
    paired_a = itertools.compress(a, (letter != "I" for letter in found.operations.replace("D", "")))
    paired_b = itertools.compress(b, (letter != "D" for letter in found.operations.replace("I", "")))
    equal = ["=" if x == y else "X" for x, y in zip(paired_a, paired_b, strict=True)]
    assert equal == [letter for letter in found.operations if letter in "=X"]


@pytest.mark.parametrize("mode", FUNCTIONS)
@pytest.mark.parametrize(("gap_open", "gap_extend"), GAPS)
def test_the_tie_rule(mode, gap_open, gap_extend, device):
    a, b = related_pairs(list(itertools.product(range(6), range(5))) * 2, range(2), seed=gap_open)
    match, mismatch, sign = (0, 1, -1) if mode == "edit" else (2, -1, 1)
    options = {"match": match, "mismatch": mismatch, "gap_open": gap_open, "gap_extend": gap_extend}
    substitution = reference.uniform(sign * match, sign * mismatch)
    for x, y, found in zip(a, b, align.traceback(a, b, mode=mode, device=device, **options), strict=True):
        score, expected = reference.best_alignment(x, y, substitution, gap_open, gap_extend, mode == "local")
        path = found.operations.replace("=", "M").replace("X", "M")
        assert (sign * found.score, found.a_start, found.a_end, found.b_start, found.b_end, path) == (
            score,
            *expected,
        )
        assert_rescores(found, x, y, mode, **options)


@pytest.mark.parametrize("mode", ["global", "local"])
@pytest.mark.parametrize(("gap_open", "gap_extend"), GAPS)
def test_cutting_into_boxes_keeps_the_path(mode, gap_open, gap_extend, device, monkeypatch):
    a, b = related_pairs([(300, 40), (35, 200), (0, 9), (9, 0), (1, 90), (140, 133), (5, 4)], range(2))
    options = {"mode": mode, "match": 2, "mismatch": -3, "gap_open": gap_open, "gap_extend": gap_extend}
    whole = align.traceback(a, b, **options)
    assert align.traceback(a, b, device=device, **options) == whole
    monkeypatch.setattr(_paths, "_BOX_CELLS", 12)
    monkeypatch.setattr(_paths, "_BATCH_CELLS", 4000)
    assert align.traceback(a, b, device=device, **options) == whole


def test_paths_of_recorded_cases_rescore(data, device):
    for mode, options, cases in recorded_cases(data):
        a, b = ([case[side] for case in cases] for side in "ab")
        for case, found in zip(
            cases, align.traceback(a, b, mode=mode, device=device, **options), strict=True
        ):
            assert found.score == case["expected"], case["id"]
            assert_rescores(found, case["a"], case["b"], mode, **options)


@pytest.mark.cuda
def test_a_long_pair_takes_little_memory():
    (a,), (b,) = related_pairs([(100_000, 90_000)], AMINO_ACIDS)
    inputs = tensors([a], [b], torch.uint8, "cuda")
    options = {"matrix": BLOSUM62, "gap_open": 11, "gap_extend": 1}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (found,) = align.traceback(*inputs, mode="global", **options)
    assert torch.cuda.max_memory_allocated() - before < 400e6
    assert found.score == align.global_score(*inputs, **options).item()
    assert_rescores(found, a, b, "global", **options)


def test_fields_and_printing(device):
    (found,) = align.traceback(["kitten"], ["sitting"], device=device)
    assert (found.score, found.cigar, found.operations) == (3, "1X3=1X1=1D", "X===X=D")
    assert str(found) == "kitten-\n.|||.| \nsitting"
    assert str(pickle.loads(pickle.dumps(found))) == str(found)
    options = {"mode": "local", "matrix": BLOSUM62, "gap_open": 8, "device": device}
    found, nothing = align.traceback(["HEAGAWGHEE"], ["pawheae", "CCC"], **options)
    assert (found.score, found.a_start, found.a_end, found.b_start, found.b_end) == (20, 4, 9, 1, 5)
    assert (found.cigar, str(found)) == ("2=1I2=", "AWGHE\n|| ||\naw-he")
    assert align.traceback(["W"], ["P"], **options)[0].cigar == ""
    assert nothing.score == 0 and str(nothing) == "\n\n"
    assert (
        str(align.traceback([[100, 7, 25]], [[100, 3000]], device=device)[0])
        == "100 7    25\n|   .      \n100 3000 --"
    )
    assert str(align.traceback(["日本a"], ["日a"], device=device)[0]) == "日本a\n|   |\n日--a"
    assert align.traceback([], [], device=device) == align.traceback(["a"], [], device=device) == []


def test_a_tensor_matrix_is_indexed_by_a_first(device):
    matrix = torch.tensor([[1, 7], [-7, 1]], device=device)
    found = align.traceback([[0], [1]], [[1], [0]], mode="global", matrix=matrix, gap_open=1, device=device)
    assert [(item.score, item.cigar) for item in found] == [(7, "1X"), (-2, "1D1I")]


def test_traceback_raises_on_either_device(device):
    a = torch.tensor([[65, 63]], device=device)
    with pytest.raises(ValueError, match="b_lengths: expected lengths from 0 to 2, got 3"):
        align.traceback(a, a, None, [3])
    with pytest.raises(ValueError, match=r"a: the matrix has no symbol '\?'"):
        align.traceback(a, a, mode="local", matrix=BLOSUM62, gap_open=9)
    with pytest.raises(ValueError, match="b: expected 2 items"):
        align.traceback(a.repeat(2, 1), a.repeat(3, 1))
    with pytest.raises(ValueError, match="mode: expected one of 'edit', 'global', 'local', got 'semi'"):
        align.traceback(a, a, mode="semi")
    with pytest.raises(ValueError, match="matrix: expected None in mode 'edit'"):
        align.traceback(a, a, matrix=BLOSUM62)


def test_boxes_outside_the_sequences_are_not_read(device):
    a = torch.zeros(2, 5, dtype=torch.uint8, device=device)
    boxes = torch.tensor([[0, 1, 0, 4, 0, 4, 2, 3]], device=device).repeat(7, 1)
    for field, value in enumerate([2, -1, -1, 5, 5, 2**40]):
        boxes[field, field] = value
    outcomes, _ = torch.ops.torchext._alignment_paths(
        a, a, None, None, None, None, 1, 0, 1, 1, boxes, 4, 4, 0
    )
    assert outcomes[:, 0].tolist() == [-(2**40)] * 6 + [4]


def test_error_counts_are_those_of_the_path(device):
    shapes = [(0, 0), (0, 4), (3, 0), (129, 140), (300, 31), *torch.randint(20, (60, 2)).tolist()]
    a, b = related_pairs(shapes, [0, 2**32, -1])
    counts = align.error_counts(*tensors(a, b, torch.int64, device))
    expected = [[found.operations.count(letter) for found in align.traceback(a, b)] for letter in "XID"]
    assert [counts.substitutions.tolist(), counts.insertions.tolist(), counts.deletions.tolist()] == expected
    assert torch.equal(sum(counts), align.edit_distance(a, b, device=device))
    one_reference = align.error_counts(["abc", "", "xbcd"], ["abc"], device=device)
    assert torch.stack(one_reference).T.tolist() == [[0, 0, 0], [0, 0, 3], [1, 1, 0]]


def test_threads_share_one_long_path(threads):
    a, b = related_pairs([(70, 5000)], range(3))
    results = []
    for count in (1, 2):
        threads(count)
        results.append(
            [align.traceback(a, b, mode=mode) for mode in FUNCTIONS] + list(align.error_counts(a, b))
        )
    assert results[0] == results[1]


def test_word_error_rate():
    assert align.word_error_rate(["a b  c", "", "d\te"], ["a x c d", "y", "d e"]) == 3 / 7
    assert align.word_error_rate([["a", "b"], torch.tensor([1, 2])], [("a",), [1, 2]]) == 1 / 3
    assert align.word_error_rate(["a b"], [""]) == 2
    assert align.word_error_rate([], []) == 0
    with pytest.raises(TypeError, match="hypotheses: expected a list of sentences, got one str"):
        align.word_error_rate("a b", ["a b"])
    with pytest.raises(ValueError, match="references: expected 1 sentences"):
        align.word_error_rate(["a"], ["a", "b"])


def test_jiwer(device):
    jiwer = pytest.importorskip("jiwer")
    a, b = related_pairs(torch.randint(1, 150, (40, 2)).tolist(), range(12))
    hypotheses, references = ([" ".join(map(str, item)) for item in side] for side in (a, b))
    assert align.word_error_rate(hypotheses, references, device=device) == jiwer.wer(references, hypotheses)
    found = list(map(jiwer.process_words, references, hypotheses))
    totals = [item.substitutions + item.insertions + item.deletions for item in found]
    assert sum(align.error_counts(a, b, device=device)).tolist() == totals
