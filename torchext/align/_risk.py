"""Losses over n-best lists."""

import math
import re
from typing import Any

import torch
from torch import Tensor

from torchext._ops.autograd import call_backward
from torchext._ops.library import native, publish
from torchext._ops.reduction import REDUCTIONS, choice
from torchext.align._scores import WORD_ERRORS, scores


@native
def _expected_risk_forward(log_probs: Tensor, risks: Tensor) -> Tensor:
    wide = torch.float64 in (log_probs.dtype, risks.dtype)
    return log_probs.new_empty(log_probs.shape[:1], dtype=torch.float64 if wide else torch.float32)


@native
def _expected_risk_backward(grad: Tensor, log_probs: Tensor, risks: Tensor) -> tuple[Tensor, Tensor]:
    if risks.is_floating_point():
        return log_probs.new_empty(log_probs.shape), risks.new_empty(risks.shape)
    return log_probs.new_empty(log_probs.shape), risks.new_empty((risks.shape[0], 0), dtype=torch.float32)


class _ExpectedRisk(torch.autograd.Function):
    @staticmethod
    def forward(log_probs: Tensor, risks: Tensor) -> Any:
        return _expected_risk_forward(log_probs, risks)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        of_log_probs, of_risks = call_backward(_expected_risk_backward, grad, *ctx.saved_tensors)
        return of_log_probs, of_risks if ctx.needs_input_grad[1] else None


def _require(tensor: Tensor, name: str, like: Tensor, rank: int, shared: int, layout: str) -> None:
    """`tensor` has `rank` dimensions, of which the first `shared` are those of log_probs, and its device."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    if tensor.dim() != rank or tensor.shape[:shared] != like.shape[:shared]:
        raise ValueError(
            f"{name}: expected shape {layout} for log_probs of shape {list(like.shape)}, "
            f"got {list(tensor.shape)}"
        )
    if tensor.device != like.device:
        raise ValueError(f"{name}: expected device {like.device}, where log_probs is, got {tensor.device}")


def expected_risk(log_probs: Tensor, risks: Tensor, *, reduction: str = "mean") -> Tensor:
    """For each sentence, the sum of softmax(log_probs) * risks. Both are `[B, N]`, and both have gradients.

    -inf in `log_probs` pads the n-best list, and a sentence with only padding has a loss of 0. The mean is
    over sentences. The result is float32, or float64 if an argument is.
    """
    choice(reduction, REDUCTIONS, "reduction")
    if not risks.is_floating_point() and not risks.is_complex():
        risks = risks.long()
    losses: Tensor = _ExpectedRisk.apply(log_probs, risks)
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" and losses.shape[0] > 0 else losses.sum()


def mwer_loss(
    log_probs: Tensor,
    hypotheses: Tensor,
    references: Tensor,
    hypothesis_lengths: Tensor,
    reference_lengths: Tensor,
    *,
    reduction: str = "mean",
) -> Tensor:
    """The expected number of word errors: `expected_risk` with edit distances as the risks.

    The shapes are `[B, N]`, `[B, N, L]`, `[B, L']`, `[B, N]` and `[B]`. No baseline is subtracted. The tokens
    and the length of a hypothesis at -inf are never read.
    """
    if log_probs.dim() != 2:
        raise ValueError(f"log_probs: expected shape [B, N], got {list(log_probs.shape)}")
    _require(hypotheses, "hypotheses", log_probs, 3, 2, "[B, N, L]")
    _require(references, "references", log_probs, 2, 1, "[B, L']")
    _require(hypothesis_lengths, "hypothesis_lengths", log_probs, 2, 2, "[B, N]")
    _require(reference_lengths, "reference_lengths", log_probs, 1, 1, "[B]")
    sentences, size = log_probs.shape
    try:
        distances = scores(
            hypotheses.flatten(0, 1),
            references[:, None].expand(-1, size, -1).flatten(0, 1),
            hypothesis_lengths.masked_fill(log_probs == -math.inf, 0).flatten(),
            reference_lengths[:, None].expand(-1, size).flatten(),
            *(None, None, 0, 1, 1, 1, WORD_ERRORS, False),
        ).view(sentences, size)
    except ValueError as error:
        # The kernel numbers the flattened hypotheses.
        raise ValueError(
            re.sub(r"item (\d+)", lambda found: f"item {int(found[1]) // size}", str(error))
        ) from None
    return expected_risk(log_probs, distances, reduction=reduction)


publish('expected_risk(Tensor log_probs, Tensor risks, *, str reduction="mean") -> Tensor', expected_risk)
publish(
    "mwer_loss(Tensor log_probs, Tensor hypotheses, Tensor references, Tensor hypothesis_lengths, "
    'Tensor reference_lengths, *, str reduction="mean") -> Tensor',
    mwer_loss,
)
