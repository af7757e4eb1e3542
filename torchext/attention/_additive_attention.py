from typing import NamedTuple

from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import ranked, same_device, wide
from torchext.attention._schemas import INDEXED_POSITIONS
from torchext.attention._softmax import masked_softmax
from torchext.attention._weighted_sum import weighted_sum


class Attended(NamedTuple):
    """The `context`, `[N, D]`, and the `weights`, `[N, S]`, that made it."""

    context: Tensor
    weights: Tensor


@native
def _additive_energies_forward(query: Tensor, keys: Tensor) -> Tensor:
    return keys.new_empty((query.shape[0], keys.shape[1]), dtype=wide(keys.dtype))


@native
def _additive_energies_backward(query: Tensor, keys: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    return query.new_empty(query.shape), keys.new_empty(keys.shape), v.new_empty(v.shape)


@_additive_energies_forward.gradient("query", "keys", "v")
def _energies_gradient(
    grad: Tensor,
    query: Tensor,
    keys: Tensor,
    v: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None,
    index: Tensor | None,
) -> tuple[Tensor, ...]:
    return _additive_energies_backward(grad, query, keys, v, lengths, mask, index)


def _require_matching(keys: Tensor, values: Tensor) -> None:
    ranked(keys, "keys", 3, "[B, S, A]")
    ranked(values, "values", 3, "[B, S, D]")
    if values.shape[:2] != keys.shape[:2]:
        expected = f"[{keys.shape[0]}, {keys.shape[1]}, D]"
        raise ValueError(f"values: expected shape {expected}, as for keys, got {list(values.shape)}")
    same_device(values, "values", keys, "keys")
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

    No tensor of size N · S · A is made, forward or backward.

    Args:
        query: `[N, A]`, for N hypotheses.
        keys: `[B, S, A]`, for B sentences.
        values: `[B, S, D]`.
        v: `[A]`.
        lengths: `[B]`, integers: how many of each sentence's first positions are valid.
        mask: `[B, S]`, True where valid, in place of `lengths`. With neither, all positions are.
        index: `[N]`, integers: each hypothesis's sentence. Without it N = B.

    Returns:
        The context, `[N, D]`, and the weights, `[N, S]`, in the dtype of `values`. Both have gradients.
    """
    _require_matching(keys, values)
    energies = _additive_energies_forward(query, keys, v, lengths, mask, index)
    weights = masked_softmax(energies, lengths, mask=mask, index=index)
    return Attended(weighted_sum(weights, values, lengths, mask=mask, index=index), weights.to(values.dtype))


publish(
    f"additive_attention(Tensor query, Tensor keys, Tensor values, Tensor v, {INDEXED_POSITIONS})"
    " -> (Tensor, Tensor)",
    lambda *args, **keywords: tuple(additive_attention(*args, **keywords)),
)
