"""Edit distance, and global and local scores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.help import explained
from torchext.align._arguments import Device, Lengths, Matrix, Pairs, Sequences, costs, plain, substitutions

#: The native operator's modes. The last is edit distance whose errors speak of hypotheses and references.
EDIT, GLOBAL, LOCAL, WORD_ERRORS = range(4)


def pair_count(a: Tensor, b: Tensor) -> Any:
    return b.shape[0] if a.shape[0] == 1 else a.shape[0]


@native
def _alignment_scores(a: Tensor, b: Tensor, all_pairs: bool) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[0]) if all_pairs else (pair_count(a, b),), dtype=torch.int64)


@native
def _unit_distances(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty((pair_count(a, b),), dtype=torch.int64)


scores: Callable[..., Tensor] = _alignment_scores


def _score(
    a: Any,
    b: Any,
    a_lengths: Lengths,
    b_lengths: Lengths,
    matrix: Matrix,
    device: Device,
    scoring: tuple[int, int, int, int],
    mode: int,
    all_pairs: bool,
) -> Tensor:
    if plain(a, b, a_lengths, b_lengths, device):
        return scores(a, b, a_lengths, b_lengths, *substitutions(matrix, a), *scoring, mode, all_pairs)
    pairs = Pairs(a, b, a_lengths, b_lengths, matrix, device)
    return pairs.gather(lambda *inputs: scores(*inputs, *scoring, mode, all_pairs), all_pairs)


def edit_distance(
    a: Sequences,
    b: Sequences,
    a_lengths: Lengths = None,
    b_lengths: Lengths = None,
    *,
    match: int = 0,
    mismatch: int = 1,
    gap_open: int = 1,
    gap_extend: int | None = None,
    all_pairs: bool = False,
    device: Device = None,
) -> Tensor:
    """`[B]`, int64: the least cost of turning each a into its b.

    Args:
        a: A padded uint8, int32 or int64 tensor `[B, L]`, or a list of str, of bytes, of token lists or of
            word lists. A side with one item meets every item of the other.
        b: Likewise.
        a_lengths: `[B]`, for a tensor. Without it, every row is full.
        b_lengths: The same for the other side.
        match: The cost of an equal pair.
        mismatch: The cost of an unequal pair.
        gap_open: A gap of k symbols costs `gap_open + (k - 1) * gap_extend`.
        gap_extend: By default, `gap_open`.
        all_pairs: Each a meets each b, and the result is `[Ba, Bb]`.
        device: Where lists go. By default, to the other side's device.
    """
    unit = match == 0 and mismatch == 1 and gap_open == 1 and gap_extend is None
    if unit and not all_pairs and plain(a, b, a_lengths, b_lengths, device):
        distances: Tensor = _unit_distances(a, b, a_lengths, b_lengths)
        return distances
    scoring = costs(match, mismatch, gap_open, gap_extend)
    return _score(a, b, a_lengths, b_lengths, None, device, scoring, EDIT, all_pairs)


@explained(
    edit_distance,
    match="The score of an equal pair. The gaps' costs are subtracted from the scores.",
    mismatch="The score of an unequal pair.",
    matrix="Replaces those two: an integer tensor `[C, C]`, indexed by a's symbol and then b's, or a "
    "`SubstitutionMatrix`, for which integer symbols are character codes.",
    gap_open="A gap of k symbols costs `gap_open + (k - 1) * gap_extend`. It must be given with a matrix, "
    "and is otherwise 1.",
)
def global_score(
    a: Sequences,
    b: Sequences,
    a_lengths: Lengths = None,
    b_lengths: Lengths = None,
    *,
    match: int = 1,
    mismatch: int = -1,
    matrix: Matrix = None,
    gap_open: int | None = None,
    gap_extend: int | None = None,
    all_pairs: bool = False,
    device: Device = None,
) -> Tensor:
    """`[B]`, int64: the best score of aligning all of a with all of b (Needleman-Wunsch)."""
    scoring = costs(match, mismatch, gap_open, gap_extend, matrix)
    return _score(a, b, a_lengths, b_lengths, matrix, device, scoring, GLOBAL, all_pairs)


@explained(global_score)
def local_score(
    a: Sequences,
    b: Sequences,
    a_lengths: Lengths = None,
    b_lengths: Lengths = None,
    *,
    match: int = 1,
    mismatch: int = -1,
    matrix: Matrix = None,
    gap_open: int | None = None,
    gap_extend: int | None = None,
    all_pairs: bool = False,
    device: Device = None,
) -> Tensor:
    """`[B]`, int64: the best score of aligning a part of a with a part of b (Smith-Waterman), at least 0."""
    scoring = costs(match, mismatch, gap_open, gap_extend, matrix)
    return _score(a, b, a_lengths, b_lengths, matrix, device, scoring, LOCAL, all_pairs)


def _with_letters(function: Callable[..., Tensor], mode: int) -> Callable[..., Tensor]:
    """An operator takes a SubstitutionMatrix as `matrix=matrix.scores, letters=matrix.letters`."""

    def operator(
        a: Tensor,
        b: Tensor,
        a_lengths: Tensor | None = None,
        b_lengths: Tensor | None = None,
        *,
        letters: Tensor | None = None,
        **given: Any,
    ) -> Tensor:
        if letters is None:
            return function(a, b, a_lengths, b_lengths, **given)
        if given.get("matrix") is None:
            raise ValueError("matrix: expected the scores that belong to `letters`, got None")
        gaps = costs(0, 0, given.get("gap_open"), given.get("gap_extend"), given["matrix"])
        matrix = substitutions(given["matrix"])[0]
        return scores(a, b, a_lengths, b_lengths, matrix, letters, *gaps, mode, given.get("all_pairs", False))

    return operator


_PAIRS = "Tensor a, Tensor b, Tensor? a_lengths=None, Tensor? b_lengths=None"
_GAPS = "int? gap_extend=None, bool all_pairs=False"
_SUBSTITUTIONS = "int match=1, int mismatch=-1, Tensor? matrix=None, Tensor? letters=None, int? gap_open=None"
publish(
    f"edit_distance({_PAIRS}, *, int match=0, int mismatch=1, int gap_open=1, {_GAPS}) -> Tensor",
    edit_distance,
)
publish(
    f"global_score({_PAIRS}, *, {_SUBSTITUTIONS}, {_GAPS}) -> Tensor", _with_letters(global_score, GLOBAL)
)
publish(f"local_score({_PAIRS}, *, {_SUBSTITUTIONS}, {_GAPS}) -> Tensor", _with_letters(local_score, LOCAL))
