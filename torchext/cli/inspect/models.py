"""Summarises the files that are read whole: models, lists of names and text."""

from collections.abc import Callable, Iterable

from torchext import io
from torchext.cli.inspect.files import Found
from torchext.cli.inspect.kinds import Kind
from torchext.cli.inspect.report import Spread, Summary, Tally
from torchext.io._hmms import _read_state_list, _read_transprob
from torchext.io._htk_text import rows
from torchext.io._lines import decode, lines, shown, where
from torchext.io._mmf import Definitions, read_mmf
from torchext.io._sources import single
from torchext.io._streams import Origin
from torchext.io._words import symbol_table
from torchext.structures import FormatError
from torchext.structures.hmm_set import base_phone


def _origin(found: Found) -> Origin:
    return single(found.source, allow_commands=False)


def _tally(names: Iterable[str]) -> Tally:
    tally = Tally()
    for name in names:
        tally.add(name)
    return tally


def _spread(sizes: Iterable[int]) -> Spread | int:
    spread = Spread()
    for size in sizes:
        spread.add(size)
    return spread if spread.count else 0


def _transition_model(found: Found, summary: Summary) -> None:
    model = io.read_transition_model(found.source)
    counts = {"pdfs": model.num_pdfs, "transition-ids": model.num_transition_ids}
    counts["phones"] = len(model.phones[1:].unique())
    summary.rows |= {name: f"{count:,}" for name, count in counts.items()}


def _hmm_rows(states: dict[str, list[str]]) -> dict[str, object]:
    return {
        "models": _tally(states),
        "phones": f"{len(set(map(base_phone, states))):,}",
        "emitting states": _spread(map(len, states.values())),
        "senones": f"{len({senone for senones in states.values() for senone in senones}):,}",
    }


def _mmf(found: Found, summary: Summary) -> None:
    # A file on its own may use macros that another defines, or hold nothing else.
    defined = Definitions()
    read_mmf(_origin(found), defined)
    summary.rows |= _hmm_rows(
        {
            name: [macro or f"{name}[{state}]" for state, macro in model.states.items()]
            for name, model in defined.models.items()
        }
    )
    used = [(macro, defined.senones) for model in defined.models.values() for macro in model.states.values()]
    missing = {macro for macro, known in used if macro and macro not in known}
    matrices = (model.matrix for model in defined.models.values())
    missing |= {name for name in matrices if isinstance(name, str) and name not in defined.matrices}
    summary.rows["shared matrices"] = f"{len(defined.matrices):,}"
    if missing:
        summary.rows["macros of other files"] = _tally(sorted(missing))


def _fields(found: Found, fits: Callable[[int], bool], expected: str) -> Iterable[list[str]]:
    for line, words in rows(_origin(found)):
        if not fits(len(words)):
            raise FormatError(f"{where(found.name, line)}: expected {expected}, got {shown(' '.join(words))}")
        yield words


def _tying(found: Found, summary: Summary) -> None:
    models = list(_fields(found, lambda count: count > 2, "a model, its matrix and its senones"))
    summary.rows |= _hmm_rows({words[0]: words[2:] for words in models})
    summary.rows["matrices"] = f"{len({words[1] for words in models}):,}"


def _transprob(found: Found, summary: Summary) -> None:
    matrices = _read_transprob(_origin(found))
    summary.rows["matrices"] = _tally(matrices)
    summary.rows["emitting states"] = _spread(len(matrix) - 2 for matrix in matrices.values())


def _tied_list(found: Found, summary: Summary) -> None:
    tied = {words[0]: words[-1] for words in _fields(found, lambda count: count < 3, "one or two names")}
    summary.rows |= {"names": _tally(tied), "physical models": f"{len(set(tied.values())):,}"}


def _names(found: Found, summary: Summary) -> None:
    summary.rows["names"] = _tally(_read_state_list(_origin(found)))


def _lexicon(found: Found, summary: Summary) -> None:
    lexicon = io.read_lexicon(found.source)
    summary.rows["words"] = _tally(lexicon)
    summary.rows["pronunciations"] = _spread(map(len, lexicon.values()))
    summary.rows["phones"] = _tally(sorted({x for ways in lexicon.values() for way in ways for x in way}))


def _symbols(found: Found, summary: Summary) -> None:
    symbols = symbol_table(_origin(found))
    summary.rows["symbols"] = _tally(symbols.values())
    summary.rows["ids"] = f"{min(symbols)} to {max(symbols)}" if symbols else "none"


def _transcripts(found: Found, summary: Summary) -> None:
    vocabulary: set[bytes] = set()
    for _, line in lines(_origin(found)):
        key, *words = line.split()
        summary.entry(decode(key), words=len(words))
        vocabulary.update(words)
    summary.rows["different words"] = f"{len(vocabulary):,}"


SUMMARIES: dict[Kind, Callable[[Found, Summary], None]] = {
    Kind.MODEL: _transition_model,
    Kind.MMF: _mmf,
    Kind.TYING: _tying,
    Kind.TRANSPROB: _transprob,
    Kind.TIED_LIST: _tied_list,
    Kind.NAMES: _names,
    Kind.LEXICON: _lexicon,
    Kind.SYMBOLS: _symbols,
    Kind.TRANSCRIPTS: _transcripts,
}
