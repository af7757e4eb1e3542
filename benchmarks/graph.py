"""Forward-backward and forced alignment on graphs, beside plain PyTorch."""

import functools
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks._graph_baselines import CompiledScatters, SparseProducts
from benchmarks.harness import Bench, check, peak_bytes
from torchext import Graph, GraphBatch, LatticeBatch, graph, io


def measure_shared(bench: Bench, name: str, item: Graph, shape: tuple[int, int, int], leak: float) -> None:
    scores = torch.randn(shape, device=bench.device, requires_grad=True)
    lengths = torch.full(shape[:1], shape[1], device=bench.device)
    shared = item.to(bench.device)

    def ours() -> tuple[Tensor, Tensor]:
        total = graph.log_partition(scores, shared, lengths, leaky_hmm=leak)
        return total, torch.autograd.grad(total.sum(), scores)[0]

    figures = bench.both_times("ours", ours)
    works: dict[str, Callable[[], object]] = {}
    for key, baseline in (("sparse", SparseProducts), ("compiled", CompiledScatters)):
        plain = functools.partial(baseline(item, shape[2], leak, bench.device), scores)
        for actual, expected in zip(ours(), plain(), strict=True):
            check(name, actual, expected, 1e-4)
        figures |= bench.both_times(key, plain)
        works[key] = plain
    if bench.on_gpu:
        figures["ours_peak_mb"] = peak_bytes(ours) / 1e6
        fastest = min(works, key=lambda key: figures[f"{key}_us"])
        figures["fastest_rival_peak_mb"] = peak_bytes(works[fastest]) / 1e6
    bench.record(name, ours, **figures)


def measure_others(bench: Bench, item: Graph, shape: tuple[int, int, int]) -> None:
    """The other uses of a shared graph."""
    scores = torch.randn(shape, device=bench.device, requires_grad=True)
    lengths = torch.full(shape[:1], shape[1], device=bench.device)
    targets = torch.randint(shape[2], shape[:2], device=bench.device)
    shared = item.to(bench.device)
    calls: dict[str, Callable[[], object]] = {
        "wsj smbr": lambda: torch.autograd.grad(graph.smbr_loss(scores, shared, targets, lengths), scores),
        "wsj lattices": lambda: graph.make_lattices(scores.detach(), shared, lengths, beam=4.0),
    }
    for name, call in calls.items():
        if bench.wants(name):
            result = call()
            sizes = {"edges": result.num_edges} if isinstance(result, LatticeBatch) else {}
            bench.record(name, ours_us=bench.time(call), **sizes)

    def best_path() -> Tensor:
        return graph.best_path(scores.detach(), shared, lengths).score

    def gradient() -> Tensor:
        return torch.autograd.grad(graph.log_partition(scores, shared, lengths).sum(), scores)[0]

    if bench.wants(name := "wsj best path"):
        on_cpu = graph.best_path(
            scores.detach()[-1:].cpu(), GraphBatch.from_graphs([item]), lengths[-1:].cpu()
        )
        check(name, best_path()[-1:], on_cpu.score, 1e-6)
        times = bench.both_times("ours", best_path) | bench.both_times("log_partition_and_gradient", gradient)
        bench.record(name, best_path, **times)


def chain_sized(states: int = 30_000, arcs: int = 200_000, pdfs: int = 6000) -> Graph:
    sources = torch.cat([torch.arange(states), torch.randint(states, (arcs - states,))])
    targets = torch.randint(states, (arcs,))
    return Graph.from_arcs(
        sources, targets, torch.randint(pdfs, (arcs,)), -4 * torch.rand(arcs), final={}
    ).for_chunks()


def measure_ctc(bench: Bench, items: int) -> None:
    logits = torch.randn(items, 1000, 500, device=bench.device)
    log_probs = logits.log_softmax(2).requires_grad_()
    labels = torch.randint(1, 500, (items, 200), device=bench.device)
    lengths, counts = (torch.full((items,), size, device=bench.device) for size in (1000, 200))

    def ours(x: Tensor) -> Tensor:
        return -graph.log_partition(x, graph.ctc_graphs(labels, counts), lengths).sum()

    def plain(x: Tensor) -> Tensor:
        sizes = ([1000] * items, [200] * items)
        return torch.nn.functional.ctc_loss(x.transpose(0, 1), labels, *sizes, reduction="sum")  # type: ignore[arg-type]

    def gradient(loss: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(loss(x.log_softmax(2)), x)[0]

    if bench.wants("ctc"):
        check("ctc", gradient(ours, logits), gradient(plain, logits.double()), 1e-4)
        calls = [
            functools.partial(lambda f: torch.autograd.grad(f(log_probs), log_probs), f)
            for f in (ours, plain)
        ]
        figures = {"ours_us": bench.time(calls[0]), "pytorch_us": bench.time(calls[1])}
        bench.record("ctc", calls[0], **figures)

    def align() -> Tensor:
        return graph.best_path(log_probs.detach(), graph.ctc_graphs(labels, counts), lengths).pdfs

    if bench.wants("forced alignment"):
        runs = align()[0].unique_consecutive()
        check("forced alignment", runs[runs != 0], labels[0], 0)
        figures = {"ours_us": bench.time(align), "target_us": 3000}
        if importlib.util.find_spec("torchaudio"):
            one = importlib.import_module("torchaudio.functional").forced_align

            def loop() -> list[Tensor]:
                return [one(log_probs.detach()[i, None], labels[i, None])[0] for i in range(items)]

            scores = (
                log_probs.gather(2, pdfs[:, :, None].long()).sum(1) for pdfs in (align(), torch.cat(loop()))
            )
            check("forced alignment", next(scores), next(scores), 1e-5)
            figures["torchaudio_us"] = bench.time(loop)
        bench.record("forced alignment", align, **figures)


def run(bench: Bench) -> None:
    items = 128 if bench.on_gpu else 4
    if bench.data is not None:
        wsj = io.read_graph(bench.data / "graphs" / "wsj_den.fst.gz")
        if bench.wants("wsj denominator"):
            measure_shared(bench, "wsj denominator", wsj, (items, 700, 84), 0.0)
        measure_others(bench, wsj, (items, 700, 84))
    if bench.wants("chain-sized"):
        measure_shared(bench, "chain-sized", chain_sized(), (items, 50, 6000), 1e-5)
    measure_ctc(bench, items // 2)
