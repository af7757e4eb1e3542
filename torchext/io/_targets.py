"""Where archives are written: paths, file objects and Kaldi's specifiers."""

import gzip
import io
import os
import re
import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol, TypeVar

from torchext.io._lines import encode
from torchext.io._sources import Path, require_commands, shell_words, split_specifier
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
def _replacing(path: str) -> Iterator[Writable]:
    """Writes beside `path` and renames, so that a failure leaves the old file. Pipes are written in place."""
    if os.path.exists(path) and (not os.path.isfile(path) or path.startswith("/dev/")):
        with open(path, "wb") as file:
            yield file
        return
    final = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(final), f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
        with suppress(FileNotFoundError):
            shutil.copymode(final, partial)
        os.replace(partial, final)
    except OSError as error:
        if error.filename == partial:
            error.filename = path
        raise
    finally:
        with suppress(OSError):
            os.unlink(partial)


@contextmanager
def _file(path: str, zipped: bool) -> Iterator[Writable]:
    with ExitStack() as stack:
        file: Any = stack.enter_context(_replacing(os.path.expanduser(path)))
        yield stack.enter_context(gzip.GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0)) if zipped else file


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


def _open(stack: ExitStack, name: str, allow_commands: bool) -> Writable:
    if name == "-":
        stack.callback(sys.stdout.buffer.flush)
        return sys.stdout.buffer
    if not name.startswith("|"):
        return stack.enter_context(_file(name, name.endswith(".gz")))
    line = name[1:].strip()
    program, _, path = line.partition(">")
    if shell_words(program) == ["gzip", "-c"] and len(shell_words(path)) == 1:
        return stack.enter_context(_file(shell_words(path)[0], True))
    require_commands(line, allow_commands)
    return stack.enter_context(_command(line))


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


def _write_all(file: Writable, data: bytes) -> None:
    # Only unbuffered files may take less than they are given.
    count = file.write(data)
    while isinstance(file, io.RawIOBase) and isinstance(count, int) and count < len(data):
        data = data[count:]
        count = file.write(data)


def _open_target(
    stack: ExitStack, target: Target, allow_commands: bool
) -> tuple[Writable, list[str], tuple[Writable, str] | None]:
    """The archive, the options, and any scp with the name that it gives the archive."""
    if isinstance(target, os.PathLike):
        path = os.fsdecode(target)
        return stack.enter_context(_file(path, path.endswith(".gz"))), [], None
    if not isinstance(target, str):
        if not hasattr(target, "write") or isinstance(target, io.TextIOBase):
            raise TypeError(
                f"target: expected a path, a specifier or a binary file object, got {type(target).__name__}"
            )
        return target, [], None
    options, name = split_specifier(target, _WRITE_OPTIONS)
    if "scp" not in options:
        return _open(stack, name, allow_commands), options, None
    name, _, script_name = name.partition(",")
    if "ark" not in options[: options.index("scp")] or not script_name or name == "-" or name.startswith("|"):
        raise ValueError(f"target: expected ark,scp:ARCHIVE,SCP with a file as the archive, got {target!r}")
    # The scp is opened first so that it appears last.
    script = _open(stack, script_name, allow_commands)
    return _open(stack, name, allow_commands), options, (script, os.path.expanduser(name))


def write_table(
    target: Target, items: Items[T], encode: Callable[[str, T, bool], bytes], allow_commands: bool
) -> None:
    """Writes each key, and `encode(key, value, as_text)`."""
    with ExitStack() as stack:
        archive, options, script = _open_target(stack, target, allow_commands)
        position = 0
        for key, value in items.items() if isinstance(items, Mapping) else items:
            head = _key_bytes(key) + b" "
            body = encode(key, value, "t" in options)
            _write_all(archive, head)
            _write_all(archive, body)
            if script is not None:
                script[0].write(b"%s%s:%d\n" % (head, os.fsencode(script[1]), position + len(head)))
            position += len(head) + len(body)
            if "f" in options and hasattr(archive, "flush"):
                archive.flush()
