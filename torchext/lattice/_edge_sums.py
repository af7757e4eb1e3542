"""From frames to edges and back. Each direction is the other's transpose, and so its gradient."""

from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import apply
from torchext._ops.library import native, publish
from torchext._ops.scoring import call_naming_items, prior_gradient, require_scores, result_dtype
from torchext.lattice._arguments import SCORING_SCHEMA, Lattices, Sizes, tensors_of


@native
def _lattice_gather(scores: Tensor, lattices: list[Tensor], *others: Any) -> Tensor:
    return scores.new_empty(Sizes(lattices).edges, dtype=torch.float64)


@native
def _lattice_scatter(values: Tensor, lattices: list[Tensor], like: Tensor) -> Tensor:
    return like.new_empty(Sizes(lattices).items, like.shape[0], like.shape[1])


def rows_like(scores: Tensor, dtype: torch.dtype) -> Tensor:
    """Stands for a `[B, T, V]` result like `scores`, without holding memory."""
    return scores.new_empty(scores.shape[1], scores.shape[2], 0, dtype=dtype)


class Gather(torch.autograd.Function):
    """`[B, T, V]` to float64 `[E]`."""

    @staticmethod
    def forward(scores: Tensor, log_prior: Tensor | None, lattices: list[Tensor], transitions: bool) -> Any:
        return _lattice_gather(scores, lattices, log_prior, transitions)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        scores, log_prior, ctx.lattices, _ = inputs
        ctx.save_for_backward(rows_like(scores, scores.dtype), log_prior)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        like, log_prior = ctx.saved_tensors
        grad_prior = prior_gradient(grad, log_prior) if ctx.needs_input_grad[1] else None
        return Scatter.apply(grad, ctx.lattices, like), grad_prior, None, None


class Scatter(torch.autograd.Function):
    """float64 `[E]` to `[B, T, V]`."""

    @staticmethod
    def forward(values: Tensor, lattices: list[Tensor], like: Tensor) -> Any:
        return _lattice_scatter(values.contiguous(), lattices, like)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.lattices = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return Gather.apply(grad, None, ctx.lattices, False), None, None


def edge_acoustic_scores(
    scores: Tensor,
    lattices: Lattices,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> Tensor:
    """`[E]`: the sum of `scores - log_prior` over each edge's frames, unscaled.

    An aligned edge's HMM transition score is included. The other keywords take no part; they are accepted so
    that one set of keywords serves every function.
    """
    require_scores(scores)
    sums: Tensor = call_naming_items(
        (lattices,), apply, Gather, scores, log_prior, tensors_of(lattices), True
    )
    return sums.to(result_dtype(scores))


def scatter_edges(
    values: Tensor,
    lattices: Lattices,
    num_pdfs: int,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> Tensor:
    """`[E]` to `[B, T, num_pdfs]`: adds each edge's value to the (frame, pdf) entries that the edge covers.

    T is the longest lattice's length, and the dtype is that of `values`. The keywords take no part; they are
    accepted so that one set of keywords serves every function.
    """
    tensors = tensors_of(lattices)
    if not values.is_floating_point():
        raise ValueError(f"values: expected a floating dtype, got {values.dtype}")
    if num_pdfs < 0:
        raise ValueError(f"num_pdfs: expected 0 or more, got {num_pdfs}")
    like = values.new_empty(Sizes(tensors).longest, num_pdfs, 0)
    rows: Tensor = call_naming_items((lattices,), apply, Scatter, values.double(), tensors, like)
    return rows


publish(
    f"lattice_edge_acoustic_scores(Tensor scores, Tensor[] lattices, *, {SCORING_SCHEMA}) -> Tensor",
    edge_acoustic_scores,
)
publish(
    f"lattice_scatter_edges(Tensor values, Tensor[] lattices, SymInt num_pdfs, *, "
    f"{SCORING_SCHEMA}) -> Tensor",
    scatter_edges,
)
