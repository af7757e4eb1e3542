"""The one operator behind the log partition and all three losses."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops.library import native
from torchext._ops.scoring import result_dtype
from torchext.lattice._arguments import Scales, Sizes
from torchext.lattice._gradient import LOG_PARTITION, gradients, keep_for_backward, saved_like
from torchext.lattice._reference import Reference

_STATISTICS = 5


class Objective(NamedTuple):
    """In the order that the native operator takes them."""

    criterion: int = LOG_PARTITION
    drop_frames: bool = False
    drop_threshold: float = 0.0
    ce_weight: float = 0.0
    reduction: int = 0
    zero_infinity: bool = False


@native
def _lattice_loss_forward(scores: Tensor | None, lattices: list[Tensor], *others: Any) -> tuple[Tensor, ...]:
    numerators, reduction = others[5], others[-2]
    items = Sizes(lattices).items if scores is None else scores.shape[0]
    return (
        lattices[0].new_empty(() if reduction else (items,), dtype=result_dtype(scores)),
        lattices[0].new_empty(_STATISTICS, items, dtype=torch.float64),
        saved_like(lattices, numerators),
    )


class Total(torch.autograd.Function):
    """Returns the result, the statistics `[5, B]`, and what the backward pass needs."""

    @staticmethod
    def forward(
        scores: Tensor | None,
        edge_scores: Tensor | None,
        log_prior: Tensor | None,
        lattices: list[Tensor],
        scales: Scales,
        numerators: list[Tensor],
        reference: Reference,
        objective: Objective,
    ) -> Any:
        return _lattice_loss_forward(
            scores, lattices, log_prior, edge_scores, *scales, numerators, *reference, *objective
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        numerators, reference, objective = inputs[5:]
        keep_for_backward(
            ctx, inputs, output, numerators, reference.pdfs, objective.criterion, objective.ce_weight
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> Any:
        return (*gradients(ctx, grad), None, None, None, None, None)
