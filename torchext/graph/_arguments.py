"""The arguments that all graph functions share."""

from collections.abc import Sequence

from torch import Tensor

from torchext._ops.scoring import optional_tensor, require_scores
from torchext.structures import Graph, GraphBatch
from torchext.structures._graph_tables import GraphTables

#: One graph that the batch shares, a graph for each item, or the `tensors()` of either.
Graphs = Graph | GraphBatch | Sequence[Tensor]

SCORING_SCHEMA = "float acoustic_scale=1.0, Tensor? log_prior=None"


def tensors_of(graphs: Graphs, scores: Tensor, name: str) -> list[Tensor]:
    if isinstance(graphs, GraphBatch) and scores.dim() == 3 and len(graphs) != scores.shape[0]:
        raise ValueError(
            f"{name}: expected {scores.shape[0]} graphs, one for each item of scores, got {len(graphs)}"
        )
    if isinstance(graphs, (Graph, GraphBatch)):
        return graphs._tensors
    if not isinstance(graphs, (list, tuple)) or not all(isinstance(entry, Tensor) for entry in graphs):
        raise TypeError(
            f"{name}: expected a Graph or GraphBatch.from_graphs(...), got {type(graphs).__name__}"
        )
    if len(graphs) != len(GraphTables._fields):
        raise ValueError(
            f"{name}: expected the {len(GraphTables._fields)} tensors of a graph, got {len(graphs)}"
        )
    return list(graphs)


def frame_inputs(
    scores: Tensor, graphs: Graphs, lengths: Tensor, log_prior: Tensor | None, name: str = "graphs"
) -> tuple[Tensor, list[Tensor], Tensor, Tensor | None]:
    """The first four inputs of the graphs' native operators."""
    require_scores(scores)
    if not isinstance(lengths, Tensor):
        raise TypeError(
            f"lengths: expected a [B] tensor on the device of scores, got {type(lengths).__name__}"
        )
    return scores, tensors_of(graphs, scores, name), lengths, optional_tensor(log_prior, "log_prior")
