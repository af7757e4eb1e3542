"""Alignments, operation by operation."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from torchext._ops.arguments import choice, same_device
from torchext._ops.help import explained
from torchext._text import aligned_rows
from torchext.align._arguments import Device, Inputs, Lengths, Matrix, Pairs, Sequences, costs
from torchext.align._paths import PathFinder, Table
from torchext.align._scores import EDIT, GLOBAL, LOCAL, global_score, scores
from torchext.align._words import spelling

_MODES = ("edit", "global", "local")
_MARKS = {"=": "|", "X": ".", "I": " ", "D": " "}
_SCORED_AS_X = frozenset("UuOo")

Symbols = tuple[Sequence[Any], Sequence[Any]]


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
    #: The aligned parts: text where they are text, else words or tokens.
    _symbols: Symbols = field(repr=False, compare=False)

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
        between = "" if isinstance(a, str) else " "
        return "\n".join(aligned_rows(a, b, self.operations, _MARKS, "-", between))


def _shown(a: NDArray[Any], b: NDArray[Any], textual: bool) -> Symbols:
    first, second = a.tolist(), b.tolist()
    codes = first + second
    printable = (
        a.dtype == b.dtype == np.uint8 and min(codes, default=32) >= 32 and max(codes, default=32) < 127
    )
    if printable or (textual and min(codes, default=0) >= 0 and max(codes, default=0) < 0x110000):
        return "".join(map(chr, first)), "".join(map(chr, second))
    return first, second


def _words(sentence: Any, part: slice) -> list[str]:
    return [spelling(word) for word in list(sentence)[part]]


def _by_letters(operations: str, a: Sequence[str], b: Sequence[str]) -> str:
    """U, O and X are different letters, even where a matrix scores them alike."""
    if _SCORED_AS_X.isdisjoint(a) and _SCORED_AS_X.isdisjoint(b):
        return operations
    rest_of_a, rest_of_b = iter(a), iter(b)
    told = []
    for operation in operations:
        pair = {"" if operation == "D" else next(rest_of_a), "" if operation == "I" else next(rest_of_b)}
        differ = pair & _SCORED_AS_X and len(set(map(str.upper, pair))) > 1
        told.append("X" if operation == "=" and differ else operation)
    return "".join(told)


def _checked_on_host(*tensors: Any) -> Inputs:
    """Raises for bad shapes, lengths and symbols on either device: each side is scored against nothing."""
    inputs = Inputs(*tensors)
    for name, tensor in zip(inputs._fields[1:4], inputs[1:4], strict=True):
        same_device(tensor, name, inputs.a, "a")
    host = Inputs._make(None if tensor is None else tensor.cpu() for tensor in inputs)
    nothing = host.a.new_empty(1, 0)
    scores(*host._replace(b=nothing, b_lengths=None), 0, 0, 0, 0, LOCAL, False)
    scores(*host._replace(a=nothing, a_lengths=None), 0, 0, 0, 0, LOCAL, False)
    return host


def _lengths(symbols: Tensor, lengths: Tensor | None) -> Table:
    return np.full(len(symbols), symbols.shape[1]) if lengths is None else lengths.long().numpy()


@explained(
    global_score,
    mode='"edit", "global" or "local", for the scoring and the defaults of `edit_distance`, `global_score` '
    "or `local_score`.",
    match="The score of an equal pair, or in an edit its cost.",
    mismatch="Likewise for an unequal pair.",
)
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
    gap_open: int | None = None,
    gap_extend: int | None = None,
    device: Device = None,
) -> list[Traceback]:
    """A best alignment of each pair. It waits for the device, and needs memory linear in the lengths.

    Lists of words are aligned word by word. Of equally good paths it takes the one that, read from its end,
    has an insertion wherever one is possible, and else a deletion. A local path ends as early as it can,
    first in a and then in b, and has no beginning that scores 0 or less.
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
        matrix,
    )
    pairs = Pairs(a, b, a_lengths, b_lengths, matrix, device)
    results: dict[int, Traceback] = {}
    for of_a, of_b, inputs in pairs.batches(_checked_on_host):
        host = _checked_on_host(*inputs)
        finder = PathFinder(inputs, (sign * match, sign * mismatch, gap_open, gap_extend))
        found = finder.find(
            _lengths(host.a, host.a_lengths), _lengths(host.b, host.b_lengths), chosen == LOCAL
        )
        places = of_b if of_a is None else of_a
        rows, columns = host.a.numpy(), host.b.numpy()
        for row, (score, ends, operations) in enumerate(zip(*found, strict=True)):
            item = row if places is None else int(places[row])
            in_a, in_b = slice(*ends[:2]), slice(*ends[2:])
            symbols: Symbols
            if "words" in pairs.kinds:
                symbols = _words(a[item % len(a)], in_a), _words(b[item % len(b)], in_b)
            else:
                textual = host.letters is not None or "str" in pairs.kinds
                symbols = _shown(rows[row % len(rows), in_a], columns[row % len(columns), in_b], textual)
            if host.letters is not None:
                operations = _by_letters(operations, *symbols)
            results[item] = Traceback(sign * score, ends[0], ends[1], ends[2], ends[3], operations, symbols)
    return [results[item] for item in range(len(results))]
