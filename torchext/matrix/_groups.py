from torch import Tensor

from torchext._ops import native, publish
from torchext._ops.arguments import alike, integer, number, tensor


@native
def _group_pnorm_forward(x: Tensor, group_size: int) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // (group_size if group_size > 0 else 1))


@native
def _group_pnorm_backward(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@native
def _scale_groups_forward(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


@native
def _scale_groups_backward(x: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), scales.new_empty(scales.shape)


@_group_pnorm_forward.gradient("x")
def _group_pnorm_gradient(grad: Tensor, x: Tensor, group_size: int, p: float) -> Tensor:
    return _group_pnorm_backward(grad, x, group_size, p)


@_scale_groups_forward.gradient("x", "scales")
def _scale_groups_gradient(
    grad: Tensor, x: Tensor, scales: Tensor, want_scales: bool
) -> tuple[Tensor, Tensor | None]:
    if not want_scales:
        return _scale_groups_forward(grad, scales), None
    return _scale_groups_backward(grad, x, scales)


def group_pnorm(x: Tensor, group_size: int, p: float = 2.0) -> Tensor:
    """`[..., G]`: the p-norm of each run of columns.

    Args:
        x: `[..., G * group_size]`.
        group_size: How many neighbouring columns make a run.
        p: The norm's order, from 1 to inf.
    """
    return _group_pnorm_forward(tensor(x, "x"), integer(group_size, "group_size"), number(p, "p"))


def scale_groups(x: Tensor, scales: Tensor) -> Tensor:
    """Each run of columns times its own scale.

    Args:
        x: `[..., G * size]`. The result has its shape.
        scales: `[..., G]`, one for each run of `size` columns.
    """
    return _scale_groups_forward(*alike(tensor(x, "x"), tensor(scales, "scales")))


publish("group_pnorm(Tensor x, int group_size, float p=2.0) -> Tensor", group_pnorm)
publish("scale_groups(Tensor x, Tensor scales) -> Tensor", scale_groups)
