"""Lists of sequences. They are kept end to end, and padded only in groups of like length."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchext.align._words import Vocabulary, in_order

Places = NDArray[np.int64]

_SYMBOLS_CHECKED_AT_ONCE = 1 << 18
# Below this, a second call would cost more than the padding.
_FREE_PADDING = 1 << 18
_SHORTEST_GROUP = 16


def kind_of(items: Any) -> str | None:
    """What a list's first symbol shows it to hold: "str", "bytes", "words" or "integers"."""
    for item in items:
        if isinstance(item, str | bytes | bytearray):
            return "str" if isinstance(item, str) else "bytes"
        if (isinstance(item, Sequence) or (isinstance(item, np.ndarray) and item.ndim)) and len(item):
            return "words" if isinstance(item[0], str | bytes) else "integers"
    return None


def _joined(items: Any, kind: str | None, name: str) -> NDArray[Any]:
    """The symbols of all items, end to end."""
    try:
        if kind == "str":
            text = "".join(items)
            if text.isascii():
                return np.frombuffer(text.encode(), np.uint8)
            return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.int32)
        if kind == "bytes":
            # join would take the raw memory of an array.
            if not all(issubclass(found, (bytes, bytearray)) for found in set(map(type, items))):
                raise TypeError
            return np.frombuffer(b"".join(items), np.uint8)
        rows: Any = map(in_order, items)
        tokens = np.array(list(chain.from_iterable(rows)))
    except (TypeError, ValueError):
        found = ", ".join(sorted({type(item).__name__ for item in items}))
        raise TypeError(f"{name}: expected only str, only bytes or only lists of int, got {found}") from None
    if tokens.size and (tokens.dtype.kind not in "iu" or tokens.dtype == np.uint64 or tokens.ndim != 1):
        raise TypeError(f"{name}: expected tokens that are integers and fit int64, got {tokens.dtype}")
    return tokens.astype(np.int64, copy=False)


class Listed:
    """One side's sequences. Words get their numbers from `vocabulary`."""

    def __init__(self, items: Any, name: str, vocabulary: Vocabulary) -> None:
        if isinstance(items, str | bytes | bytearray) or not isinstance(items, Sequence):
            raise TypeError(
                f"{name}: expected a [B, L] tensor or a list of sequences, got {type(items).__name__}"
            )
        self.name, self.kind = name, kind_of(items)
        if self.kind == "words":
            items = vocabulary.numbered(items, name)
        symbols = _joined(items, self.kind, name)
        if self.kind is None and symbols.size:
            self.kind = "integers"
        self.lengths = np.fromiter(map(len, items), np.int64, len(items))
        self._ends = self.lengths.cumsum()
        self._size = len(symbols)
        self._longest = int(self.lengths.max(initial=0))
        self._symbols = np.concatenate([symbols, np.zeros(self._longest, symbols.dtype)])

    def __len__(self) -> int:
        return len(self.lengths)

    def require_known(self, known: NDArray[np.bool_], characters: bool) -> None:
        """`known` says for each symbol from 0 up whether the matrix has it."""
        known = np.append(known, False)
        for start in range(0, self._size, _SYMBOLS_CHECKED_AT_ONCE):
            symbols = self._symbols[start : min(start + _SYMBOLS_CHECKED_AT_ONCE, self._size)]
            found = known.take(symbols, mode="clip") & (symbols >= 0)
            if not found.all():
                place = start + int(found.argmin())
                item, code = int(self._ends.searchsorted(place, "right")), int(self._symbols[place])
                shown = f"{chr(code)!r} ({code})" if characters and 0 <= code < 0x110000 else code
                raise ValueError(
                    f"{self.name}: the matrix has no symbol {shown}, found in item {item} "
                    f"at position {place - self._ends[item] + self.lengths[item]}"
                )

    def classes(self) -> Places | None:
        """A number below 64 for each item, equal for like lengths. None if all can be padded together."""
        if len(self) * self._longest <= 2 * self._size + _FREE_PADDING:
            return None
        classes: Places = np.frexp(self.lengths // _SHORTEST_GROUP)[1].astype(np.int64)
        return classes

    def padded(self, places: Places | None) -> tuple[NDArray[Any], Places]:
        """`[B, L]` and the lengths of these items, or of all. The padding is whatever follows an item."""
        lengths, ends, width = self.lengths, self._ends, self._longest
        if places is not None:
            lengths, ends = lengths[places], ends[places]
            width = int(lengths.max())
        # A view with a row for each start. sliding_window_view would double the cost of a small call.
        symbols = self._symbols
        windows: NDArray[Any] = np.ndarray(
            (self._size + 1, width), symbols.dtype, symbols, 0, (symbols.itemsize,) * 2
        )
        return windows[ends - lengths], lengths


def groups(classes: Places | None) -> list[Places | None]:
    """The places of each class."""
    return [None] if classes is None else [np.flatnonzero(classes == each) for each in np.unique(classes)]
