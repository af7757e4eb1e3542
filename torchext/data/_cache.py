"""The folder in which datasets keep what they have prepared, for all processes and later runs."""

import errno
import hashlib
import os
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torchext._files import StrPath, lock, sweep
from torchext.data import _entry
from torchext.data._entry import Build, CannotWrite, Entry
from torchext.data._stamps import Stamp, stamp

#: Changes whenever an entry's bytes would: with their format, or with what a reader makes of a file.
_VERSION = 2
_NAME = "[0-9a-f]" * 32
_FIRST_FORMATS_FILE = re.compile(r"lock|[0-9a-f]{32}p?-[0-9]+|[0-9a-f]{16}\.partial")
_UNUSED_SECONDS = 30 * 24 * 3600
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def _locked(path: Path, wait: bool = True) -> Iterator[bool]:
    guard = path.with_suffix(".guard")
    with lock(guard, wait) as held:
        try:
            yield held
        finally:
            # Whoever waits on the removed file then finds the entry, and has no more need of a lock.
            with suppress(OSError):
                if held:
                    guard.unlink()


def _is_dead(path: Path) -> bool:
    if time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
        return True
    try:
        host, sources = _entry.read_header(path)
        # Another machine's paths may be its own.
        return host == socket.gethostname() and any(stamp(name) != tuple(old) for name, old in sources)
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return True


def _remove_first_format(folder: Path) -> None:
    """Its copies were large, and readable by all. The folder may hold a user's own files too."""
    for path in folder.glob(f"{_NAME}.index"):
        with suppress(OSError):
            with path.open("rb") as file:
                head = file.read(67)
            if re.fullmatch(rb"[0-9a-f]{64}\n\[\[", head):
                path.unlink()
    for path in folder.glob(f"{_NAME}/lock"):
        if all(map(_FIRST_FORMATS_FILE.fullmatch, os.listdir(path.parent))):
            shutil.rmtree(path.parent, ignore_errors=True)


class Cache:
    """Where the default folder cannot be written, temporary files serve."""

    def __init__(self, folder: StrPath | None) -> None:
        chosen = os.environ.get("TORCHEXT_CACHE") or None if folder is None else folder
        self._chosen = chosen is not None
        default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "torchext")
        name = os.path.expanduser(default if chosen is None else chosen)
        homeless = name.startswith("~") and not self._chosen
        self._folder = None if homeless else Path(name).absolute()

    def sweep(self) -> None:
        """Removes what killed processes left, and entries that are long unused or have lost their source."""
        with suppress(OSError):
            sweep(Path(tempfile.gettempdir()))
        if self._folder is None:
            return
        sweep(self._folder)
        with suppress(OSError):
            for path in self._folder.glob(f"{_NAME}.entry"):
                with suppress(OSError):
                    if _is_dead(path):
                        path.unlink()
            for path in self._folder.glob(f"{_NAME}.guard"):
                with _locked(path, wait=False):
                    pass
            _remove_first_format(self._folder)

    def entry(
        self,
        purpose: str,
        sources: dict[str, Stamp],
        build: Build,
        accept: Callable[[Entry, bytes], bool] = lambda *_: True,
    ) -> tuple[Entry, bytes]:
        """An entry and its index. One process builds it while the others wait.

        Args:
            purpose: names all that `build` depends on, other than its files.
            sources: those files.
            accept: says whether an entry that is there will do.
        """
        if self._folder is None:
            return _entry.write_temporary(build)
        listed = list(sources.items())
        name = hashlib.sha256(ascii((_VERSION, os.getuid(), purpose, listed)).encode()).hexdigest()
        path = self._folder / f"{name[:32]}.entry"

        def existing() -> tuple[Entry, bytes] | None:
            found = _entry.load(path)
            with suppress(OSError):
                os.utime(path)
            return found if found and accept(*found) else None

        try:
            if found := existing():
                return found
            self._make(self._folder)
            with _locked(path):
                return existing() or _entry.write(path, [socket.gethostname(), listed], build)
        except CannotWrite as error:
            # ENOENT: the folder was deleted meanwhile, as it may be at any time.
            if error.errno in _FULL or (self._chosen and error.errno != errno.ENOENT):
                raise
        return _entry.write_temporary(build)

    @staticmethod
    def _make(folder: Path) -> None:
        try:
            os.makedirs(folder)
        except FileExistsError:
            pass
        except OSError as error:
            raise _entry.cannot_write(folder, error) from None
