"""`python -m torchext demo lattice-free`: trains from transcripts alone, with LF-MMI and then sMBR.

docs/lattice-free-demo.md describes the options, the folder and the figures.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from torchext import Graph, GraphBatch, graph, lattice
from torchext.cli.options import add_device, chosen_device, positive, whole
from torchext.demo.folders import SHIPPED, Utterance, read_part
from torchext.demo.loop import Batches, train
from torchext.demo.network import Network
from torchext.demo.report import Result, print_results, word_errors
from torchext.io import read_lexicon

# The network runs at a third of the features' rate, as in Kaldi's chain models.
STRIDE = 3
# MMI ignores a constant added to a frame's scores, and never stops sharpening them. This holds them near 0.
SCORE_PENALTY = 5e-4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    number = partial(parser.add_argument, metavar="N")
    parser.add_argument("--data", type=Path, default=SHIPPED, metavar="DIR", help="features and transcripts")
    parser.add_argument(
        "--lexicon", type=Path, metavar="FILE", help="pronunciations; without it, DIR/lexicon.txt"
    )
    parser.add_argument("--silence", default="SIL", metavar="PHONE", help="may come around words")
    add_device(parser)
    number("--seed", type=whole, default=0, help="seeds the weights and the data's order")
    number("--order", type=whole, default=2, help="of the denominator's phone n-gram")
    number("--mmi-epochs", type=whole, default=12, help="epochs of lattice-free MMI")
    number("--epochs", type=whole, default=2, help="epochs of sMBR")
    number("--beam", type=positive, default=8.0, help="of sMBR's lattices")
    number("--batch-frames", type=positive, default=1000, help="network frames in a batch, padding included")


def run(arguments: argparse.Namespace) -> None:
    device = chosen_device(arguments)
    transcribed = read_part(arguments.data, "train")
    lexicon_file = arguments.lexicon or arguments.data / "lexicon.txt"
    if not lexicon_file.exists():
        raise FileNotFoundError(f"there is no {lexicon_file}: name a lexicon with --lexicon")
    pronunciations = read_lexicon(lexicon_file)
    lexicon = graph.Lexicon(pronunciations, silence=arguments.silence)
    print(f"lexicon: {len(lexicon.words) - 1:,} words, {len(lexicon.phones) - 1} phones, from {lexicon_file}")
    training = sayable(transcribed, pronunciations)
    held_out = read_part(arguments.data, "dev", training[0].features.shape[1])
    for name, part in (("train", training), ("held out", held_out)):
        print(f"{name}: {sum(len(item.features) for item in part):,} frames in {len(part):,} utterances")

    transcripts = [item.words for item in training]
    denominator = graph.denominator_graph(lexicon, transcripts, arguments.order).to(device)
    decoder = graph.decoding_graph(lexicon, transcripts).to(device)
    numerators = [graph.numerator_graph(lexicon, words, denominator) for words in transcripts]
    print(f"denominator: {denominator}\ndecoding graph: {decoder}")
    train_batches = batches_of(training, numerators, device, arguments)
    dev_batches = batches_of(held_out, None, device, arguments)

    torch.manual_seed(arguments.seed)
    deviation, mean = torch.std_mean(torch.cat([item.features for item in training]), 0)
    network = Network(mean.repeat(STRIDE), deviation.clamp(min=1e-5).repeat(STRIDE), lexicon.num_pdfs, 3)
    size = sum(parameter.numel() for parameter in network.to(device).parameters())
    print(f"network: {size:,} parameters, {lexicon.num_pdfs:,} pdfs, on {device}")

    # MMI does not say on which frame a phone starts, so sMBR counts a phone's two pdfs as the same.
    phone_of_pdf = torch.arange(lexicon.num_pdfs, device=device) // 2

    def forward(batch: Batch) -> Tensor:
        scores: Tensor = network(batch.features, batch.lengths)
        return scores

    def mmi(scores: Tensor, batch: Batch) -> Tensor:
        assert batch.numerators is not None
        loss: Tensor = graph.mmi_loss(scores, denominator, batch.numerators, batch.lengths)
        inside = torch.arange(scores.shape[1], device=device) < batch.lengths[:, None]
        penalty: Tensor = (scores.square().sum(2) * inside).sum() / inside.sum()
        return loss + SCORE_PENALTY * penalty

    def smbr(scores: Tensor, batch: Batch) -> Tensor:
        assert batch.numerators is not None
        # The current scores give both the reference and its rivals.
        with torch.no_grad():
            reference = graph.best_path(scores, batch.numerators, batch.lengths).pdfs
            lattices = graph.make_lattices(scores, decoder, batch.lengths, beam=arguments.beam)
        loss: Tensor = lattice.smbr_loss(scores, lattices, reference, pdf_classes=phone_of_pdf)
        return loss

    results = {}
    for name, loss, epochs, rate in (
        ("LF-MMI", mmi, arguments.mmi_epochs, 3e-3),
        ("sMBR", smbr, arguments.epochs, 1e-4),
    ):
        times = train(name, network, forward, loss, train_batches, epochs, rate)
        results[name] = Result(None, *evaluate(network, dev_batches, decoder, lexicon), times)
    print_results(results)


def network_frames(item: Utterance) -> int:
    """As many as fit whichever of the first STRIDE frames they start from."""
    return max(len(item.features) - STRIDE + 1, 0) // STRIDE


def sayable(items: list[Utterance], pronunciations: dict[str, list[list[str]]]) -> list[Utterance]:
    """Those with a frame for each phone. The others have no path."""
    kept = []
    for item in items:
        if unknown := [word for word in item.words if word not in pronunciations]:
            raise ValueError(f"the transcript of {item.key!r} has {unknown[0]!r}, which the lexicon lacks")
        if network_frames(item) >= max(sum(min(map(len, pronunciations[word])) for word in item.words), 1):
            kept.append(item)
        else:
            print(f"skipped {item.key}: {len(item.features)} frames are too few for its transcript")
    if not kept:
        raise ValueError("expected a training utterance with enough frames for its transcript, got none")
    return kept


class Batch(NamedTuple):
    #: `[B, T, STRIDE * D]` and `[B]`
    features: Tensor
    lengths: Tensor
    numerators: GraphBatch | None
    transcripts: list[list[str]]


def collate(items: list[Utterance], numerators: list[Graph] | None, indices: list[int]) -> Batch:
    """Joins each STRIDE frames into one. In training, where the first starts is random."""
    chosen = [items[index] for index in indices]
    shift = STRIDE // 2 if numerators is None else int(torch.randint(STRIDE, ()))
    joined = [
        item.features[shift:][: STRIDE * frames].reshape(frames, STRIDE * item.features.shape[1])
        for item, frames in zip(chosen, map(network_frames, chosen), strict=True)
    ]
    features = pad_sequence(joined, batch_first=True)
    return Batch(
        features if features.shape[1] else features.new_zeros(len(chosen), 1, features.shape[2]),
        torch.tensor([len(frames) for frames in joined]),
        None if numerators is None else GraphBatch.from_graphs(numerators[index] for index in indices),
        [item.words for item in chosen],
    )


def batches_of(
    items: list[Utterance],
    numerators: list[Graph] | None,
    device: torch.device,
    arguments: argparse.Namespace,
) -> Batches:
    """Batches of utterances, with their numerators if they are for training."""
    lengths = [network_frames(item) for item in items]
    gather = partial(collate, items, numerators)
    return Batches(range(len(items)), lengths, gather, device, arguments.batch_frames, seed=arguments.seed)


@torch.no_grad()
def evaluate(network: Network, batches: Batches, decoder: Graph, lexicon: graph.Lexicon) -> tuple[int, int]:
    """The word errors of the decoding graph's best paths, and the number of words said."""
    errors = words = 0
    for batch in batches.epoch():
        paths = graph.best_path(network(batch.features, batch.lengths), decoder, batch.lengths)
        found = [[lexicon.words[word] for word in path if word] for path in paths.words.tolist()]
        errors += word_errors(found, batch.transcripts)
        words += sum(map(len, batch.transcripts))
    return errors, words


if __name__ == "__main__":
    add_arguments(parser := argparse.ArgumentParser())
    run(parser.parse_args())
