"""The minimum word error rate loss as a module."""

import torch
from torch import Tensor

from torchext._ops.arguments import REDUCTIONS, choice
from torchext.align import mwer_loss


class MWERLoss(torch.nn.Module):
    """`torchext.align.mwer_loss`, built with its keywords."""

    def __init__(self, *, reduction: str = "mean") -> None:
        super().__init__()
        choice(reduction, REDUCTIONS, "reduction")
        self.reduction = reduction

    def forward(
        self,
        log_probs: Tensor,
        hypotheses: Tensor,
        references: Tensor,
        hypothesis_lengths: Tensor,
        reference_lengths: Tensor,
    ) -> Tensor:
        return mwer_loss(
            log_probs, hypotheses, references, hypothesis_lengths, reference_lengths, reduction=self.reduction
        )

    def extra_repr(self) -> str:
        return f"reduction={self.reduction!r}"
