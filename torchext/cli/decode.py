"""`torchext decode GRAPH SCORES`: transcripts, lattices and alignments from an archive of scores."""

import argparse
import io
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from torchext._ops import InputError
from torchext._text import printable
from torchext.cli.options import add_device, chosen_device, count, whole
from torchext.decode import DecodedPath, DecodingGraph, make_lattices
from torchext.decode._search import labelled_path
from torchext.io import (
    TransitionModel,
    read_decoding_graph,
    read_matrices,
    read_symbols,
    read_transition_model,
    write_alignments,
    write_lattices,
)
from torchext.structures import Lattice
from torchext.structures.decoding_graph import DecodingTables

# A batch has enough items to keep the device busy, unless its padded scores would be more than this many.
_BATCH_SCORES = 1 << 27
_GPU_ITEMS, _THREAD_ITEMS = 512, 8


class Batch(NamedTuple):
    keys: list[str]
    scores: Tensor
    lengths: Tensor


class Utterance(NamedTuple):
    """What is printed and written for one key. None was not asked for, or there is no path."""

    key: str
    words: list[str] | None
    alignment: Tensor | None = None
    lattice: Lattice | None = None


def _finite(text: str) -> float:
    if not math.isfinite(float(text)):
        raise argparse.ArgumentTypeError(f"expected a finite number, got {text!r}")
    return float(text)


def _width(text: str) -> float:
    if not float(text) >= 0:
        raise argparse.ArgumentTypeError(f"expected a number, 0 or more, got {text!r}")
    return float(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(output_encoding="utf-8", allow_partial=True)
    add = parser.add_argument
    add("graph", metavar="GRAPH", help="an OpenFst file, such as HCLG.fst or TLG.fst")
    add(
        "scores",
        metavar="SCORES",
        help="Kaldi matrices of log scores, [frames, pdfs]: a path, ark:, scp: or -",
    )
    add("--model", metavar="FILE", help="Kaldi's final.mdl, if the graph's labels are its transition-ids")
    add("--words", "--word-symbol-table", metavar="FILE", help="words.txt, to print words and not their ids")
    add_device(parser)
    add("--allow-commands", action="store_true", help="let specifiers run shell commands")

    add = parser.add_argument_group("the search").add_argument
    add("--beam", type=_width, default=16.0, metavar="X", help="how far behind the best a state may be")
    add("--max-active", type=count, default=7000, metavar="N", help="the most states that a frame keeps")
    add("--min-active", type=whole, default=200, metavar="N", help="and the fewest")
    add(
        "--lattice-beam",
        type=_width,
        default=8.0,
        metavar="X",
        help="how far behind a lattice's paths may be",
    )
    add(
        "--acoustic-scale",
        type=_finite,
        metavar="X",
        help="of the scores (default: 0.1 with --model, else 1)",
    )
    add("--lm-scale", "--graph-scale", type=_finite, default=1.0, metavar="X", help="of the graph's scores")
    add("--word-ins-penalty", type=_finite, default=0.0, metavar="X", help="is subtracted for each word")
    # Kaldi's form is one word, which leaves no doubt about whether the next one is a value or GRAPH.
    add(
        "--allow-partial",
        "--allow-partial=true",
        action="store_true",
        help="take a path to any state, if need be",
    )
    add(
        "--allow-partial=false",
        action="store_const",
        const=False,
        dest="allow_partial",
        default=argparse.SUPPRESS,
        help="only to a final state",
    )

    add = parser.add_argument_group("archives to write").add_argument
    add("--lattices", metavar="TARGET", help="the lattices: a path, or a specifier such as ark,t:lat.txt")
    add(
        "--alignments", metavar="TARGET", help="the best paths' transition-ids, or without --model their pdfs"
    )


def _padded(items: list[tuple[str, Tensor]], width: int, device: torch.device) -> Batch:
    keys, matrices = map(list, zip(*items, strict=True))
    dtype = reduce(torch.promote_types, (matrix.dtype for matrix in matrices))
    lengths = [len(matrix) for matrix in matrices]
    scores = torch.empty(len(items), max(lengths), width, dtype=dtype, device=device)
    for row, matrix in zip(scores, matrices, strict=True):
        row[: len(matrix)] = matrix.reshape(len(matrix), width)
    return Batch(keys, scores, torch.tensor(lengths, device=device))


def batches(
    matrices: Iterable[tuple[str, Tensor]], least_width: int, device: torch.device
) -> Iterator[Batch]:
    """In the archive's order. What precedes a fault in the archive is still decoded."""
    most = _GPU_ITEMS if device.type == "cuda" else _THREAD_ITEMS * torch.get_num_threads()
    items: list[tuple[str, Tensor]] = []
    width, longest = None, 0
    try:
        for key, matrix in matrices:
            # Kaldi's empty matrix has no columns.
            if len(matrix):
                width = matrix.shape[1] if width is None else width
                if matrix.shape[1] != width:
                    raise ValueError(f"{key!r}: expected {width} columns as before, got {matrix.shape[1]}")
                if width < least_width:
                    raise ValueError(
                        f"{key!r}: expected at least {least_width} columns, as the graph has pdf "
                        f"{least_width - 1}, got {width}. If its labels are transition-ids, give --model"
                    )
            longest = max(longest, len(matrix))
            if items and (len(items) == most or (len(items) + 1) * longest * (width or 0) > _BATCH_SCORES):
                yield _padded(items, width or least_width, device)
                items, longest = [], len(matrix)
            items.append((key, matrix))
    except (OSError, ValueError):
        if items:
            yield _padded(items, width or least_width, device)
        raise
    if items:
        yield _padded(items, width or least_width, device)


def search_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords that `best_path` and `make_lattices` share."""
    usual_scale = 1.0 if arguments.model is None else 0.1
    return {
        "beam": arguments.beam,
        "max_active": min(arguments.max_active, sys.maxsize),
        "min_active": min(arguments.min_active, sys.maxsize),
        "allow_partial": arguments.allow_partial,
        "acoustic_scale": usual_scale if arguments.acoustic_scale is None else arguments.acoustic_scale,
        "graph_scale": arguments.lm_scale,
        "word_penalty": 0 - arguments.word_ins_penalty,
    }


def _speller(arguments: argparse.Namespace, graph: DecodingGraph) -> Callable[[int], str]:
    if arguments.words is None:
        return str
    symbols = read_symbols(arguments.words, allow_commands=arguments.allow_commands)
    words = DecodingTables(*graph.tensors()).words
    for word in words[words != 0].unique().tolist():
        if word >= len(symbols) or not symbols[word]:
            raise ValueError(f"{arguments.words}: expected a symbol for the graph's word {word}, got none")
    return symbols.__getitem__


def _warn(key: str, problem: str) -> None:
    tqdm.write(f"{printable(key)}: {problem}", sys.stderr)


def _search(
    batch: Batch, graph: DecodingGraph, spell: Callable[[int], str], arguments: argparse.Namespace
) -> list[Utterance]:
    inputs, options = (batch.scores, graph, batch.lengths), search_options(arguments)
    best = DecodedPath._make(x.cpu() for x in labelled_path(*inputs, **options))
    for index in best.score.isnan().nonzero()[:1]:
        raise ValueError(f"{batch.keys[index]!r}: expected finite scores or -inf, got NaN or +inf")
    lattices = None
    if arguments.lattices is not None:
        try:
            lattices = make_lattices(*inputs, lattice_beam=arguments.lattice_beam, **options).to("cpu")
        except InputError as error:
            raise (
                error if error.item is None else error.about(error.item, repr(batch.keys[error.item]))
            ) from None

    found = []
    for index, (key, length) in enumerate(zip(batch.keys, batch.lengths.tolist(), strict=True)):
        if best.score[index] == -math.inf:
            _warn(key, "no path" if arguments.allow_partial else "no path reached a final state")
            found.append(Utterance(key, None))
            continue
        if not best.reached_final[index]:
            _warn(key, "no path reached a final state, so this one is partial")
        words = [spell(word) for word in best.words[index, : best.word_lengths[index]].tolist()]
        alignment = None if arguments.alignments is None else best.pdfs[index, :length].int()
        found.append(Utterance(key, words, alignment, None if lattices is None else lattices[index]))
    return found


def _decode(arguments: argparse.Namespace, model: TransitionModel | None) -> Iterator[list[Utterance]]:
    device = chosen_device(arguments)
    matrices = read_matrices(arguments.scores, allow_commands=arguments.allow_commands)
    graph = read_decoding_graph(arguments.graph, model, allow_commands=arguments.allow_commands)
    spell, graph = _speller(arguments, graph), graph.to(device)
    return (_search(batch, graph, spell, arguments) for batch in batches(matrices, graph.num_pdfs, device))


def _printed(results: Iterable[list[Utterance]], arguments: argparse.Namespace) -> Iterator[Utterance]:
    """Prints each transcript as it passes. An archive on standard output leaves them standard error."""
    taken = sum(
        target.rpartition(":")[2].strip() == "-"
        for target in (arguments.lattices or "", arguments.alignments or "")
    )
    if taken > 1:
        raise ValueError("expected standard output for only one of --lattices and --alignments")
    file = sys.stderr if taken else sys.stdout
    if not taken and isinstance(file, io.TextIOWrapper):
        # Keys and words keep their bytes, so that they match those of other tables.
        file.reconfigure(errors="surrogateescape")
    show = printable if taken or file.isatty() else str
    decoded = 0
    with tqdm(desc="decoding", unit=" utterances") as bar:
        for found in results:
            tqdm.write("\n".join(show(" ".join([each.key, *(each.words or ())])) for each in found), file)
            file.flush()
            bar.update(len(found))
            decoded += sum(each.words is not None for each in found)
            yield from found
    if not decoded:
        raise ValueError(
            f"{arguments.scores}: " + ("no utterance has a path" if bar.n else "expected scores, got none")
        )


def run(arguments: argparse.Namespace) -> None:
    commands = arguments.allow_commands
    model = (
        None if arguments.model is None else read_transition_model(arguments.model, allow_commands=commands)
    )
    utterances = _printed(_decode(arguments, model), arguments)
    alignments: list[tuple[str, Tensor]] = []

    def lattices() -> Iterator[tuple[str, Lattice]]:
        for each in utterances:
            if each.alignment is not None:
                alignments.append((each.key, each.alignment))
            if each.lattice is not None:
                yield each.key, each.lattice

    def finish() -> Iterator[tuple[str, Tensor]]:
        """Runs inside the writer of alignments, so that both targets are open before the work begins."""
        if arguments.lattices is None:
            list(lattices())
        else:
            write_lattices(arguments.lattices, lattices(), model, allow_commands=commands)
        yield from alignments

    if arguments.alignments is None:
        list(finish())
    else:
        write_alignments(arguments.alignments, finish(), allow_commands=commands)
