"""How a family describes its operators to test_promises.py: a list CASES in tests/<family>/cases.py."""

from collections.abc import Callable
from dataclasses import dataclass


def first_dimension(outputs, inputs, item):
    return [output[item] for output in outputs]


def unpack_batches(inputs):
    return {name: value.tensors() if hasattr(value, "tensors") else value for name, value in inputs.items()}


@dataclass(frozen=True)
class Case:
    #: The name in torch.ops.torchext, with its overload if that is not the default.
    operator: str
    #: The Python function.
    function: Callable
    #: make(ids) gives the arguments by name, on the CPU in float64 and int64, for a small batch of the items
    #: with these ids. An item's content and length depend on its id alone. The list may be empty.
    make: Callable
    #: The arguments that have a gradient.
    differentiable: tuple = ()
    #: item_of(outputs, inputs, item) lists what belongs to one item of the batch, without padding.
    #: None for an operator whose results are sums over the batch.
    item_of: Callable | None = first_dimension
    #: padding(inputs) maps names of floating or integer arguments to masks that are True in their padding.
    padding: Callable | None = None
    #: spoil(inputs) puts a bad index or length into the first item, in place.
    spoil: Callable | None = None
    #: Turns the function's arguments into the operator's.
    for_operator: Callable = unpack_batches
    #: twice(inputs) returns them with one tensor as two of the differentiable arguments. Without it the test
    #: pairs the first two of one shape, if there are any.
    twice: Callable | None = None
    #: For float32, relative to the largest value of each row.
    tolerance: float = 3e-5
    #: The same for float16 and bfloat16, in multiples of their eps.
    half_tolerance: float = 2
    #: The positions of outputs that measure rounding, and so differ between dtypes.
    noise: tuple = ()
    #: Whether to compile with Inductor too, which takes seconds. One or two operators of a family should.
    inductor: bool = False
    #: False for an operator whose output size depends on the data, as its manual says.
    capturable: bool = True
    #: The arguments that an operator whose name ends in _ overwrites. They stand for its outputs.
    written: tuple = ()
    #: The arguments that autocast narrows, as it does those of a linear layer.
    narrowed: tuple = ()
    #: The arguments that may be on the host whatever the operator's device.
    anywhere: tuple = ()
