"""The total of a lattice's paths."""

from torch import Tensor

from torchext._ops.autograd import apply
from torchext._ops.library import publish
from torchext._ops.scoring import call_naming_items
from torchext.lattice._arguments import (
    SCORING_SCHEMA,
    Lattices,
    scoring_inputs,
)
from torchext.lattice._reference import Reference
from torchext.lattice._total import Objective, Total


def log_partition(
    scores: Tensor | None,
    lattices: Lattices,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> Tensor:
    """`[B]`: the log of the sum over each lattice's paths of exp(score); -inf where there is no path.

    `scores` is `[B, T, V]`, or None for the stored acoustic scores. A path scores

        sum over edges (graph_scale * graph score + word_penalty * [has a word] + edge_scores[edge])
          + acoustic_scale * sum over frames (scores[t, pdf] - log_prior[pdf])
    """
    inputs = scoring_inputs(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    total: Tensor = call_naming_items((lattices,), apply, Total, *inputs, [], Reference(), Objective())[0]
    return total


publish(
    f"lattice_log_partition(Tensor? scores, Tensor[] lattices, *, {SCORING_SCHEMA}) -> Tensor", log_partition
)
