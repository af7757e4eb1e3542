"""The best distinct word sequences of a lattice."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchext._ops import naming_items, native, needs_gradient
from torchext._ops.arguments import integer
from torchext._ops.library import constants
from torchext.lattice._arguments import (
    OPTIONAL_SCORES,
    SCORING_SCHEMA,
    Lattices,
    Scores,
    Scoring,
    explained,
    make_scoring,
    publish_scored,
    result_dtype,
)
from torchext.lattice._edge_sums import scatter
from torchext.structures import _tables

(_MOST_HYPOTHESES,) = constants("most_hypotheses")


class NBest(NamedTuple):
    """What `n_best` returns. Where a lattice has too few sequences, the rest score -inf and have no words."""

    #: `[B, n]`: the score of each sequence, best first.
    score: Tensor
    #: `[B, n, W]`: word ids, padded with 0. W is the most words that any of them has.
    words: Tensor
    #: `[B, n]`: how many words each sequence has.
    word_lengths: Tensor


def _by_edge(lattices: list[Tensor]) -> Tensor:
    batch = _tables.named(lattices)
    return batch.ends.new_empty(_tables.size(batch.edges), dtype=torch.float64)


@native
def _lattice_n_best_forward(lattices: list[Tensor], size: Tensor, want_paths: bool) -> tuple[Tensor, ...]:
    batch, unknown = _tables.named(lattices), torch.library.get_ctx().new_dynamic_size
    shape = batch.items, size.shape[0]
    return (
        batch.ends.new_empty(shape, dtype=torch.float64),
        batch.ends.new_empty(*shape, unknown(), dtype=torch.int64),
        batch.ends.new_empty(shape, dtype=torch.int64),
        batch.ends.new_empty(unknown() if want_paths else 0),
        batch.ends.new_empty(shape),
    )


@native
def _lattice_n_best_backward(lattices: list[Tensor]) -> Tensor:
    return _by_edge(lattices)


@native
def _lattice_path_sums_forward(word_lengths: Tensor) -> Tensor:
    return word_lengths.new_empty(word_lengths.shape, dtype=torch.float64)


@native
def _lattice_path_sums_backward(lattices: list[Tensor]) -> Tensor:
    return _by_edge(lattices)


@_lattice_n_best_forward.gradient(
    "scores", "edge_scores", results=(*NBest._fields, "path_edges", "path_ends")
)
def _best_paths_gradient(
    grad: Tensor,
    lattices: list[Tensor],
    score: Tensor,
    path_edges: Tensor,
    path_ends: Tensor,
    acoustic_scale: float,
    scores_shape: torch.Size,
    scores_dtype: torch.dtype,
    edge_scores_dtype: torch.dtype,
    want_scores: bool,
    want_edge_scores: bool,
) -> tuple[Tensor | None, ...]:
    by_edge = _lattice_n_best_backward(grad, lattices, score, path_edges, path_ends)
    return (
        scatter(by_edge * acoustic_scale, lattices, scores_shape, scores_dtype) if want_scores else None,
        by_edge.to(edge_scores_dtype) if want_edge_scores else None,
    )


@_lattice_path_sums_forward.gradient("scores", "edge_scores")
def _sums_gradient(
    grad: Tensor,
    scores: Tensor,
    lattices: list[Tensor],
    log_prior: Tensor | None,
    edge_scores: Tensor,
    acoustic_scale: float,
    graph_scale: float,
    word_penalty: float,
    words: Tensor,
    word_lengths: Tensor,
    want_scores: bool,
    want_edge_scores: bool,
) -> tuple[Tensor | None, ...]:
    scoring = Scoring(scores, lattices, log_prior, edge_scores, acoustic_scale, graph_scale, word_penalty)
    by_edge = _lattice_path_sums_backward(*scoring, words, word_lengths, grad)
    return (
        scatter(by_edge * acoustic_scale, lattices, scores.shape, scores.dtype) if want_scores else None,
        by_edge.to(edge_scores.dtype) if want_edge_scores else None,
    )


def _search(lattices: Lattices, scoring: Scoring, n: int, want_paths: bool) -> tuple[NBest, Tensor, Tensor]:
    """The lists, in float64, then their paths' edges and `[B, n]`: where each path's end."""
    if not 1 <= integer(n, "n") <= _MOST_HYPOTHESES:
        raise ValueError(f"n: expected 1 to {_MOST_HYPOTHESES}, got {n}")
    size = scoring.lattices[0].new_empty((integer(n, "n"), 0))
    *best, edges, ends = naming_items((lattices,), _lattice_n_best_forward, *scoring, size, want_paths)
    return NBest(*best), edges, ends


def _by_summed_paths(scoring: Scoring, best: NBest) -> tuple[NBest, Tensor]:
    """The same sequences with their sums, and the old rank of each."""
    lengths = best.word_lengths.where(best.score > -math.inf, -1)
    score, order = _lattice_path_sums_forward(*scoring, best.words, lengths).sort(
        dim=1, descending=True, stable=True
    )
    items = torch.arange(order.shape[0], device=order.device)[:, None]
    return NBest(score, best.words[items, order], best.word_lengths[items, order]), order


@explained(
    scores=OPTIONAL_SCORES,
    n="how many sequences to return for each lattice.",
    sum_paths="score and order the same sequences by the log of the sum over their paths.",
)
def n_best(
    scores: Scores | None,
    lattices: Lattices,
    n: int,
    *,
    sum_paths: bool = False,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> NBest:
    """Each lattice's n best distinct word sequences, exactly. A sequence scores its best path.

    Paths are scored as in `log_partition`, and equal scores keep a fixed order. The score is differentiable.
    A NaN makes all of its item's scores NaN. It waits for the GPU, as W depends on the data.
    """
    scoring = make_scoring(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    best = _search(lattices, scoring, n, not sum_paths and needs_gradient(scoring.scores, edge_scores))[0]
    if sum_paths:
        best = _by_summed_paths(scoring, best)[0]
    return NBest(best.score.to(result_dtype(scoring.scores)), best.words, best.word_lengths)


def n_best_paths(
    scores: Scores | None,
    lattices: Lattices,
    n: int,
    *,
    sum_paths: bool = False,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> tuple[NBest, Tensor]:
    """`n_best`, and `[B, n, L]`: each sequence's best path, as edges of the batch, padded with -1."""
    scoring = make_scoring(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    best, edges, ends = _search(lattices, scoring, n, True)
    begins = torch.nn.functional.pad(ends.flatten(), (1, 0))[:-1].view_as(ends)
    if sum_paths:
        best, order = _by_summed_paths(scoring, best)
        begins, ends = begins.gather(1, order), ends.gather(1, order)
    longest = int((ends - begins).max()) if len(edges) else 0
    places = begins[..., None] + torch.arange(longest, device=edges.device)
    paths = edges[places.clamp(max=len(edges) - 1)].long().masked_fill_(places >= ends[..., None], -1)
    return NBest(best.score.to(result_dtype(scoring.scores)), *best[1:]), paths


publish_scored(
    f"lattice_n_best(Tensor? scores, Tensor[] lattices, SymInt n, *, bool sum_paths=False, {SCORING_SCHEMA}) "
    "-> (Tensor score, Tensor words, Tensor word_lengths)",
    lambda *args, **keywords: tuple(n_best(*args, **keywords)),
)
