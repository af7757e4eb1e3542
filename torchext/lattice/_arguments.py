"""The arguments that all lattice functions share."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torchext._ops.scoring import constant, optional_tensor
from torchext.structures import LatticeBatch
from torchext.structures._batch import SIZE_BIAS, TableBatch

#: A batch, or its `tensors()`.
Lattices = LatticeBatch | Sequence[Tensor]

SCORING_SCHEMA = (
    "float acoustic_scale=1.0, float graph_scale=1.0, float word_penalty=0.0, Tensor? log_prior=None, "
    "Tensor? edge_scores=None"
)

# Positions in a batch's tensors, from csrc/lattice/batch/layout.h.
_ITEMS, _EDGES, _CELLS, _FRAMES, _LONGEST, _MOST_WORDS = 0, 1, 8, 9, 12, 13
PIECES, SLOTS, HOLDERS, PIECE_SCORES = 4, 6, 7, 11
TENSOR_COUNT = 16


class Scales(NamedTuple):
    acoustic_scale: float
    graph_scale: float
    word_penalty: float


ScoringInputs = tuple[Tensor | None, Tensor | None, Tensor | None, list[Tensor], Scales]


class Sizes:
    """A batch's sizes, as tensor dimensions. They are symbolic under torch.compile."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.items = tensors[_ITEMS].shape[1]
        self.edges = tensors[_EDGES].shape[1]
        self.cells = tensors[_CELLS].shape[1]
        self.frames = tensors[_FRAMES].shape[1]
        self.longest = tensors[_LONGEST].shape[0] - SIZE_BIAS
        self.most_words = tensors[_MOST_WORDS].shape[0] - SIZE_BIAS


def tensors_of(lattices: Lattices, name: str = "lattices") -> list[Tensor]:
    if isinstance(lattices, LatticeBatch):
        return lattices._tensors
    if not isinstance(lattices, (list, tuple)) or not all(isinstance(entry, Tensor) for entry in lattices):
        advice = "align_edges" if isinstance(lattices, TableBatch) else "LatticeBatch.from_lattices"
        raise TypeError(f"{name}: expected a LatticeBatch, got {type(lattices).__name__}; {advice} makes one")
    if len(lattices) != TENSOR_COUNT:
        raise ValueError(
            f"{name}: expected the {TENSOR_COUNT} tensors of a LatticeBatch, got {len(lattices)}"
        )
    return list(lattices)


def scoring_inputs(
    scores: Tensor | None,
    lattices: Lattices,
    acoustic_scale: float,
    graph_scale: float,
    word_penalty: float,
    log_prior: Tensor | None,
    edge_scores: Tensor | None,
) -> ScoringInputs:
    """The first five inputs of the lattices' autograd functions."""
    return (
        optional_tensor(scores, "scores"),
        optional_tensor(edge_scores, "edge_scores"),
        optional_tensor(log_prior, "log_prior"),
        tensors_of(lattices),
        Scales(
            constant(acoustic_scale, "acoustic_scale"),
            constant(graph_scale, "graph_scale"),
            constant(word_penalty, "word_penalty"),
        ),
    )
