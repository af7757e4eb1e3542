"""The words with the fewest expected errors, and their confidences."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchext._ops import naming_items, native
from torchext.lattice._arguments import (
    OPTIONAL_SCORES,
    SCORING_SCHEMA,
    Lattices,
    Scores,
    explained,
    make_scoring,
    publish_scored,
    result_dtype,
)
from torchext.lattice._best_path import _lattice_best_path_forward
from torchext.structures import BestPath


class MbrResult(NamedTuple):
    """What `mbr_decode` returns. W is the most words that any item has, and the padding is 0."""

    #: `[B, W]`: word ids.
    words: Tensor
    #: `[B, W]`: the probability that the word is right, going by the lattice.
    confidences: Tensor
    #: `[B, W]`: the mean frame at which the word's edges start, rounded.
    word_frames: Tensor
    #: `[B]`: how many words each item has.
    word_lengths: Tensor
    #: `[B]`: an upper bound on the mean edit distance between these words and those of the paths.
    expected_errors: Tensor


@native
def _lattice_mbr(scores: Tensor | None, words: Tensor, improve: bool) -> tuple[Tensor, ...]:
    items, real = words.shape[0], result_dtype(scores)
    width = torch.library.get_ctx().new_dynamic_size() if improve else words.shape[1]
    return (
        *(words.new_empty(items, width, dtype=dtype) for dtype in (torch.int64, real, torch.int64)),
        *(words.new_empty(items, dtype=dtype) for dtype in (torch.int64, real)),
    )


@explained(scores=OPTIONAL_SCORES, edge_scores="`[E]`, added to the edges, unscaled.")
def mbr_decode(
    scores: Scores | None,
    lattices: Lattices,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> MbrResult:
    """Minimum Bayes risk decoding, as in Kaldi: each lattice's words, with their confidences and frames.

    It starts from the best path, and changes words while that lowers the expected number of word errors.
    Paths are weighted as in `log_partition`. An empty lattice has no words, and a NaN score gives none and
    NaN for `expected_errors`. It has no gradient, and waits for the GPU, as W depends on the data.
    """
    scoring = make_scoring(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    best = BestPath(*naming_items((lattices,), _lattice_best_path_forward, *scoring)[:-1])
    return MbrResult(*_lattice_mbr(*scoring, best.words, best.word_lengths, True))


def slot_posteriors(
    lattices: Lattices,
    words: Tensor,
    word_lengths: Tensor,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    edge_scores: Tensor | None = None,
) -> Tensor:
    """float64 `[B, W]`: the confidences of `words` `[B, W]`, which stay as they are, by the stored scores."""
    scoring = make_scoring(None, lattices, acoustic_scale, graph_scale, word_penalty, None, edge_scores)
    return MbrResult(*_lattice_mbr(*scoring, words, word_lengths, False)).confidences


publish_scored(
    f"lattice_mbr_decode(Tensor? scores, Tensor[] lattices, *, {SCORING_SCHEMA}) -> "
    "(Tensor words, Tensor confidences, Tensor word_frames, Tensor word_lengths, Tensor expected_errors)",
    lambda *args, **keywords: tuple(mbr_decode(*args, **keywords)),
)
