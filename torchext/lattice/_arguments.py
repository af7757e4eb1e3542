"""The arguments that all lattice functions share."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops import help, naming_items, publish
from torchext._ops.arguments import number, optional_tensor, wide
from torchext.lattice._projection import Projection, cell_scores
from torchext.structures import LatticeBatch, WordLatticeBatch
from torchext.structures._tables import TENSOR_COUNT

#: A batch, or its `tensors()`.
Lattices = LatticeBatch | Sequence[Tensor]
Scores = Tensor | Projection

SCORING_SCHEMA = (
    "float acoustic_scale=1.0, float graph_scale=1.0, float word_penalty=0.0, Tensor? log_prior=None, "
    "Tensor? edge_scores=None"
)

_HELP = {
    "scores": "`[B, T, V]` log-likelihoods or logits, or a `Projection`. T and V may be more than is needed.",
    "lattices": "a `LatticeBatch` of B lattices with E edges in all, on the device of the other tensors.",
    "targets": "the reference: an `Alignment`, or its `[B, T]` pdfs, whose extra frames are padding.",
    "acoustic_scale": "multiplies `scores - log_prior`.",
    "graph_scale": "multiplies the edges' graph scores.",
    "word_penalty": "is added for each word of a path.",
    "log_prior": "`[V]`, subtracted from each frame's scores. -inf rules a pdf out.",
    "edge_scores": "`[E]`, added to the edges, unscaled. It has a gradient.",
    "numerator_edge_scores": "the same for the edges of numerator lattices.",
    "silence_phones": "the ids of the phones that are silence.",
    "one_silence_class": "if true, any silence matches any other; if false, silence is never correct.",
    "pdf_classes": "`[V]` integers. Pdfs of one class count as equal; a negative class is never correct.",
    "boost": "times `graph_scale`, is added for each wrong frame of a path.",
    "boost_unit": 'what boosting compares: "phone" or "pdf".',
    "max_silence": "what a wrong frame counts for in boosting if the path's phone is silence.",
    "drop_frames": "zero the gradient of frames where the reference's posterior is below `drop_threshold`.",
    "drop_threshold": "see `drop_frames`.",
    "ce_weight": "adds that multiple of the cross-entropy of `log_softmax(scores)`.",
    "reduction": '"none" for `[B]`, "sum", or "mean": the sum over the batch\'s total frames.',
    "zero_infinity": "count an item without a path for nothing. Otherwise its loss is +inf.",
    "return_stats": "return `(loss, LossStats)`.",
}
OPTIONAL_SCORES = _HELP["scores"] + " None stands for the stored acoustic scores."


def explained(**own: str) -> Callable[[help.Function], help.Function]:
    """Adds each argument's meaning to a function's docstring: its `own`, or else the usual one."""
    return help.explained(_HELP, own)


class Scoring(NamedTuple):
    """The first arguments of the native operators that sweep."""

    #: `[B, T, V]`, or a projection's `cell_scores`.
    scores: Tensor | None
    lattices: list[Tensor]
    log_prior: Tensor | None
    edge_scores: Tensor | None
    acoustic_scale: float
    graph_scale: float
    word_penalty: float


def result_dtype(scores: Scores | None) -> torch.dtype:
    return torch.float64 if scores is None else wide(scores.dtype)


def required_scores(scores: object) -> Scores:
    if isinstance(scores, Projection):
        return scores
    if not isinstance(scores, Tensor):
        raise TypeError(f"scores: expected a [B, T, V] tensor or a Projection, got {type(scores).__name__}")
    if scores.dim() != 3:
        raise ValueError(f"scores: expected shape [B, T, V], got {list(scores.shape)}")
    return scores


def native_scores(
    scores: Scores, lattices: object, tensors: Sequence[Tensor], log_prior: Tensor | None
) -> Tensor:
    """What the native operators take as their scores. `lattices` names the item in an error."""
    scores = required_scores(scores)
    if isinstance(scores, Tensor):
        return scores
    return naming_items((lattices,), cell_scores, scores, tensors, log_prior)


def tensors_of(lattices: Lattices, name: str = "lattices") -> list[Tensor]:
    if isinstance(lattices, LatticeBatch):
        return lattices._tensors
    if not isinstance(lattices, (list, tuple)) or not all(isinstance(entry, Tensor) for entry in lattices):
        advice = "align_edges" if isinstance(lattices, WordLatticeBatch) else "LatticeBatch.from_lattices"
        raise TypeError(f"{name}: expected a LatticeBatch, got {type(lattices).__name__}; {advice} makes one")
    if len(lattices) != TENSOR_COUNT:
        raise ValueError(
            f"{name}: expected the {TENSOR_COUNT} tensors of a LatticeBatch, got {len(lattices)}"
        )
    return list(lattices)


def make_scoring(
    scores: Scores | None,
    lattices: Lattices,
    acoustic_scale: float,
    graph_scale: float,
    word_penalty: float,
    log_prior: Tensor | None,
    edge_scores: Tensor | None,
) -> Scoring:
    tensors, log_prior = tensors_of(lattices), optional_tensor(log_prior, "log_prior")
    return Scoring(
        None if scores is None else native_scores(scores, lattices, tensors, log_prior),
        tensors,
        log_prior,
        optional_tensor(edge_scores, "edge_scores"),
        number(acoustic_scale, "acoustic_scale"),
        number(graph_scale, "graph_scale"),
        number(word_penalty, "word_penalty"),
    )


def publish_scored(schema: str, function: Callable[..., Any]) -> None:
    """Publishes an operator that takes `scores` first. With `weight=`, they are a projection's `hidden`."""

    def operator(
        scores: Any, *args: Any, weight: Tensor | None = None, bias: Tensor | None = None, **keywords: Any
    ) -> Any:
        if weight is None and bias is not None:
            raise ValueError("bias: needs a weight, got None")
        return function(scores if weight is None else Projection(scores, weight, bias), *args, **keywords)

    arguments, arrow, results = schema.partition(") ->")
    star = "" if "*" in arguments else ", *"
    publish(f"{arguments}{star}, Tensor? weight=None, Tensor? bias=None{arrow}{results}", operator)
