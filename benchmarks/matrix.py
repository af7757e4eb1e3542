"""The matrix operators against the strongest PyTorch formulations that we know, eager and compiled.

Times are of forward plus backward in float32 unless a row's name says otherwise, both as replays of CUDA
graphs and from Python. A floor is the bytes that must move over the measured copy rate.
"""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, randint, randn

from benchmarks.harness import Bench, check
from torchext import matrix

Function = Callable[..., Any]
Work = Callable[[], list[Tensor]]
ROWS, WIDTH, GROUP = 32_768, 3_500, 10
UTTERANCES, OFFSETS = 64, (-2, -1, 0, 1, 2)
BLOCK_ROWS, SQUARES, SIDE = 4_096, 64, 1_024


@dataclass
class Problem:
    #: Functions of `tensors`. All are checked against the first baseline in float64.
    ours: Function
    baselines: dict[str, Function]
    tensors: Sequence[Tensor]
    #: The bytes that must move, as a multiple of the first tensor's.
    passes: float
    backward: bool = True
    #: Wraps each function, outside its compilation.
    around: Callable[[Function], Function] = lambda function: function

    def work(self, function: Function, dtype: torch.dtype = torch.float32) -> Work:
        """A call of `function` that gives its results, and then the gradients of the floating ones."""
        leaves = [x.detach().to(dtype).requires_grad_(self.backward) for x in self.tensors]
        if not self.backward:
            return lambda: listed(self.around(function)(*leaves))
        torch.manual_seed(1)
        shaped = listed(self.ours(*self.tensors))
        incoming = [torch.randn_like(x).to(dtype) for x in shaped if x.is_floating_point()]

        def both() -> list[Tensor]:
            results = listed(function(*leaves))
            gradients = torch.autograd.grad(results[: len(incoming)], leaves, incoming)
            return [*(x.detach() for x in results), *gradients]

        return both

    def checked_work(self, name: str) -> dict[str, Work]:
        functions = {"ours": self.ours}
        for key, function in self.baselines.items():
            functions[f"{key}_eager"] = function
            functions[f"{key}_compiled"] = torch.compile(function, fullgraph=True, dynamic=False)
        expected = self.work(next(iter(self.baselines.values())), torch.float64)()
        works = {key: self.work(function) for key, function in functions.items()}
        for key, work in works.items():
            for actual, wanted in zip(work(), expected, strict=True):
                check(f"{name} ({key})", actual, wanted, 3e-5 if wanted.is_floating_point() else 0)
        return works


def listed(results: Tensor | Sequence[Tensor]) -> list[Tensor]:
    return [results] if isinstance(results, Tensor) else list(results)


def indexed_splice(x: Tensor) -> Tensor:
    frames = torch.arange(x.shape[1], device=x.device)[:, None]
    offsets = torch.arange(OFFSETS[0], OFFSETS[-1] + 1, device=x.device)
    return x[:, (frames + offsets).clamp(0, x.shape[1] - 1)].flatten(2)


class GivenGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Function, gradient: Function) -> Any:
        ctx.gradient = gradient
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.gradient(grad, *ctx.saved_tensors), None, None


def with_gradient(function: Function, gradient: Function) -> Function:
    """`function` with a custom backward pass, `gradient(grad, x)`, which can do without atomic additions."""
    return lambda x: GivenGradient.apply(x, function, gradient)


def shifted_slices(grad: Tensor, _: Tensor) -> Any:
    parts = list(zip(OFFSETS, grad.chunk(len(OFFSETS), 2), strict=True))
    frames = torch.arange(grad.shape[1], device=grad.device)[:, None]
    first = sum(part[:, :-offset].sum(1, keepdim=True) for offset, part in parts if offset < 0)
    last = sum(part[:, -offset:].sum(1, keepdim=True) for offset, part in parts if offset > 0)
    inner = sum(F.pad(part, (0, 0, offset, -offset)) for offset, part in parts)
    return inner + (frames == 0) * first + (frames == grad.shape[1] - 1) * last


def splice() -> Problem:
    baselines = {"index": indexed_splice, "custom": with_gradient(indexed_splice, shifted_slices)}
    return Problem(lambda x: matrix.splice(x, OFFSETS), baselines, [randn(UTTERANCES, 1000, 512)], 12)


def group_pnorm() -> Problem:
    return Problem(
        lambda x: matrix.group_pnorm(x, GROUP),
        {
            "norm": lambda x: torch.linalg.vector_norm(x.view(ROWS, -1, GROUP), dim=-1),
            "squares": lambda x: x.view(ROWS, -1, GROUP).square().sum(-1).sqrt(),
        },
        [randn(ROWS, WIDTH)],
        3 + 2 / GROUP,
    )


def scale_groups() -> Problem:
    return Problem(
        matrix.scale_groups,
        {"view": lambda x, scales: (x.view(ROWS, -1, GROUP) * scales[..., None]).flatten(1)},
        [randn(ROWS, WIDTH), randn(ROWS, WIDTH // GROUP)],
        5 + 3 / GROUP,
    )


def gather(ours: Function, dim: int) -> Problem:
    x = randn(ROWS, WIDTH)
    index = torch.randperm(x.shape[dim])
    return Problem(lambda x: ours(x, index), {"select": lambda x: x.index_select(dim, index)}, [x], 4)


def sum_column_ranges() -> Problem:
    """Uneven ranges that tile the row, so that PyTorch can add by an index."""
    count = WIDTH // GROUP
    owners = randint(0, count, (WIDTH,)).sort().values
    edges = torch.searchsorted(owners, torch.arange(count + 1))
    ranges = torch.stack([edges[:-1], edges[1:]], 1)
    reach = edges[:-1, None] + torch.arange(int(edges.diff().max()))
    inside, reach = reach < edges[1:, None], reach.clamp(max=WIDTH - 1)
    return Problem(
        lambda x: matrix.sum_column_ranges(x, ranges),
        {
            "index_add": lambda x: x.new_zeros(ROWS, count).index_add(1, owners, x),
            "custom": with_gradient(
                lambda x: torch.where(inside, x[:, reach], 0).sum(2), lambda grad, _: grad[:, owners]
            ),
        },
        [randn(ROWS, WIDTH)],
        2 + 2 / GROUP,
    )


def block_shapes() -> tuple[list[int], list[int]]:
    draw = random.Random(0)
    return [draw.randint(16, 128) for _ in range(64)], [draw.randint(16, 128) for _ in range(64)]


def padding(inside: Tensor) -> tuple[Function, Function]:
    """From `[N, the count of inside]` to `[blocks, N, width]`, and back. Each is the other's gradient."""
    columns = (inside.flatten().cumsum(0) - 1).view_as(inside)
    blocks, places = inside.nonzero().T.contiguous()

    def pad(x: Tensor, *_: Tensor) -> Tensor:
        return torch.where(inside, x[:, columns], 0).transpose(0, 1)

    def cut(x: Tensor, *_: Tensor) -> Tensor:
        return x.transpose(0, 1)[:, blocks, places]

    return with_gradient(pad, cut), with_gradient(cut, pad)


def paddings(rows: list[int], columns: list[int]) -> list[tuple[Function, Function]]:
    """Those of the blocks' rows, of their columns, and of their entries."""
    high, wide = (torch.arange(max(sides)) < torch.tensor(sides)[:, None] for sides in (rows, columns))
    return [padding(high), padding(wide), padding((high[:, :, None] & wide[:, None]).flatten(1))]


def block_diag_matmul() -> Problem:
    rows, columns = block_shapes()
    (pad, _), (_, cut), (pad_blocks, _) = paddings(rows, columns)

    def padded(x: Tensor, *blocks: Tensor) -> Any:
        whole = pad_blocks(torch.cat([block.flatten() for block in blocks])[None])
        return cut(torch.bmm(pad(x), whole.view(-1, max(rows), max(columns))))

    return Problem(
        lambda x, *blocks: matrix.block_diag_matmul(x, blocks),
        {
            "loop": lambda x, *blocks: torch.cat(
                [a @ b for a, b in zip(x.split(rows, 1), blocks, strict=True)], 1
            ),
            "padded_bmm": padded,
        },
        [randn(BLOCK_ROWS, sum(rows)), *map(randn, rows, columns)],
        3 + 2 * sum(columns) / sum(rows),
    )


def matmul_diag_blocks() -> Problem:
    rows, columns = block_shapes()
    (pad_rows, _), (pad_columns, _), (_, cut) = paddings(rows, columns)

    def padded(a: Tensor, b: Tensor) -> list[Tensor]:
        flat = cut(torch.bmm(pad_rows(a.T).mT, pad_columns(b)).flatten(1)[:, None])[0]
        pieces = flat.split([r * c for r, c in zip(rows, columns, strict=True)])
        return [piece.view(r, -1) for piece, r in zip(pieces, rows, strict=True)]

    return Problem(
        lambda a, b: matrix.matmul_diag_blocks(a, b, list(zip(rows, columns, strict=True))),
        {
            "loop": lambda a, b: [x @ y for x, y in zip(a.split(rows), b.split(columns, 1), strict=True)],
            "padded_bmm": padded,
        },
        [randn(sum(rows), BLOCK_ROWS), randn(BLOCK_ROWS, sum(columns))],
        3 + 3 * sum(columns) / sum(rows),
    )


def diagonal(*, view: bool, backward: bool, trace: bool = False) -> Problem:
    # With a mean, so that a trace is not a small difference of large sums.
    tensors = [randn(ROWS, WIDTH) + 0.1, (randn(ROWS, WIDTH).T if view else randn(WIDTH, ROWS)) + 0.1]
    return Problem(
        matrix.trace_matmul if trace else matrix.diag_matmul,
        {"product": (lambda a, b: (a * b.T).sum()) if trace else (lambda a, b: (a * b.T).sum(1))},
        tensors,
        6 if backward else 2,
        backward,
    )


def spread_rows(grad: Tensor, _: Tensor) -> Tensor:
    """Packed to lower triangular, by indices that a compiler works out and need not read."""
    line = torch.arange(SIDE, device=grad.device)
    row = line[:, None]
    return torch.where(row >= line, grad[:, row * (row + 1) // 2 + line], 0)


def triangle(name: str) -> Problem:
    rows, columns = torch.tril_indices(SIDE, SIDE)
    flat, on_diagonal = rows * SIDE + columns, rows == columns
    diagonal = on_diagonal.nonzero()[:, 0]
    line = torch.arange(SIDE)
    high, low = torch.maximum(line[:, None], line), torch.minimum(line[:, None], line)
    places = (high * (high + 1) // 2 + low).flatten()
    lower = line[:, None] >= line
    square, packed = (SQUARES, SIDE, SIDE), (SQUARES, len(flat))
    table: dict[str, tuple[tuple[Any, ...], Function, tuple[int, ...], float]] = {
        "pack_triangle": ((), lambda x: x.flatten(1).index_select(1, flat), square, 2.5),
        "unpack_triangle": (("symmetric",), lambda x: x.index_select(1, places).view(square), packed, 6),
        "packed_diagonal": ((), lambda x: x.index_select(1, diagonal), packed, 1),
        "update_packed_diagonal": ((0.5, 2.0), lambda x: torch.where(on_diagonal, 0.5 * x + 2, x), packed, 4),
        "symmetrize": ((), lambda x: torch.where(lower, x, x.mT), square, 3.5),
        "triangular_gram": ((), lambda x: (half := x.tril()).mT @ half, square, 4),
    }
    options, baseline, shape, passes = table[name]
    mirrored = columns * SIDE + rows
    gradients: dict[str, Function] = {
        "pack_triangle": spread_rows,
        "unpack_triangle": lambda grad, _: (
            grad.flatten(1)[:, flat] + grad.flatten(1)[:, mirrored].masked_fill(on_diagonal, 0)
        ),
        "triangular_gram": lambda grad, x: (x.tril() @ (grad + grad.mT)).tril(),
    }
    baselines = {"torch": baseline}
    if name in gradients:
        baselines["custom"] = with_gradient(baseline, gradients[name])
    return Problem(lambda x: getattr(matrix, name)(x, *options), baselines, [randn(shape)], passes)


def mul_div() -> Problem:
    def masked(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return torch.where(c == 0, a, a * b / c.masked_fill(c == 0, 1))

    a, b = randn(ROWS, WIDTH), randn(ROWS, WIDTH)
    return Problem(matrix.mul_div, {"where": masked}, [a, b, quarters_like(a)], 11)


def quarters_like(x: Tensor) -> Tensor:
    return torch.randint_like(x, -8, 9) / 4


def l1_step() -> Problem:
    """Each call starts from a copy of the same weights and gradients, and the copies are timed too."""

    def from_copies(step: Function) -> Function:
        def call(*tensors: Tensor) -> list[Tensor]:
            copies = [x.clone() for x in tensors]
            step(*copies)
            return copies

        return call

    def masked(weight: Tensor, grad: Tensor) -> None:
        shrunk = weight - 0.125 * weight.sign()
        crosses = (weight != 0) & ((shrunk - 0.125 * grad > 0) != (weight > 0))
        weight.copy_(shrunk.masked_fill(crosses, 0))
        grad.masked_fill_(crosses, 0)

    tensors = [quarters_like(randn(ROWS, WIDTH)) for _ in range(2)]
    ours = partial(matrix.l1_step_, l1=0.125, lr=0.125)
    return Problem(ours, {"where": masked}, tensors, 8, backward=False, around=from_copies)


def rescale_bias() -> Problem:
    def clamped(bias: Tensor, activity: Tensor) -> Tensor:
        return bias * (activity / 30).clamp(0.5, 2)

    tensors = [randn(ROWS, WIDTH), randint(0, 100, (ROWS, WIDTH)) + 0.5]
    return Problem(
        partial(matrix.rescale_bias, target=0.3, max_factor=2, total=100), {"clamp": clamped}, tensors, 8
    )


def frame_cross_entropy() -> Problem:
    targets = randint(0, WIDTH, (ROWS,))
    return Problem(
        lambda x: matrix.frame_cross_entropy(x, targets),
        {"torch": lambda x: (F.cross_entropy(x, targets), x.argmax(-1))},
        [randn(ROWS, WIDTH)],
        3,
    )


def sparse_log_likelihood() -> Problem:
    rows, columns, weights = torch.arange(ROWS), randint(0, WIDTH, (ROWS,)), torch.rand(ROWS)

    def selected(probs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        return (weights * probs.flatten().index_select(0, rows * WIDTH + columns).log()).sum(), weights.sum()

    return Problem(
        lambda probs, weights: matrix.sparse_log_likelihood(probs, rows, columns, weights),
        {"select": selected},
        [torch.rand(ROWS, WIDTH) + 0.01, weights],
        1,
    )


PROBLEMS: dict[str, Callable[[], Problem]] = {
    "splice": splice,
    "group_pnorm": group_pnorm,
    "diag_matmul, forward, b a transposed view": partial(diagonal, view=True, backward=False),
    "diag_matmul, forward, b contiguous": partial(diagonal, view=False, backward=False),
    "frame_cross_entropy": frame_cross_entropy,
    "block_diag_matmul": block_diag_matmul,
    "matmul_diag_blocks": matmul_diag_blocks,
    "diag_matmul, b a transposed view": partial(diagonal, view=True, backward=True),
    "trace_matmul, b contiguous": partial(diagonal, view=False, backward=True, trace=True),
    "scale_groups": scale_groups,
    "gather_rows": partial(gather, matrix.gather_rows, 0),
    "gather_columns": partial(gather, matrix.gather_columns, 1),
    "sum_column_ranges": sum_column_ranges,
    **{
        name: partial(triangle, name)
        for name in matrix.__all__
        if "triang" in name or "packed" in name or name == "symmetrize"
    },
    "mul_div": mul_div,
    "l1_step_, after two copies": l1_step,
    "sparse_log_likelihood": sparse_log_likelihood,
    "rescale_bias": rescale_bias,
}


def prepare(bench: Bench, name: str) -> tuple[dict[str, Work], float]:
    """The checked candidates, and the bytes that must move."""
    torch.manual_seed(0)
    with bench.device:
        problem = PROBLEMS[name]()
    return problem.checked_work(name), problem.passes * problem.tensors[0].nbytes


def measure(bench: Bench, name: str, works: dict[str, Work], floor_bytes: float) -> None:
    times: dict[str, float] = {}
    for key, work in works.items():
        times |= bench.both_times(key, work, seconds=0.025)
    bench.record(name, None, **times, floor_us=floor_bytes / bench.copy_rate)


def run(bench: Bench) -> None:
    for name in filter(bench.wants, PROBLEMS):
        torch.compiler.reset()
        measure(bench, name, *prepare(bench, name))
