from collections.abc import Sequence

import torch
from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import integers, optional_tensor, tensor

_MOST_OFFSETS = 256  # for one call of the kernel


@native
def _splice(x: Tensor, offsets: list[int], adjoint: bool) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // len(offsets) if adjoint else x.shape[-1] * len(offsets))


@_splice.gradient("x")
def _splice_gradient(grad: Tensor, lengths: Tensor | None, offsets: list[int], adjoint: bool) -> Tensor:
    return _splice(grad, lengths, offsets, not adjoint)


def splice(x: Tensor, offsets: Sequence[int], lengths: Tensor | None = None) -> Tensor:
    """`[..., T, K * D]`: the frames t + offset side by side, clamped to each utterance's first and last.

    Args:
        x: `[..., T, D]`: T frames of each utterance.
        offsets: K integers.
        lengths: `[...]`, integers: each utterance's frames, or None for T. The result is 0 past them.
    """
    listed = integers(offsets, "offsets")
    if not listed:
        raise ValueError("offsets: expected at least one, got none")
    lengths = optional_tensor(lengths, "lengths")
    parts = [
        _splice(tensor(x, "x"), lengths, listed[first : first + _MOST_OFFSETS], False)
        for first in range(0, len(listed), _MOST_OFFSETS)
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


publish("splice(Tensor x, int[] offsets, Tensor? lengths=None) -> Tensor", splice)
