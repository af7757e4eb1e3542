"""The losses of logits."""

from collections.abc import Sequence

from torch import Tensor

from torchext._ops import native, needs_gradient, publish
from torchext._ops.arguments import listed, number, ranked
from torchext._ops.help import explained
from torchext.transducer._arguments import fake_results, own_targets, path_options

_LAYOUT = "[B, T, U + 1, V]"


@native
def _transducer_forward(
    logits: Tensor, durations: list[int], reduction: int, want_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    return fake_results(logits, logits.shape[2], durations, reduction, want_gradient)


@native
def _transducer_backward(logits: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)


@_transducer_forward.gradient("logits", results=("loss", "nodes", "duration_values"))
def _transducer_gradient(
    grad: Tensor,
    logits: Tensor,
    targets: Tensor,
    nodes: Tensor,
    duration_values: Tensor,
    durations: list[int],
    blank: int,
    reduction: int,
    clamp: float,
) -> Tensor:
    return _transducer_backward(
        grad, logits, targets, nodes, duration_values, durations, blank, reduction, clamp
    )


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    clamp: float = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    fastemit: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
) -> Tensor:
    """The RNN-T loss: minus the log probability of the targets, summed over their alignments.

    It takes the place of `torchaudio.functional.rnnt_loss`. The result is float32, or float64 for float64
    logits. An item with no alignment has a loss of +inf and a gradient of 0.

    Args:
        logits: `[B, T, U + 1, V]`: the scores at each frame, after each number of labels.
        targets: `[B, U]` labels, none of them the blank. Padding may be anything.
        logit_lengths: `[B]`: each item's number of frames.
        target_lengths: `[B]`: each item's number of labels.
        blank: The blank's class. A negative one counts from the end.
        clamp: If above 0, the limit on each element of the gradient of an item's own loss.
        reduction: "none" gives `[B]`, "sum" their sum, and "mean" that divided by B.
        fused_log_softmax: If False, the logits are used as they are, normalised or not.
        fastemit: Multiplies the labels' share of the gradient by `1 + fastemit`. The loss does not change.
        delay_penalty: Adds `delay_penalty * ((T - 1) / 2 - t)` to the score of a label at frame t.
        zero_infinity: Turns a loss of +inf into 0. The item still counts in B.
    """
    ranked(logits, "logits", 4, _LAYOUT)
    options = path_options(None, blank, 0.0, fastemit, delay_penalty, zero_infinity, reduction)
    return _transducer_forward(
        logits,
        own_targets(targets),
        logit_lengths,
        target_lengths,
        *options,
        needs_gradient(logits),
        bool(fused_log_softmax),
        number(clamp, "clamp"),
    )[0]


@explained(
    rnnt_loss,
    logits="`[B, T, U + 1, V + D]`: the tokens' scores, and then the durations'. Each has its own softmax.",
    durations="D distinct numbers of frames, such as `(0, 1, 2, 3, 4)`. A blank never takes 0.",
    blank="The blank's class. A negative one counts from the end of the V tokens.",
    sigma="Taken from the score of every step, which favours few long ones. It is part of the loss.",
)
def tdt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    durations: Sequence[int],
    blank: int = -1,
    *,
    sigma: float = 0.0,
    reduction: str = "mean",
    fastemit: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
) -> Tensor:
    """The loss of a token-and-duration transducer, whose every step also says how many frames to move on.

    A path ends with a blank that lands exactly on the item's length. The result is float32, or float64 for
    float64 logits. An item with no path has a loss of +inf and a gradient of 0.
    """
    ranked(logits, "logits", 4, _LAYOUT)
    durations = listed(durations, "durations")
    options = path_options(durations, blank, sigma, fastemit, delay_penalty, zero_infinity, reduction)
    inputs = logits, own_targets(targets), logit_lengths, target_lengths
    return _transducer_forward(*inputs, *options, needs_gradient(logits), True, -1.0)[0]


publish(
    "rnnt_loss(Tensor logits, Tensor targets, Tensor logit_lengths, Tensor target_lengths, int blank=-1, "
    "float clamp=-1., str reduction='mean', bool fused_log_softmax=True, *, float fastemit=0., "
    "float delay_penalty=0., bool zero_infinity=False) -> Tensor",
    rnnt_loss,
)
publish(
    "tdt_loss(Tensor logits, Tensor targets, Tensor logit_lengths, Tensor target_lengths, int[] durations, "
    "int blank=-1, *, float sigma=0., str reduction='mean', float fastemit=0., float delay_penalty=0., "
    "bool zero_infinity=False) -> Tensor",
    tdt_loss,
)
