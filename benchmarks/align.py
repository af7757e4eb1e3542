"""Edit distance and alignment scores, in GCUPS: 10^9 cells of the tables a second, for a whole call."""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.harness import Bench, check, peak_bytes, processor_time
from torchext import align

AMINO_ACIDS = torch.tensor(list(b"ARNDCQEGHILKMFPSTWYV"), dtype=torch.uint8)
BLOSUM62 = align.SubstitutionMatrix.named("BLOSUM62")
AFFINE: dict[str, Any] = {"matrix": BLOSUM62, "gap_open": 11, "gap_extend": 1}
LINEAR: dict[str, Any] = {"matrix": BLOSUM62, "gap_open": 4}

#: For each length, the unrelated pairs that fill a card, and the items on each side of all pairs.
GPU_COUNTS = {128: (2**20, 2048), 1000: (2**16, 384), 10_000: (2048, 64)}
CPU_COUNTS = {30: (40_000, 400), 128: (8000, 160), 1000: (400, 32), 10_000: (8, 4)}


def proteins(bench: Bench, count: int, length: int) -> Tensor:
    choices = torch.randint(len(AMINO_ACIDS), (count, length), device=bench.device, dtype=torch.int32)
    return AMINO_ACIDS.to(bench.device)[choices]


def tokens(bench: Bench, count: int, length: int) -> Tensor:
    return torch.randint(100_000, (count, length), device=bench.device, dtype=torch.int32)


def measure(
    bench: Bench, name: str, function: Callable[..., Any], a: Tensor, b: Tensor, **options: Any
) -> None:
    """Checks the last pairs against the CPU, and records the GPU's rate."""
    if not bench.wants(name):
        return
    work = partial(function, a, b, **options)
    result = work()
    some = 2 if a.shape[1] > 1000 else 16
    host = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in options.items()}
    last = result[-some:, -some:] if result.dim() == 2 else result[-some:]
    check(name, last, function(a[-some:].cpu(), b[-some:].cpu(), **host), 0)
    time = bench.time(work)
    cells = result.numel() * a.shape[1] * b.shape[1]
    figures = {"pairs": result.numel(), "ours_us": time, "ours_gcups": cells / time / 1e3}
    bench.record(name, **figures, peak_bytes=peak_bytes(work))


def substitutions(a: Tensor, b: Tensor) -> Tensor:
    return align.error_counts(a, b).substitutions


def throughput(bench: Bench, length: int) -> None:
    count, side = GPU_COUNTS[length]
    a, b = proteins(bench, count, length), proteins(bench, count, length)

    def row(name: str, *arguments: Any, **options: Any) -> None:
        measure(bench, f"{name}, length {length}", *arguments, **options)

    row("edit distance, bytes", align.edit_distance, a, b)
    row("edit distance, int32 tokens", align.edit_distance, *(tokens(bench, count, length) for _ in "ab"))
    row("edit distance, all pairs", align.edit_distance, a[:side], b[:side], all_pairs=True)
    for mode, function in (("local", align.local_score), ("global", align.global_score)):
        row(f"{mode}, affine", function, a, b, **AFFINE)
        row(f"{mode}, linear", function, a, b, **LINEAR)
    row("local, affine, one query", align.local_score, a[:1], b, **AFFINE)
    if length == 1000:
        row(
            "edit distance, int64 tokens",
            align.edit_distance,
            *(tokens(bench, count, length).long() for _ in "ab"),
        )
        row(
            "local, match and mismatch",
            align.local_score,
            a,
            b,
            match=2,
            mismatch=-3,
            gap_open=5,
            gap_extend=2,
        )
        row("local, extension above opening", align.local_score, a, b, **AFFINE | {"gap_extend": 12})
        matrix = BLOSUM62.scores.to(bench.device)
        row(
            "local, affine, one query, matrix on the GPU",
            align.local_score,
            a[:1] % 20,
            b % 20,
            **AFFINE | {"matrix": matrix},
        )
        row("error counts", substitutions, a[:8192], b[:8192])


def latency(bench: Bench) -> None:
    a, b = proteins(bench, 1, 100_000), proteins(bench, 1, 100_000)
    hypotheses, references = tokens(bench, 256, 30), tokens(bench, 256, 30)
    lengths = torch.full((256,), 30, device=bench.device)
    small = (hypotheses, references, lengths, lengths)
    log_probs = torch.randn(32, 8, device=bench.device, requires_grad=True)
    n_best = (hypotheses.view(32, 8, 30), references[:32], lengths.view(32, 8), lengths[:32])
    similarity = torch.randn(64, 256, 256, device=bench.device, requires_grad=True)
    million = proteins(bench, 2, 10**6)
    mixed, mixed_lengths = proteins(bench, 4096, 10_000), torch.full((4096,), 10, device=bench.device)
    mixed_lengths[::1024] = 10_000
    works: dict[str, Callable[[], object]] = {
        "edit distance, 256 pairs of 30 tokens": partial(align.edit_distance, *small),
        "error counts, 256 pairs of 30 tokens": partial(align.error_counts, *small),
        "mwer_loss and gradient, 32 x 8 of 30 tokens": lambda: align.mwer_loss(log_probs, *n_best).backward(),
        "soft_score and gradient, 64 x 256 x 256": lambda: (
            align.soft_score(similarity, gap_open=1).sum().backward()
        ),
        "edit distance, one pair of 1,000,000": partial(align.edit_distance, million[:1], million[1:]),
        "local, affine, 4 pairs of 10,000 among 4,092 of 10": partial(
            align.local_score, mixed, mixed.roll(1, 0), mixed_lengths, mixed_lengths, **AFFINE
        ),
        "traceback, one local pair of 100,000": partial(align.traceback, a, b, mode="local", **AFFINE),
    }
    for name, work in works.items():
        if bench.wants(name):
            time = bench.time(work)
            bench.record(name, ours_us=time, **({"latency_us": bench.latency(work)} if time < 1000 else {}))
    measure(bench, "one local pair of 100,000", align.local_score, a, b, **AFFINE)
    measure(
        bench,
        "one local pair of 100,000, match and mismatch",
        align.local_score,
        a,
        b,
        gap_open=2,
        gap_extend=1,
    )


def beside(
    bench: Bench, name: str, cells: int, ours: Callable[[], Tensor], **peers: Callable[[], Any]
) -> None:
    if not bench.wants(name):
        return
    for peer, work in peers.items():
        check(f"{name}, against {peer}", ours(), torch.tensor(work(), dtype=torch.int64), 0)
    times = {key: processor_time(work) for key, work in {"ours": ours, **peers}.items()}
    bench.record(name, **{f"{key}_gcups": cells / time / 1e3 for key, time in times.items()})


def one_thread(bench: Bench, length: int) -> None:
    """Both sides get the same lists of str. Peers that are not installed are left out."""
    count, side = CPU_COUNTS[length]
    a, b = ([bytes(row).decode() for row in proteins(bench, count, length).tolist()] for _ in "ab")
    pairwise, crosswise, local = {}, {}, {}
    if importlib.util.find_spec("rapidfuzz"):
        rapidfuzz = importlib.import_module("rapidfuzz")
        options = {"scorer": rapidfuzz.distance.Levenshtein.distance, "dtype": "int64"}
        pairwise["rapidfuzz"] = partial(rapidfuzz.process.cpdist, a, b, **options)
        crosswise["rapidfuzz"] = partial(rapidfuzz.process.cdist, a[:side], b[:side], **options)
    if importlib.util.find_spec("parasail"):
        parasail = importlib.import_module("parasail")

        def scores(kernel: Any) -> list[int]:
            return [kernel(x, y, 11, 1, parasail.blosum62).score for x, y in zip(a, b, strict=True)]

        for kind in ("striped_sat", "striped_16"):
            local[f"parasail_{kind}"] = partial(scores, getattr(parasail, f"sw_{kind}"))
    cells, where = length**2, f"length {length}, one thread"
    beside(bench, f"edit distance, {where}", count * cells, partial(align.edit_distance, a, b), **pairwise)
    table = partial(align.edit_distance, a[:side], b[:side], all_pairs=True)
    beside(bench, f"edit distance, all pairs, {where}", side**2 * cells, table, **crosswise)
    beside(
        bench, f"local, affine, {where}", count * cells, partial(align.local_score, a, b, **AFFINE), **local
    )


def run(bench: Bench) -> None:
    if bench.on_gpu:
        latency(bench)
        for length in GPU_COUNTS:
            throughput(bench, length)
        return
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    for length in CPU_COUNTS:
        one_thread(bench, length)
    torch.set_num_threads(threads)
