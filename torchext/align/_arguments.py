"""From what users pass to what the native operators take."""

import numbers
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchext._ops.arguments import ranked, same_device
from torchext.align._lists import Listed, Places, groups
from torchext.align._words import Vocabulary
from torchext.structures.substitution_matrix import SubstitutionMatrix, integer_matrix

Sequences = Tensor | Sequence[str] | Sequence[bytes] | Sequence[Sequence[int]] | Sequence[Sequence[str]]
Lengths = Tensor | Sequence[int] | None
Matrix = Tensor | SubstitutionMatrix | None
Device = torch.device | str | int | None

PLAIN_NAMES = ("a", "b", "a_lengths", "b_lengths")
SPEECH_NAMES = ("hypotheses", "references", "hypothesis_lengths", "reference_lengths")


class Inputs(NamedTuple):
    """The first arguments of the native operators."""

    a: Tensor
    b: Tensor
    a_lengths: Tensor | None
    b_lengths: Tensor | None
    matrix: Tensor | None
    letters: Tensor | None


def whole(value: Any, name: str) -> int:
    if type(value) is int and -(2**55) < value < 2**55:
        return value
    if not isinstance(value, int | torch.SymInt):
        if not isinstance(value, numbers.Real) or not float(value).is_integer():
            raise ValueError(f"{name}: expected a whole number, since results are exact, got {value!r}")
        value = int(value)  # type: ignore[call-overload]
    if abs(value) >= 2**55:
        raise ValueError(f"{name}: expected a magnitude below 2^55, got {value}")
    return value  # type: ignore[no-any-return]


def costs(
    match: Any, mismatch: Any, gap_open: Any, gap_extend: Any, matrix: Matrix = None
) -> tuple[int, int, int, int]:
    if gap_open is None and matrix is not None:
        raise ValueError(
            "gap_open: expected gap costs on the scale of `matrix`, got none. The usual ones for BLOSUM62 "
            "are gap_open=12, gap_extend=1, which BLAST calls open 11, extend 1"
        )
    opening = 1 if gap_open is None else whole(gap_open, "gap_open")
    extension = opening if gap_extend is None else whole(gap_extend, "gap_extend")
    return whole(match, "match"), whole(mismatch, "mismatch"), opening, extension


def substitutions(matrix: Matrix, beside: Tensor | None = None) -> tuple[Tensor | None, Tensor | None]:
    """The operators' `matrix` and `letters`. A bare tensor must be on the device of `beside`."""
    if matrix is None:
        return None, None
    if isinstance(matrix, SubstitutionMatrix):
        return matrix.scores, matrix.letters
    if not isinstance(matrix, Tensor):
        raise TypeError(
            f"matrix: expected a [C, C] tensor or a SubstitutionMatrix, got {type(matrix).__name__}"
        )
    if beside is not None:
        same_device(matrix, "matrix", beside, "a")
    return integer_matrix(matrix), None


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")


def _chosen_device(wanted: Device, sides: tuple[Any, Any]) -> torch.device:
    if wanted is not None:
        return torch.device(wanted)
    for side in sides:
        if isinstance(side, Tensor):
            return side.device
    # Lists hold values, which "meta" would lose.
    default = torch.get_default_device()
    return torch.device("cpu") if default.type == "meta" else default


class Padded(NamedTuple):
    """A side that came as a tensor."""

    symbols: Tensor
    lengths: Tensor | None


class Pairs:
    """Both sides, in any form that users may give them, as batches of tensors on one device."""

    def __init__(
        self,
        a: Sequences,
        b: Sequences,
        a_lengths: Lengths,
        b_lengths: Lengths,
        matrix: Matrix,
        device: Device,
        names: tuple[str, ...] = PLAIN_NAMES,
    ) -> None:
        self._names, self._device = names, _chosen_device(device, (a, b))
        self._matrix, self._letters = substitutions(
            matrix, a if isinstance(a, Tensor) and isinstance(b, Tensor) else None
        )
        vocabulary = Vocabulary()
        self._sides = [
            self._side(a, a_lengths, names[0], names[2], vocabulary),
            self._side(b, b_lengths, names[1], names[3], vocabulary),
        ]
        #: What each side holds, as `kind_of` says it.
        self.kinds = [side.kind if isinstance(side, Listed) else "a tensor" for side in self._sides]
        held = set(self.kinds) - {None}
        if held == {"str", "bytes"}:
            raise TypeError(f"{names[0]} and {names[1]}: expected both str or both bytes, got one of each")
        if "words" in held and (len(held) > 1 or matrix is not None or not all(vocabulary.is_word)):
            got = " and ".join(sorted(filter(None, held))) + " with a matrix" * (matrix is not None)
            raise TypeError(
                f"{names[0]} and {names[1]}: expected only lists of words on both sides, and no matrix, "
                f"got {'words and integers' if got == 'words' else got}"
            )
        if self._matrix is not None and self._matrix.dim() == 2:
            for side in self._sides:
                if isinstance(side, Listed):
                    letters = self._letters
                    known = np.ones(len(self._matrix), bool) if letters is None else letters.numpy() >= 0
                    side.require_known(known, letters is not None)
        if self._matrix is not None and self._letters is None:
            self._matrix = _send(self._matrix, self._device)

    def _side(
        self, items: Sequences, lengths: Lengths, name: str, lengths_name: str, vocabulary: Vocabulary
    ) -> Listed | Padded:
        if not isinstance(items, Tensor):
            if lengths is not None:
                raise ValueError(f"{lengths_name}: expected None, since {name} is a list, got lengths")
            return Listed(items, name, vocabulary)
        device = self._device
        if items.device.type != device.type or device.index not in (None, items.device.index):
            raise ValueError(f"{name}: expected device {device}, got {items.device}")
        ranked(items, name, 2, "[B, L]")
        self._device = items.device
        if lengths is not None and not isinstance(lengths, Tensor):
            counts = [whole(length, lengths_name) for length in lengths]
            lengths = _send(torch.tensor(counts, dtype=torch.int64, device="cpu"), items.device)
        return Padded(items, lengths)

    def _counts(self) -> list[int]:
        return [len(side) if isinstance(side, Listed) else side.symbols.shape[0] for side in self._sides]

    def _index(self, places: Places) -> Tensor:
        return _send(torch.from_numpy(places), self._device)

    def _items(self, side: Listed | Padded, places: Places | None) -> Padded:
        if isinstance(side, Listed):
            return Padded(*(_send(torch.from_numpy(array), self._device) for array in side.padded(places)))
        if places is None:
            return side
        index = self._index(places)
        return Padded(side.symbols[index], None if side.lengths is None else side.lengths[index])

    def _inputs(self, a: Padded, b: Padded) -> Inputs:
        return Inputs(a.symbols, b.symbols, a.lengths, b.lengths, self._matrix, self._letters)

    def batches(
        self, check: Callable[..., object], all_pairs: bool = False
    ) -> Iterator[tuple[Places | None, Places | None, Inputs]]:
        """The places of each batch's items in a and in b, or None for all, and its inputs.

        `check` is an operator. It sees a tensor whole before that is divided, so that errors name its items.
        """
        a_count, b_count = self._counts()
        crossed = all_pairs or a_count == 1 or b_count == 1
        if not crossed and a_count != b_count:
            raise ValueError(
                f"{self._names[1]}: expected {a_count} items, as in {self._names[0]}, or 1, got {b_count}"
            )
        a, b = self._sides
        first, second = (side.classes() if isinstance(side, Listed) else None for side in self._sides)
        chosen: Any = product(groups(first), groups(second))
        if not crossed and (first is not None or second is not None):
            classes: Any = (0 if first is None else 64 * first) + (0 if second is None else second)
            chosen = ((places, places) for places in groups(classes))
            nothing = Padded(torch.empty(1, 0, dtype=torch.uint8, device=self._device), None)
            if isinstance(a, Padded):
                check(*self._inputs(a, nothing))
            if isinstance(b, Padded):
                check(*self._inputs(nothing, b))
        for of_a, of_b in chosen:
            yield of_a, of_b, self._inputs(self._items(a, of_a), self._items(b, of_b))

    def gather(self, operator: Callable[..., Tensor], all_pairs: bool = False) -> Tensor:
        """`operator(*inputs)` of all batches. It gives `[..., B]`, or `[Ba, Bb]` for all pairs."""
        result, counts = None, self._counts()
        for of_a, of_b, inputs in self.batches(operator, all_pairs):
            part = operator(*inputs)
            if of_a is None and of_b is None:
                return part
            if result is None:
                shape = counts if all_pairs else [*part.shape[:-1], counts[counts[0] == 1]]
                result = part.new_empty(shape)
            if all_pairs:
                rows, columns = (
                    self._index(np.arange(count) if places is None else places)
                    for places, count in zip((of_a, of_b), counts, strict=True)
                )
                result[rows[:, None], columns] = part
            else:
                places: Any = of_b if of_a is None else of_a
                result[..., self._index(places)] = part
        assert result is not None
        return result


def plain(a: Any, b: Any, a_lengths: Any, b_lengths: Any, device: Device) -> bool:
    """Whether an operator can take these as they are. `Pairs` costs some microseconds."""
    return (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and (a_lengths is None or isinstance(a_lengths, Tensor))
        and (b_lengths is None or isinstance(b_lengths, Tensor))
        and device is None
    )
