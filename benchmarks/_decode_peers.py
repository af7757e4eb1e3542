"""The beam search's workload, and its peers: riva-asrlib-decoder and Kaldi's latgen-faster-mapped."""

import functools
import importlib
import importlib.util
import multiprocessing
import resource
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from benchmarks.harness import Bench
from torchext import io

ACOUSTIC_SCALE, MAX_ACTIVE, LATTICE_BEAM = 1.5, 10_000, 10.0
#: A beam, and the copies of the 100 utterances, or 0 for the longest alone.
Work = tuple[float, int]
#: Microseconds, and each utterance's words.
Timed = tuple[float, list[list[str]]]


def utterances(data: Path, copies: int) -> list[Tensor]:
    stored = np.load(data / "decoding" / "test-other.npz")
    items = [torch.from_numpy(stored[key]).float() * ACOUSTIC_SCALE for key in sorted(stored)]
    return items * copies or [max(items, key=len)]


def padded(items: list[Tensor], device: torch.device | str) -> tuple[Tensor, Tensor]:
    return pad_sequence(items, True).to(device), torch.tensor(list(map(len, items)), device=device)


@functools.lru_cache(1)
def _riva(data: Path, folder: Path, beam: float, copies: int) -> Callable[[], Any]:
    riva = importlib.import_module("riva.asrlib.decoder.python_decoder")
    scores, lengths = padded(utterances(data, copies), "cuda")
    config = riva.BatchedMappedDecoderCudaConfig()
    config.n_input_per_chunk = 50
    online = config.online_opts
    online.max_batch_size, online.num_channels = len(scores), 2 * len(scores)
    online.determinize_lattice, online.frame_shift_seconds = True, 0.02
    online.num_post_processing_worker_threads, online.num_decoder_copy_threads = 14, 2
    search, words = online.decoder_opts, online.lattice_postprocessor_opts
    search.default_beam, search.lattice_beam, search.max_active = beam, LATTICE_BEAM, MAX_ACTIVE
    search.ntokens_pre_allocated = 1_000_000
    words.acoustic_scale, words.lm_scale, words.word_ins_penalty, words.nbest = 1.0, 1.0, 0.0, 1
    decoder = riva.BatchedMappedDecoderCuda(
        config, f"{folder}/TLG.fst", f"{folder}/words.txt", scores.shape[2]
    )
    return functools.partial(decoder.decode_mbr, scores, lengths.cpu())


def _run_riva(data: Path, folder: Path, work: Work, words: bool) -> list[list[str]]:
    found = _riva(data, folder, *work)()
    torch.cuda.synchronize()
    return [[entry[0] for entry in sentence] for sentence in found] if words else []


def time_riva(bench: Bench, data: Path, folder: Path, works: Iterable[Work]) -> dict[Work, Timed]:
    """Lattices and MBR words, which is the least that it gives. Nothing if it is not installed."""
    results: dict[Work, Timed] = {}
    if importlib.util.find_spec("riva") is None:
        return results
    # In a process of its own, which takes its threads and its memory with it.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:

        def call(work: Work, words: bool = False) -> list[list[str]]:
            return pool.submit(_run_riva, data, folder, work, words).result()

        for work in sorted(set(works)):
            words = call(work, True)
            results[work] = bench.time(functools.partial(call, work)), words
    return results


def time_kaldi(program: str, folder: Path, items: list[Tensor]) -> Timed:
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
        f"--max-active={MAX_ACTIVE}",
        f"--lattice-beam={LATTICE_BEAM}",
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
