"""The minimum word error rate loss as a module."""

import torch
from torch import Tensor

from torchext._ops.arguments import REDUCTIONS, choice
from torchext._ops.help import explained
from torchext.align import mwer_loss


class MWERLoss(torch.nn.Module):
    """`torchext.align.mwer_loss`, built with its `reduction`."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        choice(reduction, REDUCTIONS, "reduction")
        self.reduction = reduction

    @explained(mwer_loss)
    def forward(
        self,
        log_probs: Tensor,
        hypotheses: Tensor,
        references: Tensor,
        hypothesis_lengths: Tensor,
        reference_lengths: Tensor,
    ) -> Tensor:
        """The expected word errors."""
        return mwer_loss(
            log_probs, hypotheses, references, hypothesis_lengths, reference_lengths, reduction=self.reduction
        )

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}"
