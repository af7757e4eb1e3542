"""The one lock and the one atomic writer, for archives, the cache and checkpoints.

A file is written under a temporary name beside its target, and renamed once it is whole. Its writer holds a
lock meanwhile, which ends with the process. So the folder's next writer can tell what a killed one left.
"""

import io
import os
import re
import secrets
import socket
import stat
import time
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

StrPath = str | os.PathLike[str]

_LOCK_NAME = re.compile(r"\.torchext-(?P<host>[0-9a-f]{8})(?P<target>[0-9a-f]{8})[0-9a-f]{16}\.lock")
# A lock without its file may belong to a writer who is just starting.
_STARTING_SECONDS = 60
# A folder of more files is swept once by each process, or filling it would take quadratic time.
_CROWD = 1000
_crowded: set[Path] = set()


@contextmanager
def lock(path: StrPath, wait: bool = True) -> Iterator[bool]:
    """Holds the lock file `path`, against other threads and processes, and says whether it got it.

    It does not where the file cannot be made, where the file system has no locks, or, without `wait`, where
    another holds it. So a lock may save work, but no result may depend on one.
    """
    import filelock

    with ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(path, -1 if wait else 0, 0o600, thread_local=False))
            held = True
        except (OSError, NotImplementedError):
            held = False
        yield held


def _tag(name: str) -> str:
    return f"{zlib.crc32(os.fsencode(name)):08x}"


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def sweep(folder: Path, target: str = "") -> None:
    """Removes the temporary files that killed processes left in `folder`.

    Some cluster file systems keep locks for each machine apart. So another machine's files go only if they
    were meant for the same `target`.
    """
    try:
        names = [] if folder in _crowded else os.listdir(folder)
    except OSError:
        return
    if len(names) > _CROWD:
        _crowded.add(folder)
    for found in filter(None, map(_LOCK_NAME.fullmatch, names)):
        if found["host"] != _tag(socket.gethostname()) and found["target"] != _tag(target):
            continue
        guard = folder / found[0]
        partial = guard.with_suffix(".partial")
        with suppress(OSError):
            if partial.exists() or time.time() - guard.stat().st_mtime > _STARTING_SECONDS:
                with lock(guard, wait=False) as abandoned:
                    if abandoned:
                        _remove(partial)
                        _remove(guard)


@contextmanager
def temporary(folder: Path, target: str = "", mode: int = 0o600) -> Iterator[Path]:
    """A new empty file in `folder`. It is removed on leaving, or after a kill by the next `sweep`."""
    sweep(folder, target)
    folder.stat()  # filelock would make a missing one
    guard = folder / f".torchext-{_tag(socket.gethostname())}{_tag(target)}{secrets.token_hex(8)}.lock"
    partial = guard.with_suffix(".partial")
    process = os.getpid()
    with lock(guard):
        try:
            partial.touch(mode, exist_ok=False)
            yield partial
        finally:
            if os.getpid() == process:  # and not a fork of it
                _remove(partial)
                _remove(guard)


@contextmanager
def _naming(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


class _Output(io.FileIO):
    """Its errors, such as a full disk, name the target."""

    target: StrPath = ""

    def write(self, data: Any, /) -> int:
        with _naming(self.target):
            return super().write(data)


def _descriptor(path: StrPath) -> int | None:
    """The open file that a name such as /dev/stdout stands for. Its owner would not follow a rename."""
    link = Path(path)
    while link.is_symlink():
        if os.path.realpath(link.parent) == os.path.realpath("/dev/fd"):
            return int(link.name)
        link = link.parent / os.readlink(link)
    return None


class _Pending(NamedTuple):
    file: BinaryIO
    path: StrPath
    partial: Path
    final: Path


class Replacement:
    """Files that replace their targets together, when the `with` block ends without an error.

    A file may refer to those opened before it, as an scp does to its archive. Nothing is renamed until all
    are written, and the old later files go before the first is renamed. So after a failure or a kill, a file
    is either absent or belongs with those before it.

    Args:
        durable: wait until the files are on the disk, so that they outlast a power cut.
    """

    def __init__(self, durable: bool = True) -> None:
        self._durable = durable
        self._stack = ExitStack()
        self._files: list[BinaryIO] = []
        self._pending: list[_Pending] = []

    def open(self, path: StrPath, mode: int | None = None) -> BinaryIO:
        """A buffered file for the content of `path`. Do not close it.

        Symbolic links are followed. Pipes, devices and open descriptors are written in place. The new file
        has the permissions `mode` less the umask, or else those of the file that it replaces.
        """
        with _naming(path):
            try:
                old = os.stat(path)
            except FileNotFoundError:
                old = None
            if old is not None and (descriptor := _descriptor(path)) is not None:
                return self._buffered(os.dup(descriptor), path)
            if old is not None and not stat.S_ISREG(old.st_mode):
                return self._buffered(path, path)
            final = Path(os.path.realpath(path))
            if any(final == other.final for other in self._pending):
                raise ValueError(f"expected different files, got {os.fspath(path)} twice")
            if mode is not None:
                old = None
            elif old is None:
                mode = 0o666
            partial = self._stack.enter_context(temporary(final.parent, final.name, (mode or 0) | 0o600))
            file = self._buffered(partial, path)
            if old is not None:
                # Only root may give a file away, and not every file system has permissions.
                for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
                    with suppress(OSError):
                        os.fchown(file.fileno(), owner, group)
                with suppress(OSError):
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
        self._pending.append(_Pending(file, path, partial, final))
        return file

    def _buffered(self, name: StrPath | int, target: StrPath) -> BinaryIO:
        raw = self._stack.enter_context(_Output(name if isinstance(name, int) else os.fspath(name), "w"))
        raw.target = target
        self._files.append(io.BufferedWriter(raw))
        return self._files[-1]

    def _commit(self) -> None:
        for file in self._files:
            file.flush()
        for file, path, _, _ in self._pending:
            with _naming(path):
                if self._durable:
                    os.fsync(file.fileno())
                file.close()
        with ExitStack() as asides, ExitStack() as undo:
            for _, path, _, final in self._pending[1:]:
                with _naming(path), suppress(FileNotFoundError):
                    aside = asides.enter_context(temporary(final.parent, final.name))
                    os.replace(final, aside)
                    undo.callback(os.replace, aside, final)
            for _, path, partial, final in self._pending:
                with _naming(path):
                    os.replace(partial, final)
                undo.pop_all()
        # A new name outlasts a power cut once its folder is on the disk. Not every file system can do that.
        for folder in {pending.final.parent for pending in self._pending if self._durable}:
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY)
                self._stack.callback(os.close, descriptor)
                os.fsync(descriptor)

    def __enter__(self) -> "Replacement":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            if failure is None:
                self._commit()


@contextmanager
def replacing(path: StrPath, mode: int | None = None, durable: bool = True) -> Iterator[BinaryIO]:
    """A `Replacement` of one file: a failure or a kill leaves the old one."""
    with Replacement(durable) as files:
        yield files.open(path, mode)
