"""An output layer that is computed only where lattices read it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torchext._ops import native
from torchext._ops.arguments import optional_tensor, ranked, same_device, wide
from torchext._ops.library import constants
from torchext.structures._tables import named, size

(_SPAN_WORDS,) = constants("lattice_span_words")
_NARROWED = (torch.float16, torch.bfloat16, torch.float32)


def _autocast(value: Any) -> Any:
    """What autocast makes of an operand of `linear`."""
    if not isinstance(value, Tensor) or value.dtype not in _NARROWED or value.is_meta:
        return value
    device = value.device.type
    return value.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else value


def _shown_as_used(value: Any) -> Any:
    """DistributedDataParallel takes a parameter that a model returns as it is for an unused one."""
    shared = torch.distributed.is_available() and torch.distributed.is_initialized()
    return value.view_as(value) if shared and isinstance(value, torch.nn.Parameter) else value


@dataclasses.dataclass(eq=False)
class Projection:
    """Stands for `linear(hidden, weight, bias)` wherever a lattice function takes `scores`.

    Only the (frame, pdf) entries that the lattices use are computed, in float32 or wider. All three tensors
    get their gradients. Under autocast they are cast as `linear` casts them, when the projection is made and
    when it is used. Otherwise they must have one dtype. A loss with `ce_weight` calls `linear` itself.

    Args:
        hidden: `[B, T, D]`, the output layer's input.
        weight: `[V, D]`, as in `torch.nn.Linear`.
        bias: `[V]`, or None.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None

    def __post_init__(self) -> None:
        self.hidden = _autocast(self.hidden)
        self.weight, self.bias = _shown_as_used(_autocast(self.weight)), _shown_as_used(_autocast(self.bias))

    @property
    def shape(self) -> tuple[int, int, int]:
        """(B, T, V), the shape of the logits."""
        items, frames, _ = ranked(self.hidden, "scores.hidden", 3, "[B, T, D]").shape
        return items, frames, ranked(self.weight, "scores.weight", 2, "[V, D]").shape[0]

    @property
    def dtype(self) -> torch.dtype:
        return self.hidden.dtype


Projection.__module__ = "torchext.lattice"
torch.export.register_dataclass(Projection, serialized_type_name="torchext.lattice.Projection")
# A saved program holds its example inputs.
torch.serialization.add_safe_globals([Projection])


@native
def _lattice_project_forward(
    hidden: Tensor, lattices: list[Tensor], numerators: list[Tensor], target_pdfs: Tensor | None
) -> tuple[Tensor, ...]:
    count = size(named(lattices).cells)
    if target_pdfs is not None:
        count += size(named(lattices).frames)
    elif numerators:
        count += size(named(numerators).cells)
    return (
        hidden.new_empty(count, dtype=wide(hidden.dtype)),
        hidden.new_empty(2, count, dtype=torch.int32),
        hidden.new_empty(*hidden.shape[:2], _SPAN_WORDS, dtype=torch.int32),
    )


@native
def _lattice_project_backward(
    hidden: Tensor, weight: Tensor, want_hidden: bool, want_weight: bool, want_bias: bool
) -> tuple[Tensor, ...]:
    wanted = (hidden.shape, want_hidden), (weight.shape, want_weight), (weight.shape[:1], want_bias)
    return tuple(hidden.new_empty(shape if want else (0,)) for shape, want in wanted)


@_lattice_project_forward.gradient("hidden", "weight", "bias", results=("scores", "places", "spans"))
def _layer_gradient(
    grad: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    places: Tensor,
    spans: Tensor,
    want_hidden: bool,
    want_weight: bool,
    want_bias: bool,
) -> tuple[Tensor, ...]:
    wants = want_hidden, want_weight, want_bias
    return tuple(_lattice_project_backward(grad.contiguous(), hidden, weight, bias, places, spans, *wants))


def _operands(layer: Projection) -> tuple[Tensor, Tensor, Tensor | None]:
    return (
        _autocast(ranked(layer.hidden, "scores.hidden", 3, "[B, T, D]")),
        _autocast(ranked(layer.weight, "scores.weight", 2, "[V, D]")),
        _autocast(optional_tensor(layer.bias, "scores.bias")),
    )


def cell_scores(
    layer: Projection,
    lattices: Sequence[Tensor],
    log_prior: Tensor | None,
    numerators: Sequence[Tensor] = (),
    target_pdfs: Tensor | None = None,
) -> Tensor:
    """A score for each of the lattices' cells, then for the numerators' or for each frame's target.

    Every native operator takes this vector in place of `[B, T, V]` scores.
    """
    hidden, weight, bias = _operands(layer)
    if log_prior is not None and log_prior.shape != weight.shape[:1]:
        raise ValueError(f"log_prior: expected shape [{weight.shape[0]}], got {list(log_prior.shape)}")
    scores: Tensor = _lattice_project_forward(hidden, weight, bias, lattices, numerators, target_pdfs)[0]
    return scores


def logits(layer: Projection, lattices: Sequence[Tensor]) -> Tensor:
    """`[B, T, V]`. The padding is zeroed first, or a NaN there would reach the weight's gradient."""
    hidden, weight, bias = _operands(layer)
    if not hidden.is_floating_point():
        raise ValueError(
            f"scores.hidden: expected dtype float16, bfloat16, float32 or float64, got {hidden.dtype}"
        )
    if weight.shape[1] != hidden.shape[2]:
        raise ValueError(
            f"scores.weight: expected shape [V, {hidden.shape[2]}], as wide as scores.hidden, "
            f"got {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"scores.bias: expected shape [{weight.shape[0]}], got {list(bias.shape)}")
    for name, value in (("scores.weight", weight), ("scores.bias", bias)):
        same_device(value, name, hidden, "scores.hidden")
        if value is not None and value.dtype != hidden.dtype:
            raise ValueError(f"{name}: expected dtype {hidden.dtype}, got {value.dtype}")
    batch = named(lattices)
    same_device(batch.ends, "lattices", hidden, "scores.hidden")
    if hidden.shape[0] != batch.items:
        raise ValueError(f"scores: expected {batch.items} items, one for each lattice, got {hidden.shape[0]}")
    ends = torch.nn.functional.pad(batch.ends[0], (1, 0))
    inside = torch.arange(hidden.shape[1], device=hidden.device) < (ends[1:] - ends[:-1])[:, None]
    return torch.nn.functional.linear(hidden.where(inside[..., None], 0), weight, bias)
