"""The backward pass that the log partition, the losses and the best path's score share."""

from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import call_backward
from torchext._ops.library import native
from torchext._ops.scoring import prior_gradient
from torchext.lattice._arguments import Sizes

# The order of Criterion in csrc/lattice/loss/loss.h.
LOG_PARTITION, MMI, EXPECTED_ERRORS = range(3)


def saved_like(lattices: list[Tensor], numerators: list[Tensor]) -> Tensor:
    """The fake of what forward operators keep; see Saved in csrc/lattice/passes.h."""
    sizes = Sizes(lattices)
    numerator_cells = Sizes(numerators).cells if numerators else 0
    count = sizes.items + 1 + sizes.edges + sizes.cells + numerator_cells + 3 * sizes.frames
    return lattices[0].new_empty(count, dtype=torch.float64)


@native
def _lattice_backward(
    grad: Tensor, scores: Tensor | None, edge_scores: Tensor | None, *others: Any
) -> tuple[Tensor, ...]:
    def gradient(of: Tensor | None, wanted: bool) -> Tensor:
        return of.new_empty(of.shape) if of is not None and wanted else grad.new_empty(0, dtype=torch.float32)

    return gradient(scores, others[-2]), gradient(edge_scores, others[-1])


def keep_for_backward(
    ctx: Any,
    inputs: tuple[Any, ...],
    outputs: tuple[Tensor, ...],
    numerators: list[Tensor],
    target_pdfs: Tensor | None,
    criterion: int,
    ce_weight: float,
) -> None:
    """For a Function whose inputs begin (scores, edge_scores, log_prior, lattices, scales), whose first
    output alone is differentiable, and whose last is what its native operator saved."""
    scores, edge_scores, log_prior, ctx.lattices, scales = inputs[:5]
    ctx.save_for_backward(scores, edge_scores, log_prior, target_pdfs, outputs[-1])
    ctx.numerators = numerators
    ctx.settings = (criterion, scales.acoustic_scale, ce_weight)
    ctx.mark_non_differentiable(*outputs[1:])
    if not torch.compiler.is_compiling():
        ctx.set_materialize_grads(False)


def gradients(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients of scores, edge_scores and log_prior."""
    if grad is None:
        return None, None, None
    scores, edge_scores, log_prior, target_pdfs, saved = ctx.saved_tensors
    want_scores, want_edges, want_prior = ctx.needs_input_grad[:3]
    tensors = (grad, scores, edge_scores, ctx.lattices, ctx.numerators, target_pdfs, saved)
    grad_scores, grad_edges = call_backward(
        _lattice_backward, *tensors, *ctx.settings, want_scores, want_edges
    )
    return (
        grad_scores if want_scores else None,
        grad_edges if want_edges else None,
        prior_gradient(grad, log_prior) if want_prior else None,
    )
