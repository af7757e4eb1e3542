"""A CTC model's decoding graph, from a language model and its words' spellings."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from torchext._ops import host_operator
from torchext._ops.arguments import integer
from torchext._ops.library import constants
from torchext.structures._decoding_arcs import DecodingArcs
from torchext.structures.decoding_graph import DecodingGraph
from torchext.structures.language_model import END, START, UNKNOWN, LanguageModel

# See `Role` in csrc/decode/ctc_graph/host/ctc_graph.h. That of an arc which brings no new token is 0.
MOST_TOKENS, FIRST_TOKEN, ROLES = constants("most_ctc_tokens", "role_first_token", "roles")

_build = host_operator("_decode_ctc_graph")


class Word(NamedTuple):
    text: str
    #: Distinct, and none empty.
    spellings: Sequence[Sequence[int]]
    #: A score in the empty history, beside any that the language model gives it.
    own_score: float = -math.inf
    bonus: float = 0.0


class FreeWord(NamedTuple):
    """The word that is spelt freely: each token's score as its first and as a later one, or -inf."""

    first_scores: Sequence[float]
    later_scores: Sequence[float]
    #: `[S, V]`: the next state for each token, where state 0 comes before the first one.
    targets: npt.NDArray[np.int32]
    #: `[S]`: whether the word may end in that state.
    ends: Sequence[bool]


_NO_FREE_WORD = FreeWord([], [], np.zeros((1, 0), np.int32), [False])


class BuiltGraph(NamedTuple):
    #: Its words are the given ones, from 1 on, and then the free one.
    arcs: DecodingArcs
    symbols: list[str]
    #: `[A]`. The arcs are already in a DecodingGraph's order.
    roles: Tensor
    bonus_arcs: Tensor
    bonuses: Tensor


def build_graph(
    lm: LanguageModel,
    words: Sequence[Word],
    blank: int,
    delimiter: int = -1,
    free: FreeWord | None = None,
    names_twins_last: bool = False,
) -> BuiltGraph:
    """`Vocabulary`, in csrc/decode/ctc_graph/host/ctc_graph.h, explains the arguments."""

    def vector(values: Iterable[float], dtype: Any = np.int32) -> Tensor:
        return torch.from_numpy(np.fromiter(values, dtype))

    ids = {word.text: index for index, word in enumerate(words, 1)}
    spellings = [spelling for word in words for spelling in word.spellings]
    symbols = ["<eps>", *ids, *(UNKNOWN[:1] if free else ())]
    unspelt, given = [Word("", [])], free or _NO_FREE_WORD
    everything = [*unspelt, *words, *(unspelt if free else ())]
    *arcs, roles, bonus_arcs, bonuses = _build(
        model=list(lm._ngrams),
        graph_words=vector(ids.get(word, 0) for word in lm.words),
        start_word=lm._ids.get(START, -1),
        end_word=lm._ids[END],
        tokens=vector(chain.from_iterable(spellings)),
        spelling_ends=vector(map(len, spellings)).cumsum(0, dtype=torch.int32),
        spelling_words=vector(index for index, word in enumerate(everything) for _ in word.spellings),
        own_scores=vector((word.own_score for word in everything), np.float32),
        bonuses=vector((word.bonus for word in everything), np.float32),
        names_twins_last=names_twins_last,
        blank=blank,
        delimiter=delimiter,
        unknown_word=len(words) + 1 if free else 0,
        first_scores=vector(given.first_scores, np.float32),
        later_scores=vector(given.later_scores, np.float32),
        free_targets=torch.from_numpy(given.targets.ravel()),
        free_ends=vector(given.ends),
    )
    return BuiltGraph(DecodingArcs(*arcs), symbols, roles, bonus_arcs, bonuses)


def _checked(word: str, spellings: Any, blank: int) -> list[tuple[int, ...]]:
    try:
        distinct = list(dict.fromkeys(tuple(map(operator.index, spelling)) for spelling in spellings))
    except TypeError:
        raise TypeError(
            f"spellings: expected a list of lists of token ids for {word!r}, got {spellings!r:.80}"
        ) from None
    for spelling in distinct:
        if not spelling or blank in spelling or min(spelling) < 0 or max(spelling) >= MOST_TOKENS:
            raise ValueError(
                f"spellings: expected one or more tokens from 0 to 2^24 - 1 for {word!r}, and not the blank, "
                f"{blank}, got {list(spelling)!r:.80}"
            )
    return distinct


def ctc_graph(
    lm: LanguageModel, spellings: Mapping[str, Iterable[Iterable[int]]], *, blank: int = 0
) -> DecodingGraph:
    """The graph of the frames that CTC collapses into a sequence of spellings, on the CPU.

    A path scores its words' log probability, the sentence's end included. Backing off is a frameless arc that
    is always open, so a path may score above `lm.score`. `graph.symbols[i]` spells word i, and 0 is no word.

    Args:
        lm: a `LanguageModel`, from `torchext.io.read_arpa`.
        spellings: for each word, a list of its spellings, each a list of token ids with any delimiter. Words
            that only `lm` has, or only `spellings`, are left out.
        blank: the blank's id.
    """
    if not isinstance(lm, LanguageModel):
        raise TypeError(f"lm: expected a LanguageModel, from io.read_arpa, got {type(lm).__name__}")
    if not isinstance(spellings, Mapping):
        raise TypeError(f"spellings: expected a mapping from words, got {type(spellings).__name__}")
    blank = integer(blank, "blank")
    if not 0 <= blank < MOST_TOKENS:
        raise ValueError(f"blank: expected 0 to 2^24 - 1, got {blank}")
    shared = (word for word in lm.words if word in spellings and word not in (START, END))
    words = [Word(word, own) for word in shared if (own := _checked(word, spellings[word], blank))]
    if not words:
        raise ValueError(
            f"spellings: none of the language model's words can be spelt. It has {lm.words[:8]}, "
            f"and there are spellings for {list(spellings)[:5]}"
        )
    built = build_graph(lm, words, blank)
    return DecodingGraph(built.arcs, built.symbols)
