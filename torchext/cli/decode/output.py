"""What `torchext decode` prints and writes."""

import argparse
import io
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor
from tqdm import tqdm

from torchext._ops import InputError
from torchext._text import printable
from torchext.cli.decode.options import KALDI_FRAME, outputs_of
from torchext.io import TransitionModel, write_alignments, write_ctm, write_lattices
from torchext.structures import Lattice
from torchext.structures.transcript import Transcript


class Utterance(NamedTuple):
    """What is printed and written for one key. None was not asked for, or there is no path."""

    key: str
    #: Best first, and none if there is no path.
    sentences: list[list[str]]
    timed: Transcript | None = None
    alignment: Tensor | None = None
    lattice: Lattice | None = None


Results = Iterator[list[Utterance]]


def warn(key: str, problem: str) -> None:
    tqdm.write(f"{printable(key)}: {problem}", sys.stderr)


def warned(found: list[Utterance]) -> list[Utterance]:
    for each in found:
        if not each.sentences:
            warn(each.key, "no path")
    return found


@contextmanager
def naming(keys: list[str]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise (error if error.item is None else error.about(error.item, repr(keys[error.item]))) from None


def _lines(utterance: Utterance, numbered: bool) -> Iterator[str]:
    for rank, words in enumerate(utterance.sentences or [[]], 1):
        yield " ".join([f"{utterance.key}-{rank}" if numbered else utterance.key, *words])


def _printed(results: Iterable[list[Utterance]], arguments: argparse.Namespace) -> Iterator[Utterance]:
    """Prints each transcript as it passes. An archive on standard output leaves them standard error."""
    taken = "-" in outputs_of(arguments)
    file = sys.stderr if taken else sys.stdout
    if not taken and isinstance(file, io.TextIOWrapper):
        # Keys and words keep their bytes, so that they match those of other tables.
        file.reconfigure(errors="surrogateescape")
    show = printable if taken or file.isatty() else str
    seen = decoded = 0
    with tqdm(desc="decoding", unit=" utterances") as bar:
        for found in results:
            lines = (line for each in found for line in _lines(each, arguments.n_best is not None))
            tqdm.write("\n".join(map(show, lines)), file)
            file.flush()
            bar.update(len(found))
            seen += len(found)
            decoded += sum(bool(each.sentences) for each in found)
            yield from found
    if not decoded:
        wanted = "lattices" if arguments.scores is None and arguments.lm is None else "scores"
        problem = "no utterance has a path" if seen else f"expected {wanted}, got none"
        raise ValueError(f"{arguments.scores or arguments.graph}: {problem}")


def write(results: Results, model: TransitionModel | None, arguments: argparse.Namespace) -> None:
    commands = arguments.allow_commands
    utterances = _printed(results, arguments)
    timed: list[tuple[str, Transcript]] = []
    alignments: list[tuple[str, Tensor]] = []

    def lattices() -> Iterator[tuple[str, Lattice]]:
        for each in utterances:
            if each.timed is not None:
                timed.append((each.key, each.timed))
            if each.alignment is not None:
                alignments.append((each.key, each.alignment))
            if each.lattice is not None:
                yield each.key, each.lattice

    # Each writer runs inside the next, so that all targets are open before the work begins.
    def after_lattices() -> Iterator[tuple[str, Tensor]]:
        if arguments.lattices is None:
            list(lattices())
        else:
            write_lattices(arguments.lattices, lattices(), model, allow_commands=commands)
        yield from alignments

    def after_alignments() -> Iterator[tuple[str, Transcript]]:
        if arguments.alignments is None:
            list(after_lattices())
        else:
            write_alignments(arguments.alignments, after_lattices(), allow_commands=commands)
        yield from timed

    if arguments.ctm is None:
        list(after_alignments())
    else:
        step = arguments.seconds_per_frame or KALDI_FRAME
        write_ctm(arguments.ctm, after_alignments(), step, allow_commands=commands)
