"""Checkpoints that are whole or absent, say what they are, and run no code when loaded.

Version 1 is a `torch.save` file of {"format": "torchext checkpoint", "version": 1, "settings": ...,
"state": ...}.
"""

import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch

from torchext._files import replacing
from torchext.structures import FormatError

_FORMAT = "torchext checkpoint"
_VERSION = 1
_ZIP_MAGIC = b"PK\x03\x04"


def save_checkpoint(
    path: str | os.PathLike[str], state: Mapping[str, Any], settings: Mapping[str, Any] | None = None
) -> None:
    """Replaces the file at `path` in one step: a kill or a failure leaves the old checkpoint or the new.

    Call it on one rank.

    Args:
        path: the file. Missing folders are made.
        state: whatever loads under `weights_only=True`: tensors, numbers, strings, lists and dicts of them.
        settings: what a run must share with this one to resume it, as numbers, strings, None and lists.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"state: expected a dict, got {type(state).__name__}")
    state = state if isinstance(state, dict) else dict(state)
    content = {"format": _FORMAT, "version": _VERSION, "settings": _plain_settings(settings), "state": state}
    final = Path(os.path.realpath(os.path.expanduser(path)))
    if final.exists() and not final.is_file():
        raise ValueError(f"path: expected a file, got {'a folder' if final.is_dir() else 'a device'}: {path}")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        with replacing(final) as file:
            _write(content, file)
    except OSError as error:
        raise OSError(error.errno, f"cannot write the checkpoint {path}: {error.strerror}") from None


def load_checkpoint(
    path: str | os.PathLike[str], settings: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The state that `save_checkpoint` was given, with its tensors on the CPU.

    Raises `FileNotFoundError` if there is no file, `FormatError` if it is damaged, not a checkpoint, or of a
    newer format, and `ValueError` if `settings` are given and differ from the saved ones.

    Args:
        path: a file that `save_checkpoint` wrote.
        settings: this run's, as for `save_checkpoint`. None accepts any.
    """
    expected = _plain_settings(settings)
    with open(os.path.expanduser(path), "rb") as file:
        content = _read(file, os.fspath(path))
    marker = content.get("format") if isinstance(content, dict) else None
    if not isinstance(marker, str) or marker != _FORMAT:
        raise FormatError(f"{path} is not a torchext checkpoint: it is a PyTorch file of something else")
    version, saved, state = (content.get(name) for name in ("version", "settings", "state"))
    if type(version) is int and version > _VERSION:
        raise FormatError(
            f"{path} is a checkpoint of format version {version}, and this torchext reads version "
            f"{_VERSION}: upgrade torchext"
        )
    if not (
        type(version) is int and version == _VERSION and isinstance(saved, dict) and isinstance(state, dict)
    ):
        raise FormatError(f"{path} is damaged: expected a format version, settings and a state")
    if settings is not None and (differences := list(_differences(saved, expected))):
        raise ValueError(f"{path} is from a run with other settings: {'; '.join(differences)}")
    return state


def _plain_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    def plain(name: str, value: object) -> object:
        if isinstance(value, list | tuple):
            return [plain(name, entry) for entry in value]
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if value is None or type(value) in (bool, int, float, str):
            return value
        raise TypeError(
            f"settings[{name!r}]: expected a number, a string, None or a list, got {type(value).__name__}"
        )

    if not isinstance(settings, Mapping | None):
        raise TypeError(f"settings: expected a dict, got {type(settings).__name__}")
    return {str(name): plain(name, value) for name, value in (settings or {}).items()}


def _differences(saved: dict[str, Any], given: dict[str, Any]) -> Iterator[str]:
    for name in given | saved:
        was, now = (repr(side[name]) if name in side else "not set" for side in (saved, given))
        # By value, 1 is 1.0. By spelling, NaN is NaN.
        if was != now and not (name in saved and name in given and saved[name] == given[name]):
            yield f"{name} was {was} and is now {now}"


def _write(content: dict[str, Any], file: BinaryIO) -> None:
    checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(content, file)
    except RuntimeError as error:
        # PyTorch's writer fails again as it closes, and that hides the full disk.
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    finally:
        torch.serialization.set_crc32_options(checksums)
    file.flush()
    # Finding out on resuming would be too late. Mapping the file reads no tensor.
    try:
        torch.load(file.name, "cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise TypeError(
            f"state: expected what loads under weights_only=True, got {_unsafe_names(file.name)}"
        ) from None


def _unsafe_names(path: str) -> str:
    with suppress(Exception):
        if names := torch.serialization.get_unsafe_globals_in_checkpoint(path):
            return ", ".join(sorted(names))
    return "other objects"


def _read(file: BinaryIO, name: str) -> Any:
    head = file.read(len(_ZIP_MAGIC))
    if not _ZIP_MAGIC.startswith(head):
        raise FormatError(f"{name} is not a torchext checkpoint, or is damaged: it begins with {head!r}")
    # torch.load looks at no checksum, and zipfile raises many kinds of error.
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            # PyTorch sets neither, and no checksum covers them.
            plain = not any(entry.compress_type or entry.external_attr for entry in entries)
            failed = archive.testzip() if plain else None
    except Exception as error:
        raise FormatError(f"{name} is damaged or cut off ({error})") from None
    if failed is not None:
        raise FormatError(f"{name} is damaged: {failed} does not match its checksum")
    if not plain or not any(entry.filename.endswith("/data.pkl") for entry in entries):
        raise FormatError(f"{name} is damaged, or is not a torchext checkpoint but another zip file")
    file.seek(0)
    try:
        return torch.load(file, "cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError:
        raise FormatError(
            f"{name} is not a torchext checkpoint that loads under weights_only=True: it holds "
            f"{_unsafe_names(file.name)}"
        ) from None
    except MemoryError:
        raise
    except Exception as error:
        raise FormatError(f"{name} is damaged, or is not a torchext checkpoint ({error})") from None
