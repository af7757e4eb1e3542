"""The probability of each pdf at each frame."""

from torch import Tensor

from torchext._ops import naming_items, native, publish
from torchext._ops.arguments import number, wide
from torchext.graph._arguments import SCORING_SCHEMA, Graphs, frame_inputs, with_arguments


@native
def _graph_posteriors(scores: Tensor) -> Tensor:
    return scores.new_empty(scores.shape, dtype=wide(scores.dtype))


@native
def _graph_posteriors_backward(scores: Tensor) -> Tensor:
    return scores.new_empty(scores.shape, dtype=wide(scores.dtype))


@_graph_posteriors.gradient("scores")
def _posteriors_gradient(
    grad: Tensor,
    scores: Tensor,
    graphs: list[Tensor],
    lengths: Tensor,
    log_prior: Tensor | None,
    acoustic_scale: float,
    leaky_hmm: float,
) -> Tensor:
    signal: Tensor = _graph_posteriors_backward(
        grad, scores, graphs, lengths, log_prior, acoustic_scale, leaky_hmm
    )
    return (signal * acoustic_scale).to(scores.dtype)


@with_arguments
def posteriors(
    scores: Tensor,
    graphs: Graphs,
    lengths: Tensor,
    *,
    leaky_hmm: float = 0.0,
    acoustic_scale: float = 1.0,
    log_prior: Tensor | None = None,
) -> Tensor:
    """`[B, T, V]`: the probability that the path uses each pdf at each frame; 0 where there is no path."""
    inputs = frame_inputs(scores, graphs, lengths, log_prior, acoustic_scale)
    rows: Tensor = naming_items((graphs,), _graph_posteriors, *inputs, number(leaky_hmm, "leaky_hmm"))
    return rows


publish(
    "graph_posteriors(Tensor scores, Tensor[] graphs, Tensor lengths, *, float leaky_hmm=0.0, "
    f"{SCORING_SCHEMA}) -> Tensor",
    posteriors,
)
