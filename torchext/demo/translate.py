"""Trains a small encoder-decoder to turn spelled-out dates into digits, then decodes by beam search."""

import argparse
import random

import torch
from torch import Tensor

from torchext.cli.options import add_device, chosen_device, count
from torchext.demo.loop import Batches
from torchext.demo.loop import train as train_stage
from torchext.demo.translate_dates import decode_digits, encode_digits, encode_words, random_date
from torchext.demo.translate_model import BeamSearch, Translator

_BATCH = 64
_HELD_OUT = 200
_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="seeds the weights and the data's order"
    )
    parser.add_argument("--steps", type=count, default=300, metavar="N", help="training steps")
    parser.add_argument("--beam", type=count, default=5, metavar="N", help="hypotheses a date")


def train(model: Translator, steps: int, generator: random.Random, held_out: set[str]) -> None:
    """Trains on fresh dates, leaving out those whose digits are in `held_out`."""

    def fresh_batch(_: list[int]) -> tuple[Tensor, ...]:
        dates = (random_date(generator) for _ in range(_BATCH))
        words, digits = zip(*(date for date in dates if date[1] not in held_out), strict=True)
        return *encode_words(words, torch.device("cpu")), *encode_digits(digits, torch.device("cpu"))

    batches = Batches(range(steps), [1] * steps, fresh_batch, model.output.weight.device, max_frames=1)
    # The model computes its own loss.
    train_stage(
        "training",
        model,
        lambda batch: model.loss(*batch),
        lambda loss, _: loss,
        batches,
        1,
        0.015,
        max_norm=1.0,
    )


def run(arguments: argparse.Namespace) -> None:
    device = chosen_device(arguments)
    torch.manual_seed(arguments.seed)
    generator = random.Random(arguments.seed)
    words, digits = zip(*(random_date(generator) for _ in range(_HELD_OUT)), strict=True)
    model = Translator().to(device)
    train(model, arguments.steps, generator, set(digits))
    print(f"Trained for {arguments.steps} steps on {device}.")

    symbols, scores = BeamSearch(model, *encode_words(words, device), arguments.beam).run()
    found = [decode_digits(row) for row in symbols[:, 0].tolist()]
    for source, translation, score in zip(words[:_SHOWN], found, scores[:, 0].tolist(), strict=False):
        print(f"  {source:<64} {translation:<11} {score:7.3f}")
    right = sum(translation == wanted for translation, wanted in zip(found, digits, strict=True))
    how = "each step a replay of one CUDA graph" if device.type == "cuda" else "on the CPU"
    print(f"{right} of {len(digits)} unseen dates are right, with a beam of {arguments.beam}, {how}.")
