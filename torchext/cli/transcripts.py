"""Reads the forms in which transcripts are scored, and pairs two files' sentences.

A file that could be read in two ways with different rates is refused, with the option that settles it.
"""

import json
import re
import sys
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchext._text import counted, printable
from torchext.io._lines import shown, text_lines, where
from torchext.io._sources import tables
from torchext.structures import FormatError

FORMS = ("kaldi", "trn", "jsonl")
_KEY_FIELDS = ("id", "audio_filepath")
_NO_KEYS = "pass --no-keys if the lines have no keys"

# Other fields that could be keys.
_NAMING = re.compile(r"id|key|utt|name|path|file|audio|wav", re.IGNORECASE)

_JSON = re.compile(r"""\s*\{\s*["'}]""")
# Sphinx puts a score after the key.
_TRN_KEY = re.compile(r"\(\s*([^()\s]+)(?:\s+-?[0-9]+)?\s*\)\s*$")
_ALTERNATIVES = re.compile(r"(?<!\S)\{[^{}]*/")
# What keys have, and the first word of a sentence seldom has.
_KEYLIKE = re.compile(r"[\d_/\\\0-\x1f]|\w[-.:]\w")
_HEADING = re.compile(
    r"#.*|(?:utt(?:erance)?|audio|file|wav|segment)?[-_]?(?:id|key|name|path|filepath)|utt(?:erance)?|file|audio",
    re.IGNORECASE,
)
_TEXT_HEADING = re.compile(r"\s(?:text|transcript(?:ion)?|sentence|reference|hypothesis)\s*$", re.IGNORECASE)
_SUBTITLE_TIMES = re.compile(r"[0-9] --> [0-9]")
_TIMES = r"[0-9]+\.[0-9]+\s+[0-9]+\.[0-9]+"
#: Forms that are known by their first line, and those that are known by most of their lines.
_OTHER_FILES = {
    "one JSON document, not an object on each line": re.compile(r"""\s*(?:[{\[]\s*$|\[\s*\{|\[\s*")"""),
    "an HTK master label file": re.compile(r"\s*#!MLF!#"),
}
_OTHER_LINES = {
    "`id|text` lines": re.compile(r"\s*[^\s|]+\s*\|"),
    "comma-separated lines": re.compile(r"\s*[^\s,\uff0c]+\s*[,\uff0c]"),
    "`id:text` or `id=text` lines": re.compile(r"\s*\S*\d[:=][^\W\d_]{2,}(?:\s|$)"),
    "lists of words in Python's form": re.compile(r"\s*\S+\s+(?:\w+=)?\[['\"]"),
    "semicolon-separated lines": re.compile(r"\s*[^\s;]+;"),
    "a CTM file": re.compile(rf"\s*\S+\s+\S{{1,2}}\s+{_TIMES}\s+\S+(?:\s+[0-9.]+)?\s*$"),
    "an STM file": re.compile(rf"\s*\S+\s+\S{{1,2}}\s+\S+\s+{_TIMES}\s"),
    "a table of more than two columns": re.compile(r"[^\t]+\t(?= *\S[^\t]*\t *\S).*\S +\S"),
    "a table with quoted fields": re.compile(r'"[^"]*"\s+"|[^\t]+\t"[^\t]*"\s*$'),
    "a table with a column of speakers or times": re.compile(r"[^\t]+\t\S*(?:[A-Za-z_.-]\d)\S*\t *\S"),
    "a table whose keys have spaces": re.compile(r"\S+ +\S[^\t]*\t *\S[^\t]*$"),
}


class Line(NamedTuple):
    name: str
    number: int
    text: str

    def error(self, problem: str) -> FormatError:
        return FormatError(f"{where(self.name, self.number)}: {problem}")


@dataclass
class Transcripts:
    """A file's sentences, in its order."""

    source: str
    #: Each line with its sentence alone as the text.
    sentences: list[Line]
    #: The sentences' keys, by the field that gave them. It is empty where they have none.
    keys: dict[str, list[str]] = field(default_factory=dict)
    #: JSON's other fields that name the sentences.
    names: dict[str, list[str]] = field(default_factory=dict)
    #: Whether it was taken for Kaldi's text only because it showed no other form.
    assumed: bool = False


def read_lines(source: str, encoding: str) -> list[Line]:
    """All lines, the blank ones too."""
    found = []
    for table in tables(source, allow_commands=False):
        name = table.origin.name
        if table.script:
            raise ValueError(f"{name}: expected transcripts, got an scp")
        found += [Line(name, number, text) for number, text in text_lines(table.origin, encoding)]
    return found


def _mostly(test: Callable[[str], object], texts: Sequence[str]) -> bool:
    return 2 * sum(bool(test(text)) for text in texts) > len(texts)


def _kaldi(source: str, lines: list[Line]) -> Transcripts:
    found = Transcripts(source, [], {"key": []})
    for line in lines:
        key, *words = line.text.split(None, 1)
        found.sentences.append(line._replace(text="".join(words)))
        found.keys["key"].append(key)
    return found


def _trn(source: str, lines: list[Line]) -> Transcripts:
    found = Transcripts(source, [], {"key": []})
    for line in lines:
        if line.text.startswith(";;"):
            continue
        key = _TRN_KEY.search(line.text)
        if key is None:
            raise line.error("expected a key in brackets at the end, as in sclite's trn")
        if _ALTERNATIVES.search(line.text):
            raise line.error("expected plain words, got sclite's alternatives, as in { a / b }: keep one")
        found.sentences.append(line._replace(text=line.text[: key.start()]))
        found.keys["key"].append(key[1])
    return found


def _json_key(line: Line, entry: dict[str, object], name: str) -> str:
    key = entry[name]
    if not isinstance(key, str | int):
        raise line.error(f"expected text or a whole number as {name!r}, got {shown(json.dumps(key))}")
    offset = entry.get("offset")
    # NeMo's manifests cut a recording into segments by their offsets.
    if name == "audio_filepath" and isinstance(offset, int | float) and offset:
        return f"{key}@{offset}".removesuffix(".0")
    return str(key)


def _json_lines(source: str, lines: list[Line], fields: Sequence[str]) -> Transcripts:
    entries = []
    for line in lines:
        try:
            entries.append(json.loads(line.text))
        except (ValueError, RecursionError) as error:
            raise line.error(
                f"expected a JSON object on each line ({getattr(error, 'msg', error)})"
            ) from None
        if not isinstance(entries[-1], dict):
            raise line.error(f"expected a JSON object on each line, got {shown(line.text)}")
    name = next((name for name in fields if any(name in entry for entry in entries)), fields[-1])
    found = Transcripts(source, [])
    for line, entry in zip(lines, entries, strict=True):
        if name not in entry:
            raise line.error(
                f"expected the JSON field {name!r}, got {shown(', '.join(entry))}; "
                "--reference-field and --hypothesis-field name another"
            )
        if not isinstance(entry[name], str):
            raise line.error(f"expected text as {name!r}, got {shown(json.dumps(entry[name]))}")
        found.sentences.append(line._replace(text=entry[name]))
    lacking = None
    for name in _KEY_FIELDS:
        absent = [line for line, entry in zip(lines, entries, strict=True) if name not in entry]
        if not absent:
            found.keys[name] = [_json_key(*pair, name) for pair in zip(lines, entries, strict=True)]
        elif len(absent) < len(lines):
            lacking = absent[0].error(f"expected the JSON field {name!r}, which other lines have")
    if lacking and not found.keys:
        raise lacking
    for name in filter(_NAMING.search, entries[0] if entries else ()):
        found.names[name] = [str(entry.get(name)) for entry in entries]
    return found


def _is_trn(lines: list[Line]) -> bool:
    texts = [line.text for line in lines if not line.text.startswith(";;")]
    if not _mostly(_TRN_KEY.search, texts):
        return False
    firsts = [text.split(None, 1)[0] for text in texts]
    if len(set(firsts)) < len(firsts) or not all(_KEYLIKE.search(key) and key[0] != "(" for key in firsts):
        return True
    # Kaldi's text may end in (laughter), and a sentence in trn may begin with 1st.
    lasts = {key[1] for text in texts if (key := _TRN_KEY.search(text)) and _KEYLIKE.search(key[1])}
    if len(lasts) == len(texts):
        raise lines[0].error("there seems to be a key at each end: pass --format kaldi or --format trn")
    return False


def _refuse_other_lines(lines: list[Line]) -> None:
    """Raises for what would be misread as a key and its words."""
    texts = [line.text for line in lines]
    for what, pattern in _OTHER_LINES.items():
        if _mostly(pattern.match, texts):
            raise FormatError(
                f"{lines[0].name} seems to be {what}. Give each line as a key, a space and the words; "
                f"{_NO_KEYS}, or --format kaldi to read them as they are"
            )
    first, *others = (text.split(None, 1)[0] for text in texts)
    apart = len(others) > 1 and lines[1].number > lines[0].number + 1 == lines[2].number - 2
    numbered = [any(map(str.isdigit, key)) for key in (first, *others)]
    titled = apart or _HEADING.fullmatch(first) or _TEXT_HEADING.search(texts[0])
    if others and not numbered[0] and all(numbered[1:]) and titled:
        raise lines[0].error(
            f"expected a key and its words, got what seems to be a heading, {shown(texts[0])}: "
            "delete it, or pass --format kaldi to score it"
        )


def parse(
    source: str, lines: list[Line], form: str | None, keyed: bool, fields: Sequence[str]
) -> Transcripts:
    """`form` is one of FORMS, or None to tell it from the lines. JSON's text is in one of `fields`."""
    filled = [line for line in lines if line.text.strip()]
    if form is None and filled:
        others = [what for what, pattern in _OTHER_FILES.items() if pattern.match(filled[0].text)]
        others += ["subtitles" for line in filled[:4] if _SUBTITLE_TIMES.search(line.text)]
        if others:
            raise FormatError(
                f"{source} is {others[0]}. Expected Kaldi's text, trn, JSON lines or plain lines"
            )
        if any(_JSON.match(line.text) for line in filled):
            form = "jsonl"
        elif not keyed and all((key := _TRN_KEY.search(x.text)) and _KEYLIKE.search(key[1]) for x in filled):
            form = "trn"
    if form == "jsonl":
        found = _json_lines(source, filled, fields)
    elif form is None and not keyed:
        found = Transcripts(source, lines)
    elif form == "trn" or (form is None and _is_trn(filled)):
        found = _trn(source, filled)
    else:
        found = _kaldi(source, filled)
        # Kaldi's specifier says what the file is.
        if form is None and filled and not source.startswith(("ark:", "ark,")):
            _refuse_other_lines(filled)
            found.assumed = True
    if not keyed:
        found.keys, found.names = {}, {}
    return found


def _require_keys(sides: list[Transcripts]) -> None:
    """Raises if the first words of the lines belong to their sentences."""
    keys = [side.keys["key"] for side in sides]
    every = [key for side in keys for key in side]
    if not every or 2 * sum(bool(_KEYLIKE.search(key)) for key in set(every)) >= len(set(every)):
        return
    problem = f"{sides[0].source}: its keys, such as {shown(every[0])}, look like words"
    words = {word.casefold() for side in sides for line in side.sentences for word in line.text.split()}
    letters = all(len(key) == 1 and key.isascii() for key in every)
    alike = all(sorted(side) == sorted(set(every)) for side in keys)
    if letters or (alike and words and words.isdisjoint(map(str.casefold, every))):
        if keys[0] != keys[-1] and not letters:
            return  # Lines without keys would not be in two orders.
        if letters or keys[0] == sorted(keys[0]):
            # Kaldi sorts its files.
            print(printable(f"{problem}, and were taken for keys: {_NO_KEYS}"), file=sys.stderr)
            return
    raise FormatError(f"{problem}: {_NO_KEYS}, or --format kaldi if they have")


def _by_key(side: Transcripts, name: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for key, line in zip(side.keys[name], side.sentences, strict=True):
        key = unicodedata.normalize("NFC", key)
        if key in found:
            raise line.error(
                f"expected each key once, got {shown(key)} again" + f"; {_NO_KEYS}" * side.assumed
            )
        found[key] = line.text
    return found


def _by_order(reference: Transcripts, hypothesis: Transcripts) -> tuple[dict[str, str], dict[str, str]]:
    sides = reference, hypothesis
    for name, ours in (reference.keys | reference.names).items():
        for other, theirs in (hypothesis.keys | hypothesis.names).items():
            if ours != theirs and sorted(ours) == sorted(theirs):
                raise FormatError(
                    f"sentences without keys are paired in order, but {name!r} in {reference.source} and "
                    f"{other!r} in {hypothesis.source} show that their orders differ: name JSON's key 'id'"
                )
    # A blank line is an empty sentence, except where both files have ended.
    count = max(
        (place for side in sides for place, line in enumerate(side.sentences, 1) if line.text.strip()),
        default=0,
    )
    sizes = [len(side.sentences) for side in sides]
    if min(sizes) < count:
        raise FormatError(
            f"sentences without keys are paired in order, but {reference.source} has "
            f"{counted(sizes[0], 'line')} and {hypothesis.source} has {sizes[1]:,}"
        )
    count = sizes[0] if sizes[0] == sizes[1] else count
    names = [f"line {place}" for place in range(1, count + 1)]
    first, second = (
        {name: line.text for name, line in zip(names, side.sentences, strict=False)} for side in sides
    )
    return first, second


def pair(reference: Transcripts, hypothesis: Transcripts) -> tuple[dict[str, str], dict[str, str]]:
    """Each side's sentences by key. Where a side has no keys, both have the lines' places as theirs."""
    if assumed := [side for side in (reference, hypothesis) if side.assumed]:
        _require_keys(assumed)
    if not reference.keys or not hypothesis.keys:
        return _by_order(reference, hypothesis)
    shared = [name for name in reference.keys if name in hypothesis.keys]
    first, second = (_by_key(side, [*shared, *side.keys][0]) for side in (reference, hypothesis))
    if second and first.keys().isdisjoint(second):
        raise FormatError(
            f"{reference.source} and {hypothesis.source} have no key in common: their first are "
            f"{shown(next(iter(first)))} and {shown(next(iter(second)))}; {_NO_KEYS}"
        )
    return first, second
