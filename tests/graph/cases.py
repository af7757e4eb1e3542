"""The graph operators, for test_promises.py."""

import torch
from torch.nn.utils.rnn import pad_sequence

from tests.graph.samples import PDFS, build, random_spec
from tests.promises import Case
from torchext import GraphBatch, graph, lattice
from torchext.structures._graph_tables import LEAST_ARCS

# Large enough for the rescaled sweep, which the float64 results then check.
DENOMINATOR = random_spec(99, 40, LEAST_ARCS)


def rows(ids, make, empty, fill=0):
    made = [make(2 + (5 * item) % 11, torch.Generator().manual_seed(item)) for item in ids]
    return pad_sequence(made, batch_first=True, padding_value=fill) if made else empty


def frames(ids):
    empty = torch.zeros(0, 3, PDFS, dtype=torch.float64)
    return {
        "scores": rows(ids, lambda n, seed: torch.randn(n, PDFS, generator=seed, dtype=torch.float64), empty),
        "lengths": torch.tensor([2 + (5 * item) % 11 for item in ids], dtype=torch.long),
        "acoustic_scale": 0.7,
        "log_prior": torch.linspace(-2, 0, PDFS, dtype=torch.float64),
    }


def own_graphs(ids):
    return GraphBatch.from_graphs(build(random_spec(item, 4 + item % 3)) for item in ids)


def labels(ids):
    return rows(
        ids, lambda n, seed: torch.randint(1, PDFS, (n,), generator=seed), torch.zeros(0, 3, dtype=torch.long)
    )


def searching(ids):
    return frames(ids) | {"graphs": own_graphs(ids)}


def summing(ids):
    return searching(ids) | {"leaky_hmm": 0.1}


def losing(ids):
    return frames(ids) | {"denominator": build(DENOMINATOR), "reduction": "none"}


def padding(inputs):
    lengths = inputs.get("lengths", inputs.get("target_lengths")).cpu()[:, None]
    masks = {
        name: torch.arange(inputs[name].shape[1]) >= lengths
        for name in ("scores", "targets")
        if name in inputs
    }
    return {name: mask[:, :, None] if name == "scores" else mask for name, mask in masks.items()}


def spoil(inputs):
    inputs.get("lengths", inputs.get("target_lengths"))[0] = 2**40


def frames_of(outputs, inputs, item):
    return [outputs[0][item, : inputs["lengths"][item]]]


def path_of(outputs, inputs, item):
    score, pdfs, words, starts, count = (output[item] for output in outputs)
    return [score, pdfs[: inputs["lengths"][item]], words[:count], starts[:count], count]


def ctc_total_of(outputs, inputs, item):
    lengths = torch.full_like(inputs["target_lengths"], 30)
    return [
        graph.log_partition(torch.zeros(len(lengths), 30, PDFS, device=lengths.device), outputs, lengths)[
            item
        ]
    ]


def transcribed(ids, time_first=False):
    inputs = frames(ids)
    targets = labels(ids)
    return {
        "log_probs": inputs["scores"].transpose(0, 1).contiguous() if time_first else inputs["scores"],
        "targets": targets[:, : 2 + targets.shape[1] // 2].contiguous(),
        "input_lengths": inputs["lengths"],
        "target_lengths": inputs["lengths"] // 2,
    }


def ctc_padding(inputs, time_first=False):
    steps = torch.arange(inputs["log_probs"].shape[0 if time_first else 1])
    late = steps >= inputs["input_lengths"].cpu()[:, None]
    return {
        "log_probs": (late.T if time_first else late)[:, :, None],
        "targets": torch.arange(inputs["targets"].shape[1]) >= inputs["target_lengths"].cpu()[:, None],
    }


def spans_of(outputs, inputs, item):
    score, path, *by_label = (output[item] for output in outputs)
    count = inputs["target_lengths"][item]
    return [score, path[: inputs["input_lengths"][item]], *(row[:count] for row in by_label)]


CTC = {"differentiable": ("log_probs",), "anywhere": ("targets", "input_lengths", "target_lengths")}


def case(name, make, **options):
    defaults = {"differentiable": ("scores",), "padding": padding, "spoil": spoil}
    return Case(f"graph_{name}", getattr(graph, name), make, **defaults | options)


CASES = [
    case("log_partition", summing),
    case("posteriors", summing, item_of=frames_of, spoil=None),
    case("best_path", searching, item_of=path_of),
    case(
        "mmi_loss", lambda ids: losing(ids) | {"numerators": own_graphs(ids), "leaky_hmm": 0.1}, inductor=True
    ),
    case("smbr_loss", lambda ids: losing(ids) | {"targets": labels(ids)}),
    case(
        "ctc_graphs",
        lambda ids: {"targets": labels(ids), "target_lengths": frames(ids)["lengths"]},
        differentiable=(),
        item_of=ctc_total_of,
    ),
    case(
        "ctc_loss",
        lambda ids: transcribed(ids, True) | {"reduction": "none", "logits": True},
        padding=lambda inputs: ctc_padding(inputs, True),
        **CTC,
    ),
    case("ctc_align", transcribed, padding=ctc_padding, item_of=spans_of, **CTC),
    case(
        "make_lattices",
        lambda ids: searching(ids) | {"beam": 2.0},
        differentiable=(),
        item_of=lambda outputs, inputs, item: [lattice.log_partition(None, outputs)[item]],
        spoil=None,
        capturable=False,
    ),
]
