"""The transducer losses beside torchaudio's, if that is installed. Times are of the loss and gradients.

A floor is the valid logits read twice and the gradient written once, at the copy rate. A product is PyTorch's
time for [valid nodes, J] x [J, V], with V padded to a multiple of 64 if that is faster. On the CPU the batch
is four items, on one thread, in processor time.
"""

import importlib
import importlib.util
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import Bench, check, peak_bytes, processor_time
from torchext import transducer

Work = Callable[[], list[Tensor]]
PEER = importlib.import_module("torchaudio.functional") if importlib.util.find_spec("torchaudio") else None
DURATIONS = (0, 1, 2, 3, 4)
SUB_BATCH = 8


@dataclass(frozen=True)
class Recipe:
    """The sizes of a toolkit's LibriSpeech transducer. The blank is the last class."""

    name: str
    frames: tuple[int, int]
    labels: tuple[int, int]
    classes: int
    size: int
    activation: str
    #: Brings a clearly spoken label's logit to about 25.
    gain: float
    items: int = 64

    def transcripts(self) -> list[Tensor]:
        """Targets and both lengths, which are evenly spread and unrelated. The first item is the longest."""
        spread = [
            torch.linspace(most, least, self.items).round().int()
            for least, most in (self.frames, self.labels)
        ]
        lengths = [torch.cat([x[:1], x[1:][torch.randperm(self.items - 1)]]) for x in spread]
        return [torch.randint(self.classes - 1, (self.items, self.labels[1]), dtype=torch.int32), *lengths]

    def joiner(self, transcripts: Sequence[Tensor], trained: bool) -> list[Tensor]:
        """A trained model leaves few nodes with mass, and this imitates one.

        A class's row of the weight is a random code. The encoder shows a label's code over two frames, more
        or less clearly, the predictor cancels that of the last label, and elsewhere the blank's bias wins.
        """
        encoded = 0.3 * torch.randn(self.items, self.frames[1], self.size)
        predicted = 0.3 * torch.randn(self.items, self.labels[1] + 1, self.size)
        weight, bias = torch.randn(self.classes, self.size), torch.zeros(self.classes)
        if not trained:
            return [encoded, predicted, weight / math.sqrt(self.size), bias]
        weight = F.layer_norm(weight, (self.size,))
        for item, (labels, frames, count) in enumerate(zip(*transcripts, strict=True)):
            codes = 0.4 * weight[labels[:count]]
            starts = torch.randperm(int(frames) - 1)[:count].sort().values
            for lag, faintest in enumerate((0.5, 0.2)):
                encoded[item, starts + lag] += codes * torch.empty(len(codes), 1).uniform_(
                    faintest, faintest + 0.7
                )
            predicted[item, 1 : count + 1] -= codes
        bias[-1] = 14
        return [encoded, predicted, weight * self.gain / self.size, bias]


RECIPES = [
    Recipe("icefall", (340, 400), (60, 105), 500, 512, "tanh", 90),
    Recipe("nemo", (227, 244), (40, 96), 1025, 640, "relu", 125),
]


def with_gradients(loss: Callable[..., Tensor], tensors: Sequence[Tensor], rest: Sequence[Tensor]) -> Work:
    leaves = [x.detach().requires_grad_() for x in tensors]

    def work() -> list[Tensor]:
        result = loss(*leaves, *rest, reduction="sum")
        return [result.detach(), *torch.autograd.grad(result, leaves)]

    return work


def measure(bench: Bench, who: str, work: Work) -> dict[str, Any]:
    if not bench.on_gpu:
        return {f"{who}_us": processor_time(work, 2)}
    memory = "ours_peak_mb" if who == "ours" else "fastest_rival_peak_mb"
    return {f"{who}_us": bench.time(work), memory: peak_bytes(work) / 1e6}


def valid_nodes(transcripts: Sequence[Tensor]) -> int:
    return int((transcripts[1].long() * (transcripts[2] + 1)).sum())


def from_logits(bench: Bench, name: str, recipe: Recipe, dtype: torch.dtype, tdt: bool) -> None:
    rest = [x.to(bench.device) for x in recipe.transcripts()]
    shape = (recipe.items, recipe.frames[1], recipe.labels[1] + 1, recipe.classes + tdt * len(DURATIONS))
    logits = torch.randn(shape, device=bench.device, dtype=dtype)
    loss: Callable[..., Tensor] = (
        partial(transducer.tdt_loss, durations=DURATIONS) if tdt else transducer.rnnt_loss
    )
    first = [x[:1] for x in rest]
    exact = with_gradients(loss, [logits[:1].double()], first)()
    for found, wanted in zip(with_gradients(loss, [logits[:1]], first)(), exact, strict=True):
        check(name, found, wanted, max(1e-5, torch.finfo(found.dtype).eps))
    ours = with_gradients(loss, [logits], rest)
    figures = measure(bench, "ours", ours)
    floor = (2 * valid_nodes(rest) * logits[0, 0, 0].nbytes + logits.nbytes) / bench.copy_rate
    figures |= {"floor_us": floor, "floors": figures["ours_us"] / floor}
    if bench.on_gpu:
        figures["peak_over_gradient"] = figures["ours_peak_mb"] * 1e6 / logits.nbytes
    if PEER and not tdt:
        # torchaudio refuses bfloat16.
        peer = partial(
            with_gradients, lambda x, *others, **options: PEER.rnnt_loss(x.float(), *others, **options)
        )
        check(f"torchaudio in {name}", peer([logits[:1]], first)()[1], exact[1], 0.02)
        figures |= measure(bench, "torchaudio", peer([logits], rest))
    bench.record(name, **figures)  # a profile would keep the logits until the end


def by_sub_batches(recipe: Recipe, tensors: Sequence[Tensor], rest: Sequence[Tensor], dropout: float) -> Work:
    """A plain joiner and torchaudio's loss, on a few items at a time, each group cut to its longest."""
    encoded, predicted, weight, bias = leaves = [x.detach().requires_grad_() for x in tensors]
    groups = [
        (at, int(rest[1][at].max()), int(rest[2][at].max())) for at in rest[2].argsort().split(SUB_BATCH)
    ]

    def work() -> list[Tensor]:
        assert PEER
        total = torch.zeros((), device=weight.device)
        for leaf in leaves:
            leaf.grad = None
        for at, frames, labels in groups:
            hidden = getattr(torch, recipe.activation)(
                encoded[at, :frames, None] + predicted[at, None, : labels + 1]
            )
            logits = F.linear(F.dropout(hidden, dropout), weight, bias).float()
            loss = PEER.rnnt_loss(logits, rest[0][at, :labels], rest[1][at], rest[2][at], reduction="sum")
            loss.backward()
            total += loss.detach()
        return [total]

    return work


def product_time(bench: Bench, recipe: Recipe, nodes: int, dtype: torch.dtype) -> float:
    hidden = torch.randn(nodes, recipe.size, device=bench.device, dtype=dtype)
    widths = (recipe.classes, -(-recipe.classes // 64) * 64)
    products = [partial(F.linear, hidden, hidden[:width].clone()) for width in widths]
    return min(bench.time(work) if bench.on_gpu else processor_time(work, 2) for work in products)


def from_joiner(bench: Bench, name: str, recipe: Recipe, trained: bool, **options: Any) -> None:
    dtype = torch.bfloat16 if bench.on_gpu else torch.float32
    transcripts = recipe.transcripts()
    tensors = recipe.joiner(transcripts, trained)
    if "durations" in options:
        tensors[2:] = [torch.cat([x, x[: len(DURATIONS)] / 10]) for x in tensors[2:]]
    tensors, rest = [x.to(bench.device, dtype) for x in tensors], [x.to(bench.device) for x in transcripts]
    loss = partial(transducer.joint_loss, activation=recipe.activation, **options)

    def first_item(precision: torch.dtype, skip_below: float) -> list[Tensor]:
        torch.manual_seed(0)
        cut = [x.to(precision) for x in (tensors[0][:1], tensors[1][:1], *tensors[2:])]
        return with_gradients(partial(loss, skip_below=skip_below), cut, [x[:1] for x in rest])()

    for found, wanted in zip(first_item(dtype, 1e-8), first_item(torch.float64, 0), strict=True):
        check(name, found, wanted, max(1e-4, 4 * torch.finfo(dtype).eps))
    ours = with_gradients(loss, tensors, rest)
    figures = measure(bench, "ours", ours)
    product = product_time(bench, recipe, valid_nodes(rest), dtype)
    figures |= {"product_us": product, "products": figures["ours_us"] / product}
    if PEER and "durations" not in options:
        peer = by_sub_batches(recipe, tensors, rest, options.get("dropout", 0.0))
        check(f"torchaudio in {name}", peer()[0], ours()[0], 0.02)
        figures |= measure(bench, "torchaudio", peer)
    bench.record(name, ours, **figures)


def run(bench: Bench) -> None:
    if not bench.on_gpu:
        torch.set_num_threads(1)
    for recipe in RECIPES if bench.on_gpu else [replace(x, items=4) for x in RECIPES]:
        rows: dict[str, Callable[..., None]] = {
            "rnnt_loss float32": partial(from_logits, dtype=torch.float32, tdt=False),
            "rnnt_loss bfloat16": partial(from_logits, dtype=torch.bfloat16, tdt=False),
            "tdt_loss bfloat16": partial(from_logits, dtype=torch.bfloat16, tdt=True),
            "joint_loss trained": partial(from_joiner, trained=True),
            "joint_loss untrained": partial(from_joiner, trained=False),
            "joint_loss untrained with dropout": partial(from_joiner, trained=False, dropout=0.2),
            "joint_loss untrained TDT": partial(from_joiner, trained=False, durations=DURATIONS),
        }
        for work, row in rows.items():
            if bench.wants(name := f"{work}, {recipe.name}"):
                torch.manual_seed(0)
                row(bench, name, recipe)
