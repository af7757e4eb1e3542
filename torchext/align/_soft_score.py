"""A differentiable alignment score."""

from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import number, wide


@native
def _soft_score_forward(similarity: Tensor) -> Tensor:
    return similarity.new_empty(similarity.shape[:1], dtype=wide(similarity.dtype))


@native
def _soft_score_backward(similarity: Tensor) -> Tensor:
    return similarity.new_empty(similarity.shape)


@_soft_score_forward.gradient("similarity")
def _soft_score_gradient(
    grad: Tensor,
    similarity: Tensor,
    a_lengths: Tensor | None,
    b_lengths: Tensor | None,
    gap_open: float,
    gap_extend: float,
    temperature: float,
    local: bool,
) -> Tensor:
    gradient: Tensor = _soft_score_backward(
        grad, similarity, a_lengths, b_lengths, gap_open, gap_extend, temperature, local
    )
    return gradient


def soft_score(
    similarity: Tensor,
    a_lengths: Tensor | None = None,
    b_lengths: Tensor | None = None,
    *,
    gap_open: float,
    gap_extend: float | None = None,
    temperature: float = 1.0,
    local: bool = False,
) -> Tensor:
    """`[B]`: temperature * log of the sum over all alignments of exp(score / temperature).

    Args:
        similarity: `[B, La, Lb]`, the score of pairing two positions; -inf forbids a pair. Its gradient is
            the probability of each pair. The result is float32, or float64 if this is.
        a_lengths: `[B]`, the rows in use. By default, all.
        b_lengths: `[B]`, the columns in use.
        gap_open: A gap of k symbols costs `gap_open + (k - 1) * gap_extend`.
        gap_extend: By default, `gap_open`.
        temperature: Above 0. As it falls, the result nears the best alignment's score.
        local: Sums over alignments of parts, which begin and end with a pair. The empty one counts once.
    """
    opening = number(gap_open, "gap_open")
    extension = opening if gap_extend is None else number(gap_extend, "gap_extend")
    score: Tensor = _soft_score_forward(
        similarity, a_lengths, b_lengths, opening, extension, number(temperature, "temperature"), local
    )
    return score


publish(
    "soft_score(Tensor similarity, Tensor? a_lengths=None, Tensor? b_lengths=None, *, float gap_open, "
    "float? gap_extend=None, float temperature=1.0, bool local=False) -> Tensor",
    soft_score,
)
