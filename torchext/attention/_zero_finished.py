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
    if isinstance(step, (int, torch.SymInt)):
        return _zero_finished(state, None, step, lengths, mask)
    if isinstance(step, Tensor):
        return _zero_finished(state, step, 0, lengths, mask)
    if isinstance(step, Integral):
        return _zero_finished(state, None, int(step), lengths, mask)
    raise TypeError(f"step: expected an int or a 0-d tensor, got {type(step).__name__}")


publish(f"zero_finished(Tensor state, Tensor step, {POSITIONS}) -> Tensor", zero_finished)
publish(f"zero_finished.int(Tensor state, SymInt step, {POSITIONS}) -> Tensor", zero_finished)
