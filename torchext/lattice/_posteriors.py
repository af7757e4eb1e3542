"""Posteriors of edges and of pdfs, and expected accuracies."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchext._ops import naming_items, native, unsupported_gradient
from torchext.lattice._arguments import (
    OPTIONAL_SCORES,
    SCORING_SCHEMA,
    Lattices,
    Scores,
    Scoring,
    explained,
    make_scoring,
    publish_scored,
    required_scores,
    result_dtype,
)
from torchext.lattice._edge_sums import scatter
from torchext.lattice._reference import PDF, REFERENCE_SCHEMA, Reference, make_reference, taking_phones
from torchext.structures import Alignment
from torchext.structures._tables import named, size


@native
def _lattice_edge_values(lattices: list[Tensor]) -> Tensor:
    batch = named(lattices)
    return batch.ends.new_empty(size(batch.edges), dtype=torch.float64)


@_lattice_edge_values.gradient("scores", "edge_scores")
def _values_gradient(
    grad: Tensor,
    scores: Tensor | None,
    lattices: list[Tensor],
    log_prior: Tensor | None,
    edge_scores: Tensor | None,
    acoustic_scale: float,
    graph_scale: float,
    word_penalty: float,
    costs: Tensor | None,
    target_pdfs: Tensor | None,
    want_scores: bool,
    want_edge_scores: bool,
) -> tuple[Tensor | None, ...]:
    wanted = scores if want_scores else None, edge_scores if want_edge_scores else None
    if costs is not None or target_pdfs is not None:
        what = "the gradient of edge_accuracies" if costs is None else "a second derivative of this operator"
        return tuple(None if of is None else unsupported_gradient(grad, of, what) for of in wanted)
    # The sum of grad * posteriors is the expected cost of a path whose edges cost `grad`.
    scoring = Scoring(scores, lattices, log_prior, edge_scores, acoustic_scale, graph_scale, word_penalty)
    by_edge = _lattice_edge_values(*scoring, grad.contiguous(), *Reference())
    scores, edge_scores = wanted
    return (
        None if scores is None else scatter(by_edge * acoustic_scale, lattices, scores.shape, scores.dtype),
        None if edge_scores is None else by_edge.to(edge_scores.dtype),
    )


def _edge_values(lattices: Lattices, scoring: Scoring, reference: Reference) -> Tensor:
    """float64 `[E]`: posteriors, or with a reference, expected correct frames."""
    values: Tensor = naming_items((lattices,), _lattice_edge_values, *scoring, None, *reference)
    return values


@explained(scores=OPTIONAL_SCORES)
def edge_posteriors(
    scores: Scores | None,
    lattices: Lattices,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> Tensor:
    """`[E]`: the probability that the path uses each edge, with paths scored as in `log_partition`."""
    scoring = make_scoring(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    return _edge_values(lattices, scoring, Reference()).to(result_dtype(scores))


@explained()
def posteriors(
    scores: Scores,
    lattices: Lattices,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
) -> Tensor:
    """`[B, T, V]`: the probability that the path uses each pdf at each frame; 0 where there is no path."""
    required_scores(scores)
    scoring = make_scoring(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    by_edge = _edge_values(lattices, scoring, Reference())
    return scatter(by_edge, scoring.lattices, scores.shape, result_dtype(scores))


@explained(edge_scores="`[E]`, added to the edges, unscaled.")
def edge_accuracies(
    scores: Scores,
    lattices: Lattices,
    targets: Alignment | Tensor,
    *,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
    edge_scores: Tensor | None = None,
    silence_phones: Iterable[int] = (),
    pdf_classes: Tensor | Sequence[int] | None = None,
    boost: float = 0.0,
    boost_unit: str = "phone",
    max_silence: float = 0.0,
    one_silence_class: bool = False,
) -> Tensor:
    """`[E]`: the expected correct frames of the paths through each edge, by the rules of `smbr_loss`.

    It is 0 for an edge that no path of finite score uses, and has no gradient.
    """
    scoring = make_scoring(
        scores, lattices, acoustic_scale, graph_scale, word_penalty, log_prior, edge_scores
    )
    reference = make_reference(
        scores,
        lattices,
        targets,
        PDF,
        one_silence_class,
        silence_phones,
        pdf_classes,
        boost,
        boost_unit,
        max_silence,
    )
    return _edge_values(lattices, scoring, reference).to(result_dtype(scores))


publish_scored(
    f"lattice_edge_posteriors(Tensor? scores, Tensor[] lattices, *, {SCORING_SCHEMA}) -> Tensor",
    edge_posteriors,
)
publish_scored(
    f"lattice_posteriors(Tensor scores, Tensor[] lattices, *, {SCORING_SCHEMA}) -> Tensor", posteriors
)
publish_scored(
    f"lattice_edge_accuracies(Tensor scores, Tensor[] lattices, Tensor targets, *, {SCORING_SCHEMA}, "
    f"{REFERENCE_SCHEMA}, bool one_silence_class=False) -> Tensor",
    taking_phones(edge_accuracies),
)
