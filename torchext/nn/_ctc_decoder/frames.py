"""What the frames' probabilities say without a lattice: how wide one may be, and how sure a word is."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchext._ops import InputError
from torchext._ops.arguments import wide
from torchext.decode._ctc_graph import ROLES
from torchext.nn._ctc_decoder.text import Words, compacted

# Where a model is unsure, a frame of its lattice has about so many edges for each token. Speech has 7 in all.
_EDGES_A_TOKEN = 500
_MANY_EDGES = 1 << 20
VAGUE_BEAM, SURE_BEAM = 1.0, 16.0
# If over this share of the frames have no token above this probability, the lattice beam is at most this.
# Each keeps a lattice to some tens of edges a frame, and twice that beam would give about 30 times as many.
_LIMITS = ((0.0, math.inf, SURE_BEAM), (0.25, 0.97, 8.0), (0.25, 0.8, 4.0), (0.5, 0.5, VAGUE_BEAM))
_SCORES_AT_ONCE = 1 << 25


def _normalizers(log_probs: Tensor) -> Tensor:
    """`[B, T]`, without a copy of all the scores."""
    items = max(_SCORES_AT_ONCE // max(log_probs.shape[1:].numel(), 1), 1)
    return torch.cat([part.to(wide(part.dtype)).logsumexp(2) for part in log_probs.detach().split(items)])


def lattice_beams(log_probs: Tensor, lengths: Tensor, arcs: int, widest: float) -> list[float]:
    """For each item, `widest`, or less if its frames are so unsure that its lattice could be huge."""
    items, frames, width = log_probs.shape
    harmless = _MANY_EDGES // min(arcs, _EDGES_A_TOKEN * width)
    if frames <= harmless:
        return [widest] * items
    surest = (log_probs.detach().amax(2) - _normalizers(log_probs)).exp()
    surest.masked_fill_(torch.arange(frames, device=lengths.device) >= lengths[:, None], math.inf)
    shares, probabilities, beams = surest.new_tensor(_LIMITS).T
    unsure = (surest[:, None] < probabilities[:, None]).sum(2)
    applies = (unsure > harmless) & (unsure > shares * lengths[:, None])
    return [min(widest, beam) for beam in beams.where(applies, math.inf).amin(1).tolist()]


def refuse_probabilities(log_probs: Tensor, lengths: Tensor) -> None:
    """They would be taken for nearly flat logits. Only items whose first frame looks so are read whole."""

    def are_shares(rows: Tensor) -> Tensor:
        return (rows >= 0).all(-1) & ((rows.sum(-1) - 1).abs() < 0.01)

    for item in are_shares(log_probs.detach()[:, :1]).any(1).nonzero().flatten().tolist():
        rows = log_probs.detach()[item, : int(lengths[item])]
        if are_shares(rows).all() and (rows.amax(1) < 1).any():
            raise item_error(item, "expected log probabilities or logits, got probabilities. Take their log")


def item_error(item: int, problem: str) -> InputError:
    error = InputError(f"item 0: {problem}")
    error.item = error.item_at = 0
    return error.about(item)


def rated_by_frames(words: Words, log_probs: Tensor, codes: Tensor, blank: int) -> Words:
    """Gives each word the product of its frames' probabilities. `codes` `[B, K, L]` has K paths an item.

    Where one label gives way to another, either or a blank would spell the same, so those count together.
    Words that have a posterior keep it. That of a free one is for any spelling, so it takes the product too.
    """
    taken = compacted((codes + 1).clamp(min=0)).mT.long() - 1
    tokens = pad(torch.where(taken < 0, blank, taken // ROLES), (0, 0, 1, 1), value=blank)
    before, own, after = tokens[:, :-2], tokens[:, 1:-1], tokens[:, 2:]
    scores = log_probs.detach()[:, : own.shape[1]]
    normalizers = _normalizers(scores)[..., None]
    each = scores.gather(2, own) - normalizers
    between = (scores[..., blank, None] - normalizers).where((before != blank) & (after != blank), -math.inf)
    either = (scores.gather(2, before) - normalizers).logaddexp(scores.gather(2, after) - normalizers)
    is_border = (before != after) & ((own == before) | (own == after) | (own == blank))
    shares = either.logaddexp(between).where(is_border, each)
    flat = pad(shares.masked_fill(taken < 0, 0).mT, (0, 1)).flatten().cpu().numpy()
    rows = (own.shape[1] + 1) * np.arange(len(words.counts)).repeat(words.counts)
    # Every other stretch lies between two words.
    bounds = np.stack([rows + words.starts, rows + words.ends], 1).ravel()
    products = np.exp(np.add.reduceat(flat, bounds)[::2], dtype=np.float64).clip(0, 1)
    if words.confidences is not None:
        products = words.confidences * np.where(words.free, products, 1)
    return words._replace(confidences=products)
