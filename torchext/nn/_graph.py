"""The lattice-free loss as a module."""

import torch
from torch import Tensor

from torchext import graph
from torchext._ops.reduction import REDUCTIONS, choice
from torchext._ops.scoring import constant
from torchext.structures import Graph, GraphBatch


class LatticeFreeMMILoss(torch.nn.Module):
    """`torchext.graph.mmi_loss`, built with its keywords. They are attributes; `log_prior` is a buffer."""

    log_prior: Tensor | None

    def __init__(
        self,
        *,
        leaky_hmm: float = 0.0,
        acoustic_scale: float = 1.0,
        log_prior: Tensor | None = None,
        reduction: str = "mean",
        zero_infinity: bool = False,
    ) -> None:
        super().__init__()
        choice(reduction, REDUCTIONS, "reduction")
        self.leaky_hmm = float(constant(leaky_hmm, "leaky_hmm"))
        self.acoustic_scale = float(constant(acoustic_scale, "acoustic_scale"))
        self.reduction = reduction
        self.zero_infinity = zero_infinity
        self.register_buffer("log_prior", None if log_prior is None else torch.as_tensor(log_prior).detach())

    def forward(
        self, scores: Tensor, denominator: Graph | GraphBatch, numerators: Graph | GraphBatch, lengths: Tensor
    ) -> Tensor:
        return graph.mmi_loss(
            scores,
            denominator,
            numerators,
            lengths,
            leaky_hmm=self.leaky_hmm,
            acoustic_scale=self.acoustic_scale,
            log_prior=self.log_prior,
            reduction=self.reduction,
            zero_infinity=self.zero_infinity,
        )

    def extra_repr(self) -> str:
        names = "leaky_hmm", "acoustic_scale", "reduction", "zero_infinity"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
