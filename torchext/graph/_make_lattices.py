"""Lattices from a graph, made on its device."""

from typing import Any

import torch
from torch import Tensor

from torchext._ops import host_operator, naming_items, publish
from torchext._ops.arguments import number
from torchext._ops.library import LIBRARY
from torchext.graph._arguments import SCORING_SCHEMA, Graphs, frame_inputs, with_arguments
from torchext.structures import GraphBatch, Lattice, LatticeBatch
from torchext.structures._batch import UNLABELLED
from torchext.structures.lattice import LatticeArrays

_graph_prune = host_operator("_graph_prune")


def _make_items(*inputs: Any) -> list[Lattice]:
    states, edges, _, *fields = _graph_prune(*inputs)
    columns = [x.cpu().split(edges.tolist()) if x.dim() == 1 else [None] * len(edges) for x in fields]
    items = []
    for count, *parts in zip(states.tolist(), *columns, strict=True):
        timed = parts[5] >= 0
        labels = (None if part is None else part[timed] for part in parts[5:])
        items.append(Lattice(LatticeArrays(count, *parts[:5], timed.cumsum(0).int(), *labels)))
    return items


def _make_tensors(scores: Tensor, *others: Any) -> list[Tensor]:
    return LatticeBatch.from_lattices(_make_items(scores, *others)).to(scores.device).tensors()


def _fake_tensors(scores: Tensor, *others: Any) -> list[Tensor]:
    def unknown() -> Any:
        return torch.library.get_ctx().new_dynamic_size()

    return [
        scores.new_empty(shape, dtype=dtype)
        for shape, dtype in LatticeBatch._layout(scores.shape[0], unknown)
    ]


LIBRARY.define(
    "_graph_make_lattices(Tensor scores, Tensor[] graphs, Tensor lengths, Tensor? log_prior, float scale, "
    "float beam) -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
LIBRARY.impl("_graph_make_lattices", _make_tensors, "CompositeExplicitAutograd")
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
    keywords: dict[str, Any] = {"beam": beam, "acoustic_scale": acoustic_scale, "log_prior": log_prior}
    if torch.compiler.is_compiling():
        return LatticeBatch(_operator(scores, graphs, lengths, **keywords), UNLABELLED)
    items = make_lattice_list(scores, graphs, lengths, **keywords)
    keys = graphs.keys if isinstance(graphs, GraphBatch) else None
    return LatticeBatch.from_lattices(items, keys).to(scores.device)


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
    inputs = _detached(scores, graphs, lengths, log_prior, acoustic_scale, beam)
    items: list[Lattice] = naming_items((graphs,), _make_items, *inputs)
    return items


publish(
    f"graph_make_lattices(Tensor scores, Tensor[] graphs, Tensor lengths, *, float beam=8.0, "
    f"{SCORING_SCHEMA}) -> Tensor[]",
    _operator,
)
