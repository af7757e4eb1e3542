"""The loss with the joiner inside it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchext._ops import native, needs_gradient, publish
from torchext._ops.arguments import choice, number, optional_tensor, ranked
from torchext._ops.help import explained
from torchext.transducer._arguments import fake_results, own_targets, path_options
from torchext.transducer._losses import tdt_loss

#: In the order of Activation in csrc/transducer/joint/joint.h.
ACTIVATIONS = ("tanh", "relu")


@native
def _joint_forward(
    encoded: Tensor, predicted: Tensor, durations: list[int], reduction: int, want_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return fake_results(encoded, predicted.shape[1], durations, reduction, want_gradient)


@native
def _joint_backward(
    encoded: Tensor,
    predicted: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    want_inputs: bool,
    want_parameters: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    def gradient(like: Tensor, wanted: bool) -> Tensor:
        return like.new_empty(like.shape if wanted else (0, *like.shape[1:]))

    return (
        gradient(encoded, want_inputs),
        gradient(predicted, want_inputs),
        gradient(weight, want_parameters),
        weight.new_empty(0) if bias is None else gradient(bias, want_parameters),
    )


@_joint_forward.gradient(
    "encoded", "predicted", "weight", "bias", results=("loss", "nodes", "duration_values")
)
def _joint_gradient(
    grad: Tensor,
    encoded: Tensor,
    predicted: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    seed: Tensor | None,
    nodes: Tensor,
    duration_values: Tensor,
    durations: list[int],
    blank: int,
    reduction: int,
    activation: int,
    dropout: float,
    skip_below: float,
    want_encoded: bool,
    want_predicted: bool,
    want_weight: bool,
    want_bias: bool,
) -> tuple[Tensor, ...]:
    tensors = (grad, encoded, predicted, weight, bias, targets, seed, nodes, duration_values)
    options = (durations, blank, reduction, activation, dropout, skip_below)
    return _joint_backward(*tensors, *options, want_encoded or want_predicted, want_weight or want_bias)


def _autocast(operand: Tensor) -> Tensor:
    """As for `linear`, which leaves float64 alone."""
    device = operand.device.type
    narrows = operand.is_floating_point() and operand.dtype != torch.float64 and device != "meta"
    return (
        operand.to(torch.get_autocast_dtype(device))
        if narrows and torch.is_autocast_enabled(device)
        else operand
    )


@explained(
    tdt_loss,
    encoded="`[B, T, J]`: the encoder's output, projected to the joiner's size.",
    predicted="`[B, U + 1, J]`: the predictor's, after 0 to U labels.",
    weight="`[V, J]`, or `[V + D, J]` with durations.",
    bias="`[V]` or `[V + D]`, or None.",
    encoded_lengths="`[B]`: each item's number of frames.",
    activation='"tanh" or "relu".',
    dropout="The probability of dropping each hidden value. It follows `torch.manual_seed`.",
    durations="None for `rnnt_loss`, or the D durations of `tdt_loss`.",
    skip_below="The backward pass leaves out the pairs that paths visit with less than this probability. "
    "The loss does not change, and 0 leaves out nothing.",
)
def joint_loss(
    encoded: Tensor,
    predicted: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    encoded_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    *,
    activation: str = "tanh",
    dropout: float = 0.0,
    durations: Sequence[int] | None = None,
    sigma: float = 0.0,
    skip_below: float = 1e-8,
    reduction: str = "mean",
    fastemit: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
) -> Tensor:
    """The transducer loss of `linear(dropout(activation(encoded + predicted)))`, without those logits.

    The sum is over every pair of a frame and a number of labels. Nothing of shape `[B, T, U + 1, V]` or
    `[B, T, U + 1, J]` is held. The first four tensors have one dtype, or autocast narrows them as it does for
    `linear`. The result is float32, or float64 for float64 inputs. Each pass may wait for the GPU once,
    except while a CUDA graph is captured.
    """
    encoded = _autocast(ranked(encoded, "encoded", 3, "[B, T, J]"))
    predicted = _autocast(ranked(predicted, "predicted", 3, "[B, U + 1, J]"))
    weight = _autocast(ranked(weight, "weight", 2, "[V, J]"))
    bias = optional_tensor(bias, "bias")
    bias = None if bias is None else _autocast(bias)
    options = path_options(durations, blank, sigma, fastemit, delay_penalty, zero_infinity, reduction)
    dropout = number(dropout, "dropout")
    seed = torch.randint(2**62, (), device=encoded.device) if dropout > 0 else None
    return _joint_forward(
        *(encoded, predicted, weight, bias, own_targets(targets), encoded_lengths, target_lengths, seed),
        *options,
        needs_gradient(encoded, predicted, weight, bias),
        choice(activation, ACTIVATIONS, "activation"),
        dropout,
        number(skip_below, "skip_below"),
    )[0]


publish(
    "joint_loss(Tensor encoded, Tensor predicted, Tensor weight, Tensor? bias, Tensor targets, "
    "Tensor encoded_lengths, Tensor target_lengths, int blank=-1, *, str activation='tanh', "
    "float dropout=0., int[]? durations=None, float sigma=0., float skip_below=1e-08, str reduction='mean', "
    "float fastemit=0., float delay_penalty=0., bool zero_infinity=False) -> Tensor",
    joint_loss,
)
