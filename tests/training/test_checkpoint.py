import argparse
import errno
import io
import os
import resource
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.training.processes import on_ranks, values
from torchext import FormatError
from torchext.training import load_checkpoint, save_checkpoint

STATE = {"weights": torch.arange(6.0).reshape(2, 3), "step": 7, "nested": {"rates": [0.5, None]}}
SETTINGS = {"seed": 1, "criterion": "smbr", "scale": 0.1, "phones": [1, 2]}


@pytest.fixture
def path(tmp_path):
    save_checkpoint(tmp_path / "my [run].pt", STATE, SETTINGS)
    return tmp_path / "my [run].pt"


def check(state):
    assert state["weights"].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert state | {"weights": None} == {"weights": None, "step": 7, "nested": {"rates": [0.5, None]}}


def test_format_version_1(path):
    """version-1.pt is never written again: it stands for the checkpoints that users hold."""
    kept = Path(__file__).with_name("version-1.pt")
    check(load_checkpoint(kept, SETTINGS))
    for file in (kept, path):
        content = torch.load(file, weights_only=True)
        check(content.pop("state"))
        assert content == {"format": "torchext checkpoint", "version": 1, "settings": SETTINGS}


def test_tensors_come_back_on_the_host(tmp_path, device):
    save_checkpoint(tmp_path / "new/folders/file", STATE | {"weights": STATE["weights"].to(device)})
    state = load_checkpoint(str(tmp_path / "new/folders/file"), {})
    check(state)
    assert state["weights"].is_cpu


def test_other_settings(path):
    check(load_checkpoint(path))
    check(load_checkpoint(path, SETTINGS | {"seed": 1.0, "phones": (1, 2)}))
    with pytest.raises(ValueError, match=r"run\].pt is from a run with other settings") as caught:
        load_checkpoint(path, {"seed": 2, "criterion": "smbr", "phones": [1, 2], "data": Path("x")})
    assert str(caught.value).endswith(
        "seed was 1 and is now 2; data was not set and is now 'x'; scale was 0.1 and is now not set"
    )


def test_a_cut_or_a_changed_byte_is_never_misread(path):
    whole = path.read_bytes()
    for size in range(0, len(whole), 23):
        path.write_bytes(whole[:size])
        with pytest.raises(FormatError, match="damaged or cut off"):
            load_checkpoint(path)
    refused = 0
    # Each byte of the zip's directory, which has no checksum, and a third of the others.
    directory = whole.index(b"PK\x01\x02")
    for place in [*range(0, directory, 3), *range(directory, len(whole))]:
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x11]) + whole[place + 1 :])
        try:
            state = load_checkpoint(path, SETTINGS)
        except FormatError as error:
            assert str(path) in str(error)
            refused += 1
        else:
            check(state)  # padding, or a date
    assert refused > len(whole) / 6


class Runs:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def test_foreign_and_newer_files(path, tmp_path):
    content = torch.load(path)
    for other, message in [
        (torch.nn.Linear(1, 1).state_dict(), "not a torchext checkpoint: it is a PyTorch file of something"),
        (torch.ones(2), "not a torchext checkpoint"),
        ({"format": torch.ones(2)}, "not a torchext checkpoint"),
        (content | {"state": Runs(tmp_path / "ran")}, "weights_only=True: it holds .*mkdir"),
        (content | {"version": 2}, "format version 2, and this torchext reads version 1: upgrade"),
        (content | {"version": "1"}, "damaged: expected a format version"),
        (content | {"state": None}, "damaged"),
    ]:
        torch.save(other, path)
        with pytest.raises(FormatError, match=message):
            load_checkpoint(path)
    assert not (tmp_path / "ran").exists()
    with zipfile.ZipFile(zipped := io.BytesIO(), "w") as archive:
        archive.writestr("notes", "text")
    for data in (b"some text", zipped.getvalue()):
        path.write_bytes(data)
        with pytest.raises(FormatError, match="not a torchext checkpoint"):
            load_checkpoint(path)
    with pytest.raises(FileNotFoundError):
        load_checkpoint(tmp_path / "absent")


def test_what_could_not_be_loaded_is_not_saved(path, tmp_path):
    with pytest.raises(TypeError, match=r"weights_only=True, got argparse\.Namespace"):
        save_checkpoint(path, {"options": argparse.Namespace()})
    with pytest.raises(TypeError, match=r"settings\['scale'\]: expected a number.* got float64"):
        save_checkpoint(path, STATE, {"scale": np.float64(1)})
    with pytest.raises(TypeError, match="state: expected a dict, got Linear"):
        save_checkpoint(path, torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="expected a file, got a folder"):
        save_checkpoint(tmp_path, STATE)
    with pytest.raises(OSError, match="cannot write the checkpoint"):
        save_checkpoint(path / "inside", STATE)
    check(load_checkpoint(path))
    assert list(tmp_path.iterdir()) == [path]


def test_links_permissions_and_checksums_are_kept(path, tmp_path):
    path.chmod(0o640)
    (tmp_path / "latest").symlink_to(path)
    torch.serialization.set_crc32_options(False)
    try:
        save_checkpoint(tmp_path / "latest", {"step": 8})
        assert not torch.serialization.get_crc32_options()
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_checkpoint(path) == {"step": 8} and path.stat().st_mode & 0o777 == 0o640


def save_until_the_file_is_too_large(path, kill):
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    if kill:
        signal.signal(signal.SIGXFSZ, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(OSError, match="cannot write the checkpoint") as caught:
        save_checkpoint(path, {"weights": torch.ones(100_000)})
    return caught.value.errno


def test_a_full_disk_or_a_kill_while_writing_leaves_the_old_checkpoint(path, tmp_path):
    assert values(on_ranks(0, save_until_the_file_is_too_large, path, False)) == [errno.EFBIG]
    assert list(tmp_path.iterdir()) == [path]
    assert on_ranks(0, save_until_the_file_is_too_large, path, True)[0].status == -signal.SIGKILL
    assert [file.stat().st_size for file in tmp_path.glob("*.partial")] == [100_000]
    check(load_checkpoint(path))
    save_checkpoint(tmp_path / "next.pt", STATE)
    assert sorted(tmp_path.iterdir()) == [path, tmp_path / "next.pt"]


def test_writers_and_readers_at_once(path):
    def work(number):
        save_checkpoint(path, {"weights": torch.full([50_000], number)})
        return len(load_checkpoint(path)["weights"].unique())

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(24))) == {1}
