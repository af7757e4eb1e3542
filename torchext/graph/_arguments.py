"""The arguments that all graph functions share."""

from collections.abc import Sequence

from torch import Tensor

from torchext._ops.arguments import number, optional_tensor, ranked
from torchext._ops.help import explained
from torchext.structures import Graph, GraphBatch
from torchext.structures._graph_tables import GraphTables

#: One graph that the batch shares, a graph for each item, or the `tensors()` of either.
Graphs = Graph | GraphBatch | Sequence[Tensor]

SCORING_SCHEMA = "float acoustic_scale=1.0, Tensor? log_prior=None"

_GRAPHS = "one `Graph` for all items, or a `GraphBatch` of B, on the device of `scores`."
_MEANINGS = {
    "scores": "`[B, T, V]`, the network's log score of each pdf at each frame. -inf rules it out.",
    "graphs": _GRAPHS,
    "denominator": f"the competing paths: {_GRAPHS}",
    "numerators": f"the correct paths: {_GRAPHS}",
    "targets": "`[B, T]`, each frame's correct pdf, padded with -100. An `Alignment` must end where "
    "`lengths` says. An item whose targets are all padding has no path.",
    "lengths": "`[B]`, each item's frames, on the device of `scores`.",
    "beam": "how far below the best path's score a path may be. `math.inf` keeps all.",
    "leaky_hmm": "between frames a path may restart, at this many times the initial probability.",
    "acoustic_scale": "multiplies `scores - log_prior`, and none of the graph's scores.",
    "log_prior": "`[V]`, subtracted from each frame's scores. -inf rules its pdf out. It gets no gradient.",
    "reduction": '"none" gives `[B]`, "sum" their sum, and "mean" that over the total of frames.',
    "zero_infinity": "leaves out the items that have no path, whose loss is otherwise +inf.",
}


with_arguments = explained(_MEANINGS)


def tensors_of(graphs: Graphs, scores: Tensor, name: str) -> list[Tensor]:
    if isinstance(graphs, GraphBatch) and len(graphs) != scores.shape[0]:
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
    scores: Tensor,
    graphs: Graphs,
    lengths: Tensor,
    log_prior: Tensor | None,
    acoustic_scale: float,
    name: str = "graphs",
) -> tuple[Tensor, list[Tensor], Tensor, Tensor | None, float]:
    """The first inputs of the graphs' native operators."""
    ranked(scores, "scores", 3, "[B, T, V]")
    if not isinstance(lengths, Tensor):
        raise TypeError(
            f"lengths: expected a [B] tensor on the device of scores, got {type(lengths).__name__}"
        )
    scoring = optional_tensor(log_prior, "log_prior"), number(acoustic_scale, "acoustic_scale")
    return scores, tensors_of(graphs, scores, name), lengths, *scoring
