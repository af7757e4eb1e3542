"""From frames to edges and back. Each direction is the other's transpose, and so its gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchext._ops import naming_items, native, publish
from torchext._ops.arguments import optional_tensor, tensor
from torchext.lattice._arguments import (
    SCORING_SCHEMA,
    Lattices,
    Scores,
    explained,
    native_scores,
    publish_scored,
    result_dtype,
    tensors_of,
)
from torchext.structures._tables import named, size

# So that one set of keywords serves every function.
_UNUSED = dict.fromkeys(("acoustic_scale", "graph_scale", "word_penalty", "edge_scores"), "takes no part.")


@native
def _lattice_gather(scores: Tensor, lattices: list[Tensor]) -> Tensor:
    return scores.new_empty(size(named(lattices).edges), dtype=torch.float64)


@native
def _lattice_scatter(lattices: list[Tensor], like: Tensor) -> Tensor:
    if like.dim() == 2:
        return like.new_empty(size(named(lattices).cells))
    return like.new_empty(named(lattices).items, like.shape[0], like.shape[1])


def scatter(values: Tensor, lattices: list[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """float64 `[E]` to `[B, T, V]`, of which `shape` ends with T and V; or to the shape of `cell_scores`."""
    like = values.new_empty(*shape[-2:], 0, dtype=dtype)
    rows: Tensor = _lattice_scatter(values.contiguous(), lattices, like)
    return rows


@_lattice_gather.gradient("scores")
def _gather_gradient(
    grad: Tensor, lattices: list[Tensor], scores_shape: torch.Size, scores_dtype: torch.dtype
) -> Tensor:
    return scatter(grad, lattices, scores_shape, scores_dtype)


@_lattice_scatter.gradient("values")
def _scatter_gradient(grad: Tensor, lattices: list[Tensor]) -> Tensor:
    sums: Tensor = _lattice_gather(grad, lattices, None, False)
    return sums


@explained(**_UNUSED)
def edge_acoustic_scores(
    scores: Scores,
    lattices: Lattices,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> Tensor:
    """`[E]`: the sum of `scores - log_prior` over each edge's frames, unscaled.

    An aligned edge's HMM transition score is included.
    """
    tensors, log_prior = tensors_of(lattices), optional_tensor(log_prior, "log_prior")
    found = native_scores(scores, lattices, tensors, log_prior)
    sums: Tensor = naming_items((lattices,), _lattice_gather, found, tensors, log_prior, True)
    return sums.to(result_dtype(scores))


@explained(
    values="`[E]`, in any floating dtype.", num_pdfs="the result's V.", log_prior="takes no part.", **_UNUSED
)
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

    T is the longest lattice's length, and the dtype is that of `values`.
    """
    tensors = tensors_of(lattices)
    if not tensor(values, "values").is_floating_point():
        raise ValueError(f"values: expected a floating dtype, got {values.dtype}")
    if num_pdfs < 0:
        raise ValueError(f"num_pdfs: expected 0 or more, got {num_pdfs}")
    shape = size(named(tensors).longest), num_pdfs
    return naming_items((lattices,), scatter, values.double(), tensors, shape, values.dtype)


publish_scored(
    f"lattice_edge_acoustic_scores(Tensor scores, Tensor[] lattices, *, {SCORING_SCHEMA}) -> Tensor",
    edge_acoustic_scores,
)
publish(
    f"lattice_scatter_edges(Tensor values, Tensor[] lattices, SymInt num_pdfs, *, "
    f"{SCORING_SCHEMA}) -> Tensor",
    scatter_edges,
)
