"""How a CTC model's tokens spell words: the delimiter, letter case, word pieces and unknown words."""

import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from torchext._ops.arguments import integer
from torchext.decode._ctc_graph import FreeWord, Word
from torchext.io._lines import decode, encode
from torchext.structures.language_model import END, START, UNKNOWN

Tokens = Iterable[str] | Mapping[str, int]
Spell = Callable[[str], Iterable[int] | None]

_DELIMITERS = ("|", " ")
_MARK = "▁"
_SPECIAL = re.compile(r"<.+>|\[.+\]")
_BLANK = re.compile(r"[<\[](ctc_)?(blank|blk)[>\]]", re.IGNORECASE)
_UNKNOWN = re.compile(r"[<\[]unk[>\]]", re.IGNORECASE)
_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")
# What a tokenizer's encode puts around a text.
_BRACKETS = ("<s>", "</s>", "<bos>", "<eos>", "[CLS]", "[SEP]")
# A byte-level tokenizer's sign for a space.
_BYTE_MARK = "Ġ"
_WANTS_SPELL = "Expected a function from a word to its token ids, such as the tokenizer's encode"


def in_case(text: str, case: str) -> str:
    """`case` is "upper", "lower", or "" to change nothing."""
    return text.upper() if case == "upper" else text.lower() if case == "lower" else text


def usual_case(texts: Iterable[str]) -> str:
    votes = [text.isupper() for text in texts if text.upper() != text.lower()]
    return "" if not votes else "upper" if 2 * sum(votes) > len(votes) else "lower"


def listed(tokens: Tokens) -> list[str]:
    if isinstance(tokens, Mapping):
        if set(tokens.values()) != set(range(len(tokens))):
            raise ValueError(f"tokens: expected a mapping to each id from 0 to {len(tokens) - 1}")
        tokens = sorted(tokens, key=tokens.__getitem__)
    if isinstance(tokens, set | frozenset) or not isinstance(tokens, Iterable):
        raise TypeError(f"tokens: expected the model's symbols in order, got {type(tokens).__name__}")
    symbols = list(tokens)
    for token in symbols:
        if not isinstance(token, str):
            raise TypeError(f"tokens: expected a list of str, got one that holds {type(token).__name__}")
    return list(map(str, symbols))


def _require_blank(tokens: list[str], blank: int) -> None:
    """A wrong blank would give nonsense, so it is refused where the tokens' names show it."""
    if _BLANK.fullmatch(tokens[blank]):
        return
    # Hugging Face's blank is its padding, but fairseq's is <s>, beside a padding that is not.
    name = tokens[blank]
    is_text = name not in ("", "-", "_") and (not _SPECIAL.fullmatch(name) or _UNKNOWN.fullmatch(name))
    for index, token in enumerate(tokens):
        if _BLANK.fullmatch(token) or (is_text and token.lower() in ("<pad>", "[pad]", "")):
            raise ValueError(f"blank: expected {index}, the id of {token!r}, got that of {tokens[blank]!r}")


class Alphabet:
    """A model's tokens, as letters with a delimiter or as word pieces."""

    def __init__(self, tokens: Tokens, blank: int, spell: Spell | None) -> None:
        self.tokens = listed(tokens)
        size = len(self.tokens)
        if not -size <= (blank := integer(blank, "blank")) < size:
            raise ValueError(
                f"blank: expected the id of one of the {size} tokens, which include it, got {blank}"
            )
        if spell is not None and not callable(spell):
            raise TypeError(
                f"spell: expected a function from a word to token ids, got {type(spell).__name__}"
            )
        self.blank, self.spell = blank % size, spell
        _require_blank(self.tokens, self.blank)
        others = {index: token for index, token in enumerate(self.tokens) if index != self.blank}
        self._marked = any(token.startswith(_MARK) for token in others.values())
        self._by_letters = spell is None and not self._marked
        delimiters = [index for mark in _DELIMITERS for index, token in others.items() if token == mark]
        #: The token that ends every word, or -1.
        self.delimiter = delimiters[0] if delimiters and not self._marked else -1
        if self._by_letters and not delimiters:
            raise ValueError(
                f"tokens: expected a delimiter, '|' or ' ', to end each word, but there is none among "
                f"{self.tokens[:8]} and the rest, apart from the blank, {self.tokens[self.blank]!r}. "
                "Rename one such as <space> to '|', or for other spellings pass spell"
            )

        self._special = {index for index, token in others.items() if _SPECIAL.fullmatch(token)}
        plain = {
            index: token.removeprefix(_MARK)
            for index, token in others.items()
            if index not in self._special and index != self.delimiter and token.split() == [token]
        }
        spaced = {index for index, text in plain.items() if text.startswith(_BYTE_MARK)}
        # To other tokenizers it is a letter of Maltese.
        self._spaced = spaced if 4 * len(spaced) > len(plain) and not self._marked else set()
        longer = [text for text in plain.values() if len(text) > 1]
        if self._by_letters and 2 * len(longer) > len(plain):
            raise ValueError(
                f"spell: most tokens have several letters, such as {longer[0]!r}. {_WANTS_SPELL}"
            )
        #: What each token that an unknown word may hold adds to its text.
        self.texts = (
            plain if self._marked else {i: x for i, x in plain.items() if len(x) == 1 and spell is None}
        )
        letters = set("".join((self.texts or plain).values()))
        has_both = any(letter != letter.lower() and letter.lower() in letters for letter in letters)
        #: As `in_case` takes it.
        self.case = "" if has_both else usual_case(letters)
        ids = {text: index for index, text in reversed(self.texts.items())}
        self._ids = {text.swapcase(): index for text, index in ids.items()} | ids
        if self._marked:
            # SentencePiece spells rare letters by their bytes, which stand here as lone surrogates.
            codes = {index: int(token[1:-1], 16) for index, token in others.items() if _BYTE.fullmatch(token)}
            self.texts |= {index: decode(bytes([code])) for index, code in codes.items() if code > ord(" ")}

    def spelling(self, word: str) -> tuple[int, ...]:
        """Empty if it has none."""
        if word in (START, END, *UNKNOWN):
            return ()
        forms = dict.fromkeys([word, in_case(word, self.case)])
        if self._by_letters:
            spelt = next((form for form in reversed(forms) if self._ids.keys() >= set(form)), None)
            return (*map(self._ids.__getitem__, spelt), self.delimiter) if spelt else ()
        # In the wrong case, a tokenizer may give bytes or drop letters, and the model would say neither.
        fallback: tuple[int, ...] = ()
        for pieces in filter(None, map(self._pieces, forms)):
            if encode("".join(self.texts.get(x, "") for x in pieces)) == encode(in_case(word, self.case)):
                return pieces
            fallback = fallback or pieces
        return fallback

    def _pieces(self, word: str) -> tuple[int, ...]:
        if self.spell is None:
            raise ValueError(
                f"spell: the tokens are word pieces, as some begin with {_MARK}, and have no delimiter. "
                + _WANTS_SPELL
            )
        try:
            given: Any = self.spell(word)
        except KeyError:
            return ()
        try:
            ids = () if given is None else tuple(map(operator.index, given))
        except TypeError:
            raise TypeError(f"spell: expected a list of token ids for {word!r}, got {given!r:.80}") from None
        if ids and not 0 <= min(ids) <= max(ids) < len(self.tokens):
            raise ValueError(
                f"spell: expected ids of the {len(self.tokens)} tokens for {word!r}, got {list(ids)}"
            )
        ids = tuple(index for index in ids if self.tokens[index] not in _BRACKETS)
        # A tokenizer gives its <unk> for letters that it lacks.
        special = (self.tokens[index] for index in self._special.intersection(ids))
        if self.blank in ids or any(token != word and not _BYTE.fullmatch(token) for token in special):
            return ()
        return ids

    def _separates(self, word: Word) -> bool:
        """Whether `spell` puts the delimiter between two words, and not after each."""
        own = word.spellings[0]
        try:
            return self.delimiter >= 0 and any(
                self._pieces(f"{form} {form}") == (*own, self.delimiter, *own)
                for form in (word.text, in_case(word.text, self.case))
            )
        except (LookupError, ValueError):
            return False  # It takes single words only.

    def finished(self, words: list[Word]) -> list[Word]:
        """A tokenizer leaves what separates words out of a single one. This adds it, or asks for it."""
        spellings = [word.spellings[0] for word in words]
        if self._spaced and spellings and self._spaced.isdisjoint(x[0] for x in spellings):
            raise ValueError(
                f"spell: these tokens begin a word with {_BYTE_MARK}, but no spelling does. "
                "Put a space before the word, as in tokenizer.encode(' ' + word)"
            )
        if not words or self._by_letters or not self._separates(words[0]):
            return words
        return [word._replace(spellings=[(*word.spellings[0], self.delimiter)]) for word in words]

    def ends_all(self, words: Sequence[Word]) -> bool:
        """Whether the delimiter ends each spelling and is nowhere else, which `spell` need not keep to."""
        spellings = (word.spellings[0] for word in words)
        return all(len(x) > 1 and x[-1] == self.delimiter and self.delimiter not in x[:-1] for x in spellings)

    def _automaton(self, avoided: Iterable[Word]) -> tuple[npt.NDArray[np.int32], list[bool]]:
        """State 1 is inside any text. Others follow the prefixes of `avoided` words, and of the empty one."""
        texts = self.texts | {self.delimiter: ""}
        spellings = (word.spellings[0] for word in avoided)
        refused = {"", *("".join(map(texts.__getitem__, x)) for x in spellings if texts.keys() >= set(x))}
        prefixes = sorted({text[:size] for text in refused for size in range(len(text) + 1)})
        states = {prefix: state for state, prefix in enumerate(prefixes, 2)}
        tokens_of = defaultdict(list)
        for index, text in self.texts.items():
            tokens_of[text].append(index)
        targets = np.ones((2 + len(prefixes), len(self.tokens)), np.int32)
        for prefix, state in states.items():
            for size in range(len(prefix) + 1):
                targets[states[prefix[:size]], tokens_of.get(prefix[size:], [])] = state
        targets[0] = targets[states[""]]
        return targets, [False, True, *(prefix not in refused for prefix in prefixes)]

    def free_word(self, word_score: float, letter_score: float, avoided: Iterable[Word]) -> FreeWord | None:
        """The word that may have any text but those of `avoided`, if these tokens can spell one."""
        if not self.texts:
            return None
        first, later = [-math.inf] * len(self.tokens), [-math.inf] * len(self.tokens)
        for index, text in self.texts.items():
            begins = self.tokens[index].startswith(_MARK)
            if begins or self._by_letters:
                first[index] = word_score + letter_score * len(text)
            if not begins:
                later[index] = letter_score * len(text)
        return FreeWord(first, later, *self._automaton(avoided))
