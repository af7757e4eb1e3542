"""Sentences of words, as numbers."""

import numbers
import re
import unicodedata
from collections.abc import Iterable, Mapping, Set
from typing import Any

_SEVERAL_WORDS = re.compile(r"\S\s+\S", re.ASCII)


def spelling(word: str | bytes) -> str:
    return word if isinstance(word, str) else word.decode("utf-8", "surrogateescape")


def in_order(items: Any) -> list[Any] | None:
    """The members of a list, an array or an iterator. None where iterating would give something else."""
    if hasattr(items, "tolist"):
        items = items.tolist()
    if isinstance(items, list):
        return items
    # A table with named columns iterates over their names, as a mapping does over its keys.
    if isinstance(items, str | bytes | Mapping | Set) or hasattr(items, "columns"):
        return None
    return list(items) if isinstance(items, Iterable) else None


class Vocabulary(dict[Any, int]):
    """A number for each word or token id. Spellings that Unicode holds equivalent share one."""

    def __init__(self) -> None:
        super().__init__()
        #: For each number, whether it is a word's.
        self.is_word: list[bool] = []

    def __missing__(self, token: Any) -> int:
        if hasattr(token, "tolist"):
            # A tensor of no dimensions is hashed by its address.
            return self[token.tolist()]
        usual: str | int
        if isinstance(token, str | bytes):
            usual = unicodedata.normalize("NFC", spelling(token))
            if _SEVERAL_WORDS.search(usual):
                raise ValueError(
                    f"expected single words, got {usual[:60]!r}: split the sentence, or unnest it"
                )
        elif isinstance(token, numbers.Integral):
            usual = int(token)
        else:
            raise TypeError
        if usual not in self:
            self[usual] = len(self.is_word)
            self.is_word.append(isinstance(usual, str))
        return self.setdefault(token, self[usual])

    def numbered(self, sentences: Iterable[Any], name: str) -> list[list[int]]:
        found = []
        for item, sentence in enumerate(sentences):
            words = in_order(sentence)
            if words is None:
                raise TypeError(f"{name}: expected words for item {item}, got {type(sentence).__name__}")
            try:
                found.append(list(map(self.__getitem__, words)))
            except ValueError as error:
                raise ValueError(f"{name}, item {item}: {error}") from None
            except TypeError:
                kinds = ", ".join(sorted({type(word).__name__ for word in words}))
                raise TypeError(
                    f"{name}, item {item}: expected words that are str or single integers, got {kinds}"
                ) from None
        return found
