from numbers import Integral

import torch
from torch import Tensor

from torchext._ops import native, publish
from torchext.attention._schemas import POSITIONS


@native
def _zero_finished(state: Tensor) -> Tensor:
    return state.new_empty(state.shape)


@_zero_finished.gradient("state")
def _zero_finished_gradient(
    grad: Tensor, step_tensor: Tensor | None, step: int, lengths: Tensor | None, mask: Tensor | None
) -> Tensor:
    return _zero_finished(grad, step_tensor, step, lengths, mask)


def zero_finished(
    state: Tensor, step: int | Tensor, lengths: Tensor | None = None, *, mask: Tensor | None = None
) -> Tensor:
    """`state`, with zeros in the rows of the sentences whose position `step` is not valid.

    Args:
        state: `[B, D]`.
        step: An int, or a tensor `[]` on the same device, which a CUDA graph reads afresh on each replay.
        lengths: `[B]`, integers: how many of each sentence's first positions are valid.
        mask: `[B, S]`, True where valid, in place of `lengths`. With neither, all positions are.
    """
    if not isinstance(step, (int, Tensor, torch.SymInt, Integral)):
        raise TypeError(f"step: expected an int or a 0-d tensor, got {type(step).__name__}")
    steps = (step, 0) if isinstance(step, Tensor) else (None, step)
    return _zero_finished(state, *steps, lengths, mask)


publish(f"zero_finished(Tensor state, Tensor step, {POSITIONS}) -> Tensor", zero_finished)
publish(f"zero_finished.int(Tensor state, SymInt step, {POSITIONS}) -> Tensor", zero_finished)
