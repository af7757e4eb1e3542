"""What the losses and the search share."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from torchext._ops.arguments import REDUCTIONS, choice, integer, integers, number, tensor, wide
from torchext._ops.library import constants

_NODE_FIELDS, _MOST_DURATIONS = constants("transducer_node_fields", "transducer_most_durations")


def duration_list(durations: Sequence[int] | None) -> list[int]:
    """Empty for the regular lattice, which None stands for."""
    if durations is None:
        return []
    found = integers(durations, "durations")
    if len(found) > _MOST_DURATIONS:
        raise ValueError(f"durations: expected at most {_MOST_DURATIONS}, got {len(found)}")
    repeats = any(found[i] == found[j] for i in range(len(found)) for j in range(i))
    if repeats or any(x < 0 for x in found) or not any(x > 0 for x in found):
        raise ValueError(f"durations: expected distinct frame counts, at least one above 0, got {found}")
    return found


def own_targets(targets: Tensor) -> Tensor:
    """A copy for the backward pass, since with torchaudio they may change first, or be inference tensors."""
    return tensor(targets, "targets").clone()


class PathOptions(NamedTuple):
    """The arguments that both forward operators take, in their order."""

    durations: list[int]
    blank: int
    sigma: float
    fastemit: float
    delay_penalty: float
    zero_infinity: bool
    reduction: int


def path_options(
    durations: Sequence[int] | None,
    blank: int,
    sigma: float,
    fastemit: float,
    delay_penalty: float,
    zero_infinity: bool,
    reduction: str,
) -> PathOptions:
    return PathOptions(
        duration_list(durations),
        integer(blank, "blank"),
        number(sigma, "sigma"),
        number(fastemit, "fastemit"),
        number(delay_penalty, "delay_penalty"),
        bool(zero_infinity),
        choice(reduction, REDUCTIONS, "reduction"),
    )


def fake_results(
    scores: Tensor, positions: int, durations: list[int], reduction: int, want_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Of a forward operator, whose first argument begins with [B, T]."""
    items, dtype = scores.shape[0], wide(scores.dtype)
    nodes = (scores.shape[1] if want_gradient else 0, items, positions)
    return (
        scores.new_empty((items,) if REDUCTIONS[reduction] == "none" else (), dtype=dtype),
        scores.new_empty((*nodes, _NODE_FIELDS), dtype=dtype),
        scores.new_empty((*nodes, len(durations)), dtype=dtype),
    )
