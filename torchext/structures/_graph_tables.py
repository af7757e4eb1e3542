"""From graphs' logical arrays to the tensors of csrc/graph/layout.h."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchext.structures import _graph_plan
from torchext.structures._batch import SIZE_BIAS

MOST_STATES = 1 << 26
MOST_ARCS = 1 << 27

Array = npt.NDArray[Any]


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
    """The tensors of one graph or several. layout.h names the rows."""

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
    has_phones: Tensor


def size_tensor(size: int, device: torch.device | str = "cpu") -> Tensor:
    return torch.empty(size + SIZE_BIAS, 0, dtype=torch.int32, device=device)


def _check_sizes(states: int, arcs: int) -> None:
    if states > MOST_STATES or arcs > MOST_ARCS:
        raise ValueError(
            f"expected at most {MOST_STATES} states and {MOST_ARCS} arcs in a graph or a batch, "
            f"got {states} and {arcs}"
        )


def _ints(*rows: Array) -> Tensor:
    return torch.from_numpy(np.stack(rows).astype(np.int32))


def graph_tables(items: Sequence[GraphArrays]) -> list[Tensor]:
    state_counts = np.array([item.num_states for item in items], dtype=np.int64)
    states = int(state_counts.sum())
    _check_sizes(states, sum(len(item.sources) for item in items))
    first_states = state_counts.cumsum() - state_counts

    def joined(field: str, dtype: Any = np.int64) -> Array:
        return np.concatenate([np.empty(0, dtype), *(getattr(item, field).numpy() for item in items)])

    def owners(field: str) -> Array:
        return np.arange(len(items)).repeat([len(getattr(item, field)) for item in items])

    def numbered_in_batch(field: str) -> Array:
        local, owner = joined(field), owners(field)
        if ((local < 0) | (local >= state_counts[owner])).any():
            raise ValueError(f"{field}: expected states below the graph's number of states")
        numbers: Array = local + first_states[owner]
        return numbers

    def list_sizes(field: str) -> Array:
        sizes = (np.diff(getattr(item, field).numpy(), prepend=0) for item in items)
        return np.concatenate([np.empty(0, np.int64), *sizes])

    def ends(keys: Array, count: int) -> Array:
        return np.bincount(keys, minlength=count).cumsum()

    sources, targets, finals = map(numbered_in_batch, ("sources", "targets", "final_states"))
    local_sources, local_targets, pdfs = map(joined, ("sources", "targets", "pdfs"))
    scores, final_scores = joined("scores", np.float64), joined("final_scores", np.float64)
    has_phones = all(item.phones is not None or not len(item.pdfs) for item in items)
    phones = np.zeros_like(pdfs)
    if has_phones:
        phones = np.concatenate(
            [phones[:0], *(item.phones.numpy() for item in items if item.phones is not None)]
        )

    segment_keys = owners("pdfs") << 32 | pdfs
    entering, leaving, by_pdf = (np.argsort(keys, kind="stable") for keys in (targets, sources, segment_keys))
    segments, segment_sizes = np.unique(segment_keys, return_counts=True)
    word_counts, final_word_counts = list_sizes("word_ends"), list_sizes("final_word_ends")
    arc_words = joined("words")[np.argsort(sources.repeat(word_counts), kind="stable")]

    state_scores = np.full((3, states), -np.inf)
    state_scores[0, numbered_in_batch("initial_states")] = joined("initial_scores", np.float64)
    with np.errstate(invalid="ignore"):
        np.logaddexp.at(state_scores[1], finals, final_scores)
        np.maximum.at(state_scores[2], finals, final_scores)

    entering_ends, leaving_ends = ends(targets, states), ends(sources, states)
    plan = np.zeros(SIZE_BIAS)
    if len(items) == 1 and len(pdfs) >= _graph_plan.LEAST_ARCS:
        directions = (leaving_ends, targets[leaving]), (entering_ends, sources[entering])
        plan = _graph_plan.graph_plan(*directions, targets[by_pdf], segment_sizes)

    return list(
        GraphTables(
            _ints(
                state_counts.cumsum(),
                ends(segments >> 32, len(items)),
                ends(owners("final_states"), len(items)),
            ),
            _ints(entering_ends, leaving_ends),
            torch.from_numpy(state_scores),
            _ints(
                *(local_sources[entering], pdfs[entering], local_targets[leaving], pdfs[leaving]),
                *(
                    local_sources[by_pdf],
                    local_targets[by_pdf],
                    phones[leaving],
                    word_counts[leaving].cumsum(),
                ),
            ),
            torch.from_numpy(np.stack([scores[entering], scores[leaving], scores[by_pdf]])),
            _ints(segments & 0xFFFFFFFF, segment_sizes.cumsum()),
            _ints(joined("final_states"), final_word_counts.cumsum()),
            torch.from_numpy(final_scores[None]),
            _ints(np.pad(arc_words, (0, SIZE_BIAS))),
            _ints(np.pad(joined("final_words"), (0, SIZE_BIAS))),
            _ints(plan),
            size_tensor(int(pdfs.max(initial=-1)) + 1),
            size_tensor(int(word_counts.max(initial=0))),
            size_tensor(int(final_word_counts.max(initial=0))),
            size_tensor(has_phones),
        )
    )
