"""Substitutions, insertions and deletions, and the word error rate."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops import native, publish
from torchext.align._arguments import SPEECH_NAMES, Device, Lengths, Pairs, Sequences, plain
from torchext.align._scores import edit_distance, pair_count
from torchext.align._words import Vocabulary, in_order, spelling

Sentence = str | Sequence[str] | Sequence[int] | Tensor
Sentences = Iterable[Sentence] | Mapping[Any, Sentence]


class ErrorCounts(NamedTuple):
    """Each `[B]`, int64. An insertion is a symbol that only the hypothesis has."""

    substitutions: Tensor
    insertions: Tensor
    deletions: Tensor


@native
def _error_counts(hypotheses: Tensor, references: Tensor) -> Tensor:
    return hypotheses.new_empty((3, pair_count(hypotheses, references)), dtype=torch.int64)


def error_counts(
    hypotheses: Sequences,
    references: Sequences,
    hypothesis_lengths: Lengths = None,
    reference_lengths: Lengths = None,
    *,
    device: Device = None,
) -> ErrorCounts:
    """The operations on the path of `traceback(hypotheses, references)`. They sum to the edit distance.

    The symbols of a str are its characters. For word errors, pass lists of words:
    `[sentence.split() for sentence in sentences]`.

    Args:
        hypotheses, references: Each a padded integer tensor `[B, L]`, or a list of str, of bytes, of token
            lists or of word lists.
        hypothesis_lengths, reference_lengths: `[B]`, for a tensor. Without it, every row is full.
        device: Where lists go. By default, to the other side's device.
    """
    sides = hypotheses, references, hypothesis_lengths, reference_lengths
    if plain(*sides, device):
        return ErrorCounts(*_error_counts(*sides).unbind())
    pairs = Pairs(*sides, None, device, SPEECH_NAMES)
    return ErrorCounts(*pairs.gather(lambda *inputs: _error_counts(*inputs[:4])).unbind())


def _by_key(hypotheses: Any, references: Any) -> tuple[list[Sentence], list[Sentence]]:
    if not (isinstance(hypotheses, Mapping) and isinstance(references, Mapping)):
        got = f"{type(hypotheses).__name__} and {type(references).__name__}"
        raise TypeError(f"hypotheses and references: expected two dicts or two lists, got {got}")
    for name, side, other in (("hypotheses", hypotheses, references), ("references", references, hypotheses)):
        for key in other:
            if key not in side:
                raise ValueError(f"{name}: expected the same keys on both sides, and {key!r} is missing")
    return [hypotheses[key] for key in references], list(references.values())


def _numbered(sentences: Any, name: str, vocabulary: Vocabulary) -> list[list[int]]:
    listed = in_order(sentences)
    if listed is None:
        raise TypeError(f"{name}: expected a list of sentences, got one {type(sentences).__name__}")
    split = (spelling(each).split() if isinstance(each, str | bytes) else each for each in listed)
    return vocabulary.numbered(split, name)


def word_error_rate(hypotheses: Sentences, references: Sentences, *, device: Device = None) -> float:
    """All errors over all reference words, or over 1 if there are none.

    Case and punctuation count. Composed and decomposed accents are equal.

    Args:
        hypotheses, references: Lists of sentences, or dicts of them with the same keys. A sentence is a str,
            which is split at white space, or a list of words or of token ids, without padding.
        device: Where the distances are computed.
    """
    if isinstance(hypotheses, Mapping) or isinstance(references, Mapping):
        hypotheses, references = _by_key(hypotheses, references)
    vocabulary = Vocabulary()
    guessed = _numbered(hypotheses, "hypotheses", vocabulary)
    wanted = _numbered(references, "references", vocabulary)
    if len(guessed) != len(wanted):
        raise ValueError(
            f"references: expected {len(guessed)} sentences, as in hypotheses, got {len(wanted)}"
        )
    if any(vocabulary.is_word) and not all(vocabulary.is_word):
        for item, (a, b) in enumerate(zip(guessed, wanted, strict=True)):
            if len({vocabulary.is_word[number] for number in a + b}) > 1:
                raise TypeError(f"item {item}: expected only words or only token ids on both sides, got both")
    return int(edit_distance(guessed, wanted, device=device).sum()) / max(sum(map(len, wanted)), 1)


publish(
    "error_counts(Tensor hypotheses, Tensor references, Tensor? hypothesis_lengths=None, "
    "Tensor? reference_lengths=None) -> (Tensor substitutions, Tensor insertions, Tensor deletions)",
    error_counts,
)
