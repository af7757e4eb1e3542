"""From graphs' logical arrays to the tensors of csrc/structures/graph/layout.h."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchext._ops import host_operator

#: A smaller graph gets no plan: one block sweeps its frame in less time than a launch takes.
LEAST_ARCS = 2048
#: A graph with more, once states of the same future are joined, gets no schedule: each block would read them
#: all at every frame.
MOST_SCHEDULED_ARCS = 65_536
_graph_tables = host_operator("_graph_tables")


class GraphArrays(NamedTuple):
    """A graph's logical content, as readers make it and pickles hold it.

    Tensors are contiguous, on the CPU, and int32 apart from the float64 scores.
    """

    num_states: int
    sources: Tensor
    targets: Tensor
    pdfs: Tensor
    scores: Tensor
    phones: Tensor | None
    #: Arc a's words are `words[word_ends[a - 1]:word_ends[a]]`, and none of them is 0.
    words: Tensor
    word_ends: Tensor
    #: Each state at most once.
    initial_states: Tensor
    initial_scores: Tensor
    #: A state may have several final entries, each with its own words.
    final_states: Tensor
    final_scores: Tensor
    final_words: Tensor
    final_word_ends: Tensor
    #: One for each arc, in a graph that was read with a Kaldi model.
    transition_ids: Tensor | None = None


class GraphTables(NamedTuple):
    """The tensors of one graph or several: tables `[rows, entries]`, then sizes `[n + SIZE_BIAS, 0]`."""

    graphs: Tensor
    states: Tensor
    state_scores: Tensor
    arcs: Tensor
    arc_scores: Tensor
    segments: Tensor
    finals: Tensor
    final_scores: Tensor
    arc_words: Tensor
    final_words: Tensor
    plan: Tensor
    pdf_count: Tensor
    most_arc_words: Tensor
    most_final_words: Tensor
    traits: Tensor


def graph_tables(items: Sequence[GraphArrays]) -> list[Tensor]:
    def joined(field: str) -> Tensor:
        parts = [getattr(item, field) for item in items]
        dtype = torch.float64 if field.endswith("scores") else torch.int32
        if not parts:
            return torch.empty(0, dtype=dtype, device="cpu")
        return torch.cat(
            [torch.zeros_like(x.pdfs) if y is None else y for x, y in zip(items, parts, strict=True)]
        )

    missing = {
        "phones": not items or any(item.phones is None and len(item.pdfs) for item in items),
        "transition_ids": all(item.transition_ids is None for item in items),
    }
    tensors: list[Tensor] = _graph_tables(
        **{field: None if missing.get(field) else joined(field) for field in GraphArrays._fields[1:]},
        state_counts=[item.num_states for item in items],
        arc_counts=[len(item.sources) for item in items],
        initial_counts=[len(item.initial_states) for item in items],
        final_counts=[len(item.final_states) for item in items],
        least_planned_arcs=LEAST_ARCS,
        most_scheduled_arcs=MOST_SCHEDULED_ARCS,
    )
    return tensors
