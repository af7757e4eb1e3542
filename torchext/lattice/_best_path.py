"""The best path through a lattice."""

from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import apply
from torchext._ops.library import native, publish
from torchext._ops.scoring import call_naming_items, result_dtype
from torchext.lattice._arguments import (
    SCORING_SCHEMA,
    Lattices,
    Scales,
    Sizes,
    scoring_inputs,
)
from torchext.lattice._gradient import LOG_PARTITION, gradients, keep_for_backward, saved_like
from torchext.structures import BestPath


@native
def _lattice_best_path_forward(
    scores: Tensor | None, lattices: list[Tensor], *others: Any
) -> tuple[Tensor, ...]:
    sizes = Sizes(lattices)
    items, frames = (sizes.items, sizes.longest) if scores is None else scores.shape[:2]
    shapes = [(items, frames), (items, sizes.most_words), (items, sizes.most_words), (items,)]
    return (
        lattices[0].new_empty(items, dtype=result_dtype(scores)),
        *(lattices[0].new_empty(shape, dtype=torch.int64) for shape in shapes),
        saved_like(lattices, []),
    )


class _BestPath(torch.autograd.Function):
    @staticmethod
    def forward(
        scores: Tensor | None,
        edge_scores: Tensor | None,
        log_prior: Tensor | None,
        lattices: list[Tensor],
        scales: Scales,
    ) -> Any:
        return _lattice_best_path_forward(scores, lattices, log_prior, edge_scores, *scales)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        keep_for_backward(ctx, inputs, output, [], None, LOG_PARTITION, 0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> Any:
        return (*gradients(ctx, grad), None, None)


def best_path(
    scores: Tensor | None,
    lattices: Lattices,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> BestPath:
    """Each lattice's highest-scoring path, scored as in `log_partition`.

    Among equal paths it takes the lower-numbered edge where they part. The score is differentiable.
    """
    inputs = scoring_inputs(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    return BestPath(*call_naming_items((lattices,), apply, _BestPath, *inputs)[:-1])


publish(
    f"lattice_best_path(Tensor? scores, Tensor[] lattices, *, {SCORING_SCHEMA}) -> "
    "(Tensor score, Tensor pdfs, Tensor words, Tensor word_frames, Tensor word_lengths)",
    lambda *args, **keywords: tuple(best_path(*args, **keywords)),
)
