"""What setup.py decides, without compiling or downloading anything."""

import importlib.metadata
import importlib.util
import re
from pathlib import Path

import pytest
import setuptools
import torch

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture
def setup_py(monkeypatch, tmp_path):
    """setup.py as a module, which builds in a temporary folder."""
    monkeypatch.setattr(setuptools, "setup", lambda **options: None)
    spec = importlib.util.spec_from_file_location("setup", ROOT / "setup.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.BUILD = tmp_path / "build" / "native"
    module.BUILD.mkdir(parents=True)
    (tmp_path / "csrc").symlink_to(ROOT / "csrc")
    return module


def test_building_names_an_old_pytorch(setup_py, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "2.9.1+cu128")
    with pytest.raises(SystemExit, match=r"needs PyTorch 2\.10 or later, and this is PyTorch 2\.9\.1"):
        setup_py.ninja_file(None)


def test_the_record_of_a_build_changes_with_its_source(setup_py, tmp_path):
    setup_py.ROOT = tmp_path / "checkout"
    records = {setup_py.build_record(None)}
    for name in ("torchext/matrix/_new.py", "csrc/matrix/new/op.cpp", "csrc/core/new.h"):
        (setup_py.ROOT / name).parent.mkdir(parents=True)
        (setup_py.ROOT / name).write_text("new")
        records.add(setup_py.build_record(None))
    assert len(records) == 4 and setup_py.build_record(None) in records


@pytest.fixture
def toolkit(setup_py, monkeypatch, tmp_path):
    """What setup.py makes of a list of architectures, with an nvcc that only describes itself."""

    def find(listed, version="13.0", targets="75 80 86 87 89 90 100 103 110 120 121", torch_cuda="13.2"):
        (tmp_path / "bin").mkdir(exist_ok=True)
        answer = f"release {version}, " + " ".join(f"sm_{target}" for target in targets.split())
        (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\necho {answer}\n")
        (tmp_path / "bin/nvcc").chmod(0o755)
        (tmp_path / "version.py").write_text(f"cuda = {torch_cuda!r}")
        monkeypatch.setattr(setup_py, "find_torch", lambda: tmp_path)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", listed)
        monkeypatch.delenv("TORCHEXT_CUDA", raising=False)
        return setup_py.find_toolkit()

    return find


@pytest.mark.parametrize(
    ("listed", "built", "noted"),
    [
        ("", "7.5 8.0 9.0 10.0 12.0+PTX", ""),
        ("Turing 9.0", "7.5+PTX 9.0", ""),
        ("Blackwell", "10.0 10.3 12.0 12.1+PTX", ""),
        ("Ampere+Tegra;9.0a;8.0;8.0+PTX", "8.0+PTX 8.7 9.0a", ""),
        ("5.2 6.0 6.1 7.0 7.5 8.0 8.6+PTX", "7.5 8.0 8.6+PTX", "7.0 is left out"),
        ("Pascal;Hopper", "9.0+PTX", "6.1+PTX is left out"),
        ("7.0+PTX", "7.5+PTX", "7.0+PTX is left out"),
    ],
)
def test_architectures_are_read_as_pytorch_reads_them(toolkit, capsys, listed, built, noted):
    assert toolkit(listed).architectures == built.split()
    notes = capsys.readouterr().err
    assert noted in notes and bool(notes) == bool(noted)


def test_architectures_reach_nvcc(setup_py, toolkit):
    assert re.findall(r"-gencode=([^' ]*)", setup_py.ninja_file(toolkit("7.5 9.0+PTX")))[:2] == [
        "arch=compute_75,code=[sm_75]",
        "arch=compute_90,code=[sm_90,compute_90]",
    ]


def test_an_older_nvcc_gives_newer_gpus_ptx(toolkit, capsys):
    found = toolkit("", "12.4", "50 70 75 80 86 89 90", "12.6")
    assert found.architectures == ["7.5", "8.0", "9.0+PTX"]
    assert "does not know 10.0" in capsys.readouterr().err


def test_native_means_the_visible_gpus(setup_py, toolkit, monkeypatch):
    monkeypatch.setattr(setup_py, "visible_gpus", lambda: ["8.9", "8.0", "8.9"])
    assert toolkit("native").architectures == ["8.0", "8.9"]
    monkeypatch.setattr(setup_py, "visible_gpus", list)
    assert toolkit("native") is None


def test_the_visible_gpus_are_pytorchs(setup_py):
    theirs = [torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count())]
    if torch.version.cuda is None:
        pytest.skip("this PyTorch cannot see GPUs")
    assert list(map(setup_py.numbers, setup_py.visible_gpus())) == theirs


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sm_90"], r"expected entries such as 8\.0 or 9\.0\+PTX, got 'sm_90'"),
        (["6.1 7.0"], r"expected an entry of 7\.5 or more"),
        (["8.0", "12.2"], r"needs nvcc 12\.4 or later, and .*nvcc is 12\.2"),
    ],
)
def test_what_cannot_be_built_is_named(toolkit, arguments, message):
    with pytest.raises(SystemExit, match=message):
        toolkit(*arguments)


def test_a_toolkit_of_another_major_version_is_named(toolkit, capsys):
    assert toolkit("8.0", torch_cuda="12.8").version == "13.0"
    assert "is CUDA 13.0, and this PyTorch was built for CUDA 12.8" in capsys.readouterr().err
