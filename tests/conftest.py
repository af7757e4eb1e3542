import os
import shutil
from pathlib import Path

import pytest

# Test processes outnumber the free cores, where OpenMP's idle threads would spin at the others' expense.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import torch

import torchext
from torchext._ops.library import CUDA_PROBLEM

NO_CUDA = CUDA_PROBLEM or (None if torch.cuda.is_available() else "there is no GPU")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)


def pytest_report_header():
    return f"torchext {torchext.__version__} in {Path(torchext.__file__).parent}, PyTorch {torch.__version__}"


def pytest_collection_modifyitems(items):
    for item in items:
        if NO_CUDA and item.get_closest_marker("cuda"):
            item.add_marker(pytest.mark.skip(reason=NO_CUDA))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """The folder of real files with expected values."""
    folder = os.environ.get("TORCHEXT_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("TORCHEXT_TEST_DATA does not name the folder of real test files")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def peer():
    """Finds a program of Kaldi, OpenFst or another peer: in TORCHEXT_TEST_TOOLS, else on PATH."""

    def find(name):
        path = shutil.which(name, path=os.environ.get("TORCHEXT_TEST_TOOLS")) or shutil.which(name)
        return path or pytest.skip(f"{name} is neither in TORCHEXT_TEST_TOOLS nor on PATH")

    return find
