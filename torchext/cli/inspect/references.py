"""The model and the alignments that a file is checked against."""

import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torchext import io
from torchext.cli.inspect.files import Finder, Found
from torchext.cli.inspect.kinds import Kind
from torchext.cli.inspect.options import HtkOptions
from torchext.io import FormatError, TransitionModel
from torchext.io._htk_text import Keys, origins, rows, stem
from torchext.io._lines import shown, where
from torchext.io._mlf import _utterances
from torchext.io._sources import Path
from torchext.io._streams import Readable
from torchext.io._topology import misfit
from torchext.structures import Alignment, Graph, HmmSet, Lattice

Model = TransitionModel | HmmSet | None

_TICKS_PER_SECOND = 10_000_000


def read_model(
    paths: list[str], tied_list: str | None, state_list: str | None, allow_commands: bool
) -> Model:
    """A Kaldi model, MMF files, or CNTK's tying and transprob files."""
    files: dict[Kind, list[Path | Readable]] = defaultdict(list)
    # Only a tying file has no syntax to know it by.
    for found in Finder(allow_commands, expected=Kind.TYING if state_list else None).require(paths):
        if found.kind is Kind.MODEL and len(paths) == 1:
            return io.read_transition_model(found.source)
        if found.kind not in (Kind.MMF, Kind.TYING, Kind.TRANSPROB):
            raise ValueError(
                f"--model: expected one Kaldi model or HMMs, and {found.name} is {found.kind.value}"
            )
        files[found.kind].append(found.lasting())
    if not files:
        return None
    if set(files) == {Kind.MMF}:
        return io.read_hmms(
            files[Kind.MMF], tied_list=tied_list, state_list=state_list, allow_commands=allow_commands
        )
    counts = {kind: len(sources) for kind, sources in files.items()}
    if state_list is None or counts != {Kind.TYING: 1, Kind.TRANSPROB: 1}:
        raise ValueError("CNTK's models take --model TYING --model TRANSPROB --state-list FILE")
    return io.read_cntk_hmms(files[Kind.TYING][0], files[Kind.TRANSPROB][0], state_list)


def _mlf_without_models(found: Found, htk: HtkOptions) -> Iterator[tuple[str, int | None]]:
    keys, key, frames, skipping, line = Keys(htk.folders), None, None, False, 1
    for line, words in rows(origins(found.source, False)[0]):
        if key is None:
            if len(words) != 1 or words == ["."]:
                problem = f'expected a pattern such as "*/utt.rec", got {shown(" ".join(words))}'
                raise FormatError(f"{where(found.name, line)}: {problem}")
            if words != ["#!MLF!#"]:
                key = keys.make(words[0], stem(words[0]))
                keys.claim(key, words[0], where(found.name, line))
        elif words == ["."]:
            yield key, frames
            key, frames, skipping = None, None, False
        elif words == ["///"]:
            skipping = True
        elif (
            not skipping and len(words) > 2 and all(time.isdecimal() and len(time) < 19 for time in words[:2])
        ):
            start, end = (int(int(time) / (htk.frame_shift * _TICKS_PER_SECOND) + 0.5) for time in words[:2])
            if start != (frames or 0) or end < start:
                problem = f"the label spans frames {start} to {end}, and those before it cover {frames or 0}"
                raise FormatError(f"{where(found.name, line, key)}: {problem}")
            frames = end
    if key is not None:
        raise FormatError(f"{where(found.name, line, key)}: the labels lack their closing dot: it is cut off")


def mlf_lengths(found: Found, model: Model, htk: HtkOptions) -> Iterator[tuple[str, int | None]]:
    """Each key's frames, or None for labels without times. With HMMs, the labels are checked too."""
    if not isinstance(model, HmmSet):
        return _mlf_without_models(found, htk)
    return (
        (item.key, item.frames)
        for item in _utterances(found.source, model, htk.frame_shift, False, htk.folders)
    )


def why_not(model: TransitionModel, item: Lattice | Graph | Alignment) -> str | None:
    """Why the labels are not the model's transition-ids."""
    problem = misfit(model, item)
    if problem and isinstance(item, Alignment) and int(item.pdfs.max()) < model.num_pdfs:
        return f"{problem}. Are these pdf ids?"
    return problem


@dataclass(slots=True)
class Reference:
    frames: int
    #: Where its pdfs are stored, if the model gave any.
    offset: int | None = None


class References(ExitStack):
    """Alignments by key. Their lengths stay in memory, and their pdfs go to a temporary file."""

    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[str, Reference] = {}
        self._store = self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def load(self, found: Found, model: Model, htk: HtkOptions, allow_commands: bool) -> Iterator[str]:
        """Adds a file's alignments, and yields each way in which they do not fit the model."""
        if found.kind is Kind.MLF:
            for key, frames in mlf_lengths(found, model, htk):
                if frames is None:
                    raise FormatError(f"{found.name}, key {key!r}: the labels have no times")
                self.entries[key] = Reference(frames)
            return
        if found.kind not in (Kind.ALIGNMENTS, Kind.INTEGERS):
            raise ValueError(
                f"--alignments: expected alignments or an MLF, and {found.name} is {found.kind.value}"
            )
        for key, item in io.read_alignments(found.source, allow_commands=allow_commands):
            self.entries[key] = reference = Reference(len(item))
            if not isinstance(model, TransitionModel):
                continue
            if problem := why_not(model, item):
                yield f"{found.name}: {key}: {problem}"
            else:
                reference.offset = self._store.tell()
                self._store.write(model.pdfs[item.pdfs].int().numpy().tobytes())

    def pdfs(self, reference: Reference) -> Tensor | None:
        if reference.offset is None:
            return None
        self._store.seek(reference.offset)
        return torch.from_numpy(
            np.frombuffer(self._store.read(4 * reference.frames), np.int32).astype(np.int64)
        )
