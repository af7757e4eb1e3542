"""Lattices, alignments and matrices from Kaldi's tables."""

import re
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from torchext._ops.help import explained
from torchext.io._model import Model, TransitionModel, load_model, model_arguments
from torchext.io._parser import Parser
from torchext.io._sources import Source
from torchext.io._tables import read_table, refuse_part
from torchext.structures import Alignment, Lattice
from torchext.structures.lattice import LatticeArrays

_SPAN = re.compile(r" *(?:([0-9]{1,10}) *: *([0-9]{1,10})|:) *")
# Kaldi lets a range run this many rows past the end, as segment times are rounded.
_SPARE_ROWS = 3


def parse_lattice(model: TransitionModel | None, parser: Parser, part: str | None) -> Lattice:
    found = parser.read("lattice", model_arguments(model))
    refuse_part(parser, part)
    try:
        return Lattice(LatticeArrays(**found))
    except ValueError as error:
        raise parser.error(error) from None


def parse_alignment(model: TransitionModel | None, parser: Parser, part: str | None) -> Alignment:
    found = parser.read("alignment", model_arguments(model))
    refuse_part(parser, part)
    return Alignment(found["pdfs"], found.get("phones"))


def _matrix_part(parser: Parser, part: str, rows: int, columns: int) -> tuple[slice, slice]:
    """The rows and columns of an scp's range, whose ends are inclusive."""
    spans = [_SPAN.fullmatch(span) for span in (part if "," in part else f"{part},:").split(",")]
    slices = []
    for span, size, spare in zip(spans, (rows, columns), (_SPARE_ROWS, 0), strict=False):
        if span is None or len(spans) > 2:
            raise parser.error(f"expected a range such as [0:9] or [0:9,0:12] in the scp, got [{part}]")
        first, last = (0, size - 1) if span[1] is None else (int(span[1]), int(span[2]))
        if span[1] is not None and not (first <= last < size + spare and first < size):
            raise parser.error(f"the scp's range [{part}] does not fit a matrix of {rows} by {columns}")
        slices.append(slice(first, min(last + 1, size)))
    return slices[0], slices[1]


def parse_matrix(parser: Parser, part: str | None) -> Tensor:
    found = parser.read("matrix")
    rows, columns = found["rows"], found["columns"]
    matrix: Tensor = found["values"].resize_(rows, columns)
    if part is None:
        return matrix
    return matrix[_matrix_part(parser, part, rows, columns)].clone(memory_format=torch.contiguous_format)


def read_lattices(
    source: Source, model: Model = None, *, allow_commands: bool = False
) -> Iterator[tuple[str, Lattice]]:
    """Yields `(key, Lattice)` from Kaldi's lattices or compact lattices.

    Args:
        source: A path, a pattern, a specifier such as `"scp:lat.scp"`, a binary file, or a list of them.
        model: A `TransitionModel` or its path, which maps transition-ids to pdfs and phones. Without one,
            pdf = label - 1 and there are no phones.
        allow_commands: Whether a specifier or an scp may run shell commands.
    """
    return read_table(source, partial(parse_lattice, load_model(model, allow_commands)), allow_commands)


@explained(
    read_lattices,
    model="A `TransitionModel` or its path, if the integers are transition-ids. Without one they are pdfs, "
    "and there are no phones.",
)
def read_alignments(
    source: Source, model: Model = None, *, allow_commands: bool = False
) -> Iterator[tuple[str, Alignment]]:
    """Yields `(key, Alignment)`, with pdfs and phones of shape `[frames]`, from Kaldi's integer vectors."""
    return read_table(source, partial(parse_alignment, load_model(model, allow_commands)), allow_commands)


@explained(read_lattices)
def read_matrices(source: Source, *, allow_commands: bool = False) -> Iterator[tuple[str, Tensor]]:
    """Yields `(key, Tensor)` of shape `[rows, columns]` on the CPU, from Kaldi's matrices.

    They are float64 where the file is binary and has doubles, and otherwise float32.
    """
    return read_table(source, parse_matrix, allow_commands)
