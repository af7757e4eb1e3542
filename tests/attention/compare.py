"""Runs an operator and its float64 reference on the same values, and compares results and gradients."""

import math

import torch

from tests.checks import assert_near
from tests.reference import attention as reference
from torchext import attention

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def tolerance_of(dtype):
    """In half precision: one rounding of the result, and one of the output that a backward pass reads."""
    return {torch.float64: 1e-11, torch.float32: 1e-5}.get(dtype, 2 * torch.finfo(dtype).eps)


def randn(*shape, dtype=torch.float32, device="cpu"):
    return torch.randn(shape, dtype=torch.float64, device=device).to(dtype)


def positions_of(kind, sentences, width, device):
    """Keywords for valid positions. With three sentences or more, the first is full and the last empty."""
    if kind == "all":
        return {}
    lengths = torch.randint(width // 2, width + 1, (sentences,), device=device)
    if sentences > 2:
        lengths[0], lengths[-1] = width, 0
    if kind == "lengths":
        return {"lengths": lengths}
    holes = torch.rand(sentences, width, device=device) < 0.3
    return {"mask": (torch.arange(width, device=device) < lengths[:, None]) & ~holes}


def poisoned(tensor, valid):
    """NaN wherever `valid`, which has the tensor's first dimensions, is False."""
    return tensor.masked_fill(~valid.view(*valid.shape, *[1] * (tensor.dim() - valid.dim())), math.nan)


def results_of(function, tensors, keywords, incoming=None):
    """The outputs and then the gradients, and the incoming gradients that gave those."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    outputs = function(*leaves, **keywords)
    outputs = [outputs] if torch.is_tensor(outputs) else list(outputs)
    incoming = incoming or [torch.randn_like(output) for output in outputs]
    given = [grad.to(output.dtype) for grad, output in zip(incoming, outputs, strict=True)]
    return [*outputs, *torch.autograd.grad(outputs, leaves, given)], incoming


def assert_matches(name, tensors, *, tolerance=None, **keywords):
    actual, incoming = results_of(getattr(attention, name), tensors, keywords)
    expected, _ = results_of(getattr(reference, name), [x.double() for x in tensors], keywords, incoming)
    tolerance = tolerance or max(tolerance_of(tensor.dtype) for tensor in tensors)
    outputs = len(actual) - len(tensors)
    for got, wanted in zip(actual[:outputs], expected[:outputs], strict=True):
        assert_near(got, wanted, tolerance, least_row=1 / 16)
    # A normaliser's gradient is a difference, which in a short row may leave little.
    for got, wanted in zip(actual[outputs:], expected[outputs:], strict=True):
        assert_near(got, wanted, tolerance, least_row=1 if got.shape[-1] < 16 else 1 / 4)
    return actual
