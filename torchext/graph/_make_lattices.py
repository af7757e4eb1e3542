"""Lattices from a graph, made on its device."""

from typing import Any

import torch
from torch import Tensor

from torchext._ops import host_operator, naming_items, publish
from torchext._ops.arguments import number
from torchext._ops.library import LIBRARY, require_cuda
from torchext.graph._arguments import SCORING_SCHEMA, Graphs, frame_inputs, with_arguments
from torchext.structures import GraphBatch, Lattice, LatticeBatch
from torchext.structures._batch import UNLABELLED
from torchext.structures._build import FrameLattices, build_lattices, build_tensors, unknown_tensors

_graph_prune = host_operator("_graph_prune")


def _pruned(scores: Tensor, *others: Any) -> FrameLattices:
    if scores.is_cuda:
        require_cuda()
    *arrays, phones, labels = _graph_prune(scores, *others)
    phones, labels = (field if field.dim() == 1 else None for field in (phones, labels))
    return FrameLattices._make([*arrays, phones, labels, labels is not None])


def _fake_tensors(
    scores: Tensor, graphs: list[Tensor], lengths: Tensor, log_prior: Tensor | None, scale: float, beam: float
) -> list[Tensor]:
    return unknown_tensors(scores, scores.shape[0])


# Compiled code sees one operator, since the sizes of what passes between its two steps depend on the data.
LIBRARY.define(
    "_graph_make_lattices(Tensor scores, Tensor[] graphs, Tensor lengths, Tensor? log_prior, float scale, "
    "float beam) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
LIBRARY.impl(
    "_graph_make_lattices", lambda *inputs: build_tensors(_pruned(*inputs)), "CompositeExplicitAutograd"
)
torch.library.register_fake("torchext::_graph_make_lattices", _fake_tensors, lib=LIBRARY)


def _detached(
    scores: Tensor, graphs: Graphs, lengths: Tensor, log_prior: Tensor | None, scale: float, beam: float
) -> tuple[Any, ...]:
    scores, tensors, lengths, log_prior, scale = frame_inputs(scores, graphs, lengths, log_prior, scale)
    return (
        scores.detach(),
        tensors,
        lengths,
        None if log_prior is None else log_prior.detach(),
        scale,
        number(beam, "beam"),
    )


def _operator(
    scores: Tensor,
    graphs: Graphs,
    lengths: Tensor,
    *,
    beam: float = 8.0,
    acoustic_scale: float = 1.0,
    log_prior: Tensor | None = None,
) -> Any:
    return torch.ops.torchext._graph_make_lattices(
        *_detached(scores, graphs, lengths, log_prior, acoustic_scale, beam)
    )


@with_arguments
def make_lattices(
    scores: Tensor,
    graphs: Graphs,
    lengths: Tensor,
    *,
    beam: float = 8.0,
    acoustic_scale: float = 1.0,
    log_prior: Tensor | None = None,
) -> LatticeBatch:
    """Lattices of each (frame, arc) that lies on a path within `beam` of the best, on the device of `scores`.

    Arc, initial and final scores become graph scores, and `scores - log_prior` the stored acoustic scores.
    Their size depends on the data, so this waits for the GPU and cannot be captured in a CUDA graph.
    """
    inputs = _detached(scores, graphs, lengths, log_prior, acoustic_scale, beam)
    if torch.compiler.is_compiling():
        return LatticeBatch(torch.ops.torchext._graph_make_lattices(*inputs), UNLABELLED)
    keys = graphs.keys if isinstance(graphs, GraphBatch) else None
    return build_lattices(naming_items((graphs,), _pruned, *inputs), keys)


@with_arguments
def make_lattice_list(
    scores: Tensor,
    graphs: Graphs,
    lengths: Tensor,
    *,
    beam: float = 8.0,
    acoustic_scale: float = 1.0,
    log_prior: Tensor | None = None,
) -> list[Lattice]:
    """The lattices of `make_lattices` one by one, on the host, to store, write or look into."""
    return list(
        make_lattices(scores, graphs, lengths, beam=beam, acoustic_scale=acoustic_scale, log_prior=log_prior)
    )


publish(
    f"graph_make_lattices(Tensor scores, Tensor[] graphs, Tensor lengths, *, float beam=8.0, "
    f"{SCORING_SCHEMA}) -> Tensor[]",
    _operator,
)
