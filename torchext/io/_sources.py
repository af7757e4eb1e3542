"""What a source means: paths, globs, lists, file objects and Kaldi's specifiers."""

import errno
import glob
import os
import re
import shlex
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from torchext.io._streams import Command, File, FileObject, Origin, Readable

Path = str | os.PathLike[str]
Source = Path | Readable | Iterable[Path | Readable]

_READ_OPTIONS = {"b", "t", "o", "no", "s", "ns", "cs", "ncs", "p", "np", "bg"}
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`{}\n]")
_QUOTED = re.compile(r"""'[^']*'|"[^"$`]*"|\\.""")


class Table(NamedTuple):
    """One file of a source."""

    origin: Origin
    #: Whether it is an scp, which lists where the objects are, and not an archive.
    script: bool
    #: Kaldi's `p` option: warn of what cannot be read, and go on.
    permissive: bool = False


def split_specifier(text: str, known: set[str]) -> tuple[list[str], str]:
    """The options and the rest of `ark,t:name`. A plain name has no options."""
    head, colon, rest = text.partition(":")
    options = [option.strip() for option in head.split(",")]
    if not colon or not {"ark", "scp"} & set(options):
        return [], text
    for option in options:
        if option not in known | {"ark", "scp"}:
            raise ValueError(
                f"{text!r}: unknown option {option!r}; the options are {', '.join(sorted(known))}"
            )
    return options, rest.strip()


def is_script_name(name: str) -> bool:
    return name.lower().endswith((".scp", ".scp.gz"))


def shell_words(line: str) -> list[str]:
    """The words of a command; none if it takes a shell to understand it."""
    try:
        return [] if _SHELL_SYNTAX.search(_QUOTED.sub("", line)) else shlex.split(line)
    except ValueError:
        return []


def require_commands(line: str, allowed: bool) -> None:
    if not allowed:
        raise ValueError(f"{line!r} is a shell command: pass allow_commands=True if you trust it")


def gunzipped_names(line: str) -> list[str]:
    """The names in `gunzip -c NAME...`; none for any other command."""
    words = shell_words(line)
    plain = words[:2] == ["gunzip", "-c"] and not any(word.startswith("-") for word in words[2:])
    return words[2:] if plain else []


def _files(pattern: str) -> list[Origin]:
    if os.path.exists(pattern):
        return [File(pattern)]
    names = sorted(glob.glob(os.path.expanduser(pattern), recursive=True))
    if not names:
        problem = "No file matches" if re.search(r"[*?[]", pattern) else os.strerror(errno.ENOENT)
        raise FileNotFoundError(errno.ENOENT, problem, pattern)
    return [File(name) for name in names]


def _named(name: str, allow_commands: bool) -> list[Origin]:
    if name == "-":
        return [FileObject(sys.stdin.buffer)]
    if not name.rstrip().endswith("|"):
        return _files(name)
    line = name.rstrip()[:-1].strip()
    if patterns := gunzipped_names(line):
        return [origin for pattern in patterns for origin in _files(pattern)]
    require_commands(line, allow_commands)
    return [Command(line)]


def _item_tables(item: Any, allow_commands: bool) -> list[Table]:
    options: list[str] = []
    if isinstance(item, str):
        options, name = split_specifier(item, _READ_OPTIONS)
        if "ark" in options and "scp" in options:
            raise ValueError(f"{item!r}: expected either ark or scp for reading, got both")
        origins = _named(name, allow_commands)
    elif isinstance(item, os.PathLike):
        origins = _files(os.fsdecode(item))
    elif hasattr(item, "read"):
        origins = [FileObject(item)]
    else:
        raise TypeError(
            "source: expected a path, a specifier, a binary file object or a list of them, "
            f"got {type(item).__name__}"
        )
    return [
        Table(
            origin,
            "scp" in options if options else is_script_name(origin.name),
            "p" in options,
        )
        for origin in origins
    ]


def tables(source: Source, allow_commands: bool) -> list[Table]:
    """The files of a source, in order. All of them exist, and none is open yet."""
    items: Any = source
    if isinstance(source, str | bytes) or hasattr(source, "read") or not isinstance(source, Iterable):
        items = [source]
    return [table for item in items for table in _item_tables(item, allow_commands)]


def single(path: Path | Readable, allow_commands: bool) -> Origin:
    """The one file that `path` names."""
    found = tables(path, allow_commands)
    if len(found) != 1:
        raise ValueError(f"path: expected one file, got {len(found)} from {path!r}")
    return found[0].origin
