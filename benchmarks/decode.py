"""Beam search, beside NVIDIA's riva-asrlib-decoder on the GPU and Kaldi's latgen-faster-mapped on the CPU.

TORCHEXT_TEST_TLG names a folder with TLG.fst and words.txt, built from the test data's trigram.
"""

import functools
import importlib
import importlib.util
import multiprocessing
import os
import resource
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import Bench, peak_bytes, processor_time
from torchext import LatticeBatch, decode, io, lattice

_ACOUSTIC_SCALE, _MAX_ACTIVE, _LATTICE_BEAM = 1.5, 10_000, 10.0
#: A row's beam, its copies of the 100 utterances (0 for the longest alone), and its target speed-up.
_ROWS = {
    "best path, beam 25": (25.0, 4, 25),
    "lattices, beam 25": (25.0, 4, 15),
    "lattices, beam 40": (40.0, 4, 15),
    "lattices, longest alone": (25.0, 0, 8),
}
# The beams and the lattices differ a little between the decoders, and so may a few sentences.
_LEAST_AGREEMENT = 0.9


def utterances(data: Path, copies: int) -> list[Tensor]:
    stored = np.load(data / "decoding" / "test-other.npz")
    items = [torch.from_numpy(stored[key]).float() * _ACOUSTIC_SCALE for key in sorted(stored)]
    return items * copies or [max(items, key=len)]


def padded(items: list[Tensor], device: torch.device | str) -> tuple[Tensor, Tensor]:
    return pad_sequence(items, True).to(device), torch.tensor(list(map(len, items)), device=device)


def time_riva(data: Path, folder: Path, beam: float, copies: int) -> tuple[float, list[list[str]]]:
    """Microseconds for lattices and MBR words, which is the least that it gives, and those words."""
    riva = importlib.import_module("riva.asrlib.decoder.python_decoder")
    scores, lengths = padded(utterances(data, copies), "cuda")
    config = riva.BatchedMappedDecoderCudaConfig()
    config.n_input_per_chunk = 50
    online = config.online_opts
    online.max_batch_size, online.num_channels = len(scores), 2 * len(scores)
    online.determinize_lattice, online.frame_shift_seconds = True, 0.02
    online.num_post_processing_worker_threads, online.num_decoder_copy_threads = 14, 2
    search, words = online.decoder_opts, online.lattice_postprocessor_opts
    search.default_beam, search.lattice_beam, search.max_active = beam, _LATTICE_BEAM, _MAX_ACTIVE
    search.ntokens_pre_allocated = 1_000_000
    words.acoustic_scale, words.lm_scale, words.word_ins_penalty, words.nbest = 1.0, 1.0, 0.0, 1
    decoder = riva.BatchedMappedDecoderCuda(
        config, f"{folder}/TLG.fst", f"{folder}/words.txt", scores.shape[2]
    )
    times, lengths = [], lengths.cpu()
    for _ in range(4):
        torch.cuda.synchronize()
        start = time.perf_counter()
        found = decoder.decode_mbr(scores, lengths)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[1:]), [[entry[0] for entry in sentence] for sentence in found]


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
    if name.startswith("best path"):
        return functools.partial(decode.best_path, scores, graph, lengths, beam=beam, max_active=_MAX_ACTIVE)
    return functools.partial(
        decode.make_lattices,
        scores,
        graph,
        lengths,
        beam=beam,
        max_active=_MAX_ACTIVE,
        lattice_beam=_LATTICE_BEAM,
    )


def measure_gpu(bench: Bench, data: Path, folder: Path, graph: decode.DecodingGraph) -> None:
    rows = {name: row for name, row in _ROWS.items() if bench.wants(name)}
    peer = {}
    if importlib.util.find_spec("riva"):
        # In a process of its own, which takes its threads and its memory with it.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for work in sorted({row[:2] for row in rows.values()}):
                peer[work] = pool.submit(time_riva, data, folder, *work).result()
    for name, (beam, copies, speedup) in rows.items():
        call = searching(name, graph, utterances(data, copies), beam)
        figures = {"ours_us": bench.time(call), "peak_mb": peak_bytes(call) / 1e6}
        if (beam, copies) in peer:
            riva_us, words = peer[beam, copies]
            same = check_words(name, call(), io.read_symbols(folder / "words.txt"), words)
            figures |= {"riva_us": riva_us, "target_us": riva_us / speedup, "same_sentences": same}
        bench.record(name, call, **figures)

    hard = {"an hour": [torch.cat(utterances(data, 5))[:180_000]], "flat scores": [torch.zeros(500, 32)] * 64}
    for name, items in hard.items():
        if bench.wants(name := f"best path, {name}"):
            call, start = searching(name, graph, items, 25.0), time.perf_counter()
            peak = peak_bytes(call)
            torch.cuda.synchronize()
            bench.record(name, ours_us=1e6 * (time.perf_counter() - start), peak_mb=peak / 1e6)


def time_kaldi(program: str, folder: Path, items: list[Tensor]) -> tuple[float, list[list[str]]]:
    """Microseconds of processor time, less those for loading the graph, and the words."""
    phones = range(1, items[0].shape[1] + 1)
    # A phone for each token, with one state and one way out: so transition-id = pdf + 1.
    model = (
        f"<TransitionModel> <Topology> <TopologyEntry> <ForPhones> {' '.join(map(str, phones))} </ForPhones> "
        "<State> 0 <PdfClass> 0 <Transition> 1 1 </State> <State> 1 </State> </TopologyEntry> </Topology> "
        f"<Triples> {len(phones)} {' '.join(f'{phone} 0 {phone - 1}' for phone in phones)} </Triples> "
        f"<LogProbs> [ {'0 ' * (len(phones) + 1)}] </LogProbs> </TransitionModel>\n"
    )
    options = [
        "--acoustic-scale=1",
        "--beam=25",
        f"--max-active={_MAX_ACTIVE}",
        f"--lattice-beam={_LATTICE_BEAM}",
    ]
    options += ["--determinize-lattice=false", "--allow-partial=true"]
    files = ["ctc.mdl", str(folder.resolve() / "TLG.fst"), "ark:scores.ark", "ark:/dev/null", "ark,t:words"]
    times = []
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "ctc.mdl").write_text(model)
        for given in ([items[0][:1]], items):
            io.write_matrices(Path(scratch, "scores.ark"), {f"u{index}": x for index, x in enumerate(given)})
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            subprocess.run([program, *options, *files], cwd=scratch, check=True, capture_output=True)
            times.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
        symbols = io.read_symbols(folder / "words.txt")
        words = [[symbols[int(word)] for word in ids] for _, ids in io.read_text(Path(scratch, "words"))]
    return 1e6 * (times[1] - times[0]), words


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


def run(bench: Bench) -> None:
    folder = os.environ.get("TORCHEXT_TEST_TLG")
    if bench.data is None or folder is None:
        print("decode: skipped, as it needs the test data and TORCHEXT_TEST_TLG")
        return
    graph = io.read_decoding_graph(Path(folder, "TLG.fst")).to(bench.device)
    (measure_gpu if bench.on_gpu else measure_cpu)(bench, bench.data, Path(folder), graph)
