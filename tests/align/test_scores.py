"""edit_distance, global_score and local_score."""

import itertools
import random

import pytest
import torch

from tests.align.samples import (
    AMINO_ACIDS,
    BLOSUM62,
    FUNCTIONS,
    expected_score,
    on_device,
    recorded_cases,
    related_pairs,
    tensors,
)
from tests.reference import align as reference
from torchext import align

# On both sides of a lane's rows, of a warp's stripes and of the CPU's words and vectors.
SHAPES = [
    (0, 0),
    (0, 5),
    (7, 0),
    (1, 1),
    (2, 70),
    (8, 9),
    (15, 16),
    (16, 17),
    (17, 3),
    (31, 33),
    (32, 32),
    (33, 1),
]
SHAPES += [(48, 49), (64, 63), (65, 129), (128, 127), (129, 40)]
TALL_SHAPES = [
    (256, 31),
    (257, 33),
    (512, 64),
    (513, 65),
    (1024, 5),
    (1025, 70),
    (1041, 0),
    (2049, 97),
    (4097, 40),
]


def random_matrix(size, low, high, dtype=torch.int64):
    return torch.randint(
        low, high + 1, (size, size), generator=torch.Generator().manual_seed(size), dtype=dtype
    )


WIDE_TOKENS = [0, 1, -1, 2**8, 2**16, 2**32, 2**32 + 1, 2**63 - 1, -(2**63)]
AFFINE = {"gap_open": 5, "gap_extend": 2}
# Between them they reach every kernel: alphabet, dtype, keywords.
SCHEMES = {
    "bytes": ([0, 1, 16, 17, 255], torch.uint8, {}),
    "int32": ([0, 256, 65536, 99_999, -1, -(2**31)], torch.int32, {}),
    "small ids": (range(300), torch.int32, {}),
    "int64": (WIDE_TOKENS, torch.int64, {}),
    "affine bytes": (range(4), torch.uint8, {"match": 2, "mismatch": -3} | AFFINE),
    "positive mismatch": (range(4), torch.uint8, {"match": -1, "mismatch": 2} | AFFINE),
    "dear extension": (range(4), torch.int32, {"match": 3, "mismatch": -4, "gap_open": 1, "gap_extend": 3}),
    "free gaps": (range(4), torch.uint8, {"match": 2, "mismatch": -1, "gap_open": 0}),
    "scaled units": (range(4), torch.uint8, {"match": 0, "mismatch": 7, "gap_open": 7}),
    "32 bits": (
        range(4),
        torch.uint8,
        {"match": 9000, "mismatch": -7000, "gap_open": 8000, "gap_extend": 900},
    ),
    "64 bits": (WIDE_TOKENS, torch.int64, {"match": 2**40, "mismatch": -(2**39), "gap_open": 2**38 + 1}),
    "blosum": (AMINO_ACIDS, torch.uint8, {"matrix": BLOSUM62, "gap_open": 11, "gap_extend": 1}),
    "blosum linear": (AMINO_ACIDS, torch.int32, {"matrix": BLOSUM62, "gap_open": 2}),
    "blosum cheap gaps": (AMINO_ACIDS, torch.uint8, {"matrix": BLOSUM62, "gap_open": 2, "gap_extend": 1}),
    "blosum dear extension": (AMINO_ACIDS, torch.uint8, {"matrix": BLOSUM62, "gap_open": 2, "gap_extend": 3}),
    "asymmetric": (range(7), torch.int64, {"matrix": random_matrix(7, -5, 6, torch.int8)} | AFFINE),
    "byte scores": (range(63), torch.uint8, {"matrix": random_matrix(63, -128, 122)} | AFFINE),
    "large scores": (range(5), torch.uint8, {"matrix": random_matrix(5, -(2**35), 2**35)} | AFFINE),
    "large matrix": (range(300), torch.int32, {"matrix": random_matrix(300, -9, 5, torch.int32)} | AFFINE),
}
SETTINGS = [
    (mode, name)
    for name, (_, _, options) in SCHEMES.items()
    for mode in FUNCTIONS
    if mode != "edit" or "matrix" not in options
]


def check(mode, name, a, b, device):
    _, dtype, options = SCHEMES[name]
    actual = FUNCTIONS[mode](*tensors(a, b, dtype, device), **on_device(options, device))
    assert (actual.dtype, actual.device.type) == (torch.int64, device.type)
    assert actual.tolist() == [expected_score(x, y, mode, **options) for x, y in zip(a, b, strict=True)]


def test_the_reference_is_the_best_of_all_paths():
    a, b = related_pairs(itertools.product(range(5), repeat=2), range(3))
    for (x, y), gaps, mode in itertools.product(
        zip(a, b, strict=True), [(3, 1), (1, 4)], ["global", "local"]
    ):
        best, _ = reference.best_alignment(x, y, reference.uniform(5, -4), *gaps, mode == "local")
        assert expected_score(x, y, mode, 5, -4, None, *gaps) == best


@pytest.mark.parametrize(("mode", "name"), SETTINGS)
def test_short_pairs(mode, name, device, kernels):
    check(mode, name, *related_pairs(SHAPES, SCHEMES[name][0]), device)


@pytest.mark.parametrize("name", ["bytes", "int64", "affine bytes", "64 bits", "blosum", "asymmetric"])
def test_several_stripes(name, device, kernels):
    a, b = related_pairs(TALL_SHAPES, SCHEMES[name][0])
    check("local", name, a, b, device)
    check("global" if "matrix" in SCHEMES[name][2] else "edit", name, b, a, device)


@pytest.mark.parametrize(
    ("mode", "name", "tallest", "count"),
    [
        *[
            ("edit", name, tallest, 20_000)
            for name in ("bytes", "small ids", "int64")
            for tallest in (100, 300)
        ],
        ("edit", "bytes", 4200, 30),
        *[(mode, "blosum", 100, 9000) for mode in ("global", "local")],
        *[(mode, name, 1060, 200) for mode in ("global", "local") for name in ("blosum", "blosum linear")],
        ("local", "blosum cheap gaps", 1060, 200),
        ("global", "affine bytes", 1060, 200),
        ("global", "asymmetric", 1060, 200),
        ("global", "32 bits", 1060, 200),
    ],
)
def test_batches_that_fill_a_gpu(mode, name, tallest, count, device):
    """Lanes then serve different pairs, and tall pairs stay in the DPX kernels."""
    alphabet, dtype, options = SCHEMES[name]
    shapes = [(tallest, 35), (tallest - 19, 40), (tallest // 2, 7), (0, 9), (17, 0), (33, 38), (1, 1)]
    a, b = related_pairs(shapes, alphabet)
    expected = torch.tensor([expected_score(x, y, mode, **options) for x, y in zip(a, b, strict=True)])
    order = torch.randint(len(shapes), (count,))
    inputs = [tensor[order.to(device)] for tensor in tensors(a, b, dtype, device)]
    assert torch.equal(FUNCTIONS[mode](*inputs, **on_device(options, device)).cpu(), expected[order])


@pytest.mark.parametrize(
    ("mode", "name"), [("edit", "bytes"), ("edit", "int64"), ("local", "asymmetric"), ("global", "blosum")]
)
def test_all_pairs_and_single_items(mode, name, device, kernels):
    alphabet, dtype, options = SCHEMES[name]
    first, second = related_pairs([(70, 3), (0, 140), (9, 0), (131, 66), (40, 41), (5, 20)], alphabet)
    function, placed = FUNCTIONS[mode], on_device(options, device)
    for a, b in ((first, second[:5]), (second[:5], first)):
        expected = torch.tensor([[expected_score(x, y, mode, **options) for y in b] for x in a])
        assert torch.equal(function(*tensors(a, b, dtype, device), **placed, all_pairs=True).cpu(), expected)
        assert torch.equal(function(*tensors(a[3:4], b, dtype, device), **placed).cpu(), expected[3])
        assert torch.equal(function(*tensors(a, b[:1], dtype, device), **placed).cpu(), expected[:, 0])
    assert function(*tensors(first[:1], [], dtype, device), **placed).shape == (0,)
    assert function(*tensors(first, [], dtype, device), **placed, all_pairs=True).shape == (6, 0)


@pytest.mark.parametrize("name", ["blosum", "asymmetric", "blosum cheap gaps"])
def test_one_query_against_many(name, device, kernels):
    alphabet, dtype, options = SCHEMES[name]
    a, b = related_pairs([(45, 60), (45, 0), (45, 23)], alphabet)
    placed = on_device(options, device)
    actual = align.local_score(*tensors(a[:1], b * 400, dtype, device), **placed)
    assert actual.tolist() == [expected_score(a[0], y, "local", **options) for y in b] * 400
    actual = align.global_score(*tensors(b * 400, a[:1], dtype, device), **placed)
    assert actual.tolist() == [expected_score(y, a[0], "global", **options) for y in b] * 400


@pytest.mark.parametrize("name", ["blosum", "affine bytes", "int64", "dear extension"])
@pytest.mark.parametrize("mode", ["global", "local"])
def test_a_few_long_pairs(mode, name, device):
    check(mode, name, *related_pairs([(1100, 300), (1030, 64), (3, 200)], SCHEMES[name][0]), device)


def test_random_scoring(device, kernels):
    draw = random.Random(0)
    for seed in range(120):
        size = 2 ** draw.choice([2, 5, 7, 9, 12, 15, 24, 31, 44])
        options = {name: draw.randrange(size) for name in ("gap_open", "gap_extend")}
        if seed % 2:
            options["matrix"] = random_matrix(3, -draw.randrange(size), draw.randrange(size))
        else:
            options |= {"match": draw.randrange(-1, size), "mismatch": draw.randrange(-size, 2)}
        mode = draw.choice(["global", "local"])
        a, b = related_pairs([(draw.randrange(150), draw.randrange(150)) for _ in range(2)], range(3), seed)
        actual = FUNCTIONS[mode](*tensors(a, b, torch.uint8, device), **on_device(options, device))
        assert actual.tolist() == [
            expected_score(x, y, mode, **options) for x, y in zip(a, b, strict=True)
        ], seed


@pytest.mark.parametrize("limit", [2**15, 2**16, 2**31])
def test_scores_around_the_limits_of_cells(limit, device, kernels):
    """Wherever the choice of cells changes, the largest and the smallest scores are still exact."""
    same = torch.zeros(1, 200, dtype=torch.uint8, device=device)
    for unit in range(limit // 200 - 4, limit // 200 + 3):
        assert align.local_score(same, same, match=unit, gap_open=2, gap_extend=1).item() == 200 * unit
        assert align.global_score(same, same, match=unit, gap_open=0).item() == 200 * unit
    for unit in range(limit // 400 - 5, limit // 400 + 3):
        assert (
            align.global_score(same, same + 1, match=0, mismatch=-3 * unit, gap_open=unit).item()
            == -400 * unit
        )


def test_a_local_score_that_outgrows_16_bits_late(device, kernels):
    a = torch.zeros(3, 700, dtype=torch.uint8, device=device)
    lengths = torch.tensor([700, 400, 3], device=device)
    assert align.local_score(a, a, lengths, match=60).tolist() == [42_000, 24_000, 180]


@pytest.mark.parametrize("mode", FUNCTIONS)
def test_threads_share_one_long_pair(mode, threads):
    inputs = tensors(*related_pairs([(16_000, 8500), (10, 12)], range(4)), torch.uint8, "cpu")
    options = {} if mode == "edit" else {"match": 9, "mismatch": -3} | AFFINE
    threads(1)
    alone = FUNCTIONS[mode](*inputs, **options)
    threads(2)
    assert torch.equal(FUNCTIONS[mode](*inputs, **options), alone)


@pytest.mark.cuda
def test_a_million_symbols_take_linear_memory():
    a = torch.randint(4, (1, 10**6), dtype=torch.uint8, device="cuda")
    b = torch.cat([a[:, :300_000], a[:, 300_050:]], 1)
    b[:, 1000::100_000] = 9
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert align.edit_distance(a, b).item() == 60
    for function in (align.global_score, align.local_score):
        assert function(a, b, match=2, mismatch=-3, **AFFINE).item() == 2 * 999_940 - 30 - 103
    assert torch.cuda.max_memory_allocated() - before < 40e6


@pytest.mark.cuda
@pytest.mark.large
def test_more_than_2_31_symbols():
    a = torch.zeros(2**24 + 8, 128, dtype=torch.uint8, device="cuda")
    a[-1, -3:] = 1
    assert align.edit_distance(a, a[:1])[-2:].tolist() == [0, 3]
    matrix = torch.tensor([[2, -9], [-9, 2]], device="cuda")
    assert align.local_score(a, a[:1], matrix=matrix, gap_open=9)[-2:].tolist() == [256, 250]


@pytest.mark.cuda
def test_pairs_that_take_several_launches():
    a, b = (torch.randint(20, (count, 5000), dtype=torch.uint8, device="cuda") for count in (100, 80))
    for function, options in ((align.edit_distance, {}), (align.local_score, {"match": 20} | AFFINE)):
        table = function(a, b, all_pairs=True, **options)
        assert torch.equal(table[-80:].diagonal().cpu(), function(a[-80:].cpu(), b.cpu(), **options))


def test_lists(device):
    a, b = ["kitten", "", "naïve", "a\0", "😀x", "\ud800"], ["sitting", "ab", "naive", "a", "😁x", "\udc00"]
    distances = align.edit_distance(a, b, device=device)
    assert (distances.tolist(), distances.device.type) == ([3, 2, 1, 1, 1, 1], device.type)
    assert align.edit_distance(
        ["naïve".encode(), b"\0\0"], [b"naive", bytearray(1)], device=device
    ).tolist() == [2, 1]
    assert align.edit_distance([[1, 2**40, 3], []], [[1, 3]], device=device).tolist() == [1, 2]
    assert align.edit_distance([], [], device=device).shape == (0,)
    assert align.edit_distance([""], [""], device=device).tolist() == [0]
    codes = torch.tensor([[97, 98, 99]], device=device)
    assert align.edit_distance(codes, ["abc", "é"], [2]).tolist() == [1, 2]
    assert (
        align.global_score(
            [b"\0\1"], [b"\0\1"], matrix=torch.eye(2, dtype=torch.int64), gap_open=1, device=device
        ).item()
        == 2
    )


def test_mixed_dtypes_compare_by_value(device):
    a = torch.tensor([[255, 1]], dtype=torch.uint8, device=device)
    b = torch.tensor([[-1, 257]], dtype=torch.int32, device=device)
    c = torch.tensor([[2**32 - 1, 257]], device=device)
    for gaps in ({}, AFFINE):
        for copies in (1, 100):
            distances = [
                align.edit_distance(x.repeat(1, copies), y.repeat(1, copies), **gaps)
                for x, y in ((a, b), (b, c))
            ]
            assert torch.cat(distances).tolist() == [2 * copies, copies]


ROW = torch.zeros(2, 3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        (("ab", "ab"), {}, TypeError, "a: expected a .* list of sequences, got str"),
        ((["a", b"b"], ["a"]), {}, TypeError, "a: expected only str"),
        ((["a"], [b"a"]), {}, TypeError, "both str or both bytes"),
        (([[0.5]], [[1]]), {}, TypeError, "a: expected tokens that are integers"),
        ((["a"], ["a"], [1]), {}, ValueError, "a_lengths: expected None"),
        ((ROW[0], ROW), {}, ValueError, r"a: expected shape \[B, L\], got \[3\]"),
        ((ROW, ROW.float()), {}, ValueError, "b: expected dtype uint8, int32 or int64, got float32"),
        ((ROW, ROW.T), {}, ValueError, "b: expected 2 items, as in a, or 1, got 3"),
        ((ROW, ROW, ROW[0]), {}, ValueError, r"a_lengths: expected shape \[2\], got \[3\]"),
        (
            (ROW, ROW, None, [3, 4]),
            {},
            ValueError,
            "b_lengths: expected lengths from 0 to 3, got 4 for item 1",
        ),
        ((ROW, ROW, [-1, 0]), {}, ValueError, "a_lengths: expected lengths from 0 to 3, got -1 for item 0"),
        ((ROW[:, :1].expand(2, 2**28 + 1), ROW), {}, ValueError, r"a: expected at most 2\^28 symbols"),
        ((ROW, ROW), {"gap_open": -11}, ValueError, "gap_open: expected a cost of 0 or more, got -11"),
        ((ROW, ROW), {"gap_extend": 0.5}, ValueError, "gap_extend: expected a whole number"),
        ((ROW, ROW), {"match": 2**54}, ValueError, r"sums stay below 2\^55"),
        ((ROW, ROW), {"match": 2**70}, ValueError, r"match: expected a magnitude below 2\^55"),
        ((ROW, ROW), {"matrix": ROW}, ValueError, r"matrix: expected shape \[2, 2\], got \[2, 3\]"),
        ((ROW, ROW), {"matrix": torch.eye(2)}, ValueError, "matrix: expected an integer dtype"),
        ((ROW, ROW), {"matrix": "BLOSUM62"}, TypeError, "matrix: expected a"),
        (
            (ROW, ROW + 2),
            {"matrix": ROW[:, :2]},
            ValueError,
            "b: the matrix has no symbol 2, found in item 0",
        ),
        ((ROW, ROW), {"device": "meta"}, ValueError, "a: expected device meta"),
    ],
)
def test_bad_arguments(arguments, options, error, message):
    with pytest.raises(error, match=message):
        align.global_score(*arguments, **{"gap_open": 1} | options)


@pytest.mark.cuda
def test_a_matrix_on_the_gpu_whose_sums_overflow(monkeypatch):
    a, matrix = ROW.cuda(), torch.full((1, 1), 2**62, device="cuda")
    assert align.global_score(a, a, matrix=matrix, gap_open=1).tolist() == [-(2**40)] * 2
    monkeypatch.setenv("TORCHEXT_CHECK", "1")
    with pytest.raises(ValueError, match=r"matrix: expected entries whose sums stay below 2\^55"):
        align.global_score(a, a, matrix=matrix, gap_open=1)


def test_scores_of_established_tools(data, device, kernels):
    for mode, options, cases in recorded_cases(data):
        for batch in [cases, *([case] for case in cases)]:
            a, b, expected = ([case[name] for case in batch] for name in ("a", "b", "expected"))
            assert FUNCTIONS[mode](a, b, device=device, **options).tolist() == expected, batch[0]["id"]


def test_rapidfuzz(device):
    levenshtein = pytest.importorskip("rapidfuzz.distance").Levenshtein
    a, b = related_pairs(torch.randint(3000, (12, 2)).tolist(), range(5000))
    assert align.edit_distance(a, b, device=device).tolist() == list(map(levenshtein.distance, a, b))
    weighted = [levenshtein.distance(x, y, weights=(2, 2, 3)) for x, y in zip(a, b, strict=True)]
    assert align.edit_distance(a, b, mismatch=3, gap_open=2, device=device).tolist() == weighted


@pytest.mark.parametrize("mode", ["global", "local"])
@pytest.mark.parametrize(("gap_open", "gap_extend"), [(11, 1), (4, 4), (1, 3)])
def test_biopython(mode, gap_open, gap_extend, device):
    peer = pytest.importorskip("Bio.Align")
    aligner = peer.PairwiseAligner(mode=mode, open_gap_score=-gap_open, extend_gap_score=-gap_extend)
    aligner.substitution_matrix = peer.substitution_matrices.load("BLOSUM62")
    sides = related_pairs(torch.randint(1, 700, (10, 2)).tolist(), AMINO_ACIDS)
    a, b = ([bytes(item).decode() for item in side] for side in sides)
    actual = FUNCTIONS[mode](a, b, matrix=BLOSUM62, gap_open=gap_open, gap_extend=gap_extend, device=device)
    assert actual.tolist() == list(map(aligner.score, a, b))


@pytest.mark.parametrize("name", ["bytes", "int64"])
@pytest.mark.parametrize("longest", [16, 17, 32, 33, 64])
def test_all_pairs_of_short_sequences(name, longest, device, kernels):
    alphabet, dtype, _ = SCHEMES[name]
    a, b = related_pairs(
        [(longest, longest - 1), (0, 0), *torch.randint(longest, (35, 2)).tolist()], alphabet
    )
    expected = torch.tensor([[expected_score(x, y, "edit") for y in b[:3]] for x in a])
    assert torch.equal(align.edit_distance(*tensors(a, b[:3], dtype, device), all_pairs=True).cpu(), expected)
    assert torch.equal(
        align.edit_distance(*tensors(b[:3], a, dtype, device), all_pairs=True).cpu(), expected.T
    )
    assert torch.equal(align.edit_distance(*tensors(b[:1], a, dtype, device)).cpu(), expected[:, 0])
