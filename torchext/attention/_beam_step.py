import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchext._ops import composite, native, publish
from torchext._ops.arguments import integer, integers, ranked, wide
from torchext._ops.library import constants
from torchext.attention._softmax import masked_softmax

#: For a larger k the native operator returns every candidate's score.
(_MOST_SELECTED,) = constants("most_selected")


class BeamStep(NamedTuple):
    """The `scores`, `parents` and `tokens` of the chosen candidates, each `[B, k]`."""

    #: [B, k], best first; float64 if an input is, and otherwise float32.
    scores: Tensor
    #: [B, k]: the hypothesis that each one extends, in [0, K).
    parents: Tensor
    #: [B, k]
    tokens: Tensor


@native
def _beam_step_forward(logits: Tensor, beam_scores: Tensor, k: int) -> tuple[Tensor, ...]:
    sentences, beams, vocabulary = logits.shape
    scored, selected = (k, k) if k <= _MOST_SELECTED else (beams * vocabulary, 0)
    dtype = torch.promote_types(wide(logits.dtype), wide(beam_scores.dtype))
    indices = (logits.new_empty((sentences, selected), dtype=torch.int64) for _ in range(2))
    return logits.new_empty((sentences, scored), dtype=dtype), *indices


@composite(
    "(Tensor logits, Tensor beam_scores, SymInt k, Tensor? banned, Tensor? finished, int? eos,"
    " bool normalize) -> (Tensor, Tensor, Tensor)"
)
def _beam_step_by_sorting(
    logits: Tensor,
    beam_scores: Tensor,
    k: int,
    banned: Tensor | None,
    finished: Tensor | None,
    eos: int | None,
    normalize: bool,
) -> tuple[Tensor, ...]:
    candidates = _beam_step_forward(logits, beam_scores, k, banned, finished, eos, normalize)[0]
    scores, order = candidates.sort(descending=True, stable=True)
    return scores[:, :k].clone(), order[:, :k] // logits.shape[2], order[:, :k] % logits.shape[2]


@_beam_step_forward.gradient("logits", "beam_scores", results=BeamStep._fields)
@_beam_step_by_sorting.gradient("logits", "beam_scores", results=BeamStep._fields)
def _beam_step_gradient(
    grad: Tensor,
    logits: Tensor,
    finished: Tensor | None,
    normalize: bool,
    scores: Tensor,
    parents: Tensor,
    tokens: Tensor,
) -> tuple[Tensor, Tensor]:
    sentences, beams, vocabulary = logits.shape
    alive = scores != -math.inf
    # No candidate is chosen twice, so nothing here depends on an order of additions.
    cells = grad.new_zeros((sentences, beams * vocabulary))
    cells = cells.scatter(1, parents * vocabulary + tokens, grad.where(alive, 0)).view(logits.shape)
    grad_beams = cells.sum(2)
    extended = parents.new_zeros((sentences, beams)).scatter_add(1, parents, alive.long()) > 0
    if finished is not None:
        extended = extended & ~finished
    if normalize:
        rows = logits.to(cells.dtype).flatten(0, 1)
        probabilities = masked_softmax(rows, extended.flatten() * vocabulary).view(logits.shape)
        cells = cells - grad_beams[:, :, None] * probabilities
    return cells.where(extended[:, :, None], 0), grad_beams


def _first_end(eos: Sequence[int] | Tensor, vocabulary: int) -> int:
    """Were a finished hypothesis to emit every end token, its copies would crowd out the others."""
    ends = integers(eos, "eos")
    if not ends:
        raise ValueError("eos: expected at least one token, got none")
    for token in ends:
        if not 0 <= token < vocabulary:
            raise ValueError(f"eos: expected a token in [0, {vocabulary}), got {token}")
    return ends[0]


def beam_step(
    logits: Tensor,
    beam_scores: Tensor,
    k: int,
    *,
    banned: Tensor | None = None,
    finished: Tensor | None = None,
    eos: int | Sequence[int] | Tensor | None = None,
    normalize: bool = True,
) -> BeamStep:
    """The k best of `beam_scores[b, parent] + log_softmax(logits[b, parent])[token]` for each sentence.

    Args:
        logits: `[B, K, V]`: the next token's scores, for K hypotheses of each of B sentences.
        beam_scores: `[B, K]`: the hypotheses' scores so far. -inf marks a dead beam.
        k: How many candidates to keep, from 1 to K · V.
        banned: Booleans that broadcast to `[B, K, V]`: the tokens to rule out after the log-softmax.
        finished: `[B, K]`, booleans. A finished hypothesis keeps its score and emits only `eos`.
        eos: The token that ends a sentence, which `finished` needs. Of a list of several, a finished
            hypothesis emits the first, so that it stays one candidate.
        normalize: False leaves the log-softmax out.

    Returns:
        `scores`, `parents` and `tokens`, each `[B, k]`, best first. Ties go to the lower
        `parent * V + token`, and entries of -inf still hold indices in range.
    """
    ranked(logits, "logits", 3, "[B, K, V]")
    if isinstance(eos, Sequence) or (isinstance(eos, Tensor) and eos.dim() > 0):
        eos = _first_end(eos, logits.shape[2])
    select = _beam_step_forward if integer(k, "k") <= _MOST_SELECTED else _beam_step_by_sorting
    return BeamStep(*select(logits, beam_scores, k, banned, finished, eos, normalize))


for overload, ends in (("", "int? eos=None"), (".ends", "int[] eos")):
    publish(
        f"beam_step{overload}(Tensor logits, Tensor beam_scores, SymInt k, *, Tensor? banned=None,"
        f" Tensor? finished=None, {ends}, bool normalize=True) -> (Tensor, Tensor, Tensor)",
        lambda *args, **keywords: tuple(beam_step(*args, **keywords)),
    )
