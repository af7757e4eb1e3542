"""A tensor without elements can claim any size. That costs neither time nor memory."""

import pytest
import torch

from tests.raw.calls import case_of
from tests.test_promises import inputs_of, operator_of
from torchext import attention

HUGE = 2**46


@pytest.mark.parametrize("shape", [(3, HUGE, 0), (0, HUGE, 2), (3, 0, HUGE), (0, 2, HUGE)], ids=str)
def test_attention_without_hypotheses(shape, device):
    values = torch.zeros(shape, device=device, requires_grad=True)
    weights = torch.zeros(0, shape[1], device=device, requires_grad=True)
    index = torch.zeros(0, dtype=torch.long, device=device)
    context = attention.weighted_sum(weights, values, index=index)
    gradients = torch.autograd.grad(context.sum(), (weights, values))
    assert [x.shape for x in (context, *gradients)] == [(0, shape[2]), weights.shape, shape]
    if shape[2] < HUGE:
        v = torch.zeros(shape[2], device=device)
        assert attention.additive_attention(context, values, values, v, index=index)[1].shape == weights.shape


def test_states_without_columns(device):
    assert attention.zero_finished(torch.zeros(HUGE, 0, device=device), 0).shape == (HUGE, 0)


@pytest.mark.parametrize(
    ("operator", "argument", "position"),
    [
        *(("lattice_best_path", "lattices", position) for position in (10, 11)),
        *(("lattice_align_edges", "words", position) for position in (10, 11)),
        *(("graph_best_path", "graphs", position) for position in (-3, -2)),
    ],
)
def test_a_size_beyond_the_batch_s_tables_is_refused(operator, argument, position, device):
    case = case_of(operator)
    arguments = case.for_operator(inputs_of(case, device))
    tensors = arguments[argument] = list(arguments[argument])
    tensors[position] = tensors[position].new_empty([n and 2**20 for n in tensors[position].shape])
    with pytest.raises(ValueError, match=f"{argument}: expected the list that a batch's tensors"):
        operator_of(case)(**arguments)
