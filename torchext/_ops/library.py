"""Loads the native libraries."""

import ctypes
import json
from pathlib import Path
from typing import Any

import torch

_REINSTALL = "reinstall torchext from its source (`pip install --force-reinstall --no-deps .`)"
_FOLDER = Path(__file__).parents[1] / "_native"
#: The libraries, for what they export besides operators.
LOADED: list[ctypes.CDLL] = []


def _load(name: str) -> None:
    torch.ops.load_library(str(_FOLDER / name))
    LOADED.append(ctypes.CDLL(str(_FOLDER / name)))


def _load_cpu() -> dict[str, Any]:
    if torch.__version__ < "2.10.0a0":
        raise ImportError(f"torchext needs PyTorch 2.10 or later, and this is PyTorch {torch.__version__}.")
    if not (_FOLDER / "cpu.so").exists():
        raise ImportError(
            f"torchext's native library is not in {_FOLDER}. In a checkout, run `make build` or "
            "`pip install -e .`; to use an installed copy, start Python in another folder."
        )
    try:
        _load("cpu.so")
    except OSError as error:
        raise ImportError(
            f"torchext's native library did not load ({error.__cause__ or error}). A wheel from a newer "
            f"system can cause this. To mend it, {_REINSTALL}."
        ) from None
    record: dict[str, Any] = json.loads((_FOLDER / "build.json").read_text())
    return record


def _load_cuda(built_for: str | None) -> str | None:
    """Loads the CUDA library, or says why that is impossible and what would help."""
    if built_for is None:
        return (
            "torchext was built without its CUDA library, because nvcc was not found or TORCHEXT_CUDA=0 was "
            f"set. Install the CUDA toolkit, put nvcc on PATH or set CUDA_HOME, and {_REINSTALL}."
        )
    major = built_for.split(".")[0]
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} has no CUDA support. Install a PyTorch built for CUDA {major}."
    if torch.version.cuda.split(".")[0] != major:
        return (
            f"torchext was built with CUDA {built_for} and PyTorch with CUDA {torch.version.cuda}. Install a "
            f"PyTorch built for CUDA {major}, or with nvcc {torch.version.cuda} on PATH {_REINSTALL}."
        )
    try:
        _load("cuda.so")
    except OSError as error:
        return f"torchext's CUDA library did not load ({error.__cause__ or error}). To mend it, {_REINSTALL}."
    return None


BUILD = _load_cpu()
#: Why CUDA tensors cannot be used, or None if the CUDA library is loaded.
CUDA_PROBLEM = _load_cuda(BUILD["cuda"])
LIBRARY = torch.library.Library("torchext", "FRAGMENT")


def constants(*names: str) -> list[int]:
    """The numbers that C++ exports under these names: see csrc/core/constants.h."""
    return [ctypes.c_int64.in_dll(LOADED[0], f"torchext_constant_{name}").value for name in names]


def require_cuda() -> None:
    """Raises a RuntimeError that says what is missing, unless the operators can run on a GPU."""
    if CUDA_PROBLEM is not None:
        raise RuntimeError(CUDA_PROBLEM)
    if not torch.cuda.is_available():
        raise RuntimeError("PyTorch sees no GPU. Check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES.")
