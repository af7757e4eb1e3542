"""Losses over n-best lists."""

import math

import torch
from torch import Tensor

from torchext._ops import InputError, native, publish
from torchext._ops.arguments import REDUCTIONS, choice, ranked, same_device, tensor
from torchext.align._scores import WORD_ERRORS, scores


@native
def _expected_risk_forward(log_probs: Tensor, risks: Tensor) -> Tensor:
    wide = torch.float64 in (log_probs.dtype, risks.dtype)
    return log_probs.new_empty(log_probs.shape[:1], dtype=torch.float64 if wide else torch.float32)


@native
def _expected_risk_backward(log_probs: Tensor, risks: Tensor) -> tuple[Tensor, Tensor]:
    if risks.is_floating_point():
        return log_probs.new_empty(log_probs.shape), risks.new_empty(risks.shape)
    return log_probs.new_empty(log_probs.shape), risks.new_empty((risks.shape[0], 0), dtype=torch.float32)


@_expected_risk_forward.gradient("log_probs", "risks")
def _expected_risk_gradient(grad: Tensor, log_probs: Tensor, risks: Tensor) -> tuple[Tensor, Tensor]:
    of_log_probs, of_risks = _expected_risk_backward(grad, log_probs, risks)
    return of_log_probs, of_risks


def _require(value: Tensor, name: str, like: Tensor, rank: int, shared: int, layout: str) -> None:
    """`value` has `rank` dimensions, of which the first `shared` are those of log_probs, and its device."""
    if tensor(value, name).dim() != rank or value.shape[:shared] != like.shape[:shared]:
        raise ValueError(
            f"{name}: expected shape {layout} for log_probs of shape {list(like.shape)}, "
            f"got {list(value.shape)}"
        )
    same_device(value, name, like, "log_probs")


def expected_risk(log_probs: Tensor, risks: Tensor, *, reduction: str = "mean") -> Tensor:
    """For each sentence, the sum of softmax(log_probs) * risks. Both are `[B, N]`, and both have gradients.

    -inf in `log_probs` pads the n-best list, and a sentence with only padding has a loss of 0. `reduction` is
    "none", "sum", or "mean" over sentences. The result is float32, or float64 if an argument is.
    """
    choice(reduction, REDUCTIONS, "reduction")
    if not tensor(risks, "risks").is_floating_point() and not risks.is_complex():
        risks = risks.long()
    losses: Tensor = _expected_risk_forward(log_probs, risks)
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

    Args:
        log_probs: `[B, N]`, the scores of each sentence's n-best list, which are normalised over it. -inf
            pads the list, and that hypothesis's tokens and length are never read.
        hypotheses: `[B, N, L]`, word ids.
        references: `[B, L']`, word ids.
        hypothesis_lengths: `[B, N]`.
        reference_lengths: `[B]`.
        reduction: "none", "sum", or the "mean" over sentences. No baseline is subtracted.
    """
    ranked(log_probs, "log_probs", 2, "[B, N]")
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
    except InputError as error:
        if error.item is None:
            raise
        # The kernel numbers the flattened hypotheses.
        raise error.about(error.item // size) from None
    return expected_risk(log_probs, distances, reduction=reduction)


publish('expected_risk(Tensor log_probs, Tensor risks, *, str reduction="mean") -> Tensor', expected_risk)
publish(
    "mwer_loss(Tensor log_probs, Tensor hypotheses, Tensor references, Tensor hypothesis_lengths, "
    'Tensor reference_lengths, *, str reduction="mean") -> Tensor',
    mwer_loss,
)
