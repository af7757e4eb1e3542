"""Options that several commands have, and their types."""

import argparse
import math

import torch

from torchext._ops.library import require_cuda


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, 0 or more, got {text!r}")
    return int(text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text)


def _device(text: str) -> torch.device:
    try:
        return torch.device(text)
    except RuntimeError:  # which argparse would not catch
        raise argparse.ArgumentTypeError(f"expected cpu, cuda or cuda:N, got {text!r}") from None


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", type=_device, metavar="D", help="cpu, cuda or cuda:N (default: the GPU, if there is one)"
    )


def chosen_device(arguments: argparse.Namespace) -> torch.device:
    """The device of `add_device`'s option, once it is known that torchext can use it."""
    device: torch.device | None = arguments.device
    if device is None:
        try:
            require_cuda()
        except RuntimeError:
            return torch.device("cpu")
        return torch.device("cuda")
    if device.type == "cuda":
        require_cuda()
        if not 0 <= (device.index or 0) < torch.cuda.device_count():
            raise ValueError(f"--device: expected one of {torch.cuda.device_count()} GPUs, got '{device}'")
    elif device.type != "cpu":
        raise ValueError(f"--device: expected cpu, cuda or cuda:N, got '{device}'")
    return device
