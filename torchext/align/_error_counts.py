"""Substitutions, insertions and deletions, and the word error rate."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchext._ops.library import native, publish
from torchext.align._arguments import SPEECH_NAMES, Device, Lengths, Sequences, inputs_of
from torchext.align._scores import edit_distance, pair_count

Sentence = str | Sequence[Any]


class ErrorCounts(NamedTuple):
    """Each `[B]`, int64. An insertion is a symbol that only the hypothesis has."""

    substitutions: Tensor
    insertions: Tensor
    deletions: Tensor


@native
def _error_counts(hypotheses: Tensor, references: Tensor, *lengths: Any) -> Tensor:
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

    The arguments are those of `edit_distance`, so the symbols of a str are its characters.
    """
    inputs = inputs_of(
        hypotheses, references, hypothesis_lengths, reference_lengths, None, device, SPEECH_NAMES
    )
    return ErrorCounts(*_error_counts(*inputs[:4]).unbind())


def numbered_batches(
    hypotheses: Sequence[Sequence[Any]], references: Sequence[Sequence[Any]]
) -> Iterator[tuple[list[int], list[list[int]], list[list[int]]]]:
    """Groups of like length, which pad well: their places, and both sides with a number for each word."""
    numbers: dict[Any, int] = {}
    groups = defaultdict(list)
    for place, pair in enumerate(zip(hypotheses, references, strict=True)):
        groups[(max(map(len, pair)) // 64).bit_length()].append(place)
    for places in groups.values():
        first, second = (
            [[numbers.setdefault(word, len(numbers)) for word in side[place]] for place in places]
            for side in (hypotheses, references)
        )
        yield places, first, second


def _words(sentences: Iterable[Sentence], name: str) -> list[Sequence[Any]]:
    if isinstance(sentences, str | bytes):
        raise TypeError(f"{name}: expected a list of sentences, got one {type(sentences).__name__}")
    plain = (sentence.tolist() if isinstance(sentence, Tensor) else sentence for sentence in sentences)
    return [sentence.split() if isinstance(sentence, str | bytes) else sentence for sentence in plain]


def word_error_rate(
    hypotheses: Iterable[Sentence], references: Iterable[Sentence], *, device: Device = None
) -> float:
    """All errors over all reference words, or over 1 if there are none.

    A sentence is a str, which is split at white space, or a list of words. Case and punctuation count.
    """
    guessed, wanted = _words(hypotheses, "hypotheses"), _words(references, "references")
    if len(guessed) != len(wanted):
        raise ValueError(
            f"references: expected {len(guessed)} sentences, as in hypotheses, got {len(wanted)}"
        )
    errors = sum(
        int(edit_distance(a, b, device=device).sum()) for _, a, b in numbered_batches(guessed, wanted)
    )
    return errors / max(sum(map(len, wanted)), 1)


publish(
    "error_counts(Tensor hypotheses, Tensor references, Tensor? hypothesis_lengths=None, "
    "Tensor? reference_lengths=None) -> (Tensor substitutions, Tensor insertions, Tensor deletions)",
    error_counts,
)
