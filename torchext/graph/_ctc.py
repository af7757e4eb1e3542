"""CTC's graphs, built on the device."""

import torch
from torch import Tensor

from torchext._ops.library import native, publish
from torchext.structures import GraphBatch
from torchext.structures._batch import SIZE_BIAS, UNLABELLED
from torchext.structures._graph_tables import size_tensor


@native
def _graph_ctc(targets: Tensor, target_lengths: Tensor, blank: int = 0) -> list[Tensor]:
    items, most = targets.shape
    states = items * (2 * most + 1)

    def ints(rows: int, entries: int) -> Tensor:
        return targets.new_empty(rows, entries, dtype=torch.int32)

    def reals(rows: int, entries: int) -> Tensor:
        return targets.new_empty(rows, entries, dtype=torch.float64)

    return [
        *(ints(3, items), ints(2, states), reals(3, states), ints(8, 3 * states), reals(3, 3 * states)),
        *(
            ints(2, items * (most + 1)),
            ints(2, 2 * items),
            reals(1, 2 * items),
            *(ints(1, SIZE_BIAS) for _ in range(3)),
        ),
        *(size_tensor(0, targets.device) for _ in range(4)),
    ]


def ctc_graphs(targets: Tensor, target_lengths: Tensor, blank: int = 0) -> GraphBatch:
    """The graphs of padded label sequences `[B, L]`, under which minus `log_partition` is the CTC loss.

    A path's pdf at each frame is its label, or the blank. No label may be the blank.
    """
    for name, value in (("targets", targets), ("target_lengths", target_lengths)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    return GraphBatch(_graph_ctc(targets, target_lengths, blank), UNLABELLED)


publish(
    "graph_ctc_graphs(Tensor targets, Tensor target_lengths, int blank=0) -> Tensor[]",
    lambda targets, target_lengths, blank=0: _graph_ctc(targets, target_lengths, blank),
)
