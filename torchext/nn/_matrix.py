"""The layers of Kaldi's classic networks that PyTorch lacks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchext import matrix
from torchext._ops.arguments import integer, integers, number
from torchext.matrix._blocks import sides


class Splice(nn.Module):
    """`torchext.matrix.splice` with fixed offsets: `[..., T, D]` to `[..., T, K * D]`.

    It is called with the frames and, optionally, each utterance's length, `[...]`.

    Args:
        offsets: The K distances from a frame to those that are put side by side.
    """

    def __init__(self, offsets: Sequence[int]) -> None:
        super().__init__()
        self.offsets = tuple(integers(offsets, "offsets"))
        if not self.offsets:
            raise ValueError("offsets: expected at least one, got none")

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        """From `x` `[B, T, D]`, with `lengths` `[B]` frames, to `[B, T, D * len(offsets)]`."""
        return matrix.splice(x, self.offsets, lengths)

    def extra_repr(self) -> str:
        return f"offsets={list(self.offsets)}"


class GroupPNorm(nn.Module):
    """`torchext.matrix.group_pnorm` as a layer: `[..., G * group_size]` to `[..., G]`.

    Args:
        group_size: How many neighbouring columns make a group.
        p: The norm's order, from 1 to inf.
    """

    def __init__(self, group_size: int, p: float = 2.0) -> None:
        super().__init__()
        if integer(group_size, "group_size") < 1:
            raise ValueError(f"group_size: expected 1 or more, got {group_size}")
        if not number(p, "p") >= 1:
            raise ValueError(f"p: expected 1 <= p <= inf, got {p}")
        self.group_size = int(group_size)
        self.p = float(p)

    def forward(self, x: Tensor) -> Tensor:
        """From `x` `[..., C]` to `[..., C / group_size]`."""
        return matrix.group_pnorm(x, self.group_size, self.p)

    def extra_repr(self) -> str:
        return f"group_size={self.group_size}, p={self.p}"


class BlockDiagonalLinear(nn.Module):
    """`x @ block_diag(*blocks) + bias`: `[..., sum of inputs]` to `[..., sum of outputs]`.

    Each block and its part of the bias start as those of an `nn.Linear` of that size do.

    Args:
        shapes: Each block's (inputs, outputs), which is also its shape.
        bias: Whether it has a bias.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        shapes: Sequence[Sequence[int]],
        bias: bool = True,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        inputs, outputs = sides(shapes)
        self.shapes = list(zip(inputs, outputs, strict=True))
        if not self.shapes or min(inputs + outputs) < 0:
            raise ValueError(f"shapes: expected at least one block, and no negative side, got {self.shapes}")
        self.in_features, self.out_features = sum(inputs), sum(outputs)
        self.blocks = nn.ParameterList(
            torch.empty(shape, device=device, dtype=dtype) for shape in self.shapes
        )
        self.bias = nn.Parameter(torch.empty(self.out_features, device=device, dtype=dtype)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        first = 0
        for block, (inputs, outputs) in zip(self.blocks, self.shapes, strict=True):
            bound = 1 / math.sqrt(inputs) if inputs else 0
            nn.init.uniform_(block, -bound, bound)
            if self.bias is not None:
                nn.init.uniform_(self.bias[first : first + outputs], -bound, bound)
            first += outputs

    def forward(self, x: Tensor) -> Tensor:
        """From `x` `[..., all the blocks' inputs]` to `[..., all their outputs]`."""
        product = matrix.block_diag_matmul(x, list(self.blocks))
        return product if self.bias is None else product + self.bias

    def extra_repr(self) -> str:
        return f"shapes={self.shapes}, bias={self.bias is not None}"
