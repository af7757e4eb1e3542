"""The transducer's loss and its joiner."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchext import transducer
from torchext._ops.arguments import REDUCTIONS, choice, integer, number, tensor
from torchext._ops.help import explained
from torchext.transducer._arguments import duration_list
from torchext.transducer._joint import ACTIVATIONS


class RNNTLoss(nn.Module):
    """`torchext.transducer.rnnt_loss` as a module, in place of `torchaudio.transforms.RNNTLoss`."""

    @explained(transducer.rnnt_loss)
    def __init__(
        self,
        blank: int = -1,
        clamp: float = -1.0,
        reduction: str = "mean",
        fused_log_softmax: bool = True,
        *,
        fastemit: float = 0.0,
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
    ) -> None:
        """Keeps the options as attributes."""
        super().__init__()
        choice(reduction, REDUCTIONS, "reduction")
        self.blank = integer(blank, "blank")
        self.clamp = number(clamp, "clamp")
        self.reduction = reduction
        self.fused_log_softmax = fused_log_softmax
        self.fastemit = number(fastemit, "fastemit")
        self.delay_penalty = number(delay_penalty, "delay_penalty")
        self.zero_infinity = zero_infinity

    @explained(transducer.rnnt_loss)
    def forward(
        self, logits: Tensor, targets: Tensor, logit_lengths: Tensor, target_lengths: Tensor
    ) -> Tensor:
        """The RNN-T loss."""
        return transducer.rnnt_loss(
            logits,
            targets,
            logit_lengths,
            target_lengths,
            self.blank,
            self.clamp,
            self.reduction,
            self.fused_log_softmax,
            fastemit=self.fastemit,
            delay_penalty=self.delay_penalty,
            zero_infinity=self.zero_infinity,
        )

    def extra_repr(self) -> str:
        names = (
            "blank",
            "clamp",
            "reduction",
            "fused_log_softmax",
            "fastemit",
            "delay_penalty",
            "zero_infinity",
        )
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class TransducerJoint(nn.Module):
    """A transducer's joiner, `linear(dropout(activation(encoded + predicted)))`.

    Train it through `loss`, which never holds the logits. Calling it gives them: `[B, T, U + 1, V + D]` for
    `[B, T, J]` and `[B, U + 1, J]`, or `[B, V + D]` for two `[B, J]`, as `greedy_search` needs. `weight` and
    `bias` have the shapes and the start of an `nn.Linear`'s.

    Args:
        size: J, the size of both inputs.
        num_classes: V, which counts the blank but not the durations.
        activation: "tanh" or "relu".
        dropout: The probability of dropping each hidden value, in training mode.
        durations: None for RNN-T, or the D durations of TDT.
        device: Where the parameters are made.
        dtype: The parameters' dtype.
    """

    def __init__(
        self,
        size: int,
        num_classes: int,
        activation: str = "tanh",
        dropout: float = 0.0,
        durations: Sequence[int] | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, value in (("size", size), ("num_classes", num_classes)):
            if integer(value, name) < 1:
                raise ValueError(f"{name}: expected 1 or more, got {value}")
        if not 0 <= number(dropout, "dropout") <= 1:
            raise ValueError(f"dropout: expected a probability, from 0 to 1, got {dropout}")
        choice(activation, ACTIVATIONS, "activation")
        self.size, self.num_classes = int(size), int(num_classes)
        self.activation, self.dropout = activation, float(dropout)
        self.durations = tuple(duration_list(durations)) or None
        outputs = self.num_classes + len(self.durations or ())
        self.weight = nn.Parameter(torch.empty(outputs, self.size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(outputs, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.size)
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.uniform_(self.bias, -bound, bound)

    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """The logits: `[B, T, U + 1, V + D]`, or `[B, V + D]`.

        Args:
            encoded: `[B, T, J]`, or one frame's `[B, J]`.
            predicted: `[B, U + 1, J]`, or likewise `[B, J]`.
        """
        first, second = tensor(encoded, "encoded").shape, tensor(predicted, "predicted").shape
        if len(first) not in (2, 3) or first[-1] != self.size:
            raise ValueError(
                f"encoded: expected shape [B, T, {self.size}] or [B, {self.size}], got {list(first)}"
            )
        if len(second) != len(first) or second[0] != first[0] or second[-1] != self.size:
            layout = f"[{first[0]}, {'U + 1, ' * (len(first) - 2)}{self.size}]"
            raise ValueError(f"predicted: expected shape {layout}, got {list(second)}")
        summed = encoded + predicted if len(first) == 2 else encoded[:, :, None] + predicted[:, None]
        hidden = summed.tanh() if self.activation == "tanh" else summed.relu()
        return F.linear(F.dropout(hidden, self.dropout, self.training), self.weight, self.bias)

    @explained(transducer.joint_loss)
    def loss(
        self,
        encoded: Tensor,
        predicted: Tensor,
        targets: Tensor,
        encoded_lengths: Tensor,
        target_lengths: Tensor,
        blank: int = -1,
        *,
        sigma: float = 0.0,
        skip_below: float = 1e-8,
        reduction: str = "mean",
        fastemit: float = 0.0,
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
    ) -> Tensor:
        """`torchext.transducer.joint_loss` with this joiner."""
        return transducer.joint_loss(
            *(encoded, predicted, self.weight, self.bias, targets, encoded_lengths, target_lengths, blank),
            activation=self.activation,
            dropout=self.dropout if self.training else 0.0,
            durations=self.durations,
            sigma=sigma,
            skip_below=skip_below,
            reduction=reduction,
            fastemit=fastemit,
            delay_penalty=delay_penalty,
            zero_infinity=zero_infinity,
        )

    def extra_repr(self) -> str:
        text = f"{self.size}, {self.num_classes}, activation={self.activation!r}, dropout={self.dropout}"
        return f"{text}, durations={self.durations}" if self.durations else text
