from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from torchext._ops.library import native, publish
from torchext.attention._calls import POSITIONS, entry


@native
def _zero_finished(state: Tensor, *_: object) -> Tensor:
    return state.new_empty(state.shape)


class _ZeroFinished(torch.autograd.Function):
    @staticmethod
    def forward(
        state: Tensor, step_tensor: Tensor | None, step: int, lengths: Tensor | None, mask: Tensor | None
    ) -> Any:
        return _zero_finished(state, step_tensor, step, lengths, mask)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, step_tensor, ctx.step, lengths, mask = inputs
        ctx.save_for_backward(step_tensor, lengths, mask)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        step_tensor, lengths, mask = ctx.saved_tensors
        apply: Any = _ZeroFinished.forward if torch.compiler.is_compiling() else _ZeroFinished.apply
        return apply(grad, step_tensor, ctx.step, lengths, mask), None, None, None, None


def zero_finished(
    state: Tensor, step: int | Tensor, lengths: Tensor | None = None, *, mask: Tensor | None = None
) -> Tensor:
    """`state`, [B, D], with zeros in the rows of the sentences whose position `step` is not valid.

    `step` is an int, or a 0-d tensor on the same device, which a CUDA graph reads afresh on each replay.
    """
    if not isinstance(step, (int, Tensor, torch.SymInt, Integral)):
        raise TypeError(f"step: expected an int or a 0-d tensor, got {type(step).__name__}")
    steps = (step, 0) if isinstance(step, Tensor) else (None, step)
    result: Tensor = entry(_ZeroFinished, state)(state, *steps, lengths, mask)
    return result


publish(f"zero_finished(Tensor state, Tensor step, {POSITIONS}) -> Tensor", zero_finished)
publish(f"zero_finished.int(Tensor state, SymInt step, {POSITIONS}) -> Tensor", zero_finished)
