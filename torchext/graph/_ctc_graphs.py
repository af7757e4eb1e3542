"""CTC's graphs, built on the device."""

from collections.abc import Sequence

from torch import Tensor

from torchext._ops import native, publish
from torchext.graph._arguments import tensors_of
from torchext.structures import Graph, GraphBatch
from torchext.structures._batch import UNLABELLED
from torchext.structures._graph_tables import GraphTables, graph_tables

_NO_GRAPHS = GraphTables(*graph_tables([]))
# Stay, step and skip.
_MOVES = 3


@native
def _graph_ctc_graphs(targets: Tensor) -> list[Tensor]:
    items, most = targets.shape
    states = items * (2 * most + 1)
    entries = {
        "graphs": items,
        "segments": items * (most + 1),
        **dict.fromkeys(("states", "state_scores"), states),
        **dict.fromkeys(("arcs", "arc_scores"), _MOVES * states),
        **dict.fromkeys(("finals", "final_scores"), 2 * items),
    }
    return [
        targets.new_empty(like.shape[0], entries.get(name, like.shape[1]), dtype=like.dtype)
        for name, like in _NO_GRAPHS._asdict().items()
    ]


def ctc_graphs(
    targets: Tensor,
    target_lengths: Tensor,
    blank: int = 0,
    *,
    denominator: Graph | Sequence[Tensor] | None = None,
) -> GraphBatch:
    """The graphs of label sequences, under which minus `log_partition` is the CTC loss.

    A path's pdf at each frame is its label, or the blank.

    Args:
        targets: `[B, L]`, labels other than the blank, with any padding. The graphs are on its device.
        target_lengths: `[B]`, each item's labels.
        blank: the blank's pdf.
        denominator: a graph from `ctc_denominator`, on the same device. Each path then has its score there,
            so that `mmi_loss` is at least 0. Labels with an n-gram that it lacks have no path.
    """
    tensors = [] if denominator is None else tensors_of(denominator, targets, "denominator")
    return GraphBatch(_graph_ctc_graphs(targets, target_lengths, blank, tensors), UNLABELLED)


publish(
    "graph_ctc_graphs(Tensor targets, Tensor target_lengths, int blank=0, *, Tensor[]? denominator=None) "
    "-> Tensor[]",
    lambda targets, target_lengths, blank=0, denominator=None: _graph_ctc_graphs(
        targets, target_lengths, blank, denominator or []
    ),
)
