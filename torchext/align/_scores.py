"""Edit distance, and global and local scores."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchext._ops.library import native, publish
from torchext.align._arguments import Device, Lengths, Matrix, Sequences, costs, inputs_of
from torchext.align._matrix import integer_matrix

#: The native operator's modes. The last is edit distance whose errors speak of hypotheses and references.
EDIT, GLOBAL, LOCAL, WORD_ERRORS = range(4)


def pair_count(a: Tensor, b: Tensor) -> Any:
    return b.shape[0] if a.shape[0] == 1 else a.shape[0]


@native
def _alignment_scores(a: Tensor, b: Tensor, *rest: Any) -> Tensor:
    all_pairs = rest[-1]
    return a.new_empty((a.shape[0], b.shape[0]) if all_pairs else (pair_count(a, b),), dtype=torch.int64)


@native
def _unit_distances(a: Tensor, b: Tensor, *lengths: Any) -> Tensor:
    return a.new_empty((pair_count(a, b),), dtype=torch.int64)


scores: Callable[..., Tensor] = _alignment_scores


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
    """`[B]`, int64: the least cost of turning each a into its b. With `all_pairs`, `[Ba, Bb]`.

    `a` and `b` are padded uint8, int32 or int64 tensors `[B, L]` with their lengths, or lists of str, bytes
    or token lists, which `device` places. A side with one item meets every item of the other. A gap of k
    symbols costs `gap_open + (k - 1) * gap_extend`, and `gap_extend` defaults to `gap_open`.
    """
    inputs = inputs_of(a, b, a_lengths, b_lengths, None, device)
    if match == 0 and mismatch == 1 and gap_open == 1 and gap_extend is None and not all_pairs:
        distances: Tensor = _unit_distances(*inputs[:4])
        return distances
    return scores(*inputs, *costs(match, mismatch, gap_open, gap_extend), EDIT, all_pairs)


def global_score(
    a: Sequences,
    b: Sequences,
    a_lengths: Lengths = None,
    b_lengths: Lengths = None,
    *,
    match: int = 1,
    mismatch: int = -1,
    matrix: Matrix = None,
    gap_open: int = 1,
    gap_extend: int | None = None,
    all_pairs: bool = False,
    device: Device = None,
) -> Tensor:
    """`[B]`, int64: the best score of aligning all of a with all of b (Needleman-Wunsch).

    The arguments are those of `edit_distance`: gaps are costs, which are subtracted. `matrix` replaces
    `match` and `mismatch`. It is an integer tensor `[C, C]`, indexed by a's symbol and then b's, or a
    `SubstitutionMatrix`, for which integer symbols are character codes.
    """
    inputs = inputs_of(a, b, a_lengths, b_lengths, matrix, device)
    return scores(*inputs, *costs(match, mismatch, gap_open, gap_extend), GLOBAL, all_pairs)


def local_score(
    a: Sequences,
    b: Sequences,
    a_lengths: Lengths = None,
    b_lengths: Lengths = None,
    *,
    match: int = 1,
    mismatch: int = -1,
    matrix: Matrix = None,
    gap_open: int = 1,
    gap_extend: int | None = None,
    all_pairs: bool = False,
    device: Device = None,
) -> Tensor:
    """`[B]`, int64: the best score of aligning a part of a with a part of b (Smith-Waterman), at least 0.

    The arguments are those of `global_score`.
    """
    inputs = inputs_of(a, b, a_lengths, b_lengths, matrix, device)
    return scores(*inputs, *costs(match, mismatch, gap_open, gap_extend), LOCAL, all_pairs)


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
        gaps = costs(0, 0, given.get("gap_open", 1), given.get("gap_extend"))
        matrix = integer_matrix(given["matrix"])
        return scores(a, b, a_lengths, b_lengths, matrix, letters, *gaps, mode, given.get("all_pairs", False))

    return operator


_PAIRS = "Tensor a, Tensor b, Tensor? a_lengths=None, Tensor? b_lengths=None"
_GAPS = "int gap_open=1, int? gap_extend=None, bool all_pairs=False"
_SUBSTITUTIONS = "int match=1, int mismatch=-1, Tensor? matrix=None, Tensor? letters=None"
publish(f"edit_distance({_PAIRS}, *, int match=0, int mismatch=1, {_GAPS}) -> Tensor", edit_distance)
publish(
    f"global_score({_PAIRS}, *, {_SUBSTITUTIONS}, {_GAPS}) -> Tensor", _with_letters(global_score, GLOBAL)
)
publish(f"local_score({_PAIRS}, *, {_SUBSTITUTIONS}, {_GAPS}) -> Tensor", _with_letters(local_score, LOCAL))
