"""`python -m torchext demo`: trains a network with cross-entropy, then with a lattice loss.

This file is the one to copy, and a copy runs as a script. docs/demo.md describes the options, the folders
and the figures, and docs/scaling.md what happens under `torchrun` and after a kill.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torchext import decode
from torchext.cli.options import add_device, chosen_device, positive, whole
from torchext.data import Batch, collate
from torchext.demo.folders import SHIPPED, Corpus, read_corpus
from torchext.demo.loop import Batches, train
from torchext.demo.network import Network
from torchext.demo.progress import Progress
from torchext.demo.ranks import Ranks, joining
from torchext.demo.report import Result, print_results, word_errors
from torchext.lattice import LatticeBatch, WordLatticeBatch, align_edges, best_path, smbr_loss
from torchext.nn import MMILoss, MPFELoss, SMBRLoss
from torchext.training import mean_over_ranks

CRITERIA = {"smbr": "sMBR", "mpfe": "MPFE", "mmi": "MMI"}
# About three hours of speech, which take a few hundred megabytes.
MOST_FRAMES_IN_MEMORY = 1_000_000
# Kaldi's for denominator lattices.
FRESH_SEARCH: dict[str, Any] = {"beam": 13.0, "lattice_beam": 7.0, "max_active": 5000}
# The options that a resumed run must repeat. The device, the workers and the number of ranks may change.
SETTINGS = ("criterion", "ce_epochs", "epochs", "learning_rate", "batch_frames", "seed")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    number = partial(parser.add_argument, metavar="N")
    parser.add_argument("--data", type=Path, default=SHIPPED, metavar="DIR", help="a Kaldi or HTK folder")
    parser.add_argument(
        "--graph", type=Path, metavar="FILE", help="decodes held-out speech; without it, DIR/HCLG.fst"
    )
    parser.add_argument(
        "--fresh-lattices",
        action="store_true",
        help="make each step's lattices from the graph, and read none",
    )
    add_device(parser)
    number("--seed", type=whole, default=0, help="seeds the weights and the data's order")
    parser.add_argument("--criterion", choices=CRITERIA, default="smbr", help="the lattice loss")
    number(
        "--acoustic-scale",
        type=positive,
        help="weighs the scores; without it 0.1, or what HTK's lattices say",
    )
    number("--ce-epochs", type=whole, default=8, help="epochs of cross-entropy")
    number("--epochs", type=whole, default=4, help="epochs of the lattice loss")
    number("--learning-rate", type=positive, default=3e-4, help="Adam's first rate for the lattice loss")
    number(
        "--batch-frames", type=positive, default=2000, help="frames in a step of all ranks, padding included"
    )
    number("--workers", type=whole, default=0, help="processes that read and collate")
    parser.add_argument("--checkpoint", type=Path, metavar="FILE", help="save here, and resume if it exists")
    number(
        "--checkpoint-every",
        type=whole,
        default=100,
        help="steps between checkpoints, besides each epoch's end",
    )


def run(arguments: argparse.Namespace) -> None:
    with joining(chosen_device(arguments)) as (ranks, device):
        run_rank(arguments, ranks, device)


def run_rank(arguments: argparse.Namespace, ranks: Ranks, device: torch.device) -> None:
    corpus = read_corpus(arguments.data, arguments.graph, arguments.fresh_lattices)
    for name, part in (("train", corpus.train), ("held out", corpus.dev)):
        keys = ", ".join(part.keys[:2]) + ", ..." * (len(part) > 2)
        print(f"{name}: {sum(part.lengths):,} frames in {len(part):,} of the utterances ({keys})")
    method = "rescoring the lattices" if corpus.graph is None else f"decoding with {corpus.graph_file}"
    print(f"word errors: against {corpus.transcript_file}, by {method}")
    acoustic_scale = arguments.acoustic_scale or corpus.acoustic_scale
    settings = {f"--{name.replace('_', '-')}": getattr(arguments, name) for name in SETTINGS}
    settings |= {"--acoustic-scale": acoustic_scale, "--data": corpus.fingerprint()}
    if arguments.fresh_lattices or arguments.graph:
        settings |= {"--fresh-lattices": arguments.fresh_lattices, "--graph": corpus.graph_fingerprint()}
    # Ranks that disagree on the number of steps would wait for each other for ever.
    ranks.require_same(settings)
    progress = Progress(ranks, arguments.checkpoint, arguments.checkpoint_every, settings)
    train_batches, dev_batches = (
        batches_of(part, corpus, device, arguments, ranks) for part in (corpus.train, corpus.dev)
    )

    torch.manual_seed(arguments.seed)
    if progress.resumes:  # the checkpoint has the statistics
        mean, deviation = torch.zeros(corpus.width), torch.ones(corpus.width)
        log_prior = torch.zeros(corpus.num_pdfs, device=device)
    else:
        mean, deviation, log_prior = statistics(train_batches, corpus.num_pdfs)
    network = Network(mean, deviation, corpus.num_pdfs).to(device)
    progress.follow(network, log_prior)
    model = ranks.parallel(network, network.mean.expand(1, 1, -1), torch.ones(1, device=device))
    size = sum(parameter.numel() for parameter in network.parameters())
    print(f"network: {size:,} parameters, {corpus.num_pdfs:,} pdfs, on {device}")

    # The losses take raw logits, and subtract the prior themselves.
    scoring: dict[str, Any] = {
        "acoustic_scale": acoustic_scale,
        "word_penalty": corpus.word_penalty,
        "log_prior": log_prior,
    }
    phones = corpus.silence_phones
    silence: dict[str, Any] = {"silence_phones": phones, "one_silence_class": bool(phones)}
    criterion = {
        "smbr": SMBRLoss(**scoring, **silence, zero_infinity=True, return_stats=True),
        "mpfe": MPFELoss(**scoring, **silence, zero_infinity=True, return_stats=True),
        "mmi": MMILoss(**scoring, drop_frames=True, zero_infinity=True, return_stats=True),
    }[arguments.criterion]

    graph = None if corpus.graph is None else corpus.graph.to(device)

    def lattices_for(logits: Tensor, batch: Any) -> LatticeBatch:
        if graph is not None and arguments.fresh_lattices:
            return decode.make_lattices(logits, graph, batch.lengths, **FRESH_SEARCH, **scoring)
        # HTK's edges hold models and durations, so their pdfs are found anew from the current scores.
        if isinstance(batch.lattices, WordLatticeBatch):
            return align_edges(logits, batch.lattices, log_prior=log_prior)
        stored: LatticeBatch = batch.lattices
        return stored

    def forward(batch: Any) -> Any:
        return model(batch.features, batch.lengths)

    def forward_for_lattices(batch: Any) -> Any:
        # Stored lattices need few of the logits. On a GPU, this small network's are not worth saving.
        stored = isinstance(batch.lattices, LatticeBatch) and not arguments.fresh_lattices
        return model(batch.features, batch.lengths, stored and device.type == "cpu")

    def cross_entropy(logits: Tensor, batch: Any) -> Tensor:
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), batch.targets.pdfs.flatten())
        return mean_over_ranks(loss, batch.lengths, group=ranks.group)

    def lattice_loss(logits: Tensor, batch: Any) -> Tensor:
        loss, stats = criterion(logits, lattices_for(logits, batch), batch.targets)
        return mean_over_ranks(loss, stats.frames.masked_fill(stats.no_path, 0), group=ranks.group)

    title = CRITERIA[arguments.criterion]
    stages = (
        ("cross-entropy", forward, cross_entropy, arguments.ce_epochs, 3e-3),
        (title, forward_for_lattices, lattice_loss, arguments.epochs, arguments.learning_rate),
    )
    remaining = stages[len(progress.results) :]
    if progress.resumes:
        where = "training is over"
        for name, *_, epochs, _ in remaining[:1]:
            where = f"{name}, after step {progress.step:,} of {epochs * train_batches.steps:,}"
        print(f"resuming from {arguments.checkpoint}: {where}")
    for name, outputs, loss, epochs, rate in remaining:
        times = train(name, model, outputs, loss, train_batches, epochs, rate, progress=progress)
        figures = evaluate(network, dev_batches, lattices_for, graph, corpus, scoring, silence)
        progress.end_stage(Result(*figures, times))
    print_results({name: result for (name, *_), result in zip(stages, progress.results, strict=False)})


def collate_share(width: int, items: list[Any]) -> Batch:
    """A rank without utterances still takes the step, on a batch of none."""
    batch = collate(items)
    if not items:
        batch.features = torch.empty(0, 1, width)
    return batch


def batches_of(
    part: Any, corpus: Corpus, device: torch.device, arguments: argparse.Namespace, ranks: Ranks
) -> Batches:
    in_memory = arguments.workers == 0 and sum(part.lengths) <= MOST_FRAMES_IN_MEMORY
    return Batches(
        [part[index] for index in range(len(part))] if in_memory else part,
        part.lengths,
        partial(collate_share, corpus.width),
        device,
        arguments.batch_frames,
        seed=arguments.seed,
        workers=arguments.workers,
        ranks=ranks,
    )


def statistics(batches: Batches, num_pdfs: int) -> tuple[Tensor, Tensor, Tensor]:
    """The features' mean and deviation, and the log of each pdf's share of the frames."""
    counts = torch.zeros(num_pdfs, dtype=torch.int64)
    sums = squares = torch.zeros((), dtype=torch.float64)
    for batch in batches.loader:
        inside = torch.arange(batch.features.shape[1]) < batch.lengths[:, None]
        counts += batch.targets.pdfs[batch.targets.pdfs >= 0].bincount(minlength=num_pdfs)
        frames = batch.features[inside].double()
        sums, squares = sums + frames.sum(0), squares + frames.square().sum(0)
    counts, sums, squares = map(batches.ranks.sum, (counts, sums, squares))
    if not squares.isfinite().all():
        raise ValueError("expected finite training features, got NaN or infinity")
    mean = sums / counts.sum()
    deviation = (squares / counts.sum() - mean.square()).clamp(min=1e-10).sqrt()
    log_prior = ((counts + 1) / (counts + 1).sum()).log()
    return mean.float(), deviation.float(), log_prior.to(batches.device)


@torch.no_grad()
def evaluate(
    network: Network,
    batches: Batches,
    lattices_for: Callable[[Tensor, Any], LatticeBatch],
    graph: decode.DecodingGraph | None,
    corpus: Corpus,
    scoring: dict[str, Any],
    silence: dict[str, Any],
) -> tuple[float, int, int]:
    """The expected frame accuracy, the best paths' word errors, and the number of words said."""
    correct, frames, errors, words = 0.0, 0, 0, 0
    for batch in batches.epoch():
        logits = network(batch.features, batch.lengths)
        lattices = lattices_for(logits, batch)
        _, stats = smbr_loss(logits, lattices, batch.targets, **scoring, **silence, return_stats=True)
        correct += stats.correct.sum().item()
        frames += stats.frames.sum().item()
        if graph is None:
            ids = best_path(logits, lattices, **scoring).words
        else:
            ids = decode.best_path(logits, graph, batch.lengths, **scoring).words
        found = list(map(corpus.spell, batch.keys, ids.tolist()))
        said = [corpus.transcripts[key] for key in batch.keys]
        errors += word_errors(found, said)
        words += sum(map(len, said))
    correct, frames, errors, words = map(
        sum, zip(*batches.ranks.gather((correct, frames, errors, words)), strict=True)
    )
    return correct / frames, int(errors), int(words)


if __name__ == "__main__":
    add_arguments(parser := argparse.ArgumentParser())
    run(parser.parse_args())
