"""What all operators get from torchext._ops, shown on a few of them."""

import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import torchext
from tests.checks import assert_near
from torchext import attention, matrix, nn
from torchext._ops import InputError


def leaves(device, *shapes):
    return [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]


def ours(x, v, block):
    normalised = attention.layer_norm(x, v, v)
    product = matrix.block_diag_matmul(normalised, [block, block])
    return matrix.trace_matmul(product, product) + matrix.triangular_gram(block).square().sum()


def pytorch_s(x, v, block):
    product = torch.nn.functional.layer_norm(x, v.shape, v, v) @ torch.block_diag(block, block)
    return (product @ product).trace() + (block.tril().T @ block.tril()).square().sum()


class Ours(torch.nn.Module):
    def forward(self, x, v, block):
        return ours(x, v, block)


def gradients(function, inputs):
    return torch.autograd.grad(function(*inputs), inputs)


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


def exported(inputs, **options):
    return torch.export.export(Ours(), tuple(x.detach() for x in inputs), **options)


ALL = (0, 1, 2)
WAYS = {
    "eager": lambda x: gradients(ours, x),
    "checkpoint": lambda x: gradients(lambda *given: checkpoint(ours, *given, use_reentrant=False), x),
    "compile": lambda x: gradients(compiled(ours), x),
    "func": lambda x: torch.func.grad(ours, ALL)(*x),
    "compiled func": lambda x: compiled(torch.func.grad(ours, ALL))(*(leaf.detach() for leaf in x)),
    "export": lambda x: gradients(exported(x).module(), x),
    "strict export": lambda x: gradients(exported(x, strict=True).module(), x),
    "decomposed export": lambda x: gradients(exported(x).run_decompositions().module(), x),
    "func of export": lambda x: torch.func.grad(exported(x).module(), ALL)(*x),
}


@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # within PyTorch 2.11
@pytest.mark.parametrize("way", WAYS)
def test_the_same_tensor_twice_has_pytorch_s_gradient(way, device):
    inputs = leaves(device, (4, 4), 4, (2, 2))
    for got, wanted in zip(WAYS[way](inputs), gradients(pytorch_s, inputs), strict=True):
        assert_near(got, wanted, 1e-11)


def test_an_exported_program_is_saved_and_refuses_forward_mode(tmp_path):
    inputs = tuple(leaves("cpu", (4, 4), 4, (2, 2)))
    torch.export.save(exported(inputs), tmp_path / "program.pt2")
    module = torch.export.load(tmp_path / "program.pt2").module()
    assert_near(gradients(module, inputs)[0], gradients(pytorch_s, inputs)[0], 1e-11)
    with pytest.raises(RuntimeError, match="jvp"):
        torch.func.jvp(module, inputs, inputs)


def test_a_second_derivative_of_a_list_is_right(device):
    def product(x, *blocks):
        return matrix.block_diag_matmul(x, blocks, transpose=True)

    assert torch.autograd.gradgradcheck(product, leaves(device, (3, 5), (1, 2), (2, 3)))


def test_only_the_entries_of_a_list_that_ask_get_a_gradient():
    x, fixed, learned = torch.ones(1, 3), torch.ones(1, 1), torch.ones(2, 1, requires_grad=True)
    matrix.block_diag_matmul(x, [fixed, learned]).sum().backward()
    assert fixed.grad is None and learned.grad.tolist() == [[1], [1]]


def test_a_saved_entry_of_a_list_may_not_change():
    x, block = leaves("cpu", (1, 2), (2, 2))
    total = matrix.block_diag_matmul(x, [block]).sum()
    block.detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_a_second_derivative_after_vjp_is_not_left_out():
    x, incoming = leaves("cpu", (2, 4), (2, 4))
    (gradient,) = torch.func.vjp(attention.layer_norm, x)[1](incoming.detach())
    with pytest.raises(RuntimeError, match="a second derivative of this operator is not supported"):
        torch.autograd.grad((gradient * x).sum(), x)


TAKING_NUMBERS = {
    "scale": lambda x, number: attention.masked_softmax(x, scale=number),
    "eps": lambda x, number: attention.layer_norm(x, eps=number),
    "eps ": lambda x, number: nn.LayerNorm(3, eps=number)(x),
    "p": lambda x, number: matrix.group_pnorm(x, 3, number),
    "shift": lambda x, number: matrix.update_packed_diagonal(x, 1, number),
}


@pytest.mark.parametrize("name", TAKING_NUMBERS)
def test_numpy_s_numbers_are_numbers_and_tensors_are_not(name):
    function, x = TAKING_NUMBERS[name], torch.randn(2, 3)
    assert torch.equal(function(x, np.float32(1.5)), function(x, 1.5))
    for wrong in (torch.tensor(1.5), torch.nn.Parameter(torch.tensor(1.5)), "1.5"):
        with pytest.raises(TypeError, match=f"^{name.strip()}: expected a number"):
            function(x, wrong)


@pytest.mark.parametrize("tracked", [False, True])
def test_an_argument_of_the_wrong_type_is_named(tracked):
    x = torch.ones(2, 3, requires_grad=tracked)
    with pytest.raises(TypeError, match="lengths: expected a tensor, got list"):
        attention.masked_softmax(x, [1, 2])
    with pytest.raises(TypeError, match="weights: expected a tensor, got NoneType"):
        attention.weighted_sum(None, x[None])


def error_of_item(item):
    lengths = torch.ones(8, dtype=torch.long).index_fill(0, torch.tensor(item), 99)
    with pytest.raises(InputError) as caught:
        matrix.splice(torch.ones(8, 2, 3), [0], lengths)
    return caught.value


def test_an_error_carries_its_item_on_every_thread():
    items = list(range(8)) * 20
    with ThreadPoolExecutor(4) as pool:
        assert [error.item for error in pool.map(error_of_item, items)] == items
    error = pickle.loads(pickle.dumps(error_of_item(5)))
    assert (error.item, str(error)) == (5, "lengths: expected 0 to 2, got 99 for item 5")
    assert str(error.about(2, "sentence 2")) == "lengths: expected 0 to 2, got 99 for sentence 2"


def test_an_error_that_nobody_took_is_not_mistaken_for_the_next():
    with torch.inference_mode(), pytest.raises((RuntimeError, ValueError), match="weight"):
        torch.ops.torchext._layer_norm_forward(torch.ones(3), torch.ones(2), None, 0.1)
    with pytest.raises(TypeError, match="bias: expected a tensor"):
        attention.layer_norm(torch.ones(3), None, 1)


def test_running_out_of_memory_has_pytorch_s_type(device):
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        attention.layer_norm(torch.ones(1, 1, dtype=torch.float64, device=device).expand(2**24, 2**23))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("low", [-1e15, -1e20, None])
def test_a_huge_finite_mask_rules_out_what_it_covers_or_else_changes_nothing(low, dtype, device):
    """Row 0 is all masked, which a softmax takes as level. Row 1 keeps five scores."""
    plain = torch.randn(2, 700).to(dtype).to(device)
    plain[0], plain[1, 5:] = 0, -math.inf
    masked = plain.clone()
    masked[0] = masked[1, 5:] = low or torch.finfo(dtype).min
    targets = torch.tensor([3, 2], device=device)
    for function, reference in [
        (attention.masked_softmax, lambda x: x.softmax(1)),
        (lambda x: attention.log_softmax(x)[:, :5], lambda x: x.log_softmax(1)[:, :5]),
        (
            lambda x: matrix.frame_cross_entropy(x, targets, reduction="none").loss,
            lambda x: -x.log_softmax(1)[[0, 1], targets],
        ),
        (
            lambda x: attention.beam_step(x[:, None], x.new_zeros(2, 1), 3).scores,
            lambda x: x.log_softmax(1).sort(descending=True, stable=True).values[:, :3],
        ),
    ]:
        x, y = masked.clone().requires_grad_(), plain.double().requires_grad_()
        got, wanted = function(x), reference(y)
        incoming = torch.rand_like(wanted).to(got.dtype)
        tolerance = max(3e-5, 4 * torch.finfo(dtype).eps)
        assert_near(got, wanted, tolerance)
        assert_near(*(torch.autograd.grad(*pair, incoming)[0] for pair in ((got, x), (wanted, y))), tolerance)


def structures():
    lattices = torchext.LatticeBatch.from_lattices(
        [torchext.Lattice.from_paths([[0, 1], [1, 1]], [-2.0, -1.0])]
    )
    graph = torchext.Graph.from_arcs([0, 0], [0, 0], [0, 1], [-1.0, -0.5], final={0: 0.0})
    scores, lengths = torch.zeros(1, 2, 2, device="cpu"), torch.tensor([2], device="cpu")
    return [
        torchext.lattice.log_partition(scores, lattices),
        lattices.lengths,
        torchext.graph.log_partition(scores, torchext.GraphBatch.from_graphs([graph]), lengths),
        torchext.Alignment.stack([torchext.Alignment(lengths)]).pdfs,
        torchext.align.SubstitutionMatrix("AC", [[2, -1], [-1, 3]]).scores,
        torchext.align.edit_distance(["kitten"], ["sitting"]).cpu(),  # lists follow the default device
    ]


@pytest.mark.parametrize("default", ["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_structures_are_built_on_the_host_under_another_default_device(default):
    with torch.device(default):
        results = structures()
    torch.testing.assert_close(results, structures(), rtol=0, atol=0)


def test_layers_are_made_on_the_default_device():
    with torch.device("meta"):
        layers = [nn.LayerNorm(4), nn.BlockDiagonalLinear([(2, 2)] * 2), nn.Splice([0, 1]), nn.GroupPNorm(2)]
        x = torch.nn.Sequential(*layers)(torch.ones(2, 3, 4))
        context, _ = nn.AdditiveAttention(5, 4, 6)(torch.ones(2, 5), x, lengths=torch.tensor([3, 1]))
    assert context.is_meta and context.shape == (2, 4)
