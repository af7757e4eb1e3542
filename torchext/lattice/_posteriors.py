"""Posteriors of edges and of pdfs, and expected accuracies."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import apply, call_backward, unsupported_gradient
from torchext._ops.library import native, publish
from torchext._ops.scoring import call_naming_items, prior_gradient, require_scores, result_dtype
from torchext.lattice._arguments import (
    SCORING_SCHEMA,
    Lattices,
    Scales,
    ScoringInputs,
    Sizes,
    scoring_inputs,
    tensors_of,
)
from torchext.lattice._edge_sums import Scatter, rows_like
from torchext.lattice._reference import PDF, REFERENCE_SCHEMA, Reference, make_reference, taking_phones
from torchext.structures import Alignment


@native
def _lattice_edge_values(scores: Tensor | None, lattices: list[Tensor], *others: Any) -> Tensor:
    return lattices[0].new_empty(Sizes(lattices).edges, dtype=torch.float64)


class _EdgeValues(torch.autograd.Function):
    """float64 `[E]`: posteriors, or with a reference, expected correct frames."""

    @staticmethod
    def forward(
        scores: Tensor | None,
        edge_scores: Tensor | None,
        log_prior: Tensor | None,
        lattices: list[Tensor],
        scales: Scales,
        reference: Reference,
    ) -> Any:
        return _lattice_edge_values(scores, lattices, log_prior, edge_scores, *scales, None, *reference)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:3])
        ctx.lattices = inputs[3]
        ctx.scales = tuple(inputs[4])
        ctx.accuracies = inputs[5].pdfs is not None

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        scores, edge_scores, log_prior = ctx.saved_tensors
        want_scores, want_edges, want_prior = ctx.needs_input_grad[:3]
        grad_prior = prior_gradient(grad, log_prior) if want_prior else None
        if ctx.accuracies:
            what = "the gradient of edge_accuracies"
            grad_scores = unsupported_gradient(grad, scores, what) if want_scores else None
            grad_edges = unsupported_gradient(grad, edge_scores, what) if want_edges else None
            return grad_scores, grad_edges, grad_prior, None, None, None

        # The sum of grad * posteriors is the expected cost of a path whose edges cost `grad`.
        inputs = (scores, ctx.lattices, log_prior, edge_scores, *ctx.scales, grad.contiguous())
        by_edge = call_backward(_lattice_edge_values, *inputs, *Reference())
        grad_scores = None
        if want_scores:
            grad_scores = Scatter.apply(
                by_edge * ctx.scales[0], ctx.lattices, rows_like(scores, scores.dtype)
            )
        return (
            grad_scores,
            by_edge.to(edge_scores.dtype) if want_edges else None,
            grad_prior,
            None,
            None,
            None,
        )


def _edge_values(lattices: Lattices, inputs: ScoringInputs, reference: Reference) -> Tensor:
    values: Tensor = call_naming_items((lattices,), apply, _EdgeValues, *inputs, reference)
    return values


def edge_posteriors(
    scores: Tensor | None,
    lattices: Lattices,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> Tensor:
    """`[E]`: the probability that the path uses each edge, with paths scored as in `log_partition`."""
    inputs = scoring_inputs(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    return _edge_values(lattices, inputs, Reference()).to(result_dtype(scores))


def posteriors(
    scores: Tensor,
    lattices: Lattices,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> Tensor:
    """`[B, T, V]`: the probability that the path uses each pdf at each frame; 0 where there is no path."""
    require_scores(scores)
    inputs = scoring_inputs(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    by_edge = _edge_values(lattices, inputs, Reference())
    rows: Tensor = Scatter.apply(by_edge, tensors_of(lattices), rows_like(scores, result_dtype(scores)))
    return rows


def edge_accuracies(
    scores: Tensor,
    lattices: Lattices,
    targets: Alignment | Tensor,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
    silence_phones: Iterable[int] = (),
    pdf_classes: Tensor | Sequence[int] | None = None,
    boost: float = 0.0,
    boost_unit: str = "phone",
    max_silence: float = 0.0,
    one_silence_class: bool = False,
) -> Tensor:
    """`[E]`: the expected correct frames of the paths through each edge, by the rules of `smbr_loss`.

    It is 0 for an edge that no path of finite score uses, and has no gradient.
    """
    inputs = scoring_inputs(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    reference = make_reference(
        targets, PDF, one_silence_class, silence_phones, pdf_classes, boost, boost_unit, max_silence
    )
    return _edge_values(lattices, inputs, reference).to(result_dtype(scores))


publish(
    f"lattice_edge_posteriors(Tensor? scores, Tensor[] lattices, *, {SCORING_SCHEMA}) -> Tensor",
    edge_posteriors,
)
publish(f"lattice_posteriors(Tensor scores, Tensor[] lattices, *, {SCORING_SCHEMA}) -> Tensor", posteriors)
publish(
    f"lattice_edge_accuracies(Tensor scores, Tensor[] lattices, Tensor targets, *, {SCORING_SCHEMA}, "
    f"{REFERENCE_SCHEMA}, bool one_silence_class=False) -> Tensor",
    taking_phones(edge_accuracies),
)
