"""The CTC loss as a module."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchext import graph
from torchext._ops.arguments import REDUCTIONS, choice, integer
from torchext._ops.help import explained


class CTCLoss(torch.nn.Module):
    """In place of `torch.nn.CTCLoss`: `torchext.graph.ctc_loss` with its options, which are attributes.

    Args:
        blank: the blank's class.
        reduction: "none", "sum", or "mean", which first divides each item's loss by its labels.
        zero_infinity: gives 0 and not +inf for an item with too few frames.
        logits: applies a log-softmax to the scores.
    """

    def __init__(
        self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False, *, logits: bool = False
    ) -> None:
        super().__init__()
        choice(reduction, REDUCTIONS, "reduction")
        self.blank = integer(blank, "blank")
        self.reduction = reduction
        self.zero_infinity = zero_infinity
        self.logits = logits

    @explained(graph.ctc_loss)
    def forward(
        self,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor | Sequence[int] | int,
        target_lengths: Tensor | Sequence[int] | int,
    ) -> Tensor:
        """The CTC loss."""
        options = self.blank, self.reduction, self.zero_infinity
        return graph.ctc_loss(log_probs, targets, input_lengths, target_lengths, *options, logits=self.logits)

    def extra_repr(self) -> str:
        names = "blank", "reduction", "zero_infinity", "logits"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
