"""Values and gradients against the reference, at sizes on both sides of every kernel's tiles."""

import math
import random

import pytest
import torch
from torch import randint, randn

from tests.checks import assert_near, assert_same_bits
from tests.matrix.compare import DTYPES, LAYOUTS, compare, results, tolerance_of
from tests.reference import matrix as reference
from torchext import matrix

VARIANTS = [(torch.float32, layout) for layout in LAYOUTS] + [(dtype, "dense") for dtype in DTYPES[1:]]


@pytest.fixture(params=VARIANTS, ids=lambda variant: f"{variant[0]}-{variant[1]}")
def check(request, device):
    dtype, layout = request.param
    return lambda name, *args, **options: compare(name, device, *args, dtype=dtype, layout=layout, **options)


def test_splice(check):
    check("splice", randn(9, 40), [-2, -1, 0, 1, 2])
    check("splice", randn(4, 9, 13), [3, -20, 3, 0, 10**12], torch.tensor([9, 0, 1, 5]))
    check("splice", randn(2, 3, 4, 1), [-1], randint(0, 5, (2, 3)))
    check("splice", randn(5, 2), list(range(-130, 130)))
    for width in (4, 12):  # an odd number of whole runs
        check("splice", randn(4, 9, width), [3, -20, 3, 0], torch.tensor([9, 0, 1, 5]))


@pytest.mark.parametrize("p", [1, 2, 1.5, 7, math.inf])
def test_group_pnorm(check, p):
    for rows, groups, size in [(3, 5, 1), (23, 35, 10), (9, 9, 64), (7, 3, 65), (2, 2, 1100)]:
        check("group_pnorm", randn(rows, groups * size), size, p)


def test_scale_groups(check):
    for shape, size in [
        ((3, 7), 1),
        ((2, 3, 5), 3),
        ((23, 35), 10),
        ((5,), 64),
        ((3, 2), 300),
        ((7, 4), 3),
        ((2, 1), 4),
    ]:
        check("scale_groups", randn(*shape[:-1], shape[-1] * size), randn(shape))


def test_gathers(check):
    for shape in [(1, 1), (19, 24), (2, 3, 9, 7)]:
        check("gather_rows", randn(shape), randint(-1, shape[-2], (41,)))
        check("gather_columns", randn(shape), randint(-1, shape[-1], (41,)))
    check("gather_columns", randn(5), torch.tensor([4, -1]))


def test_sum_column_ranges(check):
    ranges = torch.cat([randint(0, 71, (20, 2)).sort().values, torch.tensor([[0, 0], [70, 70], [0, 70]])])
    check("sum_column_ranges", randn(2, 11, 70), ranges)
    check("sum_column_ranges", randn(9), torch.tensor([[4, 6]]))


def coarse(*shape):
    """Values whose sums over many rows are exact. Otherwise a tiny block's gradient could be all rounding."""
    return (256 * randn(shape)).round() / 256


@pytest.mark.parametrize("transpose", [False, True])
def test_block_diag_matmul(check, transpose):
    many = [(1 + n % 3, 1 + n % 5) for n in range(70)]
    for leading, shapes in [
        ((), [(3, 2)]),
        ((2, 3), [(3, 2), (0, 2), (1, 1), (4, 0), (17, 130)]),
        ((771,), [(3, 5), (1, 7), (9, 1)]),
        ((512,), many),
    ]:
        width = sum(shape[transpose] for shape in shapes)
        check("block_diag_matmul", coarse(*leading, width), [randn(shape) for shape in shapes], transpose)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_many_blocks_of_unlike_shapes(device, dtype, layout):
    """On the GPU they share launches. The rows are enough to be summed in parts, with a rest."""
    shapes = [(1, 1), (130, 33), (16, 129), (0, 3), (32, 0), *((n % 19 + 1, n % 7 + 1) for n in range(50))]
    height, width = map(sum, zip(*shapes, strict=True))
    options = {"dtype": dtype, "layout": layout}
    rows = 777 if device.type == "cuda" else 5
    compare("block_diag_matmul", device, coarse(rows, height), [randn(shape) for shape in shapes], **options)
    compare("matmul_diag_blocks", device, randn(2, height, 37), randn(2, 37, width), shapes, **options)


def test_matmul_diag_blocks(check):
    shapes = [(3, 2), (0, 2), (1, 1), (5, 9)]
    for leading, depth in [((), 0), ((), 1), ((), 1030), ((2, 3), 7)]:
        check("matmul_diag_blocks", randn(*leading, 9, depth), randn(*leading, depth, 14), shapes)


@pytest.mark.parametrize("name", ["diag_matmul", "trace_matmul"])
def test_diagonal_products(check, name):
    sizes = [((), 1, 1), ((), 3, 0), ((), 68, 132), ((2,), 131, 140), ((2, 3), 5, 7), ((), 2, 66_000)]
    for leading, rows, depth in sizes:
        a, b = randn(*leading, rows, depth), randn(*leading, depth, rows)
        check(name, a, b)
        check(name, a, b.mT.contiguous().mT)
    check(name, randn(1100, 70).T, randn(1100, 70))
    check(name, randn(9, 3500), randn(9, 3500).T)


@pytest.mark.parametrize("shape", [(1,), (32,), (2, 3, 5), (2, 67)], ids=str)
def test_triangles(check, shape):
    *leading, side = shape
    square, packed = randn(*shape, side), randn(*leading, side * (side + 1) // 2)
    for source, fill in [("lower", "lower"), ("upper", "upper"), ("mean", "symmetric")]:
        check("pack_triangle", square, source)
        check("symmetrize", square, source)
        check("unpack_triangle", packed, fill)
    check("packed_diagonal", packed)
    check("update_packed_diagonal", packed, -1.5, 0.25)
    check("triangular_gram", square)


def test_elementwise(check):
    for shape in [(1,), (7, 13), (2, 3, 2, 24)]:
        check("mul_div", randn(shape), randn(shape), randint(-2, 3, shape).float())
        check("rescale_bias", randn(shape), 1 + 99 * torch.rand(shape), 0.301, 2.0, 100.0)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_frame_cross_entropy(check, reduction):
    for *leading, width in [(5,), (3, 1), (1100, 7), (2, 5, 131), (5, 3500), (3, 9001)]:
        targets = randint(0, width, leading)
        targets.view(-1)[1::3] = -100
        check("frame_cross_entropy", 3 * randn(*leading, width), targets, reduction=reduction)


def test_sparse_log_likelihood(check):
    for count in (1, 40, 3000):
        cells = randint(0, 9, (count,)), randint(0, 13, (count,))
        check("sparse_log_likelihood", torch.rand(9, 13) + 0.1, *cells, torch.rand(count) - 0.2)


@pytest.mark.parametrize(("dtype", "layout"), VARIANTS, ids=str)
def test_l1_step(device, dtype, layout):
    weight, grad = (randint(-16, 17, (2, 7, 13)) / 8 for _ in range(2))  # exact in every dtype
    expected = reference.l1_step(weight, grad, 0.25, 0.5)
    assert (expected[1] != grad).any()
    given = [LAYOUTS[layout](x.to(device, dtype, copy=True)) for x in (weight, grad)]
    matrix.l1_step_(*given, 0.25, 0.5)
    assert_same_bits([x.float().cpu() for x in given], list(expected))


def test_l1_step_writes_through_any_view_and_tells_autograd(device):
    weight, grad = (randn(3, 4, 2, 5, device=device).transpose(0, 1) for _ in range(2))
    expected = reference.l1_step(weight, grad, 0.25, 0.5)
    product = (weight * torch.ones((), device=device, requires_grad=True)).sum()
    matrix.l1_step_(weight, grad, 0.25, 0.5)
    assert_same_bits((weight, grad), expected)
    with pytest.raises(RuntimeError, match="inplace"):
        product.backward()


def test_random_shapes_and_views(device):
    draw = random.Random(0)
    for _ in range(25):
        leading = [draw.randint(1, 4) for _ in range(draw.randint(0, 2))]
        rows, groups, size = draw.randint(1, 40), draw.randint(1, 9), draw.randint(1, 80)
        x = randn(*reversed(leading), rows, groups * size).permute(*reversed(range(len(leading))), -2, -1)
        options = {"layout": draw.choice(list(LAYOUTS))}
        compare("group_pnorm", device, x, size, draw.choice([1, 2, 2.5, math.inf]), **options)
        compare("scale_groups", device, x, randn(*leading, rows, groups), **options)
        compare(
            "splice", device, x, draw.choices(range(-9, 9), k=3), randint(0, rows + 1, leading), **options
        )
        compare("diag_matmul", device, x, randn(*leading, groups * size, rows), **options)
        compare("frame_cross_entropy", device, x, randint(0, size, (*leading, rows)), **options)


@pytest.mark.parametrize("p", [2, 3, 40])
@pytest.mark.parametrize("size", [4, 100])
@pytest.mark.parametrize(
    ("dtype", "scales"),
    [(torch.float32, (1e30, 1e-30, 1e37)), (torch.float64, (1e300, 1e-300)), (torch.float16, (2000,))],
    ids=str,
)
def test_norms_whose_powers_overflow_or_vanish(device, p, size, dtype, scales):
    for scale in scales:
        x = (randn(3, 2 * size, dtype=torch.float64) * scale).to(dtype).double()
        norms, grad = results(matrix.group_pnorm, (x, size, p), lambda x: x.to(device, dtype))
        expected = results(reference.group_pnorm, (x / scale, size, p), lambda x: x)
        assert_near(norms.double() / scale, expected[0], tolerance_of(dtype))
        assert_near(grad, expected[1], tolerance_of(dtype))


@pytest.mark.parametrize("p", [1, 2, 3, math.inf])
@pytest.mark.parametrize("size", [3, 70])
def test_norms_of_special_groups(device, p, size):
    x = torch.zeros(5, size, device=device)
    x[1:, 1] = torch.tensor([math.nan, -math.inf, 1e-42, -3e38])
    x.requires_grad_()
    norms = matrix.group_pnorm(x, size, p)
    torch.testing.assert_close(norms[:, 0], x[:, 1].abs(), rtol=1e-6, atol=0, equal_nan=True)
    (grad,) = torch.autograd.grad(norms.sum(), x)
    assert grad[1, 1].isnan()
    assert_near(grad[[0, 3, 4]], x[[0, 3, 4]].sign(), 1e-6)


@pytest.mark.parametrize("size", [3, 70, 1100])
def test_each_norm_is_right_whatever_its_size_and_its_neighbours(device, size):
    """Squares are summed as they are while that is safe, and scaled otherwise."""
    scales = 2.0 ** torch.arange(-100, 100, dtype=torch.float64)[torch.randperm(200), None]
    x = randn(200, size).double()
    norms, grad = results(matrix.group_pnorm, (x * scales, size), lambda x: x.to(device, torch.float32))
    expected = results(reference.group_pnorm, (x, size), lambda x: x)
    assert_near(norms.cpu() / scales, expected[0], 1e-6)
    assert_near(grad, expected[1], 1e-6)
    assert_same_bits(norms, matrix.group_pnorm(x.float().to(device), size) * scales.float().to(device))


def test_tied_maxima_share_the_gradient(device):
    x = torch.tensor([2.0, -2, 1, 2, 0, 0, 0, 0], device=device, requires_grad=True)
    matrix.group_pnorm(x, 4, math.inf).sum().backward()
    assert_near(x.grad, [1 / 3, -1 / 3, 0, 1 / 3, 0, 0, 0, 0], 1e-7)


@pytest.mark.parametrize("width", [6, 5000])
def test_argmax_and_loss_of_special_rows(device, width):
    logits = torch.zeros(5, width)
    logits[1, [2, -1]] = 1
    logits[2, [3, -1]] = math.nan
    logits[3, :-1] = -math.inf
    logits[4] = randn(width) + 30_000
    targets = torch.full((5,), width - 1)
    loss, argmax = matrix.frame_cross_entropy(logits.to(device), targets.to(device), reduction="none")
    assert argmax.tolist() == logits.argmax(-1).tolist()
    assert_near(loss, reference.frame_cross_entropy(logits.double(), targets, reduction="none")[0], 1e-6)
    compare("frame_cross_entropy", device, logits[3:], targets[3:])


def test_cross_entropy_of_padding_alone_is_zero(device):
    loss, _, grad = compare("frame_cross_entropy", device, randn(3, 4), torch.full((3,), -100))
    assert loss == 0 and not grad.any()


def test_what_is_not_read_may_be_nan(device):
    x = randn(37, 37, device=device)
    poisoned = x.masked_fill(torch.ones_like(x).triu(1).bool(), math.nan)
    for function in (matrix.pack_triangle, matrix.symmetrize, matrix.triangular_gram):
        assert_same_bits(*(results(function, (given,), lambda x: x) for given in (poisoned, x)))
    row = torch.tensor([1, math.nan, 2, 3], device=device)
    assert matrix.sum_column_ranges(row, torch.tensor([[0, 1], [2, 4]], device=device)).tolist() == [1, 5]
    assert matrix.update_packed_diagonal(row[1:], 0, 7).tolist() == [7, 2, 7]


def test_scattered_gradients_are_exact_and_repeat_their_bits(device):
    index = randint(0, 3, (20_000,))
    ranges = torch.stack([index, index + 2], 1)[:2000]
    for name, *arguments in [
        ("gather_rows", randn(3, 5), index),
        ("gather_columns", randn(5, 3), index),
        ("sum_column_ranges", randn(3, 4), ranges),
        ("sparse_log_likelihood", torch.rand(3, 3) + 0.1, index, index.flip(0), randn(20_000) + 1),
    ]:
        assert_same_bits(compare(name, device, *arguments), compare(name, device, *arguments))


def test_each_cell_of_a_sparse_gradient_keeps_its_own_precision(device):
    probs = torch.tensor([[0.5, 0.5, 0, 0.5]], device=device, requires_grad=True)
    columns = torch.tensor([0, 1, 1, 2], device=device)
    weights = torch.tensor([1e30, 1e-30, 2e-30, 0], device=device)
    result = matrix.sparse_log_likelihood(probs, torch.zeros_like(columns), columns, weights)
    result.sum.backward()
    assert_near(result.sum, 1e30 * math.log(0.5), 1e-6)
    torch.testing.assert_close(probs.grad.cpu(), torch.tensor([[2e30, 6e-30, 0, 0]]), rtol=1e-6, atol=0)


def test_a_sparse_gradient_does_not_depend_on_which_entry_comes_first(device):
    weights = randn(300, dtype=torch.float64) * 2.0 ** randint(-40, 40, (300,))
    entries, probs = (torch.zeros(300).long(), randint(0, 100, (300,)), weights), torch.rand(1, 100) + 0.1
    gradients = [
        results(
            matrix.sparse_log_likelihood,
            (probs.double(), *(x[order] for x in entries)),
            lambda x: x.to(device),
        )[2]
        for order in (torch.arange(300), torch.randperm(300))
    ]
    assert_same_bits(*gradients)


def test_weights_that_are_not_finite_spoil_only_their_own_cell(device):
    inf, nan = math.inf, math.nan
    pairs = torch.tensor([[inf, 1], [2, -inf], [inf, -inf], [nan, 1], [inf, inf], [1, 2]], device=device)
    probs = torch.full((1, 6), 0.5, device=device, requires_grad=True)
    columns = torch.arange(12, device=device) // 2
    total, _ = matrix.sparse_log_likelihood(probs, torch.zeros_like(columns), columns, pairs.flatten())
    assert_near(torch.autograd.grad(total, probs)[0], [[inf, -inf, nan, nan, inf, 6]], 0)


@pytest.mark.parametrize("result", [0, 1])
@pytest.mark.parametrize("leaf", [0, 3])
def test_one_sparse_result_gives_one_gradient(device, result, leaf):
    given = [torch.rand(3, 4).double() + 0.1, randint(0, 3, (20,)), randint(0, 4, (20,)), randn(20).double()]
    given = [x.to(device) for x in given]
    given[leaf].requires_grad_()
    (actual,) = torch.autograd.grad(matrix.sparse_log_likelihood(*given)[result], given[leaf])
    wanted = reference.sparse_log_likelihood(*given)[result] + 0 * given[leaf].sum()
    assert_near(actual, torch.autograd.grad(wanted, given[leaf])[0], 1e-12)


def test_gradients_of_mostly_zeros_are_cleared_to_their_last_byte(check):
    """Several stretches, of which the last ends inside a packet."""
    entries = torch.tensor([0, 2, 1]), torch.tensor([0, 8514, 4000]), torch.rand(3)
    for arguments in [
        ("sparse_log_likelihood", torch.rand(3, 8515) + 0.1, *entries),
        *(("packed_diagonal", randn(shape)) for shape in [(3, 8515), (3, 2839, 3), (8515, 1)]),
    ]:
        for _ in range(3):
            # The next round is likely to be given this memory.
            torch._foreach_add_([result.detach() for result in check(*arguments)], math.nan)


def test_long_float32_sums_do_not_drift(device):
    x = torch.zeros(30_000, 1, device=device, requires_grad=True)
    spliced = matrix.splice(x, [30_000])
    assert_near(torch.autograd.grad(spliced, x, torch.full_like(spliced, 0.1))[0][-1], [3000], 1e-6)
    a, b = torch.rand(1, 3_000_001), torch.rand(3_000_001, 1)
    assert_near(
        matrix.matmul_diag_blocks(a.to(device), b.to(device), [(1, 1)])[0], a.double() @ b.double(), 1e-5
    )


def test_mul_div_survives_a_product_out_of_range(device):
    a, b, c = torch.tensor(
        [[1e30, 1e-30, 1e-20, 0], [2e30, -2e-30, 1e-22, 1e30], [4e30, 4e-30, 1e-20, 1e-30]]
    )
    actual = matrix.mul_div(a.to(device), b.to(device), c.to(device))
    torch.testing.assert_close(actual.cpu(), torch.tensor([5e29, -5e-31, 1e-22, 0]), rtol=1e-6, atol=0)


def test_a_total_and_rates_may_be_tensors(check, device):
    check("rescale_bias", randn(7, 13), 1 + 99 * torch.rand(7, 13), 0.301, 2.0, torch.tensor(100))
    weight, grad = randn(2, 50, device=device)
    expected = reference.l1_step(weight, grad, 0.25, 0.5)
    matrix.l1_step_(weight, grad, torch.tensor(0.25), torch.tensor(0.5, device=device))
    assert_same_bits((weight, grad), expected)


def test_an_idle_unit_gets_the_largest_factor(device):
    bias, activity = torch.tensor([[6.0, 6, 6], [0, 5, 10]], device=device)
    assert_near(matrix.rescale_bias(bias, activity, 0.5, 1.5, 10), [4, 6, 9], 1e-7)


@pytest.mark.parametrize(
    ("target", "total"), [(2.0**-33, 2.0**-100), (2.0**-7, 2.0**-123), (2.0**-30, 2.0**150)]
)
def test_a_bias_is_rescaled_whatever_the_size_of_the_total(device, target, total):
    factors = torch.tensor([0.5, 1, 1.5], dtype=torch.float64)
    activity = (factors * target * total).to(device, torch.float32)
    assert_near(matrix.rescale_bias(torch.ones_like(activity), activity, target, 4, total), factors, 1e-7)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_blocks_of_a_size_for_tensor_cores_may_lie_at_odd_addresses(dtype):
    blocks = [randn(side, side) for side in (1, 64, 64, 64, 63)]
    compare("block_diag_matmul", "cuda", randn(1024, 256), blocks, dtype=dtype)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_products_stay_float32_whatever_pytorch_allows(device, precision):
    """Only processors with bfloat16 instructions, and GPUs, have a way to fail this."""
    torch.set_float32_matmul_precision(precision)
    try:
        compare("triangular_gram", device, randn(256, 256))
        compare("block_diag_matmul", device, randn(512, 384), [randn(128, 128) for _ in range(3)])
    finally:
        torch.set_float32_matmul_precision("highest")
