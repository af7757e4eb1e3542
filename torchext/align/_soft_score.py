"""A differentiable alignment score."""

from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import call_backward
from torchext._ops.library import native, publish
from torchext._ops.scoring import optional_tensor


@native
def _soft_score_forward(similarity: Tensor, *rest: Any) -> Tensor:
    return similarity.new_empty(
        similarity.shape[:1], dtype=torch.promote_types(similarity.dtype, torch.float32)
    )


@native
def _soft_score_backward(grad: Tensor, similarity: Tensor, *rest: Any) -> Tensor:
    return similarity.new_empty(similarity.shape)


class _SoftScore(torch.autograd.Function):
    @staticmethod
    def forward(
        similarity: Tensor,
        a_lengths: Tensor | None,
        b_lengths: Tensor | None,
        gap_open: float,
        gap_extend: float,
        temperature: float,
        local: bool,
    ) -> Any:
        return _soft_score_forward(similarity, a_lengths, b_lengths, gap_open, gap_extend, temperature, local)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.options = inputs[3:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return call_backward(_soft_score_backward, grad, *ctx.saved_tensors, *ctx.options), *[None] * 6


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

    `similarity` is `[B, La, Lb]`, the score of pairing two positions; -inf forbids a pair. Its gradient is
    the probability of each pair. Gaps are costs, as in `global_score`. Local alignments begin and end with a
    pair, and the empty one counts once. The result is float32, or float64 if `similarity` is.
    """
    extension = gap_open if gap_extend is None else gap_extend
    for name, value in (("gap_open", gap_open), ("gap_extend", extension), ("temperature", temperature)):
        if isinstance(value, Tensor):
            raise TypeError(f"{name}: expected a number, since it has no gradient, got a tensor")
    score: Tensor = _SoftScore.apply(
        similarity,
        optional_tensor(a_lengths, "a_lengths"),
        optional_tensor(b_lengths, "b_lengths"),
        gap_open,
        extension,
        temperature,
        local,
    )
    return score


publish(
    "soft_score(Tensor similarity, Tensor? a_lengths=None, Tensor? b_lengths=None, *, float gap_open, "
    "float? gap_extend=None, float temperature=1.0, bool local=False) -> Tensor",
    soft_score,
)
