"""The atomic writer that archives, the cache and checkpoints share."""

import os
import signal
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from torchext._files import Replacement, replacing


def write(path, data=b"new", **options):
    with replacing(path, **options) as file:
        file.write(data)


def content(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def killed(function, how=signal.SIGKILL):
    """Runs `function(die)` in a child."""
    if not (child := os.fork()):
        try:
            function(lambda *_: os.kill(os.getpid(), how))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -how


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="needs /dev/shm")
def test_a_file_under_dev_can_be_rewritten_while_it_is_read():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        write(path := Path(name) / "a", b"old")
        with replacing(path) as file:
            file.write(path.read_bytes() * 2)
        assert content(Path(name)) == {"a": b"oldold"}


def test_pipes_and_descriptors_are_written_in_place(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    with ThreadPoolExecutor(1) as pool:
        read = pool.submit(fifo.read_bytes)
        write(fifo)
        assert read.result() == b"new" and fifo.is_fifo()
    # As `>> log` does with /dev/stdout.
    with open(tmp_path / "log", "ab", buffering=0) as log:
        log.write(b"before ")
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{log.fileno()}")
        write(tmp_path / "stdout")
        log.write(b" after")
    assert (tmp_path / "log").read_bytes() == b"before new after"


def test_links_and_permissions_are_kept(tmp_path):
    (link := tmp_path / "link").symlink_to("real")
    write(link, b"old")
    link.chmod(0o640)
    with replacing(link) as file:
        assert os.fstat(file.fileno()).st_mode & 0o777 == 0o640
    assert link.is_symlink() and link.stat().st_mode & 0o777 == 0o640
    write(link, mode=0o600)
    assert link.stat().st_mode & 0o777 == 0o600 and content(tmp_path) == {"link": b"new", "real": b"new"}


def test_errors_name_the_target(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent/a'"):
        write(tmp_path / "absent/a")
    with pytest.raises(IsADirectoryError):
        write(tmp_path)
    with pytest.raises(ValueError, match="a twice"), Replacement() as files:
        files.open(tmp_path / "a"), files.open(tmp_path / "a")
    assert content(tmp_path) == {}


def write_pair(folder, data, second="scp"):
    with Replacement() as files:
        for name in ("ark", second):
            files.open(folder / name).write(data)


def test_a_failed_second_file_leaves_the_first(tmp_path):
    write_pair(tmp_path, b"old")
    with pytest.raises(OSError, match=r"No space.*/dev/full"):
        write_pair(tmp_path, b"new", "/dev/full")
    assert content(tmp_path) == {"ark": b"old", "scp": b"old"}


@pytest.mark.parametrize(
    ("step", "left"),
    [(0, {"ark": b"old", "scp": b"old"}), (1, {"ark": b"old", "scp": b"old"}), (2, {"ark": b"new"})],
)
def test_a_pair_never_mixes_old_and_new(tmp_path, monkeypatch, step, left):
    write_pair(tmp_path, b"old")
    steps, replace = iter(range(9)), os.replace

    def failing(*names):
        if next(steps) == step:
            raise OSError(5, "broken")
        replace(*names)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(OSError, match="broken"):
        write_pair(tmp_path, b"new")
    assert content(tmp_path) == left


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_next_writer_removes_what_a_killed_one_left(tmp_path, how):
    def dying(die):
        with replacing(tmp_path / "a"):
            die()

    write(tmp_path / "a", b"old")
    with replacing(tmp_path / "live") as live:
        killed(dying, how)
        assert len(content(tmp_path)) == 5
        write(tmp_path / "b")
        live.write(b"live")
    assert content(tmp_path) == {"a": b"old", "b": b"new", "live": b"live"}


def test_another_machines_file_goes_only_with_its_target(tmp_path):
    def dying(die):
        socket.gethostname = lambda: "elsewhere"
        with replacing(tmp_path / "a"):
            die()

    killed(dying)
    write(tmp_path / "b")
    assert len(content(tmp_path)) == 3
    write(tmp_path / "a")
    assert content(tmp_path) == {"a": b"new", "b": b"new"}


def test_writers_at_once(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write(tmp_path / "a", bytes([number]) * 50_000), range(40)))
    assert list(content(tmp_path)) == ["a"] and len(set(content(tmp_path)["a"])) == 1
