"""Substitution matrices over letters."""

import os
from collections.abc import Callable
from importlib import resources
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchext.structures._state import check_version

_VERSION = 1


def integer_matrix(matrix: Tensor) -> Tensor:
    """The matrix in a dtype that the kernels read."""
    if matrix.is_floating_point() or matrix.is_complex():
        raise ValueError(f"matrix: expected an integer dtype, got {matrix.dtype}")
    return matrix if matrix.dtype in (torch.int32, torch.int64) else matrix.long()


class SubstitutionMatrix:
    """Integer scores for pairs of letters, whatever their case: `matrix["W", "y"]`.

    `scores[i, j]` is for `alphabet[i]` in a and `alphabet[j]` in b. It stays on the CPU for any device.
    An alphabet with X and without the rare amino acids U and O scores those as X.
    """

    #: Set by `torchext.io`, which lies above this module.
    _read: ClassVar[Callable[[str | os.PathLike[str]], "SubstitutionMatrix"]]

    alphabet: str
    scores: Tensor
    #: For each character code, the letter's place in the alphabet, or -1.
    letters: Tensor

    def __init__(self, alphabet: str, scores: Any) -> None:
        self.alphabet = "".join(alphabet)
        self.scores = integer_matrix(torch.as_tensor(scores, device="cpu")).to(torch.int64, copy=True)
        size = len(self.alphabet)
        if size == 0 or self.scores.shape != (size, size):
            raise ValueError(
                f"scores: expected shape [{size}, {size}] for an alphabet of {size} letters, at least one, "
                f"got {list(self.scores.shape)}"
            )
        places: dict[int, int] = {}
        for place, letter in enumerate(self.alphabet):
            for form in (letter, letter.lower(), letter.upper()):
                if len(form) == 1 and places.setdefault(ord(form), place) != place:
                    raise ValueError(
                        f"alphabet: expected distinct letters, whatever their case, got {letter!r} twice"
                    )
        if ord("X") in places:
            places = dict.fromkeys(b"UuOo", places[ord("X")]) | places
        self.letters = torch.full((max(places) + 1,), -1, dtype=torch.int32, device="cpu")
        self.letters[list(places)] = self.letters.new_tensor(list(places.values()))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "SubstitutionMatrix":
        """Reads NCBI's text format: `#` comments, a line of letters, then a row for each letter."""
        return cls._read(path)

    @classmethod
    def named(cls, name: str) -> "SubstitutionMatrix":
        """A matrix that ships with torchext: "BLOSUM62"."""
        folder = resources.files("torchext") / "align" / "matrices"
        files = {file.name.removesuffix(".txt"): file for file in folder.iterdir()}
        if name.upper() not in files:
            raise ValueError(
                f"name: expected one of {', '.join(sorted(files))}, got {name!r}; "
                "SubstitutionMatrix.read loads others"
            )
        with resources.as_file(files[name.upper()]) as path:
            return cls._read(path)

    def __getitem__(self, pair: tuple[str, str]) -> int:
        places = []
        for letter in pair:
            places.append(int(self.letters[ord(letter)]) if ord(letter) < len(self.letters) else -1)
            if places[-1] < 0:
                raise KeyError(f"the matrix has no symbol {letter!r}")
        row, column = places
        return int(self.scores[row, column])

    def __repr__(self) -> str:
        return f"SubstitutionMatrix(alphabet={self.alphabet!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _VERSION, "alphabet": self.alphabet, "scores": self.scores}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state, "SubstitutionMatrix", _VERSION)
        SubstitutionMatrix.__init__(self, state["alphabet"], state["scores"])


SubstitutionMatrix.__module__ = "torchext.align"
torch.serialization.add_safe_globals([SubstitutionMatrix])
