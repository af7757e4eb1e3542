from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import call_backward
from torchext._ops.library import native, publish
from torchext.attention._calls import INDEXED_POSITIONS, entry, require_rows


@native
def _masked_softmax_forward(scores: Tensor, *_: object) -> Tensor:
    return scores.new_empty(scores.shape)


@native
def _masked_softmax_backward(grad: Tensor, result: Tensor, *_: object) -> Tensor:
    return result.new_empty(result.shape)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        scores: Tensor,
        lengths: Tensor | None,
        mask: Tensor | None,
        index: Tensor | None,
        scale: float,
        log: bool,
    ) -> Any:
        return _masked_softmax_forward(scores, lengths, mask, index, scale, log)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, lengths, mask, index, ctx.scale, ctx.log = inputs
        ctx.save_for_backward(output, lengths, mask, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grad_scores = call_backward(_masked_softmax_backward, grad, *ctx.saved_tensors, ctx.scale, ctx.log)
        return grad_scores, None, None, None, None, None


def _number(scale: float) -> float:
    # A tensor would pass for a number, and a learned one would get no gradient.
    if type(scale) is not float and isinstance(scale, Tensor):
        raise TypeError("scale: expected a number, got a tensor; multiply the scores by it instead")
    return scale


def masked_softmax(
    scores: Tensor,
    lengths: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    index: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The softmax of `scale * scores`, [N, ..., S], over the valid positions, and 0 at the others."""
    result: Tensor = entry(_Softmax, scores)(scores, lengths, mask, index, _number(scale), False)
    return result


def masked_log_softmax(
    scores: Tensor,
    lengths: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    index: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The log-softmax of `scale * scores`, [N, ..., S], over the valid positions, and -inf at the others."""
    result: Tensor = entry(_Softmax, scores)(scores, lengths, mask, index, _number(scale), True)
    return result


def log_softmax(x: Tensor) -> Tensor:
    """The log-softmax over the last dimension."""
    require_rows(x)
    return masked_log_softmax(x)


publish(f"masked_softmax(Tensor scores, {INDEXED_POSITIONS}, float scale=1.0) -> Tensor", masked_softmax)
publish(
    f"masked_log_softmax(Tensor scores, {INDEXED_POSITIONS}, float scale=1.0) -> Tensor", masked_log_softmax
)
publish("log_softmax(Tensor x) -> Tensor", log_softmax)
