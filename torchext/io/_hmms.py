"""HMM sets from HTK's and CNTK's model files."""

from collections.abc import Container

import numpy as np

from torchext.io._htk_text import origins, rows
from torchext.io._lines import shown, where
from torchext.io._mmf import Definitions, Model, Probabilities, probabilities, read_mmf
from torchext.io._sources import Path, Source, single
from torchext.io._streams import Origin, Readable
from torchext.structures import FormatError, HmmSet
from torchext.structures.hmm_set import MOST_SENONES, MOST_STATES


def _read_state_list(origin: Origin) -> dict[str, int]:
    columns: dict[str, int] = {}
    for line, words in rows(origin):
        if len(words) != 1:
            problem = f"expected one senone's name, got {shown(' '.join(words))}"
        elif words[0] in columns:
            problem = f"senone {shown(words[0])} is listed twice"
        elif len(columns) == MOST_SENONES:
            problem = f"more than {MOST_SENONES} senones"
        else:
            columns[words[0]] = len(columns)
            continue
        raise FormatError(f"{where(origin.name, line)}: {problem}")
    return columns


def _read_tied_list(origin: Origin, models: Container[str]) -> dict[str, str]:
    tied: dict[str, str] = {}
    for line, words in rows(origin):
        logical, physical = words[0], words[-1]
        if len(words) > 2:
            problem = f"expected a name, or a logical and a physical name, got {shown(' '.join(words))}"
        elif physical not in models:
            problem = f"unknown model {shown(physical)}: no MMF file defines it"
        elif tied.setdefault(logical, physical) != physical:
            problem = f"{shown(logical)} is tied to both {shown(tied[logical])} and {shown(physical)}"
        else:
            continue
        raise FormatError(f"{where(origin.name, line)}: {problem}")
    return {logical: physical for logical, physical in tied.items() if logical != physical}


def _matrix(model: Model, matrices: dict[str, Probabilities]) -> Probabilities:
    if model.matrix is None:
        raise model.error("has no transition matrix")
    matrix = matrices.get(model.matrix) if isinstance(model.matrix, str) else model.matrix
    if matrix is None:
        raise model.error(f"uses the transition matrix {shown(str(model.matrix))}, which no file defines")
    if len(matrix) != len(model.states) + 2:
        raise model.error(f"has {len(model.states)} emitting states, and its matrix has {len(matrix) - 2}")
    return matrix


def _assemble(found: Definitions, state_list: Origin | None, tied: dict[str, str]) -> HmmSet:
    columns = {} if state_list is None else _read_state_list(state_list)
    models = {}
    for name, model in found.models.items():
        senones = []
        for state, macro in sorted(model.states.items()):
            senone = f"{name}[{state}]" if macro is None else macro
            if senone not in columns:
                if state_list is not None:
                    raise model.error(f"uses the senone {shown(senone)}, which is not in {state_list.name}")
                if macro is not None and macro not in found.senones:
                    raise model.error(f"uses ~s {shown(macro)}, which no file defines")
                columns[senone] = len(columns)
            senones.append(columns[senone])
        models[name] = senones, _matrix(model, found.matrices)
    return HmmSet.from_models(models, senones=list(columns), tied=tied)


def read_hmms(
    paths: Source,
    *,
    tied_list: Path | Readable | None = None,
    state_list: Path | Readable | None = None,
    allow_commands: bool = False,
) -> HmmSet:
    """Reads the models' senones and transitions from one or several text MMF files, in any order.

    Args:
        paths: The MMF files: a path, a pattern, a binary file, or a list of them.
        tied_list: A file of lines `logical physical`, which adds logical names.
        state_list: A file with a senone's name on each line, in the order of the scores' columns. Without
            it senones are numbered by their first use in a model.
        allow_commands: Whether a path may be a shell command.
    """
    files = origins(paths, allow_commands)
    tied, states = (
        None if path is None else single(path, allow_commands) for path in (tied_list, state_list)
    )
    if not files:
        raise ValueError("paths: expected at least one MMF file, got none")
    found = Definitions()
    for origin in files:
        read_mmf(origin, found)
    if not found.models:
        names = ", ".join(origin.name for origin in files)
        raise FormatError(f"{names}: expected an MMF file with models (~h), and found no model")
    return _assemble(found, states, {} if tied is None else _read_tied_list(tied, found.models))


def _read_transprob(origin: Origin) -> dict[str, Probabilities]:
    matrices: dict[str, Probabilities] = {}
    for line, (name, *words) in rows(origin):
        place = where(origin.name, line)
        count = int(words[0]) if words and words[0].isdecimal() and len(words[0]) < 10 else 0
        if not 1 <= count <= MOST_STATES:
            raise FormatError(
                f"{place}: expected a matrix's name and its number of states, from 1 to {MOST_STATES}, "
                f"got {shown(' '.join([name, *words[:1]]))}"
            )
        if len(words) - 1 != (count + 1) ** 2:
            raise FormatError(
                f"{place}: expected {(count + 1) ** 2} probabilities for {count} states, got {len(words) - 1}"
            )
        if name in matrices:
            raise FormatError(f"{place}: the matrix {shown(name)} is defined twice")
        # CNTK leaves out the exit's row and the entry's column.
        matrices[name] = np.zeros((count + 2, count + 2))
        matrices[name][:-1, 1:] = probabilities(words[1:], place).reshape(count + 1, count + 1)
    return matrices


def read_cntk_hmms(
    tying: Path | Readable,
    transprob: Path | Readable,
    state_list: Path | Readable,
    *,
    allow_commands: bool = False,
) -> HmmSet:
    """Reads CNTK's three model files.

    Args:
        tying: Lines `model matrix-name senone...`.
        transprob: Lines `matrix-name n` and (n + 1)^2 probabilities.
        state_list: A senone's name on each line, in the order of the scores' columns.
        allow_commands: Whether a path may be a shell command.
    """
    models, matrices, states = (single(path, allow_commands) for path in (tying, transprob, state_list))
    found = Definitions(matrices=_read_transprob(matrices))
    for line, words in rows(models):
        place = where(models.name, line)
        if len(words) < 3:
            raise FormatError(
                f"{place}: expected a model, its matrix and its senones, got {shown(' '.join(words))}"
            )
        found.add(Model(words[0], place, dict(enumerate(words[2:], 2)), words[1]))
    if not found.models:
        raise FormatError(f"{models.name}: expected a tying file, and found no model")
    return _assemble(found, states, {})
