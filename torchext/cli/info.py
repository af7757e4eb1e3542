"""`python -m torchext info`: what was built."""

import argparse
import platform
from pathlib import Path

import torch

import torchext
from torchext._ops.library import BUILD, CUDA_PROBLEM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no options."""


def run(arguments: argparse.Namespace) -> None:
    cuda = "not built"
    if BUILD["cuda"]:
        cuda = f"built with CUDA {BUILD['cuda']} for {', '.join(BUILD['architectures'])}"
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    rows = {
        "torchext": f"{torchext.__version__} in {Path(torchext.__file__).parent}",
        "Python": platform.python_version(),
        "PyTorch": torch.__version__,
        "CPU library": f"built against PyTorch {BUILD['torch']}, runs under 2.10 and later",
        "CUDA library": f"{cuda}, loaded" if CUDA_PROBLEM is None else f"{cuda}. {CUDA_PROBLEM}",
        "GPUs": ", ".join(gpus) or "none visible",
    }
    for name, value in rows.items():
        print(f"{name + ':':14}{value}")
