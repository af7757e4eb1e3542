"""What the frames' probabilities say without a lattice: which items are vague, and how sure a word is."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchext._ops.arguments import wide
from torchext.decode._ctc_graph import ROLES
from torchext.nn._ctc_decoder.text import Words, compacted

# Where a model is unsure, a frame of its lattice has about so many edges for each token. Speech has 7 in all.
_EDGES_A_TOKEN = 500
_MOST_VAGUE_EDGES = 1 << 20
_SCORES_AT_ONCE = 1 << 25


def _normalizers(log_probs: Tensor) -> Tensor:
    """`[B, T]`, without a copy of all the scores."""
    items = max(_SCORES_AT_ONCE // max(log_probs.shape[1:].numel(), 1), 1)
    return torch.cat([part.to(wide(part.dtype)).logsumexp(2) for part in log_probs.detach().split(items)])


def vague_items(log_probs: Tensor, lengths: Tensor, arcs: int) -> Tensor | None:
    """`[B]`: those with no token above 1/2 in most frames, whose lattices could be huge. None if none is."""
    _, frames, width = log_probs.shape
    most_unsure = _MOST_VAGUE_EDGES // min(arcs, _EDGES_A_TOKEN * width)
    if frames <= most_unsure:
        return None
    inside = torch.arange(frames, device=lengths.device) < lengths[:, None]
    unsure = (inside & (log_probs.detach().amax(2) - _normalizers(log_probs) < math.log(0.5))).sum(1)
    vague = (unsure > most_unsure) & (2 * unsure > lengths)
    return vague if vague.any() else None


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
