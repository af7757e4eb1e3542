"""Lattices from a graph: the device prunes, and the host prepares what is left."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from torchext._ops.library import LIBRARY, native, publish
from torchext._ops.scoring import call_naming_items, constant
from torchext.graph._arguments import SCORING_SCHEMA, Graphs, frame_inputs
from torchext.graph._prune import Pruned, Pruner
from torchext.structures import GraphBatch, Lattice, LatticeBatch
from torchext.structures._batch import SIZE_BIAS, UNLABELLED
from torchext.structures._graph_tables import GraphTables
from torchext.structures.lattice import LatticeArrays

# Preparing this many edges takes about ten times as long as starting a thread.
_EDGES_PER_THREAD = 10_000


@native
def _graph_best_scores(scores: Tensor, graphs: list[Tensor], *others: Any) -> tuple[Tensor, Tensor]:
    items, frames, _ = scores.shape
    tables = GraphTables(*graphs)
    width = tables.states.shape[1] * (items if tables.graphs.shape[1] == 1 else 1)
    return scores.new_empty(2, frames + 1, width, dtype=torch.float64), scores.new_empty(
        items, 2, dtype=torch.float64
    )


def _require_intact(tables: GraphTables) -> None:
    """The sweeps survive damaged tables, but PyTorch's indexing would not, so this checks the lists' ends."""
    damaged = []
    for ends, entries, spare in (
        (tables.graphs[0], tables.states, 0),
        (tables.graphs[2], tables.finals, 0),
        (tables.states[1], tables.arcs, 0),
        (tables.arcs[7], tables.arc_words, SIZE_BIAS),
        (tables.finals[1], tables.final_words, SIZE_BIAS),
    ):
        bounds = torch.nn.functional.pad(ends, (1, 0))
        damaged += [(bounds[1:] < bounds[:-1]).any(), bounds[-1] != entries.shape[1] - spare]
    if torch.stack(damaged).any():
        raise ValueError(
            "graphs: expected the list that a batch's tensors() returns, got one that differs from it"
        )


def _prepare(pruned: Pruned, has_phones: bool) -> list[Lattice]:
    """Copies the edges to the host, where as many threads as PyTorch uses share the items."""
    counts = torch.stack(pruned[1:]).tolist()
    sizes = counts[1]
    columns = [column.cpu().split(sizes) for column in pruned.edges[: None if has_phones else -1]]
    steps = torch.arange(1, max(sizes) + 1, dtype=torch.int32, device="cpu")
    items = []
    for states, size, starts, arcs, *parts in zip(*counts, *columns, strict=True):
        frame_ends = (steps[:size] - starts).clamp_(0, arcs)
        labels = (part[starts : starts + arcs] for part in parts[5:])
        fields: list[Any] = [states if size else 0, *parts[:5], frame_ends, *labels]
        items.append(LatticeArrays(*fields))

    threads = min(torch.get_num_threads(), len(items), sum(sizes) // _EDGES_PER_THREAD)
    if threads < 2:
        return [Lattice(arrays) for arrays in items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(Lattice, items))


def _make_items(
    scores: Tensor, graphs: list[Tensor], lengths: Tensor, log_prior: Tensor | None, scale: float, beam: float
) -> list[Lattice]:
    if not beam >= 0:
        raise ValueError(f"beam: expected 0 or more, got {beam}")
    sweeps, totals = _graph_best_scores(scores, graphs, lengths, log_prior, scale)
    bests = totals[:, 0].tolist()
    for item, (best, length) in enumerate(zip(bests, lengths.tolist(), strict=True)):
        if not 0 <= length <= scores.shape[1]:
            raise ValueError(f"lengths: expected 0 to {scores.shape[1]} frames, got {length} for item {item}")
        if not best < math.inf:
            raise ValueError(f"scores: expected a finite best path, got {best} for item {item}")
    if all(best == -math.inf for best in bests):
        return [Lattice.from_edges([], [], [])] * len(bests)
    tables = GraphTables(*graphs)
    _require_intact(tables)
    pruned = Pruner(scores, tables, lengths, log_prior, scale, sweeps, totals[:, 0], beam).edges()
    del sweeps
    return _prepare(pruned, len(tables.has_phones) > SIZE_BIAS)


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


def _detached(scores: Tensor, graphs: Graphs, lengths: Tensor, log_prior: Tensor | None) -> tuple[Any, ...]:
    scores, tensors, lengths, log_prior = frame_inputs(scores, graphs, lengths, log_prior)
    return scores.detach(), tensors, lengths, None if log_prior is None else log_prior.detach()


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
        *_detached(scores, graphs, lengths, log_prior), constant(acoustic_scale, "acoustic_scale"), beam
    )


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
    inputs = *_detached(scores, graphs, lengths, log_prior), constant(acoustic_scale, "acoustic_scale"), beam
    items: list[Lattice] = call_naming_items((graphs,), _make_items, *inputs)
    return items


publish(
    f"graph_make_lattices(Tensor scores, Tensor[] graphs, Tensor lengths, *, float beam=8.0, "
    f"{SCORING_SCHEMA}) -> Tensor[]",
    _operator,
)
