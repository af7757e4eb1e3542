"""Words, their phones, and the phones' pdfs."""

import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence

import torch

from torchext._ops.arguments import number

Transcript = str | Sequence[str]

_NOTHING = "<eps>"
# As in Kaldi's tables, only ASCII white space parts words.
_WORD = re.compile(r"\S+", re.ASCII)


class Lexicon:
    """Numbers words and phones for the graph builders.

    `words[i]` and `phones[i]` spell id i, and id 0 is unused. Words are sorted, and so are the phones, after
    silence. Phone p has the pdf 2p - 2 for its first frame, and 2p - 1 for any others.

    Args:
        pronunciations: maps each word to lists of phones, which are equally likely.
        silence: the phone that may come before and after each word. None means that none does.
        silence_probability: how likely it is in each such place.
    """

    def __init__(
        self,
        pronunciations: Mapping[str, Iterable[Sequence[str]]],
        *,
        silence: str | None = "SIL",
        silence_probability: float = 0.5,
    ) -> None:
        if not isinstance(pronunciations, Mapping):
            raise TypeError(
                "pronunciations: expected a mapping, as torchext.io.read_lexicon gives, "
                f"got {type(pronunciations).__name__}"
            )
        silence_probability = number(silence_probability, "silence_probability")
        if not 0 <= silence_probability < 1:
            raise ValueError(
                f"silence_probability: expected 0 or more, and below 1, got {silence_probability}"
            )
        listed = {word: _variants(word, pronunciations[word]) for word in sorted(pronunciations)}
        used = {phone for variants in listed.values() for phones in variants for phone in phones}
        pause = [] if silence is None else [silence]
        self.words = (_NOTHING, *listed)
        self.phones = (_NOTHING, *pause, *sorted(used.difference(pause)))
        #: The id of silence, or nothing: the lattice losses take this.
        self.silence_phones: tuple[int, ...] = (1,) if pause else ()
        self._silence_probability = silence_probability if pause else 0.0
        self._word_ids = {word: index for index, word in enumerate(listed, 1)}
        phone_ids = {phone: index for index, phone in enumerate(self.phones[1:], 1)}
        self._pronunciations = {
            self._word_ids[word]: [tuple(phone_ids[phone] for phone in phones) for phones in variants]
            for word, variants in listed.items()
        }

    @property
    def num_pdfs(self) -> int:
        return 2 * (len(self.phones) - 1)

    def _ids(self, transcript: Transcript, name: str) -> list[int]:
        words = _WORD.findall(transcript) if isinstance(transcript, str) else transcript
        try:
            return [self._word_ids[word] for word in words]
        except TypeError:
            raise TypeError(
                f"{name}: expected a string or a list of words, got {reprlib.repr(transcript)}"
            ) from None
        except KeyError as error:
            raise ValueError(f"{name}: expected words of the lexicon, got {error}") from None

    def __repr__(self) -> str:
        return f"Lexicon(words={len(self.words) - 1}, phones={len(self.phones) - 1}, pdfs={self.num_pdfs})"


def _variants(word: str, variants: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    """A word's distinct pronunciations."""
    listed = list(variants) if isinstance(variants, Iterable) else []
    if not listed or any(
        isinstance(phones, str) or not isinstance(phones, Iterable) or not phones for phones in listed
    ):
        raise ValueError(
            f"pronunciations[{word!r}]: expected lists of phones, such as [['T', 'UW']], got {variants!r}"
        )
    return list(dict.fromkeys(map(tuple, listed)))


# Stored files name the class, so it goes by its public name, which never moves.
Lexicon.__module__ = "torchext.graph"
torch.serialization.add_safe_globals([Lexicon])
