import torch
from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import ranked, same_device, wide
from torchext.attention._schemas import INDEXED_POSITIONS, POSITIONS
from torchext.attention._softmax import masked_softmax


@native
def _weighted_sum_forward(weights: Tensor, values: Tensor, index: Tensor | None) -> tuple[Tensor, Tensor]:
    entries = 0 if index is None else values.shape[0] + weights.shape[0]
    return values.new_empty((weights.shape[0], values.shape[-1])), values.new_empty(
        entries, dtype=torch.int32
    )


@native
def _weighted_sum_backward(
    weights: Tensor, values: Tensor, of_weights: bool, of_values: bool
) -> tuple[Tensor, ...]:
    return tuple(
        tensor.new_empty((tensor.shape[0] if wanted else 0, *tensor.shape[1:]))
        for tensor, wanted in ((weights, of_weights), (values, of_values))
    )


@_weighted_sum_forward.gradient("weights", "values", results=("sums", "lists"))
def _weighted_sum_gradient(
    grad: Tensor,
    weights: Tensor,
    values: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None,
    index: Tensor | None,
    lists: Tensor,
    want_weights: bool,
    want_values: bool,
) -> tuple[Tensor, ...]:
    return _weighted_sum_backward(
        grad, weights, values, lengths, mask, index, lists, want_weights, want_values
    )


def weighted_sum(
    weights: Tensor,
    values: Tensor,
    lengths: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    index: Tensor | None = None,
) -> Tensor:
    """`[N, D]`: the sum over valid s of `weights[n, s] * values[index[n], s]`.

    Args:
        weights: `[N, S]`, for N hypotheses. They are not renormalised.
        values: `[B, S, D]`, for B sentences. The result has their dtype.
        lengths: `[B]`, integers: how many of each sentence's first positions are valid.
        mask: `[B, S]`, True where valid, in place of `lengths`. With neither, all positions are.
        index: `[N]`, integers: each hypothesis's sentence. Without it N = B.
    """
    return _weighted_sum_forward(weights, ranked(values, "values", 3, "[B, S, D]"), lengths, mask, index)[0]


def masked_mean(values: Tensor, lengths: Tensor | None = None, *, mask: Tensor | None = None) -> Tensor:
    """`[B, D]`: the mean of `values` over the valid positions, and 0 where there are none.

    Args:
        values: `[B, S, D]`. The result has their dtype.
        lengths: `[B]`, integers: how many of each sentence's first positions are valid.
        mask: `[B, S]`, True where valid, in place of `lengths`. With neither, all positions are.
    """
    ranked(values, "values", 3, "[B, S, D]")
    same_device(lengths, "lengths", values, "values")
    same_device(mask, "mask", values, "values")
    level = values.new_zeros(values.shape[1], dtype=wide(values.dtype)).expand(values.shape[:2])
    return weighted_sum(masked_softmax(level, lengths, mask=mask), values, lengths, mask=mask)


publish(f"weighted_sum(Tensor weights, Tensor values, {INDEXED_POSITIONS}) -> Tensor", weighted_sum)
publish(f"masked_mean(Tensor values, {POSITIONS}) -> Tensor", masked_mean)
