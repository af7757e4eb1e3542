"""Holds every public operator to the eight promises of docs/architecture.md."""

import importlib
import itertools
import math
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from tests.checks import assert_near, assert_same_bits

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("*/cases.py"))
    for case in importlib.import_module(f"tests.{path.parent.name}.cases").CASES
]
IDS = [3, 0, 5]
#: What stands for NaN among int64 results on CUDA.
INVALID_INTEGER = -(2**40)
# float64 on the CPU is the yardstick here. Each family's own tests hold it to an independent reference.
DEVICES_AND_DTYPES = [
    pytest.param(device, dtype, marks=[pytest.mark.cuda] if device == "cuda" else [], id=f"{device}-{dtype}")
    for device in ("cpu", "cuda")
    for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
    if (device, dtype) != ("cpu", torch.float64)
]


def cases(condition=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(condition, CASES)), ids=lambda case: case.operator)


def operator_of(case):
    name, _, overload = case.operator.partition(".")
    return getattr(getattr(torch.ops.torchext, name), overload or "default")


def inputs_of(case, device, dtype=torch.float32, ids=IDS):
    def place(value):
        if isinstance(value, list):
            return [place(entry) for entry in value]
        if torch.is_tensor(value) and value.is_floating_point():
            return value.to(device, dtype)
        return value.to(device) if hasattr(value, "to") else value

    return {name: place(value) for name, value in case.make(list(ids)).items()}


def map_tensors(function, inputs):
    return {name: function(value) if torch.is_tensor(value) else value for name, value in inputs.items()}


def flatten(result):
    result = result.tensors() if hasattr(result, "tensors") else result
    return [result] if torch.is_tensor(result) else [tensor for part in result for tensor in flatten(part)]


def with_leaves(case, inputs):
    return inputs | {name: inputs[name].detach().requires_grad_() for name in case.differentiable}


def incoming_for(output):
    """Values that every dtype holds exactly."""
    return (
        (1 + torch.arange(output.numel(), device=output.device) % 5 / 4).view(output.shape).to(output.dtype)
    )


def outputs_of(case, inputs, function=None):
    copies = {name: inputs[name].clone() for name in case.written}
    result = (function or case.function)(**inputs | copies)
    return list(copies.values()) or flatten(result)


def run(case, inputs, function=None, incoming=incoming_for):
    """The outputs, then the gradients."""
    inputs = with_leaves(case, inputs)
    outputs = outputs_of(case, inputs, function)
    if not case.differentiable:
        return outputs
    tracked = [output for output in outputs if output.requires_grad]
    given = [incoming(output) for output in tracked]
    gradients = torch.autograd.grad(tracked, [inputs[name] for name in case.differentiable], given)
    return [tensor.detach() for tensor in (*outputs, *gradients)]


def assert_all_near(actual, expected, tolerance):
    for got, wanted in zip(actual, expected, strict=True):
        assert_near(got, wanted, tolerance if wanted.is_floating_point() else 0)


def test_every_public_operator_has_a_case():
    names = [
        name.removeprefix("torchext::")
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("torchext::")
    ]
    assert sorted(name for name in names if not name.startswith("_")) == sorted(
        {case.operator for case in CASES}
    )


@cases()
def test_the_operator_is_the_function(case, device):
    inputs = inputs_of(case, device)
    assert_same_bits(run(case, case.for_operator(inputs), operator_of(case)), run(case, inputs))


@cases()
@pytest.mark.parametrize(("place", "dtype"), DEVICES_AND_DTYPES)
def test_1_dtypes(case, place, dtype):
    inputs = inputs_of(case, place, dtype)
    rounded = map_tensors(lambda x: x.double() if x.is_floating_point() else x, inputs_of(case, "cpu", dtype))
    half = case.half_tolerance * torch.finfo(dtype).eps
    tolerance = {torch.float64: 1e-11, torch.float32: case.tolerance}.get(dtype, half)
    actual, expected = (
        [x for i, x in enumerate(run(case, given)) if i not in case.noise] for given in (inputs, rounded)
    )
    assert_all_near(actual, expected, tolerance)


@cases()
def test_1_int32_indices(case, device):
    inputs = case.for_operator(inputs_of(case, device))
    narrow = map_tensors(lambda x: x.int() if x.dtype == torch.int64 else x, inputs)
    assert_same_bits(run(case, narrow, operator_of(case)), run(case, inputs, operator_of(case)))


def restrided(tensor):
    """The same values, with gaps, an odd offset and the dimensions in reverse order."""
    order = list(reversed(range(tensor.dim())))
    storage = tensor.new_full(
        [2 * tensor.shape[dim] + 1 for dim in order], 77 if tensor.dtype != torch.bool else 1
    )
    return storage[(slice(1, None, 2),) * tensor.dim()].permute(order).copy_(tensor)


@cases()
def test_2_strides_and_inputs_stay_unchanged(case, device):
    inputs = case.for_operator(inputs_of(case, device))
    strided = map_tensors(restrided, inputs)
    handed = []

    def incoming(output):
        handed.append(restrided(incoming_for(output)))
        return handed[-1]

    operator = operator_of(case)
    assert_all_near(run(case, strided, operator, incoming), run(case, inputs, operator), 1e-6)
    expanded = run(case, inputs, operator, lambda output: output.new_ones(()).expand_as(output))
    assert_all_near(expanded, run(case, inputs, operator, torch.ones_like), 1e-6)
    for name, fresh in case.for_operator(inputs_of(case, device)).items():
        if torch.is_tensor(fresh) or (isinstance(fresh, list) and all(map(torch.is_tensor, fresh))):
            assert_same_bits([inputs[name], strided[name]], [fresh, fresh])
    assert_same_bits(handed, [incoming_for(gradient) for gradient in handed])


@cases()
def test_2_empty_batch(case, device):
    results = run(case, inputs_of(case, device, ids=[]))
    for empty, full in zip(results, run(case, inputs_of(case, device)), strict=True):
        assert (empty.dim(), empty.dtype, empty.device) == (full.dim(), full.dtype, full.device)
        assert not empty.any()


@cases(lambda case: case.padding)
def test_3_padding_is_never_used(case, device):
    inputs = inputs_of(case, device)
    masks = {name: mask.to(device) for name, mask in case.padding(inputs).items()}
    assert all(mask.any() for mask in masks.values())
    inputs = case.for_operator(inputs)
    poisoned = dict(inputs)
    for name, mask in masks.items():
        value = inputs[name]
        poisoned[name] = value.masked_fill(
            mask, math.nan if value.is_floating_point() else torch.iinfo(value.dtype).max
        )
    results = run(case, poisoned, operator_of(case))
    assert_same_bits(results, run(case, inputs, operator_of(case)))
    for name, gradient in zip(reversed(case.differentiable), reversed(results), strict=False):
        if name in masks:
            assert not gradient.masked_select(masks[name]).any()


@cases(lambda case: case.item_of)
def test_4_items_are_independent(case, device):
    def item(ids, index):
        inputs = inputs_of(case, device, torch.float64, ids)
        return case.item_of(outputs_of(case, inputs), inputs, index)

    for index, alone in enumerate(IDS):
        assert_all_near(item(IDS, index), item([alone], 0), 1e-12)


@cases()
def test_5_the_same_bits_every_time(case, device):
    inputs = inputs_of(case, device, ids=range(24))
    first = run(case, inputs)
    for _ in range(3):
        # Memory that the next call is likely to be given, so that a value it fails to write shows.
        for result in first:
            torch.full_like(result, 1)
        assert_same_bits(run(case, inputs), first)


@cases(lambda case: case.capturable)
@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_6_current_stream_and_cuda_graphs(case):
    """A capture fails on a wait or a launch on another stream, and the replay must see new values."""
    inputs = inputs_of(case, "cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda.set_sync_debug_mode("error")
        try:
            first = run(case, inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = run(case, inputs)
    map_tensors(lambda x: x.mul_(0.5) if x.is_floating_point() else x, inputs)
    for result, earlier in zip(captured, first, strict=True):
        if result.data_ptr() != earlier.data_ptr():  # not an input that is passed on
            result.fill_(1)
    graph.replay()
    assert_same_bits(captured, run(case, inputs))


@cases()
def test_7_autocast(case, device):
    """It changes no dtype and no bit, but narrows the operands of what stands for a linear layer."""
    for dtype in (torch.float32, torch.bfloat16):
        inputs = inputs_of(case, device, dtype)
        with torch.autocast(device.type, torch.bfloat16):
            results = run(case, inputs)
        if not case.narrowed:
            assert_same_bits(results, run(case, inputs))
            continue

        def narrowing(**given):
            return case.function(**given | {name: given[name].bfloat16() for name in case.narrowed})

        expected = run(case, inputs, narrowing)
        assert [x.dtype for x in results] == [x.dtype for x in expected]
        # A gradient may skip the rounding to bfloat16 on its way back.
        assert_all_near(results, expected, torch.finfo(torch.bfloat16).eps)


@cases()
def test_7_inference_mode(case, device):
    inputs = inputs_of(case, device)
    with torch.inference_mode():
        results = outputs_of(case, with_leaves(case, inputs))
    assert_same_bits(results, outputs_of(case, inputs))


@cases(lambda case: case.capturable)
def test_7_twelve_batches_compile_at_most_three_times(case, device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda **inputs: case.function(**inputs), fullgraph=True, backend=counter)
    for first in range(12):
        inputs = inputs_of(case, device, ids=range(first, first + 2 + (first * 3) % 5))
        assert_all_near(run(case, inputs, compiled), run(case, inputs), 1e-6)
    assert 1 <= counter.frame_count <= 3


@cases(lambda case: case.inductor)
def test_7_inductor(case, device):
    torch.compiler.reset()
    operator = operator_of(case)
    inputs = case.for_operator(inputs_of(case, device))
    compiled = torch.compile(lambda **inputs: operator(**inputs), fullgraph=True)
    assert_all_near(run(case, inputs, compiled), run(case, inputs, operator), 1e-6)


def with_one_tensor_twice(case, inputs):
    """None if no two differentiable arguments can be one tensor."""
    if case.twice:
        return case.twice(inputs)
    for first, second in itertools.combinations(case.differentiable, 2):
        if inputs[first].shape == inputs[second].shape:
            return inputs | {first: inputs[second]}
    return None


@cases(lambda case: case.differentiable and case.capturable)
def test_7_the_same_tensor_for_two_arguments(case, device):
    """Where no two arguments fit one tensor, it is the argument of two calls in one graph."""
    inputs = with_leaves(case, inputs_of(case, device, torch.float64, IDS[:2]))
    shared = with_one_tensor_twice(case, inputs)
    inputs, calls = (shared, 1) if shared else (inputs, 2)
    leaves = list({id(inputs[name]): inputs[name] for name in case.differentiable}.values())
    assert len(leaves) < len(case.differentiable) or not shared

    def outputs(**given):
        return [output for _ in range(calls) for output in flatten(case.function(**given))]

    def results(function):
        tracked = [output for output in function(**inputs) if output.requires_grad]
        return [*tracked, *torch.autograd.grad(tracked, leaves, list(map(incoming_for, tracked)))]

    def apart(**given):
        return outputs(**given | {name: given[name].clone() for name in case.differentiable})

    torch.compiler.reset()
    expected = results(apart)
    assert_all_near(results(outputs), expected, 1e-12)
    compiled = torch.compile(outputs, fullgraph=True, backend="aot_eager" if shared else "eager")
    assert_all_near(results(compiled), expected, 1e-12)


@cases(lambda case: case.differentiable and case.capturable)
def test_7_export(case, device):
    """The examples require no gradient, and the program gives it all the same."""
    inputs = inputs_of(case, device, ids=IDS[:2])

    class Module(torch.nn.Module):
        def forward(self, *values):
            return flatten(case.function(**inputs | dict(zip(case.differentiable, values, strict=True))))

    examples = tuple(torch.rand_like(inputs[name]) for name in case.differentiable)
    module = torch.export.export(Module(), examples).module()

    def exported(**given):
        return module(*(given[name] for name in case.differentiable))

    assert_all_near(run(case, inputs, exported), run(case, inputs), 1e-6)


@cases()
def test_7_another_default_device(case, device):
    """A tensor that is made without a device shows as one on the wrong device, or as one without values."""
    inputs = inputs_of(case, device)
    expected = run(case, inputs)
    for default in {"meta", "cpu", *(["cuda"] if torch.cuda.is_available() else [])} - {device.type}:
        with torch.device(default):
            results = run(case, inputs)
        assert_same_bits(results, expected)


@cases()
def test_7_opcheck(case, device):
    inputs = case.for_operator(with_leaves(case, inputs_of(case, device, ids=IDS[:2])))
    operator = operator_of(case)
    positional = [inputs.pop(a.name, a.default_value) for a in operator._schema.arguments if not a.kwarg_only]
    assert set(torch.library.opcheck(operator, tuple(positional), inputs).values()) == {"SUCCESS"}


def as_function(case, device):
    """A function of the differentiable arguments alone, and values for them."""
    inputs = with_leaves(case, inputs_of(case, device, torch.float64, IDS[:2]))
    tracked = [output.requires_grad for output in flatten(case.function(**inputs))]

    def function(*values):
        outputs = flatten(case.function(**inputs | dict(zip(case.differentiable, values, strict=True))))
        return tuple(x.nan_to_num(neginf=0) for x, wanted in zip(outputs, tracked, strict=True) if wanted)

    return function, tuple(inputs[name] for name in case.differentiable)


@cases(lambda case: case.differentiable)
def test_7_gradcheck(case, device):
    assert torch.autograd.gradcheck(*as_function(case, device), atol=1e-7, rtol=1e-5, fast_mode=True)


@cases(lambda case: case.differentiable)
def test_7_other_derivatives_are_right_or_raise(case, device):
    function, values = as_function(case, device)
    tangents = [torch.randn_like(value) for value in values]

    def scalar(*values):
        return sum((output.square() * incoming_for(output)).sum() for output in function(*values))

    def gradient(*values):
        return torch.autograd.grad(scalar(*values), values, create_graph=True)

    def along(measure):
        ahead, behind = (
            [x + step * t for x, t in zip(values, tangents, strict=True)] for step in (1e-6, -1e-6)
        )
        return [
            (a - b) / 2e-6 for a, b in zip(flatten(measure(*ahead)), flatten(measure(*behind)), strict=True)
        ]

    def pulled_back(*values):
        total, pull = torch.func.vjp(scalar, *values)
        return pull(torch.ones_like(total))

    assert_all_near(torch.func.grad(scalar, tuple(range(len(values))))(*values), gradient(*values), 1e-12)
    for derivative, measure in [
        (lambda: torch.func.jvp(scalar, values, tuple(tangents))[1], scalar),
        (lambda: torch.autograd.grad(gradient(*values), values, tangents), gradient),
        (lambda: torch.autograd.grad(pulled_back(*values), values, tangents), gradient),
    ]:
        try:
            actual = flatten(derivative())
        except RuntimeError as error:
            assert "jvp" in str(error) or "not supported" in str(error)
        else:
            assert_all_near(actual, along(measure), 1e-5)


@cases()
def test_8_a_wrong_dtype_is_named(case, device):
    inputs = inputs_of(case, device)
    for name in (name for name, value in inputs.items() if torch.is_tensor(value)):
        with pytest.raises((ValueError, TypeError), match=name):
            case.function(**inputs | {name: inputs[name].to(torch.complex64)})


def movable(case, inputs):
    """The arguments that must be on the operator's device."""
    names = [name for name, value in inputs.items() if hasattr(value, "to") and name not in case.anywhere]
    return names if len(names) > 1 else []


@cases(lambda case: movable(case, case.make(IDS[:1])))
def test_8_a_wrong_device_is_named(case, device):
    if device.type == "cpu" and not case.capturable:
        pytest.skip("a size that depends on the data cannot be found on meta")
    inputs = inputs_of(case, device)
    wrong = "cpu" if device.type == "cuda" else "meta"
    for name in movable(case, inputs):
        # Only on a GPU do the kernels check. Elsewhere a name may be that of the private operator's schema.
        with pytest.raises(
            ValueError, match=rf"(?s)(?=.*{name})(?=.*cpu)" if wrong == "cpu" else "device.*meta"
        ):
            case.function(**inputs | {name: inputs[name].to(wrong)})


@cases(lambda case: case.spoil)
def test_8_a_bad_index(case, device, monkeypatch):
    inputs = inputs_of(case, device)
    clean = flatten(case.function(**inputs))
    last = case.item_of(clean, inputs, len(IDS) - 1)
    case.spoil(inputs)
    if device.type == "cuda":
        outputs = run(case, inputs)[: len(clean)]
        result = case.item_of(outputs, inputs, 0)[0]
        assert (result.isnan() if result.is_floating_point() else result == INVALID_INTEGER).any()
        assert_same_bits(case.item_of(outputs, inputs, len(IDS) - 1), last)
        monkeypatch.setenv("TORCHEXT_CHECK", "1")
    with pytest.raises(ValueError, match="expected"):
        case.function(**inputs)
