"""CTC's loss and alignment, beside PyTorch's, cuDNN's and torchaudio's.

Times are from Python, since the peers cannot be captured. On the CPU the batches are a sixteenth as large,
on one thread.
"""

import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.harness import Bench, check, peak_bytes
from torchext import graph

Loss = Callable[[Tensor], Tensor]


def with_gradient(loss: Loss, logits: Tensor) -> tuple[Tensor, Tensor]:
    value = loss(logits)
    return value, torch.autograd.grad(value, logits)[0]


def measure_loss(
    bench: Bench,
    items: int,
    frames: int,
    classes: int,
    labels: int,
    dtype: torch.dtype = torch.float32,
    fused: bool = True,
) -> None:
    """From logits to their gradient. Each side gets its labels and lengths where it is fastest."""
    name = "ctc_loss(logits=True)" if fused else "log_softmax and ctc_loss"
    name += f", {items} x {frames:,} x {classes:,}, {labels} labels"
    name += "" if dtype == torch.float32 else f", {str(dtype).removeprefix('torch.')}"
    if not bench.wants(name):
        return
    logits = torch.randn(frames, items, classes, device=bench.device, dtype=dtype, requires_grad=True)
    targets = torch.randint(1, classes, (items, labels), device=bench.device)
    sizes = [frames] * items, [labels] * items
    lengths, counts = (torch.tensor(size, device=bench.device) for size in sizes)
    # With these PyTorch calls cuDNN.
    joined = targets.flatten().int().cpu()

    def theirs(x: Tensor, given: Tensor = targets) -> Tensor:
        log_probs = x.log_softmax(2, dtype=torch.promote_types(x.dtype, torch.float32))
        return functional.ctc_loss(log_probs, given, *sizes, reduction="sum")  # type: ignore[arg-type]

    def ours(x: Tensor) -> Tensor:
        scores = x if fused else x.log_softmax(2)
        return graph.ctc_loss(scores, targets, lengths, counts, reduction="sum", logits=fused)

    losses: dict[str, Loss] = {"ours": ours, "PyTorch": theirs}
    if bench.on_gpu:
        losses["cuDNN"] = functools.partial(theirs, given=joined)
    calls = {key: functools.partial(with_gradient, loss, logits) for key, loss in losses.items()}
    exact = with_gradient(theirs, logits.detach().double().requires_grad_())
    for actual, expected in zip(calls["ours"](), exact, strict=True):
        check(name, actual, expected, max(torch.finfo(dtype).eps, 3e-5))
    del exact
    figures: dict[str, float] = {f"{key}_us": bench.time(call) for key, call in calls.items()}
    if bench.on_gpu:
        fastest = min(("PyTorch", "cuDNN"), key=lambda key: figures[f"{key}_us"])
        figures["ours_peak_mb"] = peak_bytes(calls["ours"]) / 1e6
        figures["fastest_rival_peak_mb"] = peak_bytes(calls[fastest]) / 1e6
    bench.record(name, calls["ours"], **figures)


def measure_alignment(
    bench: Bench, items: int, frames: int, classes: int, labels: int, rival: bool = True
) -> None:
    name = f"ctc_align, {items} x {frames:,} x {classes:,}, {labels:,} labels"
    if not bench.wants(name):
        return
    log_probs = torch.randn(items, frames, classes, device=bench.device).log_softmax(2)
    targets = torch.randint(1, classes, (items, labels), device=bench.device)
    lengths, counts = (torch.full((items,), size, device=bench.device) for size in (frames, labels))
    ours = functools.partial(graph.ctc_align, log_probs, targets, lengths, counts)
    found = ours()
    check(name, found.path.gather(1, found.starts), targets, 0)
    check(name, log_probs.double().gather(2, found.path[:, :, None]).sum((1, 2)), found.score, 1e-6)
    figures: dict[str, float] = {"ours_us": bench.time(ours)}
    if bench.on_gpu:
        figures["ours_peak_mb"] = peak_bytes(ours) / 1e6
    if rival and importlib.util.find_spec("torchaudio"):
        one = importlib.import_module("torchaudio.functional").forced_align

        def loop() -> list[Tensor]:
            return [one(log_probs[i, None], targets[i, None])[1] for i in range(items)]

        # It adds in float32, so on a long item its path is a little worse than the best.
        check(name, found.score, torch.cat(loop()).double().sum(1), 1e-4)
        figures["torchaudio_us"] = bench.time(loop)
    bench.record(name, ours, **figures)


def run(bench: Bench) -> None:
    fewer = 1 if bench.on_gpu else 16
    if not bench.on_gpu:
        torch.set_num_threads(1)
    for items, frames, classes, labels in [(64, 1000, 500, 200), (32, 400, 5000, 80), (32, 800, 32, 250)]:
        for fused in (True, False):
            measure_loss(bench, items // fewer, frames, classes, labels, fused=fused)
    measure_alignment(bench, 64 // fewer, 1000, 500, 200)
    measure_alignment(bench, 1, 30_000, 500, 8000)
    if bench.on_gpu:
        measure_loss(bench, 32, 400, 5000, 80, torch.bfloat16)
        # An hour, for which torchaudio would keep 18 GB of moves on the host.
        measure_alignment(bench, 1, 180_000, 500, 50_000, rival=False)
