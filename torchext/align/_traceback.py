"""Alignments, operation by operation."""

import itertools
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from torchext._ops.reduction import choice
from torchext.align._arguments import Device, Inputs, Lengths, Matrix, Sequences, costs, inputs_of, kind_of
from torchext.align._paths import PathFinder, Table
from torchext.align._scores import EDIT, GLOBAL, LOCAL, scores

_MODES = ("edit", "global", "local")
_MARKS = {"=": "|", "X": ".", "I": " ", "D": " "}


def _width(text: str) -> int:
    """Columns on a terminal."""
    return sum(1 + (unicodedata.east_asian_width(c) in "WF") for c in text if not unicodedata.combining(c))


def aligned_rows(
    a: Sequence[str], b: Sequence[str], operations: str, marks: dict[str, str], gap: str
) -> list[str]:
    """Three lines: a's symbols, a mark for each operation, and b's symbols. Words have spaces between."""
    rest_of_a, rest_of_b = iter(a), iter(b)
    columns = []
    for operation in operations:
        upper = "" if operation == "D" else next(rest_of_a)
        lower = "" if operation == "I" else next(rest_of_b)
        width = max(_width(upper), _width(lower), 1)
        cells = (upper or gap * width, marks[operation], lower or gap * width)
        columns.append([cell + " " * (width - _width(cell)) for cell in cells])
    between = "" if isinstance(a, str) else " "
    return [between.join(column[line] for column in columns) for line in range(3)]


@dataclass(frozen=True)
class Traceback:
    """A best alignment of `a[a_start:a_end]` with `b[b_start:b_end]`. It prints as three lines."""

    score: int
    a_start: int
    a_end: int
    b_start: int
    b_end: int
    #: A letter a column: `=` and `X` for an equal and an unequal pair, `I` for a's symbol alone, `D` for b's.
    operations: str
    #: The aligned parts: text where they are text, else tokens.
    _symbols: tuple[str, str] | tuple[list[int], list[int]] = field(repr=False, compare=False)

    @property
    def cigar(self) -> str:
        """The operations with their runs counted, as in `3=1X2I`."""
        return "".join(f"{len(list(run))}{letter}" for letter, run in itertools.groupby(self.operations))

    def __str__(self) -> str:
        a, b = (
            "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in side)
            if isinstance(side, str)
            else list(map(str, side))
            for side in self._symbols
        )
        return "\n".join(aligned_rows(a, b, self.operations, _MARKS, "-"))


def _shown(a: Any, b: Any, textual: bool) -> tuple[str, str] | tuple[list[int], list[int]]:
    first, second = a.tolist(), b.tolist()
    codes = first + second
    printable = (
        a.dtype == b.dtype == np.uint8 and min(codes, default=32) >= 32 and max(codes, default=32) < 127
    )
    if printable or (textual and min(codes, default=0) >= 0 and max(codes, default=0) < 0x110000):
        return "".join(map(chr, first)), "".join(map(chr, second))
    return first, second


def _checked_on_host(inputs: Inputs) -> Inputs:
    """Raises for bad shapes, lengths and symbols on either device: each side is scored against nothing."""
    a, b, *_ = inputs
    for name, tensor in zip(inputs._fields[1:4], inputs[1:4], strict=True):
        if tensor is not None and tensor.device != a.device:
            raise ValueError(f"{name}: expected device {a.device}, where a is, got {tensor.device}")
    host = Inputs._make(None if tensor is None else tensor.cpu() for tensor in inputs)
    nothing = host.a.new_empty(1, 0)
    scores(*host._replace(b=nothing, b_lengths=None), 0, 0, 0, 0, LOCAL, False)
    scores(*host._replace(a=nothing, a_lengths=None), 0, 0, 0, 0, LOCAL, False)
    if len(a) != len(b) and 1 not in (len(a), len(b)):
        raise ValueError(f"b: expected {len(a)} items, as in a, or 1, got {len(b)}")
    return host


def _lengths(symbols: Tensor, lengths: Tensor | None) -> Table:
    return np.full(len(symbols), symbols.shape[1]) if lengths is None else lengths.long().numpy()


def traceback(
    a: Sequences,
    b: Sequences,
    a_lengths: Lengths = None,
    b_lengths: Lengths = None,
    *,
    mode: str = "edit",
    match: int | None = None,
    mismatch: int | None = None,
    matrix: Matrix = None,
    gap_open: int = 1,
    gap_extend: int | None = None,
    device: Device = None,
) -> list[Traceback]:
    """A best alignment of each pair. It waits for the device, and needs memory linear in the lengths.

    `mode` is "edit", "global" or "local"; the keywords and their defaults are those of `edit_distance`,
    `global_score` or `local_score`. Of equally good paths it takes the one that, read from its end, has an
    insertion wherever one is possible, and else a deletion. A local path ends as early as it can, first in a
    and then in b, and has no beginning that scores 0 or less.
    """
    chosen = (EDIT, GLOBAL, LOCAL)[choice(mode, _MODES, "mode")]
    if chosen == EDIT and matrix is not None:
        raise ValueError("matrix: expected None in mode 'edit', got one; use mode 'global' or 'local'")
    sign, usual_match, usual_mismatch = (-1, 0, 1) if chosen == EDIT else (1, 1, -1)
    match, mismatch, gap_open, gap_extend = costs(
        usual_match if match is None else match,
        usual_mismatch if mismatch is None else mismatch,
        gap_open,
        gap_extend,
    )
    inputs = Inputs(*inputs_of(a, b, a_lengths, b_lengths, matrix, device))
    host = _checked_on_host(inputs)
    finder = PathFinder(inputs, (sign * match, sign * mismatch, gap_open, gap_extend))
    found = finder.find(_lengths(host.a, host.a_lengths), _lengths(host.b, host.b_lengths), chosen == LOCAL)

    textual = host.letters is not None or str in (kind_of(a), kind_of(b))
    rows, columns = host.a.numpy(), host.b.numpy()
    results = []
    for item, (score, (a_start, a_end, b_start, b_end), operations) in enumerate(zip(*found, strict=True)):
        parts = rows[item % len(rows), a_start:a_end], columns[item % len(columns), b_start:b_end]
        results.append(
            Traceback(sign * score, a_start, a_end, b_start, b_end, operations, _shown(*parts, textual))
        )
    return results
