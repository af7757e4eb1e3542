"""A decoder's graph: its words, the codes of its arcs, and its hot words' bonuses."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchext._ops.arguments import number
from torchext.decode._ctc_graph import ROLES, Word, build_graph
from torchext.nn._ctc_decoder.alphabet import Alphabet, in_case, usual_case
from torchext.structures.decoding_graph import DecodingGraph, DecodingTables
from torchext.structures.language_model import END, LanguageModel, NGrams

# Sums of these stay far from the search's limit of 2^35.
_LARGEST_SCORE = 1e6


class Parts(NamedTuple):
    """What a decoder keeps beside its graph, and stores. Tensors are on the CPU."""

    tokens: list[str]
    blank: int
    #: A token, or -1.
    delimiter: int
    #: The id of the word that is spelt freely, or -1, and each token's letters in it.
    unknown: int
    texts: list[str]
    #: The case of text, as `in_case` takes it.
    case: str
    #: Whether the tokens have only one.
    caseless: bool
    #: Whether a word's confidence comes from its frames, as there is no language model to name it.
    by_frames: bool
    #: The arcs of hot words, and what each is paid.
    bonus_arcs: Tensor
    bonuses: Tensor
    #: For each word, 0, or its own id if another word has its spelling.
    twins: Tensor


def _twins(words: list[Word], size: int, wanted: bool) -> Tensor:
    uses = Counter(word.spellings[0] for word in words if wanted)
    ids = [index for index, word in enumerate(words, 1) if uses[word.spellings[0]] > 1]
    twins = np.zeros(size, np.int32)
    twins[ids] = ids
    return torch.from_numpy(twins)


def checked_score(value: float, name: str, least: float = -_LARGEST_SCORE) -> float:
    if not least <= (value := number(value, name)) <= _LARGEST_SCORE:
        raise ValueError(f"{name}: expected {least:g} to {_LARGEST_SCORE:g}, got {value}")
    return float(value)


def _no_model() -> LanguageModel:
    """It has no words, and ends a sentence at no cost."""
    offsets = torch.tensor([1, 2, 2], dtype=torch.int32, device="cpu")
    zeros = offsets.new_zeros(2, dtype=torch.float32)
    return LanguageModel(1, [END], NGrams(offsets, zeros.int(), zeros, zeros))


def _known_words(alphabet: Alphabet, lm: LanguageModel) -> tuple[list[Word], str]:
    """Those that can be spelt, and the case for other words among them."""
    words = [Word(text, [spelling]) for text in lm.words if (spelling := alphabet.spelling(text))]
    if not words:
        advice = "" if alphabet.spell is None else ". A spelling must hold no blank and no special tokens"
        raise ValueError(
            f"lm: none of the language model's words can be spelt. It has {lm.words[:8]}, "
            f"and the tokens begin {alphabet.tokens[:12]}{advice}"
        )
    return words, alphabet.case and usual_case(word.text for word in words)


def _bonuses(alphabet: Alphabet, hot_words: Mapping[str, float]) -> dict[str, tuple[str, float]]:
    """Each hot word and its bonus, by its text in the tokens' case."""
    if not isinstance(hot_words, Mapping) or not all(isinstance(word, str) for word in hot_words):
        raise TypeError(f"hot_words: expected a mapping from a word to its bonus, got {hot_words!r:.80}")
    hot: dict[str, tuple[str, float]] = {}
    for text, given in hot_words.items():
        bonus = checked_score(given, f"hot_words[{text!r}]")
        other, its_bonus = hot.setdefault(in_case(text, alphabet.case), (text, bonus))
        if its_bonus != bonus:
            raise ValueError(
                f"hot_words: {other!r} and {text!r} are one word to these tokens, with two bonuses"
            )
    return hot


def _with_hot_words(
    alphabet: Alphabet, words: list[Word], case: str, hot: dict[str, tuple[str, float]]
) -> list[Word]:
    """Gives known words their bonus, in any case that the tokens cannot tell apart, and adds the others."""
    keys = [in_case(word.text, alphabet.case) for word in words]
    words = [x._replace(bonus=hot[key][1]) if key in hot else x for x, key in zip(words, keys, strict=True)]
    known = set(keys)
    for text, bonus in (entry for key, entry in hot.items() if key not in known):
        if text.split() != [text] or not (spelling := alphabet.spelling(text)):
            raise ValueError(f"hot_words: expected single words that the tokens can spell, got {text!r}")
        words.append(Word(in_case(text, case), [spelling], bonus=bonus))
    return words


def build(
    alphabet: Alphabet,
    lm: LanguageModel | None,
    hot_words: Mapping[str, float],
    open_vocabulary: bool,
    per_word: float,
    per_letter: float,
) -> tuple[DecodingGraph, Parts]:
    """The search hands on an arc's phone, so that column of the graph holds the codes."""
    words: list[Word] = []
    if lm is None:
        case, per_word, per_letter = alphabet.case, 0.0, 0.0
    else:
        words, case = _known_words(alphabet, lm)
    known = len(words)
    words = alphabet.finished(_with_hot_words(alphabet, words, case, _bonuses(alphabet, hot_words)))
    # Spelt freely, a word would escape its bonus. So it gets a copy of that route, and a penalty closes it.
    avoided = (word for word in words if word.bonus < 0)
    free = alphabet.free_word(per_word, per_letter, avoided) if open_vocabulary else None
    for index, word in enumerate(words):
        if index >= known or (word.bonus and free):
            words[index] = word._replace(own_score=per_word + per_letter * len(word.text))
    if not words and free is None:
        raise ValueError(
            "lm: without one, words are spelt freely, which takes open_vocabulary=True, "
            "and letters without spell or word pieces that begin with ▁"
        )

    delimiter = alphabet.delimiter if alphabet.ends_all(words) else -1
    by_frames = lm is None and free is not None
    # Words that letters spell alike differ only in case, so an n-best list wants only the best of them.
    has_twins = alphabet.spell is not None and not by_frames
    built = build_graph(lm or _no_model(), words, alphabet.blank, delimiter, free, has_twins)
    codes = built.roles.add_(built.arcs.pdfs, alpha=ROLES).clamp_(min=-1)
    parts = Parts(
        tokens=alphabet.tokens,
        blank=alphabet.blank,
        delimiter=delimiter,
        unknown=len(words) + 1 if free else -1,
        texts=[alphabet.texts.get(index, "") if free else "" for index in range(len(alphabet.tokens))],
        case=case,
        caseless=bool(alphabet.case),
        by_frames=by_frames,
        bonus_arcs=built.bonus_arcs,
        bonuses=built.bonuses,
        twins=_twins(words, len(built.symbols), has_twins),
    )
    return DecodingGraph(built.arcs._replace(phones=codes), built.symbols), parts


def with_bonuses(tables: DecodingTables, parts: Parts, weight: float) -> DecodingTables:
    """Tables whose scores hold the language model's weight, and the bonuses that it must not scale."""
    scores = tables.scores * weight
    scores[parts.bonus_arcs.to(scores.device)] += parts.bonuses.to(scores.device)
    finals = (tables.finals * weight).masked_fill_(tables.finals == -math.inf, -math.inf)
    # The first arc, a blank, scores 0, so the range holds 0 as it must.
    return tables._replace(scores=scores, finals=finals, score_range=torch.stack(scores.aminmax()).double())
