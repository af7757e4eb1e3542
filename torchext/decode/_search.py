"""The beam search's two results: best paths, and lattices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import integer, listed, number, optional_tensor, ranked, tensor, wide
from torchext._ops.help import explained
from torchext.structures import LatticeBatch
from torchext.structures._batch import UNLABELLED
from torchext.structures._build import FrameLattices, build_lattices, build_tensors
from torchext.structures.decoding_graph import DecodingGraph, DecodingTables

# The bytes that a search takes for its buffers, unless one item needs more.
_PATH_MEMORY = 880 << 20
_LATTICE_MEMORY = 2 << 30
_SCHEMA = (
    "float beam=16.0, int? max_active=7000, int min_active=200, bool allow_partial=True, "
    "float acoustic_scale=1.0, float graph_scale=1.0, float word_penalty=0.0, Tensor? log_prior=None"
)


class DecodedPath(NamedTuple):
    """Each item's best path, as in `BestPath`. Without one, the score is -inf and the rest is padding."""

    #: `[B]`
    score: Tensor
    #: `[B, T]`, padded with -100.
    pdfs: Tensor
    #: `[B, W]`, padded with 0. W is the most words that an item has.
    words: Tensor
    #: `[B, W]`, padded with 0: the frames that were consumed before the arc that carries each word.
    word_frames: Tensor
    #: `[B]`
    word_lengths: Tensor
    #: `[B]`, bool: whether a final state was active after the last frame.
    reached_final: Tensor


@native
def _decode_best_path(scores: Tensor) -> tuple[Tensor, ...]:
    items, frames, _ = scores.shape
    words = torch.library.get_ctx().new_dynamic_size()
    shapes: list[tuple[Any, ...]] = [(items, frames), (items, words), (items, words), (items,)]
    return (
        scores.new_empty(items, dtype=wide(scores.dtype)),
        *(scores.new_empty(shape, dtype=torch.int64) for shape in shapes),
        scores.new_empty(items, dtype=torch.bool),
    )


@native
def _decode_lattice_edges(scores: Tensor, graph: list[Tensor]) -> list[Tensor]:
    states, edges = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
    tables = DecodingTables(*graph)
    labels = [edges if len(column) else 0 for column in (tables.phones, tables.transition_ids)]
    sizes = [len(scores), len(scores), states, *[edges] * 6, *labels]
    dtypes = [torch.int32] * 6 + [torch.float64] * 2 + [torch.int32] * 3
    return [scores.new_empty(size, dtype=dtype) for size, dtype in zip(sizes, dtypes, strict=True)]


def _arguments(
    scores: Tensor,
    graph: DecodingGraph | Sequence[Tensor],
    lengths: Tensor,
    max_active: int | None,
    min_active: int,
    allow_partial: bool,
    log_prior: Tensor | None = None,
    **numbers: float,
) -> dict[str, Any]:
    """Those of the native operators, by name."""
    if isinstance(graph, DecodingGraph):
        graph = graph._tensors
    elif not isinstance(graph, (list, tuple)):
        advice = " Convert it with DecodingGraph.from_graph." if type(graph).__name__ == "Graph" else ""
        raise TypeError(f"graph: expected a DecodingGraph, got {type(graph).__name__}.{advice}".rstrip("."))
    elif any(isinstance(each, DecodingGraph) for each in graph):
        raise TypeError("graph: expected one DecodingGraph, which all items share, got a list of them")
    prior = optional_tensor(log_prior, "log_prior")
    return {name: number(value, name) for name, value in numbers.items()} | {
        "scores": ranked(scores, "scores", 3, "[B, T, V]").detach(),
        "graph": [tensor(table, "graph").detach() for table in listed(graph, "graph")],
        "lengths": ranked(lengths, "lengths", 1, "[B]"),
        "max_active": None if max_active is None else integer(max_active, "max_active"),
        "min_active": integer(min_active, "min_active"),
        "allow_partial": bool(allow_partial),
        "log_prior": None if prior is None else prior.detach(),
    }


def best_path(
    scores: Tensor,
    graph: DecodingGraph | Sequence[Tensor],
    lengths: Tensor,
    *,
    beam: float = 16.0,
    max_active: int | None = 7000,
    min_active: int = 200,
    allow_partial: bool = True,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
) -> DecodedPath:
    """Each item's best path within the beam: the same bits on either device, in every run and any batch.

    The number of words depends on the data, so this waits for the GPU and cannot be captured in a CUDA graph.
    It has no gradient. An item for which the search reads NaN or +inf gets the score NaN.

    Args:
        scores: `[B, T, V]`, the network's log score for each frame and pdf, in any floating dtype.
        graph: a `DecodingGraph` on the device of `scores`, which all items share.
        lengths: `[B]`, each item's frames, on that device.
        beam: how far below a frame's best score a state may be, and stay active.
        max_active: the most states that a frame keeps before its frameless arcs, or None for no limit.
        min_active: the fewest that it keeps, whatever the beam, if there are so many.
        allow_partial: whether a path may end anywhere, when no final state is active after the last frame.
        acoustic_scale: multiplies `scores - log_prior`.
        graph_scale: multiplies the graph's arc and final scores.
        word_penalty: is added for each word, so a positive one favours more words.
        log_prior: `[V]`, is subtracted from each frame's scores. -inf rules its pdf out.
    """
    arguments = _arguments(
        *(scores, graph, lengths, max_active, min_active, allow_partial, log_prior),
        beam=beam,
        acoustic_scale=acoustic_scale,
        graph_scale=graph_scale,
        word_penalty=word_penalty,
    )
    return DecodedPath(*_decode_best_path(**arguments, memory=_PATH_MEMORY, labels=False))


def labelled_path(
    scores: Tensor, graph: DecodingGraph | Sequence[Tensor], lengths: Tensor, **options: Any
) -> DecodedPath:
    """`best_path` with no defaults, and the graph's transition-ids, if it has them, in place of pdfs."""
    arguments = _arguments(scores, graph, lengths, **options)
    return DecodedPath(*_decode_best_path(**arguments, memory=_PATH_MEMORY, labels=True))


def lattice_arrays(
    scores: Tensor, graph: DecodingGraph | Sequence[Tensor], lengths: Tensor, **options: Any
) -> FrameLattices:
    """`make_lattices` with no defaults, before the batch is built."""
    arguments = _arguments(scores, graph, lengths, **options)
    *columns, phones, labels = _decode_lattice_edges(**arguments, memory=_LATTICE_MEMORY)
    tables = DecodingTables(*arguments["graph"])
    has_model = tables.transition_ids.numel() > 0
    return FrameLattices._make(
        [*columns, phones if tables.phones.numel() else None, labels if has_model else None, has_model]
    )


@explained(best_path, lattice_beam="how far below the best score the best whole path through an edge may be.")
def make_lattices(
    scores: Tensor,
    graph: DecodingGraph | Sequence[Tensor],
    lengths: Tensor,
    *,
    lattice_beam: float = 8.0,
    beam: float = 16.0,
    max_active: int | None = 7000,
    min_active: int = 200,
    allow_partial: bool = True,
    acoustic_scale: float = 1.0,
    graph_scale: float = 1.0,
    word_penalty: float = 0.0,
    log_prior: Tensor | None = None,
) -> LatticeBatch:
    """Lattices of the search's paths within `lattice_beam` of the best, on the device of `scores`.

    Edges store `scores - log_prior` and the graph's scores, both unscaled, so give the lattice functions the
    same scales. An item without a path gets an empty lattice, and NaN or +inf that the search reads raises
    ValueError. Sizes depend on the data, so this waits for the GPU and cannot be captured in a CUDA graph.
    """
    arrays = lattice_arrays(
        scores,
        graph,
        lengths,
        lattice_beam=lattice_beam,
        beam=beam,
        max_active=max_active,
        min_active=min_active,
        allow_partial=allow_partial,
        acoustic_scale=acoustic_scale,
        graph_scale=graph_scale,
        word_penalty=word_penalty,
        log_prior=log_prior,
    )
    # Sizes for error messages cannot be read while a call is traced.
    if torch.compiler.is_compiling() or not isinstance(arrays.sources.shape[0], int):
        return LatticeBatch(build_tensors(arrays), UNLABELLED)
    return build_lattices(arrays)


publish(
    "decode_make_lattices(Tensor scores, Tensor[] graph, Tensor lengths, *, float lattice_beam=8.0, "
    f"{_SCHEMA}) -> Tensor[]",
    lambda *args, **keywords: make_lattices(*args, **keywords).tensors(),
)
publish(
    f"decode_best_path(Tensor scores, Tensor[] graph, Tensor lengths, *, {_SCHEMA}) -> (Tensor score, "
    "Tensor pdfs, Tensor words, Tensor word_frames, Tensor word_lengths, Tensor reached_final)",
    lambda *args, **keywords: tuple(best_path(*args, **keywords)),
)
