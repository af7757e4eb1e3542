"""The attention operators against the strongest PyTorch formulations that we know, eager and compiled.

Times are of forward plus backward, both as replays of CUDA graphs and from Python, but beam_step is forward
only. A floor is the bytes that must move over the measured copy rate.
"""

import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Bench, check, peak_bytes
from torchext import attention

Function = Callable[..., Any]
BEAM = 5


@dataclass
class Problem:
    #: Functions of `tensors`. The first baseline, in float64, is what all the others are checked against.
    ours: Function
    baselines: dict[str, Function]
    tensors: Sequence[Tensor]
    floor_bytes: int
    tolerance: float = 3e-5
    backward: bool = True

    def work(self, function: Function, dtype: torch.dtype | None = None) -> Callable[[], list[Tensor]]:
        """A call of `function` that gives its first result, and then the gradients."""
        leaves = [x.detach().to(dtype or x.dtype).requires_grad_(self.backward) for x in self.tensors]
        if not self.backward:
            return lambda: [function(*leaves)[0]]
        with torch.no_grad():
            shape = self.ours(*self.tensors).shape
        generator = torch.Generator(leaves[0].device).manual_seed(1)
        incoming = torch.randn(
            shape, generator=generator, device=leaves[0].device, dtype=self.tensors[0].dtype
        )
        incoming = incoming.to(leaves[0].dtype)

        def both() -> list[Tensor]:
            result = function(*leaves)
            return [result.detach(), *torch.autograd.grad(result, leaves, incoming)]

        return both

    def rivals(self) -> Iterator[tuple[str, Function]]:
        for name, function in self.baselines.items():
            yield f"{name}_eager", function
            yield f"{name}_compiled", torch.compile(function, fullgraph=True, dynamic=False)


def near_full(count: int, width: int, device: torch.device) -> Tensor:
    return torch.randint(width - width // 16, width + 1, (count,), device=device)


def valid_of(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def tolerance_of(dtype: torch.dtype) -> float:
    return max(3e-5, 2 * torch.finfo(dtype).eps)


def masked_softmax(device: torch.device, rows: int, width: int, dtype: torch.dtype) -> Problem:
    scores = torch.randn(rows, width, device=device, dtype=dtype)
    lengths = near_full(rows, width, device)
    return Problem(
        lambda x: attention.masked_softmax(x, lengths),
        {"where": lambda x: x.where(valid_of(lengths, width), -math.inf).softmax(-1)},
        [scores],
        5 * scores.nbytes,
        tolerance_of(dtype),
    )


def log_softmax(device: torch.device, rows: int, width: int, dtype: torch.dtype) -> Problem:
    x = torch.randn(rows, width, device=device, dtype=dtype)
    return Problem(
        attention.log_softmax, {"torch": lambda x: x.log_softmax(-1)}, [x], 5 * x.nbytes, tolerance_of(dtype)
    )


def layer_norm(device: torch.device, rows: int, width: int, dtype: torch.dtype) -> Problem:
    x, weight, bias = (torch.randn(size, device=device).to(dtype) for size in ((rows, width), width, width))
    baselines = {"torch": lambda x, weight, bias: F.layer_norm(x, (width,), weight, bias)}
    return Problem(attention.layer_norm, baselines, [x, weight, bias], 5 * x.nbytes, tolerance_of(x.dtype))


def weighted_sum(device: torch.device, sentences: int, width: int, depth: int, dtype: torch.dtype) -> Problem:
    weights = torch.rand(sentences * BEAM, width, device=device, dtype=dtype)
    values = torch.randn(sentences, width, depth, device=device, dtype=dtype)
    lengths = near_full(sentences, width, device)
    index = torch.arange(sentences, device=device).repeat_interleave(BEAM)

    def by_bmm(weights: Tensor, values: Tensor) -> Tensor:
        """Needs equal, sorted groups and finite padding."""
        grouped = weights.view(sentences, BEAM, width).where(valid_of(lengths, width)[:, None], 0)
        return torch.bmm(grouped, values).flatten(0, 1)

    def by_index(weights: Tensor, values: Tensor) -> Tensor:
        return (weights.where(valid_of(lengths[index], width), 0)[:, :, None] * values[index]).sum(1)

    return Problem(
        lambda weights, values: attention.weighted_sum(weights, values, lengths, index=index),
        {"bmm": by_bmm, "index": by_index},
        [weights, values],
        3 * values.nbytes,
        tolerance_of(dtype),
    )


def grouped_energies(query: Tensor, keys: Tensor, v: Tensor) -> Tensor:
    return (torch.tanh(query[:, :, None] + keys[:, None]) * v).sum(3)


class RecomputedEnergies(torch.autograd.Function):
    """Lets the compiler fuse the backward pass without storing a tanh."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, keys: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(query, keys, v)
        return grouped_energies(query, keys, v)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, keys, v = ctx.saved_tensors
        activations = torch.tanh(query[:, :, None] + keys[:, None])
        of_sums = grad[..., None] * (1 - activations * activations)
        return of_sums.sum(2) * v, of_sums.sum(1) * v, (grad[..., None] * activations).sum(2).sum((0, 1))


class UnrolledEnergies(RecomputedEnergies):
    """The same, a hypothesis at a time, so that the compiler can read the keys once for all five."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, keys: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(query, keys, v)
        return torch.stack([(torch.tanh(keys + query[:, h, None]) * v).sum(2) for h in range(BEAM)], 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        query, keys, v = ctx.saved_tensors
        pairs = [(grad[:, h, :, None], torch.tanh(keys + query[:, h, None])) for h in range(BEAM)]
        of_sums = [g * (1 - activation * activation) for g, activation in pairs]
        of_v = reduce(torch.add, [g * activation for g, activation in pairs]).sum(1).sum(0)
        return torch.stack([x.sum(1) for x in of_sums], 1) * v, reduce(torch.add, of_sums) * v, of_v


def additive_attention(device: torch.device, sentences: int, width: int, depth: int) -> Problem:
    query = torch.randn(sentences * BEAM, depth, device=device)
    keys, values = torch.randn(2, sentences, width, depth, device=device)
    v = torch.randn(depth, device=device) / math.sqrt(depth)
    lengths = near_full(sentences, width, device)
    index = torch.arange(sentences, device=device).repeat_interleave(BEAM)

    def grouped(energies_of: Function) -> Function:
        def attend(query: Tensor, keys: Tensor, values: Tensor, v: Tensor) -> Tensor:
            energies = energies_of(query.view(sentences, BEAM, depth), keys, v)
            weights = energies.where(valid_of(lengths, width)[:, None], -math.inf).softmax(2)
            return torch.bmm(weights, values).flatten(0, 1)

        return attend

    return Problem(
        lambda q, keys, values, v: attention.additive_attention(q, keys, values, v, lengths, index=index)[0],
        {
            "autograd": grouped(grouped_energies),
            "custom_backward": grouped(RecomputedEnergies.apply),
            "unrolled": grouped(UnrolledEnergies.apply),
        },
        [query, keys, values, v],
        6 * keys.nbytes,
        1e-4,
    )


def beam_step(device: torch.device, sentences: int, vocabulary: int, k: int) -> Problem:
    logits = torch.randn(sentences, BEAM, vocabulary, device=device)
    beam_scores = torch.randn(sentences, BEAM, device=device)
    chunk = 500

    def by_topk(logits: Tensor, beam_scores: Tensor) -> tuple[Tensor, ...]:
        scores, flat = (beam_scores[:, :, None] + logits.log_softmax(2)).flatten(1).topk(k)
        return scores, flat // vocabulary, flat % vocabulary

    def by_chunk_maxima(logits: Tensor, beam_scores: Tensor) -> tuple[Tensor, ...]:
        chunks = logits.view(sentences, BEAM, -1, chunk)
        peaks = chunks.amax(3)
        sums = (chunks - peaks[..., None]).exp().sum(3)
        offsets = (beam_scores - (peaks + sums.log()).logsumexp(2))[:, :, None].expand_as(peaks)
        chosen = (peaks + offsets).flatten(1).topk(k).indices
        candidates = chunks.flatten(1, 2).gather(1, chosen[:, :, None].expand(-1, -1, chunk))
        scores, place = (candidates + offsets.flatten(1).gather(1, chosen)[:, :, None]).flatten(1).topk(k)
        flat = chosen.gather(1, place // chunk) * chunk + place % chunk
        return scores, flat // vocabulary, flat % vocabulary

    return Problem(
        lambda logits, beam_scores: attention.beam_step(logits, beam_scores, k),
        {"topk": by_topk, "chunk_maxima": by_chunk_maxima},
        [logits, beam_scores],
        logits.nbytes,
        backward=False,
    )


# The operator, its batch, its other sizes, and the target as a multiple of the floor. Hypotheses are five
# for each sentence. The rows without a target are shapes that suit these kernels less.
WORKLOADS: list[tuple[Callable[..., Problem], int, tuple[object, ...], float | None]] = [
    (masked_softmax, 65536, (1024, torch.bfloat16), 1.1),
    (masked_softmax, 16384, (4099, torch.float32), 1.2),
    (log_softmax, 640, (85000, torch.float32), 1.25),
    (layer_norm, 65536, (1024, torch.bfloat16), 1.2),
    (weighted_sum, 128, (200, 1024, torch.float32), 1.5),
    (additive_attention, 128, (200, 1024), 2.0),
    (beam_step, 128, (85000, 5), 2.0),
    (beam_step, 128, (85000, 64), 2.0),
    (masked_softmax, 100000, (197, torch.bfloat16), None),
    (log_softmax, 2048, (50257, torch.bfloat16), None),
    (layer_norm, 4096, (12288, torch.bfloat16), None),
    (weighted_sum, 128, (200, 1024, torch.bfloat16), None),
]


def problems(device: torch.device) -> Iterator[tuple[str, Callable[[], Problem], float | None]]:
    """The CPU takes a sixteenth of each batch."""
    for make, batch, rest, target in WORKLOADS:
        sizes = (batch if device.type == "cuda" else batch // 16, *rest)
        arguments = zip(list(inspect.signature(make).parameters)[1:], sizes, strict=True)
        name = " ".join([make.__name__, *(f"{key}={size}".replace("torch.", "") for key, size in arguments)])
        yield name, partial(make, device, *sizes), target


def measure(bench: Bench, name: str, problem: Problem, target: float | None) -> None:
    torch.compiler.reset()
    expected = problem.work(next(iter(problem.baselines.values())), torch.float64)()
    works = {label: problem.work(function) for label, function in [("ours", problem.ours), *problem.rivals()]}
    for label, work in works.items():
        # Some of PyTorch's half-precision kernels round their partial sums.
        tolerance = problem.tolerance * (1 if label == "ours" else 10)
        for actual, wanted in zip(work(), expected, strict=True):
            check(f"{name}, {label}", actual, wanted, tolerance)
    del expected
    figures: dict[str, Any] = {}
    for label, work in works.items():
        figures |= bench.both_times(label, work, seconds=0.04)
    best = min((label for label in works if label != "ours"), key=lambda label: figures[f"{label}_us"])
    floor = problem.floor_bytes / bench.copy_rate
    figures["floor_us"] = floor
    if bench.on_gpu:
        figures |= {"target_us": target * floor} if target else {}
        figures["ours_peak_mb"] = peak_bytes(works["ours"]) / 1e6
        figures["fastest_rival_peak_mb"] = peak_bytes(works[best]) / 1e6
    bench.record(name, works["ours"], **figures)


def small_call(bench: Bench, name: str) -> None:
    """Python's and the dispatcher's share, which graphs leave out."""
    scores = torch.randn(640, 50, device=bench.device)
    lengths = near_full(640, 50, bench.device)
    positions = torch.arange(50, device=bench.device)

    def plain(scores: Tensor) -> Tensor:
        return scores.masked_fill(positions >= lengths[:, None], -math.inf).softmax(-1)

    compiled = torch.compile(plain, fullgraph=True)
    for result in (attention.masked_softmax(scores, lengths), compiled(scores)):
        check(name, result, plain(scores.double()), 3e-5)
    bench.record(
        name,
        ours_us=bench.time(lambda: attention.masked_softmax(scores, lengths)),
        torch_eager_us=bench.time(lambda: plain(scores)),
        torch_compiled_us=bench.time(lambda: compiled(scores)),
        **({"target_us": 15.0} if bench.on_gpu else {}),
    )


def run(bench: Bench) -> None:
    wanted = [row for row in problems(bench.device) if bench.wants(row[0])]
    if bench.wants(name := "masked_softmax 640x50 float32 forward, a call from Python"):
        small_call(bench, name)
    for name, make, target in wanted:
        measure(bench, name, make(), target)
