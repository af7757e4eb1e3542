"""A backoff n-gram language model."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext.structures._state import check_version

_FORMAT_VERSION = 1

START, END = "<s>", "</s>"
UNKNOWN = ("<unk>", "<UNK>")


class NGrams(NamedTuple):
    """The tree of csrc/structures/language_model.h, on the CPU: two int32 tensors, and two float32 ones."""

    offsets: Tensor
    words: Tensor
    scores: Tensor
    backoffs: Tensor


class LanguageModel:
    """An n-gram model, from `torchext.io.read_arpa`, for `decode.ctc_graph` and `nn.CTCDecoder`."""

    def __init__(self, order: int, words: Sequence[str], ngrams: NGrams) -> None:
        #: The words in its longest n-grams.
        self.order = order
        #: Every unigram, in the file's order, `<s>` and `</s>` included.
        self.words = list(words)
        self._ngrams = ngrams

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {word: index for index, word in enumerate(self.words)}

    def _id(self, word: str) -> int:
        if not isinstance(word, str):
            raise TypeError(f"words: expected a list of str, got one that holds {type(word).__name__}")
        for name in (word, *UNKNOWN):
            if name in self._ids:
                return self._ids[name]
        raise ValueError(f"words: the language model has neither {word!r} nor <unk>")

    def score(self, words: Iterable[str]) -> float:
        """A sentence's natural log probability, after `<s>` and with its end.

        Args:
            words: its words, without `<s>` and `</s>`. One that the model lacks counts as `<unk>` or `<UNK>`,
                and failing those raises ValueError.
        """
        if isinstance(words, str):
            raise TypeError("words: expected a list of words, got a str. Split it first")
        offsets, last_words, scores, backoffs = (tensor.numpy().data for tensor in self._ngrams)
        # The nodes of the n-grams that end here, from the longest to the empty one.
        histories = [self._ids[START] + 1, 0] if START in self._ids else [0]
        total = 0.0
        for word in map(self._id, [*words, END]):
            found = []
            for history in histories:
                node = bisect_left(last_words, word, offsets[history], offsets[history + 1])
                if node < offsets[history + 1] and last_words[node] == word:
                    found.append(node)
                elif not found:
                    total += backoffs[history]
            total += scores[found[0]]
            histories = [*found, 0]
        return total

    def __getstate__(self) -> dict[str, Any]:
        state = {"version": _FORMAT_VERSION, "order": self.order, "spellings": self.words}
        return state | self._ngrams._asdict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state, "LanguageModel", _FORMAT_VERSION)
        self.order, self.words = state["order"], state["spellings"]
        self._ngrams = NGrams._make(state[name].cpu() for name in NGrams._fields)

    def __repr__(self) -> str:
        ngrams = len(self._ngrams.words) - 1
        return f"LanguageModel(order={self.order}, words={len(self.words)}, ngrams={ngrams})"


# Stored files name the class, so it goes by its public name, which never moves.
LanguageModel.__module__ = "torchext.decode"
torch.serialization.add_safe_globals([LanguageModel])
