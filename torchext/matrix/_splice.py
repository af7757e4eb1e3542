from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import apply, call_backward
from torchext._ops.library import native, publish
from torchext.matrix._arguments import integers, tensor

_MOST_OFFSETS = 256  # for one call of the kernel


@native
def _splice(x: Tensor, lengths: Tensor | None, offsets: list[int], adjoint: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // len(offsets) if adjoint else x.shape[-1] * len(offsets))


class _Splice(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, lengths: Tensor | None, offsets: list[int]) -> Any:
        return _splice(x, lengths, offsets, False)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, lengths, ctx.offsets = inputs
        ctx.save_for_backward(lengths)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return call_backward(_splice, grad, *ctx.saved_tensors, ctx.offsets, True), None, None


def splice(x: Tensor, offsets: Sequence[int], lengths: Tensor | None = None) -> Tensor:
    """[..., T, D] -> [..., T, K * D]: the frames t + offset side by side.

    They are clamped to each utterance's own first and last frame. `lengths` has the leading dimensions of x,
    and frames past a length are zeros.
    """
    listed = integers(offsets, "offsets")
    if not listed:
        raise ValueError("offsets: expected at least one, got none")
    lengths = None if lengths is None else tensor(lengths, "lengths")
    parts: list[Tensor] = [
        apply(_Splice, tensor(x, "x"), lengths, listed[first : first + _MOST_OFFSETS])
        for first in range(0, len(listed), _MOST_OFFSETS)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


publish("splice(Tensor x, int[] offsets, Tensor? lengths=None) -> Tensor", splice)
