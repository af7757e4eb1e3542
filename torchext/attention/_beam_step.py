import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops.library import native, publish
from torchext.attention._calls import entry, require_states, wide
from torchext.attention._softmax import masked_softmax

#: kMostSelected of beam_step.h. For a larger k the native operator returns every candidate's score.
_MOST_SELECTED = 512


class BeamStep(NamedTuple):
    #: [B, k], best first; float64 if an input is, and otherwise float32.
    scores: Tensor
    #: [B, k]: the hypothesis that each one extends, in [0, K).
    parents: Tensor
    #: [B, k]
    tokens: Tensor


@native
def _beam_step_forward(logits: Tensor, beam_scores: Tensor, k: int, *_: object) -> tuple[Tensor, ...]:
    sentences, beams, vocabulary = logits.shape
    scored, selected = (k, k) if k <= _MOST_SELECTED else (beams * vocabulary, 0)
    dtype = torch.promote_types(wide(logits.dtype), wide(beam_scores.dtype))
    indices = (logits.new_empty((sentences, selected), dtype=torch.int64) for _ in range(2))
    return logits.new_empty((sentences, scored), dtype=dtype), *indices


class _BeamStep(torch.autograd.Function):
    @staticmethod
    def forward(
        logits: Tensor,
        beam_scores: Tensor,
        k: int,
        banned: Tensor | None,
        finished: Tensor | None,
        eos: int | None,
        normalize: bool,
    ) -> Any:
        result = _beam_step_forward(logits, beam_scores, k, banned, finished, eos, normalize)
        if k <= _MOST_SELECTED:
            return result
        scores, order = result[0].sort(descending=True, stable=True)
        return scores[:, :k].clone(), order[:, :k] // logits.shape[2], order[:, :k] % logits.shape[2]

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        logits, _, _, _, finished, _, ctx.normalize = inputs
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(logits, finished, *output)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _parents: Tensor, _tokens: Tensor) -> Any:
        logits, finished, scores, parents, tokens = ctx.saved_tensors
        sentences, beams, vocabulary = logits.shape
        alive = scores != -math.inf
        # No candidate is chosen twice, so nothing here depends on an order of additions.
        cells = grad.new_zeros((sentences, beams * vocabulary))
        cells = cells.scatter(1, parents * vocabulary + tokens, grad.where(alive, 0)).view(logits.shape)
        grad_beams = cells.sum(2)
        extended = parents.new_zeros((sentences, beams)).scatter_add(1, parents, alive.long()) > 0
        if finished is not None:
            extended = extended & ~finished
        if ctx.normalize:
            rows = logits.to(cells.dtype).flatten(0, 1)
            probabilities = masked_softmax(rows, extended.flatten() * vocabulary).view(logits.shape)
            cells = cells - grad_beams[:, :, None] * probabilities
        return cells.where(extended[:, :, None], 0), grad_beams, None, None, None, None, None


def beam_step(
    logits: Tensor,
    beam_scores: Tensor,
    k: int,
    *,
    banned: Tensor | None = None,
    finished: Tensor | None = None,
    eos: int | None = None,
    normalize: bool = True,
) -> BeamStep:
    """The k best of `beam_scores[b, parent] + log_softmax(logits[b, parent])[token]` for each sentence.

    `logits` is [B, K, V] and `beam_scores` [B, K], where -inf marks a dead beam. `banned` is boolean,
    broadcasts to [B, K, V], and applies after the log-softmax, which `normalize=False` leaves out. A
    hypothesis marked in `finished`, [B, K], keeps its score and emits only `eos`. Ties go to the lower
    `parent * V + token`, and entries of -inf still hold indices in range.
    """
    require_states(logits, "logits", "[B, K, V]")
    return BeamStep(
        *entry(_BeamStep, logits, beam_scores)(logits, beam_scores, k, banned, finished, eos, normalize)
    )


publish(
    "beam_step(Tensor logits, Tensor beam_scores, SymInt k, *, Tensor? banned=None, Tensor? finished=None,"
    " int? eos=None, bool normalize=True) -> (Tensor, Tensor, Tensor)",
    lambda *args, **keywords: tuple(beam_step(*args, **keywords)),
)
