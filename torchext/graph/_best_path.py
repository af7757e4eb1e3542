"""The best path through a graph: forced alignment, or Viterbi decoding."""

import torch
from torch import Tensor

from torchext._ops import naming_items, native, publish
from torchext._ops.arguments import wide
from torchext.graph._arguments import SCORING_SCHEMA, Graphs, frame_inputs, with_arguments
from torchext.structures import BestPath
from torchext.structures._batch import SIZE_BIAS
from torchext.structures._graph_tables import GraphTables


@native
def _graph_best_path(scores: Tensor, graphs: list[Tensor]) -> tuple[Tensor, ...]:
    items, frames, _ = scores.shape
    tables = GraphTables(*graphs)
    words = (
        frames * (tables.most_arc_words.shape[0] - SIZE_BIAS) + tables.most_final_words.shape[0] - SIZE_BIAS
    )
    shapes = [(items, frames), (items, words), (items, words), (items,)]
    return (
        scores.new_empty(items, dtype=wide(scores.dtype)),
        *(scores.new_empty(shape, dtype=torch.int64) for shape in shapes),
    )


@_graph_best_path.gradient("scores", results=BestPath._fields)
def _best_path_gradient(
    grad: Tensor, pdfs: Tensor, acoustic_scale: float, scores_shape: torch.Size, scores_dtype: torch.dtype
) -> Tensor:
    on_path = pdfs[:, :, None] == torch.arange(scores_shape[2], device=pdfs.device)
    return torch.where(on_path, (acoustic_scale * grad).to(scores_dtype)[:, None, None], 0)


@with_arguments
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
    inputs = frame_inputs(scores, graphs, lengths, log_prior, acoustic_scale)
    return BestPath(*naming_items((graphs,), _graph_best_path, *inputs))


publish(
    f"graph_best_path(Tensor scores, Tensor[] graphs, Tensor lengths, *, {SCORING_SCHEMA}) -> "
    "(Tensor score, Tensor pdfs, Tensor words, Tensor word_frames, Tensor word_lengths)",
    lambda *args, **keywords: tuple(best_path(*args, **keywords)),
)
