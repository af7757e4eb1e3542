"""Reference alignments from HTK's master label files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch

from torchext._ops.help import explained
from torchext.io._htk_text import Keys, Symbols, check_frame_shift, origins, rows, stem
from torchext.io._lines import shown, where
from torchext.io._sources import Source
from torchext.io._streams import Origin
from torchext.structures import Alignment, FormatError, HmmSet, WordLattice
from torchext.structures.word_lattice import Provenance

_MOST_FRAMES = 1 << 24
_MOST_LABELS = 1 << 22
_TICKS_PER_SECOND = 10_000_000
_HEADER = "#!MLF!#"
_NUMBER = re.compile(r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|-inf")
_STATE_OF_MODEL = re.compile(r"(.+)\[([0-9]{1,9})\]")
_STATE = re.compile(r"s([0-9]{1,9})")


class _Unreadable(Exception):
    """A fault in the current line."""


class _Label(NamedTuple):
    """What a line's label can mean."""

    #: The senone that it is, or that it names as `model[i]`.
    pdf: int | None
    #: The model of `model[i]`.
    model: str | None
    #: The i of `model[i]` or `s<i>`.
    state: int | None


@dataclass(slots=True)
class _Unit:
    """One pass through a model."""

    line: int
    #: None where the file gives only senones.
    model: str | None
    word: str | None
    frames: int = 0
    #: The last state that a label named.
    state: int | None = None


class _Labels:
    """Looks labels up in an HMM set, each once."""

    def __init__(self, hmms: HmmSet) -> None:
        if not isinstance(hmms, HmmSet):
            raise TypeError(f"hmms: expected an HmmSet, as read_hmms gives, got {type(hmms).__name__}")
        self.hmms = hmms
        self._columns = {name: column for column, name in enumerate(hmms.senones)}
        self.pdfs = cache(hmms.pdfs)
        self.meaning = lru_cache(1 << 18)(self._meaning)
        self.restarts = cache(self._restarts)

    def pdf(self, model: str, state: int) -> int:
        pdfs = self.pdfs(model)
        if not 2 <= state < len(pdfs) + 2:
            raise _Unreadable(f"model {shown(model)} has states 2 to {len(pdfs) + 1}, and no state {state}")
        return pdfs[state - 2]

    def _meaning(self, label: str) -> _Label:
        column = self._columns.get(label)
        if match := _STATE_OF_MODEL.fullmatch(label):
            model, state = match[1], int(match[2])
            if column is None and model not in self.hmms and label not in self.hmms:
                raise _Unreadable(f"unknown model {shown(model)} in the label {shown(label)}")
            if model in self.hmms and (column is None or self.pdfs(model)[state - 2 : state - 1] == [column]):
                return _Label(self.pdf(model, state), model, state)
        match = _STATE.fullmatch(label)
        return _Label(column, None, int(match[1]) if match else None)

    def _restarts(self, model: str, before: int, state: int) -> bool:
        """Whether one state's label after another's means that the model was left and entered again."""
        allowed = self.hmms.transitions(model).isfinite()
        steps = state != before and allowed[before - 1, state - 1]
        return bool(not steps and allowed[before - 1, -1] and allowed[0, state - 1])


@dataclass
class _Utterance:
    """Gathers the lines `start end label [score] [model [score]] [word]`."""

    labels: _Labels
    frame_ticks: float
    name: str
    key: str
    units: list[_Unit] = field(default_factory=list)
    #: Each state label's senone and frames.
    pdfs: list[int] = field(default_factory=list)
    durations: list[int] = field(default_factory=list)
    #: Where the last label ends.
    frames: int = 0
    ticks: float = 0
    #: The first line that labels frames with a model and no state.
    model_line: int | None = None

    def error(self, line: int, problem: object) -> FormatError:
        return FormatError(f"{where(self.name, line, self.key)}: {problem}")

    def add(self, line: int, words: list[str]) -> None:
        frames = self._advance(words)
        label, rest = words[2], words[3:]
        scored = bool(rest and _NUMBER.fullmatch(rest[0]))
        if scored:
            del rest[0]
        meaning = self.labels.meaning(label)
        current = self.units[-1] if self.units else None
        if self._is_model(label, meaning, rest):
            self.units.append(_Unit(line, label, rest[0] if rest else None, frames))
            if frames and self.model_line is None:
                self.model_line = line
            return

        model, word = self._model_and_word(meaning, rest, scored) if rest else (None, None)
        if model is not None or word is not None or current is None or not self._continues(current, meaning):
            current = _Unit(line, model or meaning.model, word)
            self.units.append(current)
        self.pdfs.append(self._pdf(label, meaning, current.model))
        self.durations.append(frames)
        current.frames += frames
        current.state = meaning.state if meaning.model == current.model else None

    def _is_model(self, label: str, meaning: _Label, rest: list[str]) -> bool:
        if meaning.pdf is not None or label not in self.labels.hmms:
            return False
        # A model may be called s2. Among state labels, or before a model's name, that is a state.
        return meaning.state is None or not (self.pdfs or (rest and rest[0] in self.labels.hmms))

    def _advance(self, words: list[str]) -> int:
        """Checks a line's times, and gives its frames."""
        try:
            first, last, _ = words[:3]
            self.ticks = float(last)
            start, end = int(float(first) / self.frame_ticks + 0.5), int(self.ticks / self.frame_ticks + 0.5)
        except (ValueError, OverflowError):
            raise _Unreadable(
                f"the label has no times: expected `start end label`, got {shown(' '.join(words))}. "
                "Alignments need times, as HVite -a -f writes them"
            ) from None
        if start != self.frames:
            raise _Unreadable(
                f"the label starts at frame {start}, and those before it cover {self.frames} frames: "
                "expected no gap and no overlap"
            )
        if end < start:
            raise _Unreadable(f"the label ends at frame {end}, before its start at frame {start}")
        if end > _MOST_FRAMES or len(self.pdfs) + len(self.units) > _MOST_LABELS:
            raise _Unreadable(f"more than {_MOST_FRAMES} frames, or {_MOST_LABELS} states and units")
        self.frames = end
        return end - start

    def _model_and_word(
        self, meaning: _Label, rest: list[str], scored: bool
    ) -> tuple[str | None, str | None]:
        name, *after = rest
        known = name in self.labels.hmms
        # A lone name may be either, and a word may be spelt like a model.
        if not after and meaning.pdf is not None:
            if meaning.model is not None:
                is_model = name == meaning.model and not scored
            else:
                is_model = meaning.state is not None or (known and meaning.pdf in self.labels.pdfs(name))
            if not (known and is_model):
                return None, name
        if not known:
            raise _Unreadable(f"unknown model {shown(name)}")
        if after and _NUMBER.fullmatch(after[0]) and (scored or len(after) > 1):
            del after[0]
        return name, after[0] if after else None

    def _continues(self, unit: _Unit, meaning: _Label) -> bool:
        if unit.model is None:
            return meaning.model is None
        if meaning.model is None:
            return meaning.state is not None or meaning.pdf in self.labels.pdfs(unit.model)
        if meaning.model != unit.model:
            # A senone that is defined inside one model may be another's too.
            return unit.state is None and meaning.pdf in self.labels.pdfs(unit.model)
        if unit.state is None or meaning.state is None:
            return True
        return not self.labels.restarts(unit.model, unit.state, meaning.state)

    def _pdf(self, label: str, meaning: _Label, model: str | None) -> int:
        if meaning.pdf is not None and (model is None or meaning.pdf in self.labels.pdfs(model)):
            return meaning.pdf
        if meaning.state is not None and meaning.model is None:
            if model is None:
                raise _Unreadable(f"no model is named for the state {shown(label)}")
            return self.labels.pdf(model, meaning.state)
        if meaning.pdf is None:
            raise _Unreadable(f"unknown model or senone {shown(label)}")
        raise _Unreadable(f"{shown(label)} is no state of model {shown(str(model))}")

    def alignment(self) -> Alignment:
        if self.model_line is not None:
            raise self.error(
                self.model_line,
                "the label is a model, and an alignment needs states, as HVite -a -f writes them. "
                "read_mlf_lattices reads such a file, for align_edges to find the states",
            )
        pdfs = torch.from_numpy(np.repeat(np.array(self.pdfs, np.int64), self.durations))
        phones = [self.labels.hmms.phone_id(unit.model) for unit in self.units if unit.model is not None]
        if len(phones) < len(self.units):
            return Alignment(pdfs)
        durations = [unit.frames for unit in self.units]
        return Alignment(pdfs, torch.from_numpy(np.repeat(np.array(phones, np.int64), durations)))

    def lattice(self, symbols: Symbols) -> WordLattice:
        units = []
        for unit in self.units:
            if unit.model is None:
                raise self.error(unit.line, "the label names no model, as HVite does under -m")
            units.append((unit.model, unit.frames))
        words = [0 if unit.word is None else symbols.id(unit.word) for unit in self.units]
        lines = torch.tensor([unit.line for unit in self.units], dtype=torch.int64, device="cpu")
        provenance = Provenance(f"{self.name}, key {self.key!r}", lines, False)
        return WordLattice(
            WordLattice.from_units(units, words=words)._arrays, symbols.spellings, None, provenance
        )


def _read_file(origin: Origin, labels: _Labels, frame_shift: float, keys: Keys) -> Iterator[_Utterance]:
    utterance, line, begun, skipping = None, 1, False, False
    for line, words in rows(origin):
        if utterance is None:
            # Files that were joined repeat their first line.
            if words == [_HEADER]:
                begun = True
            elif not begun or len(words) != 1 or words[0] == ".":
                expected = 'a pattern such as "*/utt.rec"' if begun else _HEADER
                hint = ": patterns that point to folders are not read" if {"->", "=>"} & set(words) else ""
                raise FormatError(
                    f"{where(origin.name, line)}: expected {expected}, got {shown(' '.join(words))}{hint}"
                )
            else:
                key = keys.make(words[0], stem(words[0]))
                keys.claim(key, words[0], where(origin.name, line))
                utterance = _Utterance(labels, frame_shift * _TICKS_PER_SECOND, origin.name, key)
        elif words == ["."]:
            if utterance.ticks and not utterance.frames:
                raise utterance.error(
                    line, "the labels last less than a frame: expected times in units of 100 ns"
                )
            yield utterance
            utterance, skipping = None, False
        elif words == ["///"]:
            # The alternatives of an n-best list follow.
            skipping = True
        elif len(words) == 1 and "/" in words[0] and words[0] not in labels.hmms:
            raise utterance.error(line, f"expected a line with . before the pattern {shown(words[0])}")
        elif not skipping:
            try:
                utterance.add(line, words)
            except _Unreadable as problem:
                raise utterance.error(line, problem) from None
    if not begun:
        raise FormatError(f"{where(origin.name, 1)}: expected {_HEADER}, and the file is empty")
    if utterance is not None:
        raise utterance.error(line, "the labels lack their closing line with a dot: the file is cut off")


def _utterances(
    source: Source, hmms: HmmSet, frame_shift: float, allow_commands: bool, folders: int = 0
) -> Iterator[_Utterance]:
    labels, shift, keys = _Labels(hmms), check_frame_shift(frame_shift), Keys(folders)
    found = origins(source, allow_commands)
    return (utterance for origin in found for utterance in _read_file(origin, labels, shift, keys))


def read_mlf(
    source: Source, hmms: HmmSet, *, frame_shift: float = 0.01, folders: int = 0, allow_commands: bool = False
) -> Iterator[tuple[str, Alignment]]:
    """Yields `(key, Alignment)` from a master label file's state labels with times.

    Args:
        source: A path, a pattern, a binary file, or a list of them.
        hmms: The models that the labels name. An alignment has phones, numbered by `hmms.phone_id`, if the
            file names all its models.
        frame_shift: A frame's length in seconds.
        folders: How many of a pattern's folders its key keeps: with 1, `"*/fcjf0/sa1.lab"` gives
            `fcjf0_sa1`. A key that occurs twice is an error.
        allow_commands: Whether a source may be a shell command.
    """
    items = _utterances(source, hmms, frame_shift, allow_commands, folders)
    return ((item.key, item.alignment()) for item in items)


@explained(
    read_mlf,
    hmms="The models that the labels name.",
    symbols="A list of spellings to extend, as for `read_slf`.",
)
def read_mlf_lattices(
    source: Source,
    hmms: HmmSet,
    *,
    frame_shift: float = 0.01,
    symbols: list[str] | None = None,
    folders: int = 0,
    allow_commands: bool = False,
) -> Iterator[tuple[str, WordLattice]]:
    """Yields `(key, WordLattice)`: each reference's own units as one path, with an edge for each unit.

    The labels are states or models, with times.
    """
    shared = Symbols.shared(symbols)
    items = _utterances(source, hmms, frame_shift, allow_commands, folders)
    return ((item.key, item.lattice(shared or Symbols([]))) for item in items)
