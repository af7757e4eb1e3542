"""Layers over the attention operators."""

import torch
from torch import Tensor

from torchext._ops.arguments import number, tensor
from torchext.attention import Attended, additive_attention, layer_norm, masked_softmax


class AdditiveAttention(torch.nn.Module):
    """Bahdanau's attention: the energy of a key is `v · tanh(query_projection(query) + key_projection(key))`.

    A decoder projects the keys once with `project_keys`, and calls `attend` at each step.

    Args:
        query_size: The last dimension of the queries.
        key_size: The last dimension of the keys.
        hidden_size: The size that both are projected to, and that of `v`.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        query_size: int,
        key_size: int,
        hidden_size: int,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.query_projection = torch.nn.Linear(query_size, hidden_size, device=device, dtype=dtype)
        self.key_projection = torch.nn.Linear(key_size, hidden_size, bias=False, device=device, dtype=dtype)
        self.v = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = max(self.v.numel(), 1) ** -0.5
        torch.nn.init.uniform_(self.v, -bound, bound)

    def project_keys(
        self, keys: Tensor, lengths: Tensor | None = None, *, mask: Tensor | None = None
    ) -> Tensor:
        """`[B, S, hidden_size]`: the keys as `attend` takes them, with padding kept out of the gradients.

        Args:
            keys: `[B, S, key_size]`, for B sentences.
            lengths: `[B]`, integers: how many of each sentence's first positions are valid.
            mask: `[B, S]`, True where valid, in place of `lengths`. With neither, all positions are.
        """
        _require_size(keys, "keys", "B, S", self.key_projection.in_features)
        may_train = torch.is_grad_enabled() or torch.compiler.is_exporting()
        if may_train and (lengths is not None or mask is not None):
            # The projection's weight gradient would multiply a NaN in the padding by 0.
            keys = keys.masked_fill(_padding(keys, lengths, mask)[:, :, None], 0)
        projected: Tensor = self.key_projection(keys)
        return projected

    def attend(
        self,
        query: Tensor,
        projected_keys: Tensor,
        values: Tensor,
        lengths: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        index: Tensor | None = None,
    ) -> Attended:
        """As calling the module, for keys that `project_keys` gave.

        Args:
            query: `[N, query_size]`, for N hypotheses.
            projected_keys: `[B, S, hidden_size]`.
            values: `[B, S, D]`.
            lengths: `[B]`, integers: how many of each sentence's first positions are valid.
            mask: `[B, S]`, True where valid, in place of `lengths`. With neither, all positions are.
            index: `[N]`, integers: each hypothesis's sentence. Without it N = B.
        """
        _require_size(query, "query", "N", self.query_projection.in_features)
        projected = self.query_projection(query)
        return additive_attention(projected, projected_keys, values, self.v, lengths, mask=mask, index=index)

    def forward(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor | None = None,
        lengths: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        index: Tensor | None = None,
    ) -> Attended:
        """The context, `[N, D]`, and the attention weights, `[N, S]`.

        Args:
            query: `[N, query_size]`, for N hypotheses.
            keys: `[B, S, key_size]`, for B sentences.
            values: `[B, S, D]`, or None for the keys.
            lengths: `[B]`, integers: how many of each sentence's first positions are valid.
            mask: `[B, S]`, True where valid, in place of `lengths`. With neither, all positions are.
            index: `[N]`, integers: each hypothesis's sentence. Without it N = B.
        """
        projected = self.project_keys(keys, lengths, mask=mask)
        return self.attend(
            query, projected, keys if values is None else values, lengths, mask=mask, index=index
        )


def _require_size(x: Tensor, name: str, leading: str, size: int) -> None:
    if tensor(x, name).dim() != leading.count(",") + 2 or x.shape[-1] != size:
        raise ValueError(f"{name}: expected shape [{leading}, {size}], got {list(x.shape)}")


def _padding(keys: Tensor, lengths: Tensor | None, mask: Tensor | None) -> Tensor:
    """[B, S], True where a position is not valid. The operator checks `lengths` and `mask` on the way."""
    level = keys.new_zeros(keys.shape[1], dtype=torch.float32).expand(keys.shape[:2])
    return masked_softmax(level, lengths, mask=mask) == 0


class LayerNorm(torch.nn.Module):
    """`layer_norm` of `[..., size]`. It loads the state of a `torch.nn.LayerNorm(size)`.

    Args:
        size: The last dimension of its input, and the size of `weight` and `bias`.
        eps: Added to the variance.
        bias: Whether it has a bias.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        size: int,
        eps: float = 1e-5,
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.size = size
        self.eps = number(eps, "eps")
        self.weight = torch.nn.Parameter(torch.empty(size, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(torch.empty_like(self.weight)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.ones_(self.weight)
        if self.bias is not None:
            torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        """Normalises `x` `[..., size]` over its last dimension."""
        if tensor(x, "x").dim() == 0 or x.shape[-1] != self.size:
            raise ValueError(f"x: expected shape [..., {self.size}], got {list(x.shape)}")
        return layer_norm(x, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return f"{self.size}, eps={self.eps}, bias={self.bias is not None}"
