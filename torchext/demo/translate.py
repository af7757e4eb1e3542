"""Trains a small encoder-decoder to turn spelled-out dates into digits, then decodes by beam search."""

import argparse
import random

import torch
from tqdm import tqdm

from torchext._ops.library import CUDA_PROBLEM, require_cuda
from torchext.demo.translate_dates import decode_digits, encode_digits, encode_words, random_date
from torchext.demo.translate_model import BeamSearch, Translator

_BATCH = 64
_HELD_OUT = 200
_SHOWN = 5


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N; by default a GPU if there is one")
    parser.add_argument("--steps", type=_positive, default=300, help="training steps (default: %(default)s)")
    parser.add_argument("--beam", type=_positive, default=5, help="hypotheses a date (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0)


def _device(name: str | None) -> torch.device:
    device = torch.device(name or ("cuda" if torch.cuda.is_available() and CUDA_PROBLEM is None else "cpu"))
    if device.type == "cuda":
        require_cuda()
    elif device.type != "cpu":
        raise ValueError(f"--device: expected cpu, cuda or cuda:N, got {name!r}")
    return device


def train(model: Translator, steps: int, generator: random.Random, held_out: set[str]) -> float:
    """Trains on fresh dates, leaving out those whose digits are in `held_out`, and returns the last loss."""
    device = model.output.weight.device
    optimizer = torch.optim.Adam(model.parameters(), lr=0.015)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    for _ in tqdm(range(steps), desc="training", disable=None, leave=False):
        dates = (random_date(generator) for _ in range(_BATCH))
        words, digits = zip(*(date for date in dates if date[1] not in held_out), strict=True)
        loss = model.loss(*encode_words(words, device), *encode_digits(digits, device))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return loss.item()


def run(arguments: argparse.Namespace) -> None:
    device = _device(arguments.device)
    torch.manual_seed(arguments.seed)
    generator = random.Random(arguments.seed)
    words, digits = zip(*(random_date(generator) for _ in range(_HELD_OUT)), strict=True)
    model = Translator().to(device)
    loss = train(model, arguments.steps, generator, set(digits))
    print(f"Trained for {arguments.steps} steps on {device}, to a loss of {loss:.3f} a symbol.")

    symbols, scores = BeamSearch(model, *encode_words(words, device), arguments.beam).run()
    found = [decode_digits(row) for row in symbols[:, 0].tolist()]
    for source, translation, score in zip(words[:_SHOWN], found, scores[:, 0].tolist(), strict=False):
        print(f"  {source:<64} {translation:<11} {score:7.3f}")
    right = sum(translation == wanted for translation, wanted in zip(found, digits, strict=True))
    how = "each step a replay of one CUDA graph" if device.type == "cuda" else "on the CPU"
    print(f"{right} of {len(digits)} unseen dates are right, with a beam of {arguments.beam}, {how}.")
