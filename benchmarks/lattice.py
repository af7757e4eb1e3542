"""The lattice losses with their gradients, beside cross-entropy on the same logits and beside Kaldi."""

import functools
import gzip
import itertools
import os
import resource
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import _lattice_workloads as workloads
from benchmarks._lattice_workloads import PDFS, Workload
from benchmarks.harness import Bench, Work, check, peak_bytes, processor_time
from torchext import Alignment, Lattice, LatticeBatch, WordLattice, WordLatticeBatch, io, lattice

Loss = Callable[[Any, Any, Alignment], Tensor]
SMBR: Loss = functools.partial(lattice.smbr_loss, acoustic_scale=0.1)
MMI: Loss = functools.partial(lattice.mmi_loss, acoustic_scale=0.1)
#: The output layer's inputs.
HIDDEN = 1024
#: For each of a row's times.
SECONDS = 0.05


def with_gradient(loss: Callable[..., Tensor], logits: Tensor, *others: Any) -> Callable[[], Tensor]:
    return lambda: torch.autograd.grad(loss(logits, *others), logits)[0]


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


class Problem:
    """A batch on the device, with random logits."""

    #: Copies the lattices without what was prepared for them, and returns the call that batches the copies.
    unprepared: Callable[[], Work] | None = None

    def __init__(
        self, bench: Bench, batch: Callable[[int], Any], alignments: list[Alignment], dtype: torch.dtype
    ) -> None:
        self.bench, self.make_batch, self.alignments = bench, batch, alignments
        self.lattices = batch(len(alignments)).to(bench.device)
        self.targets = Alignment.stack(alignments).to(bench.device)
        shape = (*self.targets.pdfs.shape, PDFS)
        self.logits = torch.randn(shape, device=bench.device, dtype=dtype, requires_grad=True)

    @classmethod
    def of(cls, bench: Bench, work: Workload, dtype: torch.dtype = torch.float32) -> "Problem":
        return cls(
            bench, lambda count: LatticeBatch.from_lattices(work.items[:count]), work.alignments, dtype
        )

    def checked(self, name: str, loss: Loss) -> Work:
        """The timed call, once its first two items' gradient agrees with float64 on the CPU."""
        work = with_gradient(loss, self.logits, self.lattices, self.targets)
        exact = self.logits[:2].detach().cpu().double().requires_grad_()
        batch = self.make_batch(2)
        expected = with_gradient(loss, exact, batch, Alignment.stack(self.alignments[:2]))()
        share = batch.lengths.sum() / self.lattices.lengths.sum().item()
        check(name, work()[:2], expected * share, 1e-4 if self.logits.dtype == torch.float32 else 1e-2)
        return work

    @functools.cached_property
    def baselines(self) -> dict[str, float]:
        variants = {"eager": cross_entropy, "compiled": torch.compile(cross_entropy, dynamic=False)}
        times: dict[str, float] = {}
        for kind, function in variants.items():
            work = with_gradient(function, self.logits, self.targets.pdfs)
            work()  # compiles
            times |= self.bench.both_times(f"cross_entropy_{kind}", work, seconds=SECONDS)
        return times

    def measure(self, name: str, loss: Loss, target: float | None = None) -> None:
        if not self.bench.wants(name):
            return
        work = self.checked(name, loss)
        figures: dict[str, Any] = self.bench.both_times("ours", work, seconds=SECONDS) | self.baselines
        figures["ratio"] = figures["ours_us"] / min(self.baselines.values())
        if self.bench.on_gpu:
            figures |= {
                "target_ratio": target,
                "single_call_us": self.bench.latency(work),
                "peak_over_gradient": peak_bytes(work) / self.logits.nbytes,
            }
        self.bench.record(name, work, **figures)

    def measure_batching(self, name: str) -> None:
        if not self.bench.wants(name):
            return
        collate = functools.partial(self.make_batch, len(self.alignments))
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a DataLoader's worker
        figures = {"collate_us": processor_time(collate, 3)}
        if self.unprepared is not None:
            fresh = [self.unprepared(), self.unprepared()]
            figures["first_collate_us"] = processor_time(lambda: fresh.pop()(), len(fresh))
        torch.set_num_threads(threads)
        batch = collate()
        figures["megabytes"] = sum(tensor.nbytes for tensor in batch.tensors()) / 1e6
        if self.bench.on_gpu:
            pinned = batch.pin_memory()
            figures["pinned_copy_us"] = self.bench.time(
                lambda: pinned.to(self.bench.device, non_blocking=True), seconds=SECONDS
            )
        self.bench.record(name, **figures)


def smoothed(logits: Tensor, lattices: Any, targets: Alignment) -> Tensor:
    loss: Tensor = lattice.smbr_loss(
        logits, lattices, targets, acoustic_scale=0.1, ce_weight=0.1, log_prior=_prior(logits.device)
    )
    return loss


@functools.cache
def _prior(device: torch.device) -> Tensor:
    return torch.linspace(-12, -6, PDFS, device=device)


def aligned_smbr(logits: Tensor, words: WordLatticeBatch, targets: Alignment) -> Tensor:
    return SMBR(logits, lattice.align_edges(logits, words), targets)


def measure_losses(bench: Bench, name: str, work: Workload, targets: dict[torch.dtype, float | None]) -> None:
    for dtype, target in targets.items():
        problem = Problem.of(bench, work, dtype)
        label = f"{name} {str(dtype).removeprefix('torch.')}"
        problem.measure(f"smbr {label}", SMBR, target)
        problem.measure(f"mmi {label}", MMI, target)
        if dtype == torch.float32:
            if name != "frames":
                problem.measure(f"smbr+ce+prior {label}", smoothed, target and 1.25)
            problem.unprepared = lambda: functools.partial(
                LatticeBatch.from_lattices, [Lattice(item._arrays) for item in work.items]
            )
            problem.measure_batching(f"batching {name}")


def measure_projection(bench: Bench, name: str, work: Workload, dtype: torch.dtype) -> None:
    """An output layer and sMBR with all three gradients: as a Projection, and through the logits."""
    name = f"output layer+smbr {name} {str(dtype).removeprefix('torch.')}"
    if not bench.wants(name):
        return
    lattices = LatticeBatch.from_lattices(work.items).to(bench.device)
    targets = Alignment.stack(work.alignments).to(bench.device)
    linear = torch.nn.Linear(HIDDEN, PDFS, device=bench.device, dtype=dtype)
    hidden = torch.randn(*targets.pdfs.shape, HIDDEN, device=bench.device, dtype=dtype, requires_grad=True)
    layer = hidden, linear.weight, linear.bias

    def gradients(scores: Callable[..., Any]) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: torch.autograd.grad(SMBR(scores(*layer), lattices, targets), layer)

    ours, dense = gradients(lattice.Projection), gradients(torch.nn.functional.linear)
    for actual, expected in zip(ours(), dense(), strict=True):
        check(name, actual, expected, 1e-4 if dtype == torch.float32 else 2e-2)
    figures = bench.both_times("ours", ours, seconds=SECONDS)
    figures |= bench.both_times("linear_and_loss", dense, seconds=SECONDS)
    if bench.on_gpu:
        figures |= {"ours_peak_mb": peak_bytes(ours) / 1e6, "fastest_rival_peak_mb": peak_bytes(dense) / 1e6}
    bench.record(name, ours, **figures)


def measure_growth(bench: Bench, name: str, work: Workload) -> None:
    """Ten times the frames or the batch, relative to the workload itself."""
    if not bench.wants(f"growth {name}"):
        return
    costs = []
    for larger in (work, work.longer(10), work.times(10)):
        call = Problem.of(bench, larger).checked(f"growth {name}", SMBR)
        costs.append((bench.time(call, seconds=SECONDS), peak_bytes(call) if bench.on_gpu else None))
        del call
    for what, (duration, memory) in zip(("frames", "batch"), costs[1:], strict=True):
        growth = {"memory_factor": memory / costs[0][1]} if memory and costs[0][1] else {}
        bench.record(f"growth {name}, 10 x {what}", time_factor=duration / costs[0][0], **growth)


def measure_epoch(bench: Bench, an4: Path, folder: Path) -> None:
    """Reading, preparing, sMBR and its gradient for a whole corpus, in batches of 4."""
    for name in ("lat", "ali"):
        (folder / name).write_bytes(gzip.decompress((an4 / "train" / f"{name}.1.gz").read_bytes()))
    logits = torch.randn(4, 1000, 464)

    def epoch() -> None:
        model = io.read_transition_model(an4 / "final.mdl")
        alignments = dict(io.read_alignments(folder / "ali", model))
        lattices = iter(io.read_lattices(folder / "lat", model))
        while items := dict(itertools.islice(lattices, 4)):
            targets = Alignment.stack(alignments[key] for key in items)
            scores = logits[: len(items), : targets.pdfs.shape[1]].requires_grad_()
            batch = LatticeBatch.from_lattices(items.values(), items)
            lattice.smbr_loss(scores, batch, targets, acoustic_scale=0.1, silence_phones=[1]).backward()

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    figures = {"ours_us": processor_time(epoch)}
    torch.set_num_threads(threads)
    program = "lattice-to-smbr-post"
    if kaldi := shutil.which(program, path=os.environ.get("TORCHEXT_TEST_TOOLS")) or shutil.which(program):
        options = ["--acoustic-scale=0.1", "--silence-phones=1", str((an4 / "final.mdl").resolve())]
        times = []
        for _ in range(3):
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            subprocess.run(
                [kaldi, *options, "ark:ali", "ark:lat", "ark:/dev/null"],
                cwd=folder,
                check=True,
                capture_output=True,
            )
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
            times.append(1e6 * (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime))
        figures |= {"kaldi_us": min(times), "speedup": min(times) / figures["ours_us"]}
    bench.record("an4 epoch, one thread", **figures)


def measure_threads(bench: Bench, name: str, work: Workload) -> None:
    """The forward pass, which holds all the lattice work; the gradient is bound by memory."""
    problem = Problem.of(bench, work)
    most = torch.get_num_threads()
    figures = {}
    for threads in (count for count in (1, 2, 4, 8, 16) if count <= most):
        torch.set_num_threads(threads)
        figures[f"forward_{threads}_us"] = bench.time(
            lambda: SMBR(problem.logits, problem.lattices, problem.targets)
        )
        figures[f"both_{threads}_us"] = bench.time(
            with_gradient(SMBR, problem.logits, problem.lattices, problem.targets)
        )
    torch.set_num_threads(most)
    bench.record(f"threads {name}", **figures)


def run(bench: Bench) -> None:
    float32, bfloat16 = torch.float32, torch.bfloat16
    narrowest = bfloat16 if bench.on_gpu else float32
    growing = 64 if bench.on_gpu else 4  # ten times 64 items take 30 GB
    if bench.data is None or (bench.on_gpu and bench.wants("smbr generated float32")):
        generated = workloads.generated(8).times(8)
        measure_losses(bench, "generated", generated, {float32: None})
    if bench.data is None:
        measure_growth(bench, "generated", generated.first(growing))
        measure_projection(bench, "generated", generated.first(growing), narrowest)
        return

    utterances, frames = (workloads.real(bench.data, name) for name in ("utterances", "frames"))
    measure_losses(
        bench, "utterances", utterances, {float32: 0.35, bfloat16: 0.6} if bench.on_gpu else {float32: None}
    )
    measure_losses(bench, "frames", frames, {float32: 1.0})
    measure_projection(bench, "utterances", utterances.first(growing), narrowest)
    measure_projection(bench, "frames", frames.first(growing), narrowest)
    measure_growth(bench, "utterances", utterances.first(growing))
    measure_growth(bench, "frames", frames.first(growing))

    items, alignments, hmms = workloads.cards(bench.data, 64)
    words = Problem(
        bench, lambda count: WordLatticeBatch.from_lattices(items[:count], hmms), alignments, float32
    )
    words.measure("align+smbr cards float32", aligned_smbr, 1.0)
    words.unprepared = lambda: functools.partial(
        WordLatticeBatch.from_lattices, [WordLattice(item._arrays, item.symbols) for item in items], hmms
    )
    words.measure_batching("batching cards")

    if not bench.on_gpu:
        if bench.wants("threads utterances"):
            measure_threads(bench, "utterances", utterances)
        if bench.wants("an4 epoch") and (bench.data / "an4").exists():
            with tempfile.TemporaryDirectory() as folder:
                measure_epoch(bench, bench.data / "an4", Path(folder))
