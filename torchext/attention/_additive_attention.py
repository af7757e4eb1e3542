from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops.autograd import call_backward
from torchext._ops.library import native, publish
from torchext.attention._calls import INDEXED_POSITIONS, entry, require_states, wide
from torchext.attention._softmax import masked_softmax
from torchext.attention._weighted_sum import weighted_sum


class Attended(NamedTuple):
    #: [N, D]
    context: Tensor
    #: [N, S]
    weights: Tensor


@native
def _additive_energies_forward(query: Tensor, keys: Tensor, *_: object) -> Tensor:
    return keys.new_empty((query.shape[0], keys.shape[1]), dtype=wide(keys.dtype))


@native
def _additive_energies_backward(grad: Tensor, query: Tensor, keys: Tensor, v: Tensor, *_: object) -> Any:
    return query.new_empty(query.shape), keys.new_empty(keys.shape), v.new_empty(v.shape)


class _Energies(torch.autograd.Function):
    @staticmethod
    def forward(
        query: Tensor,
        keys: Tensor,
        v: Tensor,
        lengths: Tensor | None,
        mask: Tensor | None,
        index: Tensor | None,
    ) -> Any:
        return _additive_energies_forward(query, keys, v, lengths, mask, index)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *call_backward(_additive_energies_backward, grad, *ctx.saved_tensors), None, None, None


def _require_matching(keys: Tensor, values: Tensor) -> None:
    require_states(keys, "keys", "[B, S, A]")
    require_states(values, "values", "[B, S, D]")
    if values.shape[:2] != keys.shape[:2]:
        expected = f"[{keys.shape[0]}, {keys.shape[1]}, D]"
        raise ValueError(f"values: expected shape {expected}, as for keys, got {list(values.shape)}")
    if values.device != keys.device:
        raise ValueError(f"values: expected device {keys.device}, where keys is, got {values.device}")
    if wide(values.dtype) != wide(keys.dtype):
        raise ValueError(
            f"values and keys: expected both or neither float64, got {values.dtype} and {keys.dtype}"
        )


def additive_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    v: Tensor,
    lengths: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    index: Tensor | None = None,
) -> Attended:
    """Attends to `values` with the softmax of `v · tanh(query[n] + keys[index[n], s])` over valid s.

    The shapes are [N, A], [B, S, A], [B, S, D] and [A]. Both results have the dtype of `values`, and both
    have gradients. No tensor of size N · S · A is made, forward or backward.
    """
    _require_matching(keys, values)
    energies = entry(_Energies, query, keys, v)(query, keys, v, lengths, mask, index)
    weights = masked_softmax(energies, lengths, mask=mask, index=index)
    return Attended(weighted_sum(weights, values, lengths, mask=mask, index=index), weights.to(values.dtype))


publish(
    f"additive_attention(Tensor query, Tensor keys, Tensor values, Tensor v, {INDEXED_POSITIONS})"
    " -> (Tensor, Tensor)",
    lambda *args, **keywords: tuple(additive_attention(*args, **keywords)),
)
