"""Loading the native libraries."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.torch_version import TorchVersion

import torchext
from torchext._ops import library as _library


def test_each_cuda_problem_says_what_to_do(monkeypatch):
    assert "Install the CUDA toolkit" in _library._load_cuda(None)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "Install a PyTorch built for CUDA 13" in _library._load_cuda("13.0")
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    assert "built with CUDA 13.0 and PyTorch with CUDA 12.8" in _library._load_cuda("13.0")


def test_an_old_pytorch_is_named(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1+cpu"))
    with pytest.raises(ImportError, match=r"needs PyTorch 2\.10 or later, and this is PyTorch 2\.9\.1"):
        _library._load_cpu()


def test_a_missing_or_damaged_library_says_what_to_do(monkeypatch, tmp_path):
    monkeypatch.setattr(_library, "_FOLDER", tmp_path / "torchext" / "_native")
    with pytest.raises(ImportError, match=r"is not in .*torchext/_native\. In a checkout, run `make build`"):
        _library._load_cpu()
    _library._FOLDER.mkdir(parents=True)
    (_library._FOLDER / "cpu.so").write_text("not a library")
    with pytest.raises(ImportError, match=r"did not load \(.*cpu\.so: file too short\).*reinstall"):
        _library._load_cpu()


def test_a_meta_tensor_among_real_ones_is_refused():
    logits, scores = torch.randn(1, 2, 11), torch.zeros(1, 2, device="meta")
    with pytest.raises(ValueError, match="beam_scores: expected device cpu, where logits is, got meta"):
        torchext.attention.beam_step(logits, scores, 3)
    assert torchext.attention.beam_step(logits.to("meta"), scores, 3)[0].shape == (1, 3)


def copy_package(tmp_path, source="0"):
    """Without its CUDA library. A Python that starts in `tmp_path` imports the copy."""
    ignore = shutil.ignore_patterns("_native", "corpus")
    shutil.copytree(Path(torchext.__file__).parent, tmp_path / "torchext", ignore=ignore)
    built = tmp_path / "torchext" / "_native"
    built.mkdir(parents=True)
    shutil.copy(_library._FOLDER / "cpu.so", built)
    (built / "build.json").write_text(json.dumps({"torch": "2.10", "cuda": None, "source": source}))


def test_an_upgrade_does_not_run_what_was_compiled_for_the_build_before(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    program = (
        "import torch, torchext\n"
        "packed = torch.ones(3, requires_grad=True)\n"
        "function = torch.compile(lambda x: torch.ops.torchext.update_packed_diagonal(x, 2.0, 0.0))\n"
        "print(torch.autograd.grad(function(packed), packed, torch.ones(3))[0].tolist())"
    )
    for source, scale, expected in [
        ("old", "-scale", "[-2.0, 1.0, -2.0]"),
        ("new", "scale", "[2.0, 1.0, 2.0]"),
    ]:
        copy_package(tmp_path / source, source)
        formulas = tmp_path / source / "torchext" / "matrix" / "_triangles.py"
        formulas.write_text(formulas.read_text().replace("(grad, scale, 0.0)", f"(grad, {scale}, 0.0)"))
        result = subprocess.run(
            [sys.executable, "-c", program], cwd=tmp_path / source, capture_output=True, text=True
        )
        assert result.stdout.strip() == expected, result.stderr


def test_a_build_without_cuda(device, tmp_path):
    copy_package(tmp_path)
    program = (
        "import sys, torchext, torchext.cli\n"
        "torchext.cli.main(['info'])\n"
        "batch = torchext.LatticeBatch.from_lattices([torchext.Lattice.from_paths([[0]], [-2.0])])\n"
        "print('total', torchext.lattice.log_partition(None, batch.to(sys.argv[1])).item())"
    )
    result = subprocess.run(
        [sys.executable, "-c", program, device.type], cwd=tmp_path, capture_output=True, text=True
    )
    assert "CUDA library: not built" in result.stdout
    if device.type == "cpu":
        assert "total -2.0" in result.stdout
    else:
        assert "RuntimeError: torchext was built without its CUDA library" in result.stderr
