"""The forms in which PyTorch's CTC loss takes labels and lengths."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchext._ops.arguments import integers, tensor

#: A tensor on any device, a sequence, or for a single item a number.
Lengths = Tensor | Sequence[int] | int


def on_device(values: Tensor, scores: Tensor, name: str, copy: bool = False) -> Tensor:
    """As indices beside the scores. A copy from the host does not wait for the GPU."""
    if tensor(values, name).dtype not in (torch.int32, torch.int64) and not values.is_complex():
        values = values.long()
    if values.device == scores.device or values.is_meta:
        return values.clone() if copy else values
    if values.is_cpu:
        # The clone is not pinned, so it is read at once, and the caller may then change the original.
        return values.clone().to(scores.device, non_blocking=True)
    return values.to(scores.device)


def lengths_of(lengths: Lengths, scores: Tensor, name: str, copy: bool = False) -> Tensor:
    if not isinstance(lengths, Tensor):
        listed = integers(lengths if hasattr(lengths, "__iter__") else [lengths], name)
        lengths = torch.tensor(listed, dtype=torch.int64, device="cpu")
    elif lengths.is_floating_point() or lengths.dtype == torch.bool:
        raise ValueError(f"{name}: expected integers, got {lengths.dtype}")
    return on_device(lengths if lengths.dim() == 1 else lengths.flatten(), scores, name, copy)
