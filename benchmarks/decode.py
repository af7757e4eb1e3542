"""Beam search, beside NVIDIA's riva-asrlib-decoder on the GPU and Kaldi's latgen-faster-mapped on the CPU.

TORCHEXT_TEST_TLG names a folder with TLG.fst and words.txt, built from the test data's trigram.
"""

import functools
import itertools
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks._decode_peers import LATTICE_BEAM, MAX_ACTIVE, padded, time_kaldi, time_riva, utterances
from benchmarks.harness import Bench, peak_bytes, processor_time
from torchext import LatticeBatch, decode, io, lattice
from torchext.data import BucketSampler, collate
from torchext.demo.folders import read_corpus
from torchext.demo.lattice import FRESH_SEARCH
from torchext.demo.network import Network

#: A row's beam, its copies of the 100 utterances (0 for the longest alone), and its target speed-up.
_ROWS = {
    "best path, beam 25": (25.0, 4, 25),
    "lattices, beam 25": (25.0, 4, 15),
    "lattices, beam 40": (40.0, 4, 15),
    "lattices, longest alone": (25.0, 0, 8),
    "lattices and MBR, beam 25": (25.0, 4, 10),
    "lattices and MBR, beam 40": (40.0, 4, 10),
}
# The beams differ a little between the decoders, and only ours sums a sentence's alignments for MBR.
_LEAST_AGREEMENT = 0.8


def check_words(name: str, result: Any, symbols: list[str], theirs: Iterable[list[str]]) -> int:
    """How many sentences are the peer's."""
    best = lattice.best_path(None, result) if isinstance(result, LatticeBatch) else result
    rows = zip(best.words.tolist(), best.word_lengths.tolist(), theirs, strict=True)
    same = sum([symbols[word] for word in words[:count]] == other for words, count, other in rows)
    if same < int(_LEAST_AGREEMENT * len(best.words)):
        raise SystemExit(f"{name} is wrong: only {same} of {len(best.words)} sentences are the peer's")
    return same


def searching(name: str, graph: decode.DecodingGraph, items: list[Tensor], beam: float) -> Callable[[], Any]:
    scores, lengths = padded(items, graph.device)
    search: dict[str, Any] = {"beam": beam, "max_active": MAX_ACTIVE}
    if name.startswith("best path"):
        return functools.partial(decode.best_path, scores, graph, lengths, **search)
    lattices = functools.partial(
        decode.make_lattices, scores, graph, lengths, lattice_beam=LATTICE_BEAM, **search
    )
    return (lambda: lattice.mbr_decode(None, lattices())) if "MBR" in name else lattices


def measure_words(bench: Bench, make_lattices: Callable[[], LatticeBatch]) -> None:
    """From lattices that are ready. A list of the best should take no longer than making them."""
    lattices = make_lattices()
    best = lattice.best_path(None, lattices)
    calls: dict[str, Callable[[], object]] = {
        "16 best": lambda: lattice.n_best(None, lattices, 16),
        "16 best, by summed paths": lambda: lattice.n_best(None, lattices, 16, sum_paths=True),
        "MBR": lambda: lattice.mbr_decode(None, lattices),
        "oracle errors": lambda: lattice.oracle_errors(lattices, best.words, best.word_lengths),
    }
    for what, call in calls.items():
        if bench.wants(name := f"from the lattices of beam 25: {what}"):
            target = {"target_us": bench.time(make_lattices)} if what == "16 best" else {}
            bench.record(name, call, ours_us=bench.time(call), peak_mb=peak_bytes(call) / 1e6, **target)


def measure_gpu(bench: Bench, data: Path, folder: Path, graph: decode.DecodingGraph) -> None:
    rows = {name: row for name, row in _ROWS.items() if bench.wants(name)}
    peer = time_riva(bench, data, folder, [row[:2] for row in rows.values()])
    for name, (beam, copies, speedup) in rows.items():
        call = searching(name, graph, utterances(data, copies), beam)
        figures = {"ours_us": bench.time(call), "peak_mb": peak_bytes(call) / 1e6}
        if (beam, copies) in peer:
            riva_us, words = peer[beam, copies]
            same = check_words(name, call(), io.read_symbols(folder / "words.txt"), words)
            figures |= {"riva_us": riva_us, "target_us": riva_us / speedup, "same_sentences": same}
        bench.record(name, call, **figures)
    measure_words(bench, searching("lattices", graph, utterances(data, 4), 25.0))

    hard = {"an hour": [torch.cat(utterances(data, 5))[:180_000]], "flat scores": [torch.zeros(500, 32)] * 64}
    for name, items in hard.items():
        if bench.wants(name := f"best path, {name}"):
            call = searching(name, graph, items, 25.0)
            bench.record(name, ours_us=bench.time(call), peak_mb=peak_bytes(call) / 1e6)


def measure_cpu(bench: Bench, data: Path, folder: Path, graph: decode.DecodingGraph) -> None:
    items, threads = utterances(data, 1), torch.get_num_threads()
    call = searching("lattices", graph, items, 25.0)
    if bench.wants(name := "lattices, one thread"):
        torch.set_num_threads(1)
        figures = {"ours_us": processor_time(call, 3)}
        torch.set_num_threads(threads)
        if program := shutil.which("latgen-faster-mapped", path=os.environ.get("TORCHEXT_TEST_TOOLS")):
            kaldi_us, words = time_kaldi(program, folder, items)
            same = check_words(name, call(), io.read_symbols(folder / "words.txt"), words)
            figures |= {"kaldi_us": kaldi_us, "target_us": kaldi_us / 1.5, "same_sentences": same}
        bench.record(name, **figures)
    if bench.wants(name := "lattices, all threads"):
        bench.record(name, ours_us=bench.time(call), threads=threads)


def measure_training(bench: Bench, data: Path) -> None:
    """The demo's whole sMBR step on AN4, after two epochs of cross-entropy. Its batches are on the device."""
    sizes = {f"sMBR step on AN4, {frames:,} frames": frames for frames in (2000, 16_000)}
    if not any(map(bench.wants, sizes)):
        return
    corpus = read_corpus(data / "an4", data / "graphs" / "HCLG.fst")
    assert corpus.graph is not None
    graph = corpus.graph.to(bench.device)
    items: list[Any] = [corpus.train[index] for index in range(len(corpus.train))]
    deviation, mean = torch.std_mean(torch.cat([item.features for item in items]), 0)
    counts = 1 + torch.cat([item.alignment.pdfs for item in items]).bincount(minlength=corpus.num_pdfs)
    scoring: dict[str, Any] = {
        "acoustic_scale": 0.1,
        "log_prior": (counts / counts.sum()).log().to(bench.device),
    }
    network = Network(mean, deviation, corpus.num_pdfs).to(bench.device)
    optimizer = torch.optim.Adam(network.parameters(), 3e-3, fused=True)

    def batches(frames: int, count: int | None = None) -> list[Any]:
        chosen = itertools.islice(BucketSampler(corpus.train.lengths, frames), count)
        return [collate(items[index] for index in indices).to(bench.device) for indices in chosen]

    def steps(loss_of: Callable[[Tensor, Any], Any], some: list[Any]) -> None:
        for batch in some:
            loss_of(network(batch.features, batch.lengths), batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    def cross_entropy(logits: Tensor, batch: Any) -> Tensor:
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.pdfs.flatten())

    def stored(logits: Tensor, batch: Any) -> Any:
        return lattice.smbr_loss(logits, batch.lattices, batch.targets, **scoring)

    def fresh(logits: Tensor, batch: Any) -> Any:
        lattices = decode.make_lattices(logits, graph, batch.lengths, **FRESH_SEARCH, **scoring)
        return lattice.smbr_loss(logits, lattices, batch.targets, **scoring)

    steps(cross_entropy, 2 * batches(2000))
    # Both kinds of step then see the same network.
    optimizer.param_groups[0]["lr"] = 0.0
    for name in filter(bench.wants, sizes):
        some = batches(sizes[name], 8)
        losses = {"ours_us": fresh, "ours_stored_lattices_us": stored}
        times = {key: bench.time(functools.partial(steps, loss, some)) for key, loss in losses.items()}
        bench.record(name, **{key: time / len(some) for key, time in times.items()})


def run(bench: Bench) -> None:
    if bench.data is None:
        print("decode: skipped, as it needs the test data")
        return
    if folder := os.environ.get("TORCHEXT_TEST_TLG"):
        graph = io.read_decoding_graph(Path(folder, "TLG.fst")).to(bench.device)
        (measure_gpu if bench.on_gpu else measure_cpu)(bench, bench.data, Path(folder), graph)
    else:
        print("decode: the searches of the trigram's graph are skipped, as they need TORCHEXT_TEST_TLG")
    if bench.on_gpu:
        measure_training(bench, bench.data)
