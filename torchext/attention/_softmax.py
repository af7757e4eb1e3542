from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import number, tensor
from torchext.attention._schemas import INDEXED_POSITIONS


@native
def _masked_softmax_forward(scores: Tensor) -> Tensor:
    return scores.new_empty(scores.shape)


@native
def _masked_softmax_backward(result: Tensor) -> Tensor:
    return result.new_empty(result.shape)


@_masked_softmax_forward.gradient("scores")
def _softmax_gradient(
    grad: Tensor,
    result: Tensor,
    lengths: Tensor | None,
    mask: Tensor | None,
    index: Tensor | None,
    scale: float,
    log: bool,
) -> Tensor:
    return _masked_softmax_backward(grad, result, lengths, mask, index, scale, log)


def masked_softmax(
    scores: Tensor,
    lengths: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    index: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The softmax of `scale * scores` over the valid positions, and 0 at the others.

    Args:
        scores: `[N, ..., S]`, for N hypotheses. The result has its shape and dtype.
        lengths: `[B]`, integers: how many of each sentence's first positions are valid.
        mask: `[B, S]`, True where valid, in place of `lengths`. With neither, all positions are.
        index: `[N]`, integers: each hypothesis's sentence. Without it N = B.
        scale: A number that multiplies the scores.
    """
    return _masked_softmax_forward(scores, lengths, mask, index, number(scale, "scale"), False)


def masked_log_softmax(
    scores: Tensor,
    lengths: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    index: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """The log-softmax of `scale * scores` over the valid positions, and -inf at the others.

    Args:
        scores: `[N, ..., S]`, for N hypotheses. The result has its shape and dtype.
        lengths: `[B]`, integers: how many of each sentence's first positions are valid.
        mask: `[B, S]`, True where valid, in place of `lengths`. With neither, all positions are.
        index: `[N]`, integers: each hypothesis's sentence. Without it N = B.
        scale: A number that multiplies the scores.
    """
    return _masked_softmax_forward(scores, lengths, mask, index, number(scale, "scale"), True)


def log_softmax(x: Tensor) -> Tensor:
    """The log-softmax over the last dimension.

    Args:
        x: `[..., V]`. The result has its shape and dtype.
    """
    if not tensor(x, "x").is_floating_point():
        raise ValueError(f"x: expected dtype float16, bfloat16, float32 or float64, got {x.dtype}")
    if x.dim() == 0:
        raise ValueError("x: expected at least one dimension, got shape []")
    return masked_log_softmax(x)


publish(f"masked_softmax(Tensor scores, {INDEXED_POSITIONS}, float scale=1.0) -> Tensor", masked_softmax)
publish(
    f"masked_log_softmax(Tensor scores, {INDEXED_POSITIONS}, float scale=1.0) -> Tensor", masked_log_softmax
)
publish("log_softmax(Tensor x) -> Tensor", log_softmax)
