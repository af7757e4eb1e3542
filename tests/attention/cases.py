"""The attention operators, for test_promises.py. An item is a sentence with two hypotheses."""

import torch

from tests.promises import Case
from torchext import attention

DEPTH = 6
BEAMS = 2
VOCABULARY = 11


def length_of(item):
    return 2 + (5 * item) % 13


def width_of(ids):
    return max(map(length_of, ids), default=2)


def drawn(ids, seed, *shape, positions=None):
    """[B, *shape]. Dimension `positions` of an item grows at its end, with the batch's longest sentence."""

    def draw(item):
        generator = torch.Generator().manual_seed(100 * item + seed)
        if positions is None:
            return torch.randn(shape, generator=generator, dtype=torch.float64)
        longest = torch.randn(
            *shape[:positions], 16, *shape[positions:], generator=generator, dtype=torch.float64
        )
        return longest.narrow(positions, 0, width_of(ids))

    return torch.stack([draw(item) for item in [0, *ids]])[1:].clone()


def of_hypotheses(ids, seed, *shape, **options):
    """[2 * B, *shape]: the sentences' first hypotheses, then their second ones."""
    return torch.cat([drawn(ids, seed + turn, *shape, **options) for turn in (0, 50)])


def lengths(ids):
    return {"lengths": torch.tensor(list(map(length_of, ids)), dtype=torch.int64)}


def holes(ids):
    positions = torch.arange(width_of(ids))
    return {"mask": (positions < lengths(ids)["lengths"][:, None]) & (positions % 4 != 2)}


def index(ids):
    return {"index": torch.arange(len(ids)).repeat(2)}


def states(ids, seed):
    return drawn(ids, seed, DEPTH, positions=0)


def softmax(positions):
    return lambda ids: (
        {"scores": of_hypotheses(ids, 0, 3, positions=1), "scale": 0.7} | positions(ids) | index(ids)
    )


def weighting(ids):
    return {"weights": of_hypotheses(ids, 0, positions=0), "values": states(ids, 1)} | holes(ids) | index(ids)


def attending(ids):
    tensors = {"query": of_hypotheses(ids, 0, DEPTH), "keys": states(ids, 1), "values": states(ids, 2)}
    return tensors | {"v": drawn([0], 3, DEPTH)[0]} | lengths(ids) | index(ids)


def normalising(ids):
    return {"x": drawn(ids, 0, 3, 8), "weight": drawn([0], 1, 8)[0], "bias": drawn([0], 2, 8)[0], "eps": 0.01}


def zeroing(step):
    return lambda ids: {"state": drawn(ids, 0, DEPTH), "step": step()} | lengths(ids)


def searching(ids):
    return {
        "logits": drawn(ids, 0, BEAMS, VOCABULARY),
        "beam_scores": drawn(ids, 1, BEAMS),
        "k": 3,
        "banned": torch.arange(VOCABULARY) % 5 == 3,
        "finished": torch.tensor([[False, item % 2 == 1] for item in ids], dtype=torch.bool).view(-1, BEAMS),
        "eos": 1,
    }


def padding(inputs):
    width = inputs["scores"].shape[2] if "scores" in inputs else inputs["values"].shape[1]
    beyond = (
        ~inputs["mask"].cpu() if "mask" in inputs else torch.arange(width) >= inputs["lengths"].cpu()[:, None]
    )
    masks = {"keys": beyond[:, :, None], "values": beyond[:, :, None], "weights": beyond.repeat(2, 1)}
    masks["scores"] = masks["weights"][:, None]
    return {name: mask for name, mask in masks.items() if name in inputs}


def finished_rows(inputs):
    return {"state": (inputs["lengths"] <= inputs["step"])[:, None]}


def finished_logits(inputs):
    return {"logits": inputs["finished"][:, :, None]}


def spoil_index(inputs):
    inputs["index"][0] = 2**40


def spoil_length(inputs):
    inputs["lengths"][0] = -1


def hypotheses_of(*with_positions):
    def item_of(outputs, inputs, item):
        valid = inputs["mask"][item] if "mask" in inputs else slice(int(inputs["lengths"][item]))
        rows = [output[item :: len(output) // 2] for output in outputs]
        return [x[..., valid] if i in with_positions else x for i, x in enumerate(rows)]

    return item_of


def case(operator, make, *differentiable, **options):
    return Case(operator, getattr(attention, operator.split(".")[0]), make, differentiable, **options)


INDEXED = {"padding": padding, "spoil": spoil_index}
ZEROING = {"padding": finished_rows, "spoil": spoil_length}

CASES = [
    case("masked_softmax", softmax(lengths), "scores", item_of=hypotheses_of(0), **INDEXED),
    # As PyTorch's, its gradient starts from the rounded result, and in one row of two entries nearly cancels.
    case(
        "masked_log_softmax", softmax(holes), "scores", item_of=hypotheses_of(0), half_tolerance=12, **INDEXED
    ),
    case("log_softmax", lambda ids: {"x": drawn(ids, 0, 3, VOCABULARY)}, "x"),
    case("layer_norm", normalising, "x", "weight", "bias"),
    case("weighted_sum", weighting, "weights", "values", item_of=hypotheses_of(), **INDEXED),
    case(
        "masked_mean",
        lambda ids: {"values": states(ids, 0)} | lengths(ids),
        "values",
        padding=padding,
        spoil=spoil_length,
    ),
    case(
        "additive_attention",
        attending,
        *("query", "keys", "values", "v"),
        item_of=hypotheses_of(1),
        inductor=True,
        **INDEXED,
    ),
    case("zero_finished", zeroing(lambda: torch.tensor(2)), "state", **ZEROING),
    case("zero_finished.int", zeroing(lambda: 2), "state", **ZEROING),
    case("beam_step", searching, "logits", "beam_scores", padding=finished_logits),
    case(
        "beam_step.ends",
        lambda ids: searching(ids) | {"eos": [5, 2]},
        *("logits", "beam_scores"),
        padding=finished_logits,
    ),
]
