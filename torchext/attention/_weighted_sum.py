from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import call_backward
from torchext._ops.library import native, publish
from torchext.attention._calls import INDEXED_POSITIONS, POSITIONS, entry, require_states, wide
from torchext.attention._softmax import masked_softmax


@native
def _weighted_sum_forward(weights: Tensor, values: Tensor, *_: object) -> Tensor:
    return values.new_empty((weights.shape[0], values.shape[-1]))


@native
def _weighted_sum_backward(
    grad: Tensor, weights: Tensor, values: Tensor, *rest: object
) -> tuple[Tensor, ...]:
    return tuple(
        tensor.new_empty((tensor.shape[0] if wanted else 0, *tensor.shape[1:]))
        for tensor, wanted in zip((weights, values), rest[-2:], strict=True)
    )


class _WeightedSum(torch.autograd.Function):
    @staticmethod
    def forward(
        weights: Tensor, values: Tensor, lengths: Tensor | None, mask: Tensor | None, index: Tensor | None
    ) -> Any:
        return _weighted_sum_forward(weights, values, lengths, mask, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        of_weights, of_values = ctx.needs_input_grad[:2]
        grads = call_backward(_weighted_sum_backward, grad, *ctx.saved_tensors, of_weights, of_values)
        return grads[0] if of_weights else None, grads[1] if of_values else None, None, None, None


def weighted_sum(
    weights: Tensor,
    values: Tensor,
    lengths: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    index: Tensor | None = None,
) -> Tensor:
    """The sum over valid s of `weights[n, s] * values[index[n], s]`: [N, S] and [B, S, D] give [N, D].

    The weights are not renormalised. The result has the dtype of `values`.
    """
    require_states(values, "values", "[B, S, D]")
    result: Tensor = entry(_WeightedSum, weights, values)(weights, values, lengths, mask, index)
    return result


def masked_mean(values: Tensor, lengths: Tensor | None = None, *, mask: Tensor | None = None) -> Tensor:
    """The mean of `values`, [B, S, D], over the valid positions: [B, D], and 0 where there are none."""
    require_states(values, "values", "[B, S, D]")
    for name, tensor in (("lengths", lengths), ("mask", mask)):
        if isinstance(tensor, Tensor) and tensor.device != values.device:
            raise ValueError(f"{name}: expected device {values.device}, where values is, got {tensor.device}")
    level = values.new_zeros(values.shape[1], dtype=wide(values.dtype)).expand(values.shape[:2])
    return weighted_sum(masked_softmax(level, lengths, mask=mask), values, lengths, mask=mask)


publish(f"weighted_sum(Tensor weights, Tensor values, {INDEXED_POSITIONS}) -> Tensor", weighted_sum)
publish(f"masked_mean(Tensor values, {POSITIONS}) -> Tensor", masked_mean)
