"""Where archives are written: paths, file objects and Kaldi's specifiers."""

import gzip
import io
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Protocol, TypeVar, cast

from torchext._files import Replacement
from torchext.io._lines import encode
from torchext.io._sources import Path, is_script_name, require_commands, shell_words, split_specifier
from torchext.io._streams import check_exit

T = TypeVar("T")

_WRITE_OPTIONS = {"b", "t", "f", "nf", "p"}
_MOST_KEY_BYTES = 4096
_GZIP_LEVEL = 6


class Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


Target = Path | Writable
Items = Iterable[tuple[str, T]] | Mapping[str, T]


@contextmanager
def _command(line: str) -> Iterator[Writable]:
    process = subprocess.Popen(line, shell=True, stdin=subprocess.PIPE)
    try:
        with process:
            assert process.stdin is not None
            yield process.stdin
    except BrokenPipeError:
        check_exit(process, line)
        raise
    check_exit(process, line)


class _Outputs(ExitStack):
    """Opens a target's files, which replace the old ones together once all else has succeeded."""

    def __init__(self, allow_commands: bool) -> None:
        super().__init__()
        self._allow_commands = allow_commands
        self._files = self.enter_context(Replacement())

    def path(self, path: str, zipped: bool, archive: bool) -> Writable:
        if archive and is_script_name(path):
            raise ValueError(
                f"target: {path!r} is an scp's name, and this would write an archive there. "
                "For an archive and its scp, use ark,scp:NAME.ark,NAME.scp"
            )
        file = self._files.open(os.path.expanduser(path))
        return self.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0)) if zipped else file

    def named(self, name: str, archive: bool = True) -> Writable:
        """What follows a specifier's colon."""
        if name == "-":
            self.callback(sys.stdout.buffer.flush)
            return sys.stdout.buffer
        if not name.startswith("|"):
            return self.path(name, name.endswith(".gz"), archive)
        line = name[1:].strip()
        program, _, path = line.partition(">")
        if shell_words(program) == ["gzip", "-c"] and len(shell_words(path)) == 1:
            return self.path(shell_words(path)[0], True, archive)
        require_commands(line, self._allow_commands)
        return self.enter_context(_command(line))

    def given(self, file: object) -> Writable:
        """A caller's file, which stays open."""
        if not hasattr(file, "write") or isinstance(file, io.TextIOBase):
            raise TypeError(
                f"target: expected a path, a specifier or a binary file object, got {type(file).__name__}"
            )
        if not isinstance(file, io.RawIOBase):
            return cast(Writable, file)
        # An unbuffered file may take less than it is given.
        buffered = io.BufferedWriter(file)
        self.callback(buffered.detach)
        return buffered

    def target(self, target: Target) -> tuple[Writable, list[str], tuple[Writable, bytes] | None]:
        """The archive, the options, and any scp with the name that it gives the archive."""
        if isinstance(target, os.PathLike):
            path = os.fsdecode(target)
            return self.path(path, path.endswith(".gz"), True), [], None
        if not isinstance(target, str):
            return self.given(target), [], None
        options, name = split_specifier(target, _WRITE_OPTIONS)
        if "scp" not in options:
            return self.named(name), options, None
        name, _, script_name = (part.strip() for part in name.partition(","))
        listable = name != "-" and not name.startswith("|") and not re.search(r"[\0-\x1f]", name)
        if "ark" not in options[: options.index("scp")] or not script_name or not listable:
            raise ValueError(
                f"target: expected ark,scp:ARCHIVE,SCP with a file as the archive, got {target!r}"
            )
        archive = self.named(name)
        return archive, options, (self.named(script_name, False), os.fsencode(os.path.expanduser(name)))


def _key_bytes(key: object) -> bytes:
    if not isinstance(key, str):
        raise TypeError(f"items: expected keys that are str, got {type(key).__name__}")
    encoded = encode(key)
    if not 0 < len(encoded) <= _MOST_KEY_BYTES or re.search(rb"[\x00- \x7f]", encoded):
        raise ValueError(
            f"items: expected a key of 1 to {_MOST_KEY_BYTES} bytes without spaces or control characters, "
            f"got {key[:80]!r}"
        )
    return encoded


def write_table(
    target: Target,
    items: Items[T],
    pieces: Callable[[str, T, bool], Iterable[bytes]],
    allow_commands: bool,
) -> None:
    """Writes each key, and then `pieces(key, value, as_text)`, which checks the value when it is called."""
    with _Outputs(allow_commands) as outputs:
        archive, options, script = outputs.target(target)
        position = 0
        for pair in items.items() if isinstance(items, Mapping) else items:
            if not isinstance(pair, tuple | list):
                raise TypeError(
                    f"items: expected (key, value) pairs, like zip(keys, batch), got {type(pair).__name__}"
                )
            key, value = pair
            head = _key_bytes(key) + b" "
            body = pieces(key, value, "t" in options)
            if script is not None:
                script[0].write(b"%s%s:%d\n" % (head, script[1], position + len(head)))
            for piece in chain([head], body):
                archive.write(piece)
                position += len(piece)
            if "f" in options and hasattr(archive, "flush"):
                archive.flush()
