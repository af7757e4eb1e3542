"""From a batch of paths to words and times, with no loop over frames or tokens.

A path is read from its arcs' codes. An arc that takes a frame has the code ROLES * token + role.
"""

from functools import partial
from itertools import accumulate, pairwise, repeat
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchext.decode._ctc_graph import FIRST_TOKEN, ROLES
from torchext.io._lines import encode
from torchext.nn._ctc_decoder.alphabet import in_case
from torchext.structures.transcript import TimedWord, Transcript

Array = npt.NDArray[Any]


class Words(NamedTuple):
    """The words of N paths, joined."""

    texts: list[str]
    starts: Array
    ends: Array
    confidences: Array | None
    #: Whether each was spelt freely.
    free: Array
    #: `[N]`
    counts: Array

    def transcripts(self, scores: Tensor) -> list[Transcript]:
        confidences = repeat(None) if self.confidences is None else self.confidences.tolist()
        fields = zip(self.texts, self.starts.tolist(), self.ends.tolist(), confidences, strict=False)
        words = list(map(partial(tuple.__new__, TimedWord), fields))
        bounds = pairwise(accumulate(self.counts.tolist(), initial=0))
        return [
            Transcript(" ".join(self.texts[begin:end]), words[begin:end], score)
            for (begin, end), score in zip(bounds, scores.flatten().tolist(), strict=True)
        ]


def compacted(labels: Tensor) -> Tensor:
    """Moves each row's labels that are not 0 to its front, in no more columns than that takes."""
    places = (labels != 0).cumsum(-1)
    width = int(places.max()) if places.numel() else 0
    packed = labels.new_zeros(*labels.shape[:-1], width + 1)
    return packed.scatter_(-1, places * (labels != 0), labels)[..., 1:]


def _places(rows: Array) -> Array:
    """Each entry's position in its run of equal rows."""
    places: Array = np.arange(len(rows)) - np.searchsorted(rows, rows)
    return places


def _picked(table: Tensor, rows: Array) -> Array:
    """The first entries of the table's rows, one for each time that a row is named, and 0 past their end."""
    padded = np.pad(table.cpu().numpy(), ((0, 0), (0, 1)))
    picked: Array = padded[rows, _places(rows).clip(max=table.shape[1])]
    return picked


class Reader:
    """Spells paths. `texts` has what each token adds to an unknown word, and `case` is as for `in_case`."""

    def __init__(
        self,
        symbols: list[str],
        unknown: int,
        texts: list[str],
        case: str,
        blank: int,
        delimiter: int,
        has_bytes: bool,
    ) -> None:
        self._symbols = np.array(symbols, dtype=object)
        self._unknown, self._case = unknown, case
        # By code. A line feed, which no such token holds, precedes each word.
        self._texts = np.array([x for text in texts for x in ("", text, "\n" + text)], dtype=object)
        self._blank, self._delimiter = blank, delimiter
        self._has_bytes = has_bytes

    def read(self, codes: Tensor, words: Tensor, posteriors: Tensor | None = None) -> Words:
        """`codes` `[N, L]` are negative where no frame is taken, and `words` `[N, W]` are padded with 0.

        `posteriors` are those of `words`.
        """
        tokens, takes_frame = codes // ROLES, codes >= 0
        is_spoken = takes_frame & (tokens != self._blank) & (tokens != self._delimiter)
        # Only the few frames of the words' own tokens go to the host.
        row, column = is_spoken.nonzero(as_tuple=True)
        picked = [row, codes[row, column].long(), takes_frame.cumsum(1)[row, column]]
        rows, found, frames = torch.stack(picked).cpu().numpy()
        firsts = np.flatnonzero(found % ROLES == FIRST_TOKEN)
        sizes = np.diff(firsts, append=len(found))
        owners = rows[firsts]

        # A path that stops inside a word may not have named it yet.
        ids = _picked(words, owners)
        free = (ids == self._unknown) | (ids == 0)
        texts = self._symbols[ids]
        joined = "".join(self._texts[found[free.repeat(sizes)]].tolist())
        # Tokens for bytes join up into letters.
        joined = encode(joined).decode("utf-8", "replace" if self._has_bytes else "surrogateescape")
        texts[free] = np.array(in_case(joined, self._case).split("\n")[1:], dtype=object)
        kept = texts != ""

        confidences = None if posteriors is None else _picked(posteriors, owners)[kept].clip(0, 1)
        starts, ends = frames[firsts] - 1, frames[firsts + sizes - 1]
        counts = np.bincount(owners[kept], minlength=len(codes))
        return Words(texts[kept].tolist(), starts[kept], ends[kept], confidences, free[kept], counts)
