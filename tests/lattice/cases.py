"""The lattice operators, for test_promises.py."""

import dataclasses
import functools

import torch

from tests.lattice.samples import (
    HMMS,
    PDFS,
    build,
    build_words,
    frame_arrays,
    random_edges,
    random_frame_edges,
    random_word_edges,
    sample_of,
)
from tests.promises import Case, unpack_batches
from torchext import Alignment, LatticeBatch, WordLatticeBatch, lattice
from torchext.structures._build import build_lattices

WIDTH = PDFS + 2


def length_of(item):
    return 3 + (5 * item) % 17


@functools.cache
def single(item):
    sample = sample_of(
        [random_edges(item, length_of(item), states=4 + item % 3, extra=5 + item % 4)], seed=item
    )
    bonus = torch.randn(
        len(sample.items[0]), generator=torch.Generator().manual_seed(item), dtype=torch.float64
    )
    return (
        build(sample.items[0]),
        sample.scores[0],
        Alignment(sample.targets.pdfs[0], sample.targets.phones[0]),
        bonus,
    )


def scoring(ids):
    items, rows, _, bonuses = zip(*map(single, ids), strict=True) if ids else [()] * 4
    empty = torch.zeros(0, 2, WIDTH, dtype=torch.float64)
    return {
        "scores": torch.nn.utils.rnn.pad_sequence(rows, batch_first=True) if ids else empty,
        "lattices": LatticeBatch.from_lattices(items, map(str, ids)),
        "acoustic_scale": 0.6,
        "graph_scale": 0.8,
        "word_penalty": -0.3,
        "log_prior": torch.linspace(-2, 0, WIDTH, dtype=torch.float64),
        "edge_scores": torch.cat([empty[:, 0, 0], *bonuses]),
    }


def judging(ids):
    targets = Alignment.stack(single(item)[2] for item in ids)
    classes = torch.arange(WIDTH) // 2 - 1
    return scoring(ids) | {"targets": targets, "silence_phones": [2], "pdf_classes": classes, "boost": 0.2}


def losing(ids):
    return judging(ids) | {"ce_weight": 0.3, "reduction": "none"}


def against_numerators(ids):
    items = [build(random_edges(item + 50, length_of(item), states=3, extra=2)) for item in ids]
    numerators = LatticeBatch.from_lattices(items)
    bonuses = [torch.linspace(-1, 1, item.num_edges, dtype=torch.float64) for item in items]
    bonus = torch.cat([torch.zeros(0, dtype=torch.float64), *bonuses])
    return scoring(ids) | {"targets": numerators, "numerator_edge_scores": bonus, "reduction": "none"}


def scattering(ids):
    inputs = scoring(ids)
    return {"values": inputs["edge_scores"], "lattices": inputs["lattices"], "num_pdfs": WIDTH}


def summing(ids):
    return {name: value for name, value in scoring(ids).items() if name != "edge_scores"}


def aligning(ids):
    inputs = scoring(ids)
    items = [build_words(random_word_edges(item, length_of(item))) for item in ids]
    words = WordLatticeBatch.from_lattices(items, HMMS)
    return {"scores": inputs["scores"], "words": words, "log_prior": inputs["log_prior"]}


def take_apart(scores, words, log_prior):
    """Reaches the operators that build and unpack batches, from the inputs of align_edges."""
    torch.ops.torchext._lattice_layout_version(torch.empty(0))
    made = build_lattices(frame_arrays([random_frame_edges(n, n) for n in range(len(words))], scores.device))
    for batch in (words, lattice.align_edges(scores, words, log_prior), made):
        for item in batch:
            assert len(item.sources) == item.num_edges
    return []


def aligned_edges_of(outputs, inputs, item):
    return edges_of(
        [lattice.edge_acoustic_scores(inputs["scores"], outputs)], {"lattices": inputs["words"]}, item
    )


def for_operator(inputs):
    inputs = unpack_batches(inputs)
    if isinstance(targets := inputs.get("targets"), Alignment):
        inputs |= {"targets": targets.pdfs, "target_phones": targets.phones}
    return inputs


def padding(inputs):
    lengths = inputs["words" if "words" in inputs else "lattices"].lengths.cpu()[:, None]
    masks = {"scores": (torch.arange(inputs["scores"].shape[1]) >= lengths)[:, :, None]}
    if isinstance(inputs.get("targets"), Alignment):
        masks["targets"] = masks["target_phones"] = inputs["targets"].pdfs < 0
    return masks


def spoil(inputs):
    inputs["targets"].pdfs[0, 1] = 2**40


def edges_of(outputs, inputs, item):
    offsets = inputs["lattices"].edge_offsets
    return [outputs[0][offsets[item] : offsets[item + 1]]]


def frames_of(outputs, inputs, item):
    return [outputs[0][item, : inputs["lattices"].lengths[item]]]


def path_of(outputs, inputs, item):
    score, pdfs, words, frames, count = (output[item] for output in outputs)
    return [score, pdfs[: inputs["lattices"].lengths[item]], words[:count], frames[:count], count]


def case(name, make, function=None, **options):
    defaults = {"differentiable": ("scores", "edge_scores"), "padding": padding, "for_operator": for_operator}
    return Case(f"lattice_{name}", function or getattr(lattice, name), make, **defaults | options)


def loss_cases(name, make, overload="", **options):
    function = getattr(lattice, name)
    with_stats = functools.partial(function, return_stats=True)
    return [
        case(name + overload, make, function, inductor=name == "smbr_loss", **options),
        case(f"{name}_with_stats{overload}", make, with_stats, noise=(5,), **options),
    ]


def projected(of, **changes):
    """The same case, with its scores as the input of an output layer."""

    def make(ids):
        generator = torch.Generator().manual_seed(0)
        weight, bias = (torch.randn(WIDTH, *rest, generator=generator).double() / 4 for rest in ([WIDTH], []))
        inputs = of.make(ids) | changes
        return inputs | {"weight": weight, "bias": bias}

    def function(scores, weight, bias, **inputs):
        return of.function(lattice.Projection(scores, weight, bias), **inputs)

    return dataclasses.replace(
        of,
        make=make,
        function=function,
        differentiable=("weight", "bias", "scores"),
        narrowed=("scores", "weight", "bias"),
    )


CASES = [
    case("log_partition", scoring),
    case("edge_posteriors", scoring, item_of=edges_of),
    case("posteriors", scoring, item_of=frames_of, inductor=True),
    case("best_path", scoring, item_of=path_of),
    case("edge_acoustic_scores", summing, item_of=edges_of, differentiable=("scores",)),
    case("edge_accuracies", judging, item_of=edges_of, differentiable=(), spoil=spoil),
    case("scatter_edges", scattering, item_of=frames_of, differentiable=("values",), padding=None),
    case("align_edges", aligning, item_of=aligned_edges_of, differentiable=()),
    *loss_cases("mmi_loss", losing, spoil=spoil),
    *loss_cases(
        "mmi_loss",
        against_numerators,
        ".numerators",
        differentiable=("scores", "edge_scores", "numerator_edge_scores"),
    ),
    *loss_cases("smbr_loss", losing, spoil=spoil),
    *loss_cases("mpfe_loss", losing, spoil=spoil),
]
_PLAIN = {entry.operator.removeprefix("lattice_"): entry for entry in CASES}
CASES += [
    projected(_PLAIN["best_path"]),
    projected(_PLAIN["mmi_loss"], ce_weight=0.0),
    projected(_PLAIN["smbr_loss"], ce_weight=0.0),
]
