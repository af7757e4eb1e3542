"""The attributes that both kinds of lattice have."""

from typing import Protocol

from torch import Tensor


class _Arrays(Protocol):
    @property
    def sources(self) -> Tensor: ...
    @property
    def targets(self) -> Tensor: ...
    @property
    def words(self) -> Tensor: ...
    @property
    def graph_scores(self) -> Tensor: ...
    @property
    def acoustic_scores(self) -> Tensor: ...


class EdgeAttributes:
    """Copies of what a lattice's arrays say of its states and edges. No scale has been applied to scores."""

    _arrays: _Arrays
    _num_states: int
    _num_edges: int

    @property
    def num_states(self) -> int:
        return self._num_states

    @property
    def num_edges(self) -> int:
        return self._num_edges

    @property
    def sources(self) -> Tensor:
        return self._arrays.sources.long()

    @property
    def targets(self) -> Tensor:
        return self._arrays.targets.long()

    @property
    def words(self) -> Tensor:
        return self._arrays.words.long()

    @property
    def graph_scores(self) -> Tensor:
        return self._arrays.graph_scores.clone()

    @property
    def acoustic_scores(self) -> Tensor:
        """The stored acoustic scores, unscaled."""
        return self._arrays.acoustic_scores.clone()
