import torch

from tests.promises import Case
from torchext import transducer

TOKENS, SIZE, DURATIONS = 7, 10, [0, 1, 3]


def batch(ids, frames_name, **shapes):
    """Targets, lengths, and a tensor for each shape, in which "T" and "U" stand for the padded lengths."""
    frames, counts = [5 + i * 3 % 7 for i in ids], [i * 2 % 5 for i in ids]
    padded = {"T": max(frames, default=1) + 1, "U": max(counts, default=1) + 2}
    inputs = {
        name: torch.zeros(len(ids), *(padded.get(n, n) for n in shape), dtype=torch.float64)
        for name, shape in shapes.items()
    }
    targets = torch.zeros(len(ids), padded["U"] - 1, dtype=torch.int64)
    for b, i in enumerate(ids):
        generator = torch.Generator().manual_seed(i)
        targets[b, : counts[b]] = torch.randint(TOKENS - 1, (counts[b],), generator=generator)
        for name, shape in shapes.items():
            own = [{"T": frames[b], "U": counts[b] + 1}.get(n, n) for n in shape]
            inputs[name][b][tuple(map(slice, own))] = torch.randn(
                own, generator=generator, dtype=torch.float64
            )
    lengths = {frames_name: frames, "target_lengths": counts}
    lengths = {name: torch.tensor(values, dtype=torch.int64) for name, values in lengths.items()}
    return inputs | {"targets": targets, **lengths, "reduction": "none"}


def beyond(lengths, size):
    return torch.arange(size) >= lengths.cpu()[:, None]


def logits_padding(inputs):
    _, frames, positions, _ = inputs["logits"].shape
    late, high = beyond(inputs["logit_lengths"], frames), beyond(inputs["target_lengths"] + 1, positions)
    return {"logits": (late[:, :, None] | high[:, None])[..., None], "targets": high[:, 1:]}


def joint_inputs(ids):
    parameters = (
        torch.randn(TOKENS, SIZE + 1, generator=torch.Generator().manual_seed(9), dtype=torch.float64) / 3
    )
    inputs = batch(ids, "encoded_lengths", encoded=("T", SIZE), predicted=("U", SIZE))
    return inputs | {"weight": parameters[:, 1:].clone(), "bias": parameters[:, 0].clone(), "skip_below": 0.0}


def joint_padding(inputs):
    late = beyond(inputs["encoded_lengths"], inputs["encoded"].shape[1])
    high = beyond(inputs["target_lengths"] + 1, inputs["predicted"].shape[1])
    return {"encoded": late[..., None], "predicted": high[..., None], "targets": high[:, 1:]}


def spoil_label(inputs):
    inputs["targets"][0, 0] = 2**40


def spoil_length(inputs):
    inputs["logit_lengths"][0] = 2**40


CASES = [
    Case(
        "rnnt_loss",
        transducer.rnnt_loss,
        lambda ids: batch(ids, "logit_lengths", logits=("T", "U", TOKENS)) | {"delay_penalty": 0.1},
        ("logits",),
        padding=logits_padding,
        spoil=spoil_label,
    ),
    Case(
        "tdt_loss",
        transducer.tdt_loss,
        lambda ids: (
            batch(ids, "logit_lengths", logits=("T", "U", TOKENS + len(DURATIONS)))
            | {"durations": DURATIONS, "sigma": 0.05}
        ),
        ("logits",),
        padding=logits_padding,
        spoil=spoil_length,
    ),
    Case(
        "joint_loss",
        transducer.joint_loss,
        joint_inputs,
        ("encoded", "predicted", "weight", "bias"),
        padding=joint_padding,
        spoil=spoil_label,
        twice=lambda inputs: inputs | {"predicted": inputs["encoded"]},
        inductor=True,
        narrowed=("encoded", "predicted", "weight", "bias"),
    ),
]
