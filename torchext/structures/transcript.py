"""What a decoder makes of an utterance."""

from typing import NamedTuple

import torch


class TimedWord(NamedTuple):
    """A word's `text`, its frames from `start` up to `end`, and its `confidence`, from 0 to 1."""

    text: str
    #: The first frame of its first token.
    start: int
    #: The frame after its last token. A delimiter is no part of it.
    end: int
    #: The posterior probability of this word at its place, or None if that was not asked for.
    confidence: float | None


class Transcript(NamedTuple):
    """An utterance's `text`, its `words` as `TimedWord`s, and its log `score`, from `nn.CTCDecoder`."""

    #: The words, joined by spaces.
    text: str
    words: list[TimedWord]
    #: Its best path's log score, with all weights and bonuses; -inf if there is no path.
    score: float


# Stored files name the classes, so they go by their public names, which never move.
TimedWord.__module__ = Transcript.__module__ = "torchext.nn"
torch.serialization.add_safe_globals([TimedWord, Transcript])
