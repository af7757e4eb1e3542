"""The best path through a lattice."""

import torch
from torch import Tensor

from torchext._ops import naming_items, native
from torchext.lattice._arguments import (
    OPTIONAL_SCORES,
    SCORING_SCHEMA,
    Lattices,
    Scores,
    explained,
    make_scoring,
    publish_scored,
    result_dtype,
)
from torchext.lattice._projection import Projection
from torchext.lattice._total import LOG_PARTITION, _lattice_backward, saved_like
from torchext.structures import BestPath
from torchext.structures._tables import named, size
from torchext.structures.alignment import PADDING


@native
def _lattice_best_path_forward(scores: Tensor | None, lattices: list[Tensor]) -> tuple[Tensor, ...]:
    batch = named(lattices)
    items, frames = (
        (batch.items, size(batch.longest)) if scores is None or scores.dim() == 1 else scores.shape[:2]
    )
    shapes = [(items, frames), (items, size(batch.most_words)), (items, size(batch.most_words)), (items,)]
    return (
        batch.ends.new_empty(items, dtype=result_dtype(scores)),
        *(batch.ends.new_empty(shape, dtype=torch.int64) for shape in shapes),
        saved_like(lattices, []),
    )


@_lattice_best_path_forward.gradient("scores", "edge_scores", results=(*BestPath._fields, "saved"))
def _score_gradient(
    grad: Tensor,
    scores: Tensor | None,
    edge_scores: Tensor | None,
    lattices: list[Tensor],
    saved: Tensor,
    acoustic_scale: float,
    want_scores: bool,
    want_edge_scores: bool,
) -> tuple[Tensor, Tensor]:
    # The path's marks stand where a log partition has its posteriors.
    tensors: tuple[object, ...] = grad, scores, edge_scores, None, lattices, [], None, saved
    found = _lattice_backward(
        *tensors, LOG_PARTITION, acoustic_scale, 0.0, want_scores, want_edge_scores, False
    )
    return found[0], found[1]


@explained(scores=OPTIONAL_SCORES)
def best_path(
    scores: Scores | None,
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
    scoring = make_scoring(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    score, pdfs, *words = naming_items((lattices,), _lattice_best_path_forward, *scoring)[:-1]
    if isinstance(scores, Projection):
        pdfs = torch.nn.functional.pad(pdfs, (0, scores.shape[1] - pdfs.shape[1]), value=PADDING)
    return BestPath(score, pdfs, *words)


publish_scored(
    f"lattice_best_path(Tensor? scores, Tensor[] lattices, *, {SCORING_SCHEMA}) -> "
    "(Tensor score, Tensor pdfs, Tensor words, Tensor word_frames, Tensor word_lengths)",
    lambda *args, **keywords: tuple(best_path(*args, **keywords)),
)
