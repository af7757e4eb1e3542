"""The HMMs that a word lattice's units name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchext._ops.arguments import constant
from torchext.structures._arrays import LARGEST_ID, Integers, id_array, ids
from torchext.structures._state import check_version

_FORMAT_VERSION = 1
MOST_STATES = 1 << 10
MOST_SENONES = 1 << 24

Matrix = Sequence[Sequence[float]] | npt.NDArray[Any] | Tensor


class HmmArrays(NamedTuple):
    """The physical models, as contiguous CPU tensors: int32 apart from the float64 transitions."""

    #: Model m's n senones are `senones[state_ends[m - 1]:state_ends[m]]`.
    state_ends: Tensor
    senones: Tensor
    #: Its (n + 2) x (n + 2) matrix of log probabilities, over entry, states and exit, begins at
    #: `transitions[matrix_starts[m]]`. Models with a tied matrix have the same start.
    matrix_starts: Tensor
    transitions: Tensor


def base_phone(name: str) -> str:
    """The c of `l-c+r`, `l-c` or `c+r`."""
    return name.split("-", 1)[-1].rsplit("+", 1)[0] or name


def _log_matrix(matrix: Any, name: str) -> npt.NDArray[np.float64]:
    rows = constant(matrix, name).tolist() if isinstance(matrix, Tensor) else matrix
    try:
        values = np.asarray(rows, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: expected a square matrix of probabilities") from error
    wrong = values[~(np.isfinite(values) & (values >= 0))]
    if wrong.size:
        raise ValueError(f"{name}: expected transition probabilities, not logarithms, got {wrong[0]}")
    with np.errstate(divide="ignore"):
        return np.log(values)


def _pack(models: Mapping[str, tuple[Integers, Matrix]]) -> HmmArrays:
    senones, starts, size = [], [], 0
    # By the identity of the caller's matrix, which is held so that no other can take its address.
    stored: dict[int, tuple[int, npt.NDArray[np.float64], Matrix]] = {}
    for name, (states, matrix) in models.items():
        label = f"models[{name!r}]"
        if not isinstance(name, str):
            raise TypeError(f"{label}: expected a name that is a str, got {type(name).__name__}")
        senones.append(id_array(states, f"the senones of {label}"))
        count = len(senones[-1])
        if not 1 <= count <= MOST_STATES:
            raise ValueError(f"{label}: expected 1 to {MOST_STATES} senones, got {count}")
        if id(matrix) not in stored:
            stored[id(matrix)] = size, _log_matrix(matrix, label), matrix
            size += (count + 2) ** 2
            if size > LARGEST_ID:
                raise ValueError(f"models: expected at most {LARGEST_ID} transitions in all")
        start, logs, _ = stored[id(matrix)]
        if logs.shape != (count + 2, count + 2):
            raise ValueError(
                f"{label}: expected a matrix of shape {[count + 2] * 2} over the entry, {count} states and "
                f"the exit, got {list(logs.shape)}"
            )
        starts.append(start)
    return HmmArrays(
        ids(np.cumsum([len(row) for row in senones]), "the number of states"),
        torch.from_numpy(np.concatenate(senones)),
        ids(starts, "the number of transitions"),
        torch.from_numpy(np.concatenate([logs.ravel() for _, logs, _ in stored.values()])),
    )


class HmmSet:
    """Named HMMs of any topology, whose states each have a senone: a column of the scores.

    Make one with `from_models`, `torchext.io.read_hmms` or `torchext.io.read_cntk_hmms`.
    """

    def __init__(
        self, arrays: HmmArrays, models: Iterable[str], senones: Iterable[str], tied: Mapping[str, int]
    ) -> None:
        self._arrays = arrays
        self._models, self._senones, self._tied = tuple(models), tuple(senones), dict(tied)
        self._indices = {name: index for index, name in enumerate(self._models)} | self._tied
        phones = dict.fromkeys(map(base_phone, self._indices))
        self._phones = tuple(phones)
        self._phone_ids = {phone: position + 1 for position, phone in enumerate(phones)}

    @classmethod
    def from_models(
        cls,
        models: Mapping[str, tuple[Integers, Matrix]],
        *,
        senones: Sequence[str] | None = None,
        tied: Mapping[str, str] | None = None,
    ) -> "HmmSet":
        """Builds a set from `{name: (senone ids, matrix)}`.

        A model of n states has (n + 2) x (n + 2) transition probabilities, over entry, states and exit.
        Models that are given the same matrix object have a tied matrix. `senones` names the columns, by
        default with their numbers, and `tied` maps logical names to the names in `models`.
        """
        if not models:
            raise ValueError("models: expected at least one model, got none")
        arrays = _pack(models)
        largest = int(arrays.senones.max())
        count = MOST_SENONES if senones is None else len(senones)
        if largest >= count:
            raise ValueError(f"models: expected senones below {count}, got {largest}")
        if senones is not None and len(set(senones)) != count:
            raise ValueError("senones: expected names that all differ")
        indices = {name: index for index, name in enumerate(models)}
        for logical, physical in (tied or {}).items():
            if physical not in indices:
                raise ValueError(f"tied[{logical!r}]: expected one of the models, got {physical!r}")
        return cls(
            arrays,
            map(str, models),
            map(str, range(largest + 1) if senones is None else senones),
            {str(logical): indices[physical] for logical, physical in (tied or {}).items()},
        )

    @property
    def senones(self) -> tuple[str, ...]:
        """The senones' names, by column."""
        return self._senones

    @property
    def num_pdfs(self) -> int:
        return len(self._senones)

    @property
    def models(self) -> tuple[str, ...]:
        """The physical models' names."""
        return self._models

    @property
    def phones(self) -> tuple[str, ...]:
        """The base phones of all names, physical and logical. A phone's id is its position + 1."""
        return self._phones

    def __contains__(self, name: object) -> bool:
        return name in self._indices

    def _index(self, name: str) -> int:
        """The physical model that a name of either kind stands for."""
        return self._indices[name]

    def phone_id(self, name: str) -> int:
        """The id of the base phone of a model, logical or physical. A base phone's own name serves too."""
        phone = base_phone(name) if name in self._indices else name
        if phone not in self._phone_ids:
            raise KeyError(f"the HMM set has no model or phone {name!r}")
        return self._phone_ids[phone]

    def pdfs(self, name: str) -> list[int]:
        """The senone of each state of a model."""
        index, ends = self._index(name), self._arrays.state_ends
        return self._arrays.senones[int(ends[index - 1]) if index else 0 : int(ends[index])].tolist()

    def transitions(self, name: str) -> Tensor:
        """A model's log transition probabilities, `[n + 2, n + 2]` over entry, states and exit."""
        size, start = len(self.pdfs(name)) + 2, int(self._arrays.matrix_starts[self._index(name)])
        return self._arrays.transitions[start : start + size * size].view(size, size).clone()

    def pdf_classes(
        self,
        level: Literal["phone", "senone"] = "phone",
        *,
        silence_models: Iterable[str] = ("sil", "sp"),
        ignore: Iterable[str | int] = (),
    ) -> Tensor:
        """The losses' `pdf_classes`: for each senone, what it counts as. int64, `[num_pdfs]`.

        At the `"phone"` level, which is CNTK's, a senone's class is the transition matrix of the first model
        that uses it, and those of `silence_models` that exist make one class. At the `"senone"` level each
        senone is its own. The senones in `ignore`, given by name or column, get -1 and never count.
        """
        if level not in ("phone", "senone"):
            raise ValueError(f"level: expected 'phone' or 'senone', got {level!r}")
        classes = np.arange(self.num_pdfs)
        if level == "phone":
            ends, senones, starts = (array.numpy() for array in self._arrays[:3])
            names = [silence_models] if isinstance(silence_models, str) else silence_models
            silent = starts[[self._index(name) for name in names if name in self]]
            matrices = np.where(np.isin(starts, silent), -1, starts)
            used, first = np.unique(senones, return_index=True)
            # Senones that no model uses stay alone, above every matrix.
            classes = classes + len(self._arrays.transitions)
            classes[used] = np.repeat(matrices, np.diff(ends, prepend=0))[first]
            classes = np.unique(classes, return_inverse=True)[1]
        columns = {name: column for column, name in enumerate(self._senones)}
        for senone in [ignore] if isinstance(ignore, str) else ignore:
            column = columns.get(senone, -1) if isinstance(senone, str) else int(senone)
            if not 0 <= column < self.num_pdfs:
                raise ValueError(
                    f"ignore: expected senones' names, or columns below {self.num_pdfs}, got {senone!r}"
                )
            classes[column] = -1
        return torch.from_numpy(classes.astype(np.int64))

    def __getstate__(self) -> dict[str, Any]:
        names = {"model_names": self._models, "senone_names": self._senones, "tied": self._tied}
        return {"version": _FORMAT_VERSION, **names, **self._arrays._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state, "HmmSet", _FORMAT_VERSION)
        arrays = HmmArrays._make(state[name].cpu() for name in HmmArrays._fields)
        HmmSet.__init__(self, arrays, state["model_names"], state["senone_names"], state["tied"])

    def __repr__(self) -> str:
        return f"HmmSet(models={len(self._models)}, phones={len(self._phones)}, pdfs={self.num_pdfs})"


# Stored files name the class, so it goes by its public name, which never moves.
HmmSet.__module__ = "torchext"
torch.serialization.add_safe_globals([HmmSet])
