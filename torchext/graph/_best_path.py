"""The best path through a graph: forced alignment, or Viterbi decoding."""

from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import apply
from torchext._ops.library import native, publish
from torchext._ops.scoring import call_naming_items, constant, prior_gradient, result_dtype
from torchext.graph._arguments import SCORING_SCHEMA, Graphs, frame_inputs
from torchext.structures import BestPath
from torchext.structures._batch import SIZE_BIAS
from torchext.structures._graph_tables import GraphTables


@native
def _graph_best_path(scores: Tensor, graphs: list[Tensor], *others: Any) -> tuple[Tensor, ...]:
    items, frames, _ = scores.shape
    tables = GraphTables(*graphs)
    words = (
        frames * (tables.most_arc_words.shape[0] - SIZE_BIAS) + tables.most_final_words.shape[0] - SIZE_BIAS
    )
    shapes = [(items, frames), (items, words), (items, words), (items,)]
    return (
        scores.new_empty(items, dtype=result_dtype(scores)),
        *(scores.new_empty(shape, dtype=torch.int64) for shape in shapes),
    )


class _BestPath(torch.autograd.Function):
    @staticmethod
    def forward(
        scores: Tensor, graphs: list[Tensor], lengths: Tensor, log_prior: Tensor | None, scale: float
    ) -> Any:
        return _graph_best_path(scores, graphs, lengths, log_prior, scale)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(inputs[0], inputs[3], output[1])
        ctx.scale = inputs[4]
        ctx.mark_non_differentiable(*output[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> Any:
        scores, log_prior, pdfs = ctx.saved_tensors
        on_path = pdfs[:, :, None] == torch.arange(scores.shape[2], device=pdfs.device)
        grad_scores = torch.where(on_path, (ctx.scale * grad).to(scores.dtype)[:, None, None], 0)
        return (
            grad_scores,
            None,
            None,
            prior_gradient(grad, log_prior) if ctx.needs_input_grad[3] else None,
            None,
        )


def best_path(
    scores: Tensor,
    graphs: Graphs,
    lengths: Tensor,
    *,
    acoustic_scale: float = 1.0,
    log_prior: Tensor | None = None,
) -> BestPath:
    """Each item's highest-scoring path, scored as in `log_partition`.

    Among equal paths it takes the lowest first state, then the earlier arc where they part. The words are
    `[B, W]`, with room for the most that T arcs could carry. The score is differentiable.
    """
    inputs = frame_inputs(scores, graphs, lengths, log_prior)
    return BestPath(
        *call_naming_items((graphs,), apply, _BestPath, *inputs, constant(acoustic_scale, "acoustic_scale"))
    )


publish(
    f"graph_best_path(Tensor scores, Tensor[] graphs, Tensor lengths, *, {SCORING_SCHEMA}) -> "
    "(Tensor score, Tensor pdfs, Tensor words, Tensor word_frames, Tensor word_lengths)",
    lambda *args, **keywords: tuple(best_path(*args, **keywords)),
)
