"""nn.CTCDecoder, from scores to strings: beside Riva on the GPU, and flashlight-text on the CPU.

Riva searches the closed vocabulary of TORCHEXT_TEST_TLG, as in benchmarks/decode.py.
"""

import importlib
import importlib.util
import json
import lzma
import math
import os
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks._decode_peers import padded, time_riva
from benchmarks.harness import Bench, peak_bytes, processor_time
from torchext import align, decode, io, nn

_COPIES, _RIVA_BEAM, _RIVA_SPEEDUP = 4, 25.0, 10
_MOST_ERRORS = 10.2
# The weights and the beam of the other closed-vocabulary searches, which scale the scores by 1.5.
_FLASHLIGHT_WEIGHT, _FLASHLIGHT_BEAM, _HYPOTHESES = math.log(10) / 1.5, 25 / 1.5, 500


def error_rate(texts: list[str], references: list[str]) -> float:
    return 100 * float(align.word_error_rate(texts[: len(references)], references))


def strings(decoder: nn.CTCDecoder, scores: Tensor, lengths: Tensor, confidences: bool = True) -> list[str]:
    return [transcript.text for transcript in decoder(scores, lengths, confidences=confidences)]


def checked_rate(texts: list[str], references: list[str]) -> float:
    if (rate := error_rate(texts, references)) > _MOST_ERRORS:
        raise SystemExit(f"CTCDecoder is wrong: it makes {rate:.2f}% word errors")
    return rate


def flashlight(arpa: Path, spellings: dict[str, list[int]], delimiter: int) -> Callable[[Tensor], str]:
    """The lexicon search behind torchaudio's ctc_decoder."""
    search = importlib.import_module("flashlight.lib.text.decoder")
    words = importlib.import_module("flashlight.lib.text.dictionary").Dictionary([*spellings, "<unk>"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "lm.arpa").write_bytes(lzma.decompress(arpa.read_bytes()))
        lm = search.KenLM(f"{folder}/lm.arpa", words)
    tokens = 1 + max(map(max, spellings.values()))
    trie, start = search.Trie(tokens, delimiter), lm.start(False)
    for index, spelling in enumerate(spellings.values()):
        trie.insert(spelling, index, lm.score(start, index)[1])
    trie.smear(search.SmearingMode.MAX)
    options = search.LexiconDecoderOptions(
        beam_size=_HYPOTHESES,
        beam_size_token=tokens,
        beam_threshold=_FLASHLIGHT_BEAM,
        lm_weight=_FLASHLIGHT_WEIGHT,
        word_score=0.0,
        unk_score=-math.inf,
        sil_score=0.0,
        log_add=False,
        criterion_type=search.CriterionType.CTC,
    )
    decoder = search.LexiconDecoder(options, trie, lm, delimiter, 0, len(spellings), [], False)

    def text(scores: Tensor) -> str:
        decoder.decode_begin()
        decoder.decode_step(scores.data_ptr(), *scores.shape)
        decoder.decode_end()
        best = max(decoder.get_all_final_hypothesis(), key=lambda hypothesis: hypothesis.score)
        return " ".join(words.get_entry(word) for word in best.words if word >= 0)

    return text


def measure_gpu(
    bench: Bench, data: Path, decoder: nn.CTCDecoder, items: list[Tensor], texts: list[str]
) -> None:
    scores, lengths = padded(items * _COPIES, bench.device)
    peer: dict[str, float] = {}
    names = {"strings, times and confidences": True, "strings and times": False}
    folder = os.environ.get("TORCHEXT_TEST_TLG")
    works = [(_RIVA_BEAM, _COPIES)] if folder and any(map(bench.wants, names)) else []
    for riva_us, words in time_riva(bench, data, Path(folder or ""), works).values():
        rate = error_rate(list(map(" ".join, words)), texts)
        peer = {"riva_us": riva_us, "target_us": riva_us / _RIVA_SPEEDUP, "riva_errors_percent": rate}
    for name in filter(bench.wants, names):
        call = partial(strings, decoder, scores, lengths, names[name])
        figures = {"ours_us": bench.time(call), "errors_percent": checked_rate(call(), texts)}
        bench.record(name, call, **figures, peak_mb=peak_bytes(call) / 1e6, **peer)

    scores, lengths = padded(items[:32], bench.device)
    scores.requires_grad_()
    others: dict[str, Callable[[], object]] = {
        "8 best of 32 utterances": lambda: decoder.n_best(scores, lengths, 8),
        "MWER loss and gradient of 32": lambda: decoder.mwer_loss(scores, lengths, texts[:32]).backward(),
    }
    for name in filter(bench.wants, others):
        bench.record(name, others[name], ours_us=bench.time(others[name]))


def run(bench: Bench) -> None:
    if bench.data is None:
        print("ctc_decoder: skipped, as it needs the test data")
        return
    folder = bench.data / "decoding"
    tokens, arpa = json.loads((folder / "vocab.json").read_text()), folder / "lm20k.arpa.xz"
    references, stored = dict(io.read_text(folder / "test-other.txt")), np.load(folder / "test-other.npz")
    items = [torch.from_numpy(stored[key]).float() for key in sorted(stored)]
    texts = [" ".join(references[key]) for key in sorted(stored)]
    lm = io.read_arpa(arpa)
    decoder = nn.CTCDecoder(tokens, lm).to(bench.device)
    if bench.on_gpu:
        measure_gpu(bench, bench.data, decoder, items, texts)
        return

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    spellings = {word: [tokens[letter] for letter in word + "|"] for word in lm.words if word[0] != "<"}
    if bench.wants(name := "read the trigram, xz"):
        bench.record(name, ours_us=processor_time(partial(io.read_arpa, arpa), 2))
    if bench.wants(name := "build its graph"):
        build = partial(decode.ctc_graph, lm, {word: [spelling] for word, spelling in spellings.items()})
        bench.record(name, ours_us=processor_time(build, 2), arcs=build().num_arcs)
    if bench.wants(name := "strings, times and confidences, one thread"):
        call = partial(strings, decoder, *padded(items, "cpu"))
        figures = {"ours_us": processor_time(call, 2), "errors_percent": checked_rate(call(), texts)}
        if importlib.util.find_spec("flashlight"):
            peer, found = flashlight(arpa, spellings, tokens["|"]), list[str]()
            figures["flashlight_us"] = processor_time(lambda: found.extend(map(peer, items)), 2)
            figures["flashlight_errors_percent"] = error_rate(found, texts)
        bench.record(name, **figures)
    torch.set_num_threads(threads)
