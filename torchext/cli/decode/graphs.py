"""`torchext decode` on a graph and scores, or on lattices."""

import argparse
import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from torchext import io, lattice
from torchext.cli.decode.batches import Batch, lattice_batches, score_batches
from torchext.cli.decode.options import limits_of, scales_of
from torchext.cli.decode.output import Results, Utterance, naming, warn, warned
from torchext.cli.options import chosen_device
from torchext.decode import DecodedPath, DecodingGraph, make_lattices
from torchext.decode._search import labelled_path
from torchext.lattice._mbr import slot_posteriors
from torchext.nn import TimedWord, Transcript
from torchext.structures import BestPath, Lattice, LatticeBatch
from torchext.structures.decoding_graph import DecodingTables

Spell = Callable[[int], str]


def _speller(arguments: argparse.Namespace, owner: str) -> Spell:
    if arguments.words is None:
        return str
    symbols = io.read_symbols(arguments.words, allow_commands=arguments.allow_commands)

    def spell(word: int) -> str:
        if word >= len(symbols) or not symbols[word]:
            raise ValueError(f"{arguments.words}: expected a symbol for the {owner} word {word}, got none")
        return symbols[word]

    return spell


def _rows(values: Tensor, lengths: Tensor) -> list[list[Any]]:
    return [row[:length] for row, length in zip(values.tolist(), lengths.tolist(), strict=True)]


def _timed(
    words: list[str], starts: list[int], confidences: list[float], frames: int, score: float
) -> Transcript:
    """A graph says where a word's label lies, and not where the word ends: so it lasts until the next."""
    spans = pairwise(accumulate([*starts, frames], max))
    timed = [
        TimedWord(x, *span, min(sure, 1.0)) for x, span, sure in zip(words, spans, confidences, strict=True)
    ]
    return Transcript(" ".join(words), timed, score)


def _transcribe(
    keys: list[str],
    frames: list[int],
    best: BestPath | DecodedPath,
    lattices: LatticeBatch | None,
    spell: Spell,
    arguments: argparse.Namespace,
) -> list[Utterance]:
    """There are `lattices` if an option needs them."""
    chosen: Any = best
    scales, confidences = scales_of(arguments), None
    if lattices is not None and arguments.mbr:
        chosen = lattice.mbr_decode(None, lattices, **scales)
        confidences = chosen.confidences
    elif lattices is not None and arguments.ctm is not None:
        confidences = slot_posteriors(lattices, best.words, best.word_lengths, **scales)
    words = [list(map(spell, row)) for row in _rows(chosen.words, chosen.word_lengths)]
    sentences = [[own] for own in words]
    if lattices is not None and arguments.n_best is not None:
        lists = lattice.n_best(None, lattices, arguments.n_best, **scales)
        sizes = (lists.score > -math.inf).sum(1).tolist()
        sentences = [
            [list(map(spell, row)) for row in _rows(ids[:size], lengths[:size])]
            for ids, lengths, size in zip(lists.words.cpu(), lists.word_lengths.cpu(), sizes, strict=True)
        ]
    scores = best.score.tolist()
    timed: list[Transcript | None] = [None] * len(keys)
    if confidences is not None and arguments.ctm is not None:
        starts, sure = (_rows(x, chosen.word_lengths) for x in (chosen.word_frames, confidences))
        timed = list(map(_timed, words, starts, sure, frames, scores))
    rows = zip(keys, sentences, timed, scores, strict=True)
    return [
        Utterance(key, said, times) if score > -math.inf else Utterance(key, [])
        for key, said, times, score in rows
    ]


def _search(
    batch: Batch, graph: DecodingGraph, spell: Spell, arguments: argparse.Namespace
) -> list[Utterance]:
    inputs = batch.scores, graph, batch.lengths
    options = scales_of(arguments) | limits_of(arguments) | {"allow_partial": arguments.allow_partial}
    best = labelled_path(*inputs, **options)
    for index in best.score.isnan().nonzero()[:1]:
        raise ValueError(f"{batch.keys[index]!r}: expected finite scores or -inf, got NaN or +inf")
    frames, lattices = batch.lengths.tolist(), None
    with naming(batch.keys):
        if arguments.mbr or any(x is not None for x in (arguments.lattices, arguments.ctm, arguments.n_best)):
            lattices = make_lattices(*inputs, lattice_beam=arguments.lattice_beam, **options)
        found = _transcribe(batch.keys, frames, best, lattices, spell, arguments)

    kept = None if lattices is None or arguments.lattices is None else lattices.to("cpu")
    labels = None if arguments.alignments is None else best.pdfs.int().cpu()
    for index, (each, is_whole) in enumerate(zip(found, best.reached_final.tolist(), strict=True)):
        if not each.sentences:
            warn(each.key, "no path" if arguments.allow_partial else "no path reached a final state")
            continue
        if not is_whole:
            warn(each.key, "no path reached a final state, so this one is partial")
        alignment = None if labels is None else labels[index, : frames[index]].clone()
        found[index] = each._replace(alignment=alignment, lattice=None if kept is None else kept[index])
    return found


def from_graph(arguments: argparse.Namespace, model: io.TransitionModel | None) -> Results:
    device = chosen_device(arguments)
    matrices = io.read_matrices(arguments.scores, allow_commands=arguments.allow_commands)
    graph = io.read_decoding_graph(arguments.graph, model, allow_commands=arguments.allow_commands)
    spell, least = _speller(arguments, "graph's"), graph.num_pdfs
    # A missing symbol shows before the work begins.
    if arguments.words is not None:
        words = DecodingTables(*graph.tensors()).words
        list(map(spell, words[words != 0].unique().tolist()))
    graph = graph.to(device)

    def refuse(width: int) -> str | None:
        if width >= least:
            return None
        return (
            f"expected at least {least} columns, as the graph has pdf {least - 1}, got {width}. "
            "If its labels are transition-ids, give --model"
        )

    return (
        _search(batch, graph, spell, arguments) for batch in score_batches(matrices, least, device, refuse)
    )


def from_lattices(arguments: argparse.Namespace, model: io.TransitionModel | None) -> Results:
    device, spell = chosen_device(arguments), _speller(arguments, "lattices'")
    archive = io.read_lattices(arguments.graph, model, allow_commands=arguments.allow_commands)

    def transcribe(items: list[tuple[str, Lattice]]) -> list[Utterance]:
        keys, frames = [key for key, _ in items], [item.num_frames for _, item in items]
        lattices = LatticeBatch.from_lattices((item for _, item in items), keys).to(device)
        best = lattice.best_path(None, lattices, **scales_of(arguments))
        return warned(_transcribe(keys, frames, best, lattices, spell, arguments))

    return map(transcribe, lattice_batches(archive, device))
