import math
import re

import pytest
import torch

from tests.attention.compare import results_of
from tests.checks import assert_same_bits
from torchext import attention

ones = torch.ones


def ints(*values):
    return torch.tensor(values)


def flags(*shape):
    return ones(shape, dtype=torch.bool)


# The operator, its arguments and keywords, and the message.
WRONG = [
    (
        "masked_softmax",
        [ones(2, 3), ints(1, 2)],
        {"mask": flags(2, 3)},
        "lengths and mask: expected at most one",
    ),
    ("masked_softmax", [ones(2, 3), ints(1, 2, 3)], {}, "lengths: expected shape [2], got [3]"),
    ("masked_softmax", [ones(2, 3), ones(2)], {}, "lengths: expected dtype int32 or int64, got float32"),
    ("masked_softmax", [ones(2, 3)], {"mask": flags(2, 4)}, "mask: expected shape [2, 3], got [2, 4]"),
    ("masked_softmax", [ones(2, 3)], {"mask": ones(2, 3)}, "mask: expected dtype bool, got float32"),
    ("masked_softmax", [ones(2, 3), ints(1)], {"index": ints(0)}, "index: expected shape [2], got [1]"),
    ("masked_softmax", [ones(3), ints(1)], {}, "scores: expected shape [N, ..., S], got [3]"),
    ("masked_softmax", [ones(2, 3)], {"scale": math.nan}, "scale: expected a finite number"),
    ("log_softmax", [ones(())], {}, "x: expected at least one dimension"),
    ("layer_norm", [ones(2, 3), ones(4)], {}, "weight: expected shape [3], got [4]"),
    (
        "layer_norm",
        [ones(2, 3), None, ones(3).double()],
        {},
        "bias: expected dtype float16, bfloat16 or float32",
    ),
    ("layer_norm", [ones(2, 3)], {"eps": -1.0}, "eps: expected 0 or more"),
    ("masked_mean", [ones(2, 3)], {}, "values: expected shape [B, S, D], got [2, 3]"),
    ("weighted_sum", [ones(2, 4), ones(2, 3, 5)], {}, "weights: expected shape [2, 3], got [2, 4]"),
    ("weighted_sum", [ones(4, 3), ones(2, 3, 5)], {}, "weights: expected 2 rows, one for each sentence"),
    ("weighted_sum", [ones(1, 3), ones(2, 3, 5), ints(3)], {"index": ints(0)}, "lengths: expected shape [2]"),
    (
        "additive_attention",
        [ones(2, 4), ones(2, 3, 5), ones(2, 3, 1), ones(5)],
        {},
        "query: expected shape [2, 5]",
    ),
    (
        "additive_attention",
        [ones(2, 5), ones(2, 3, 5), ones(2, 4, 1), ones(5)],
        {},
        "values: expected shape [2, 3, D]",
    ),
    (
        "additive_attention",
        [ones(2, 5), ones(2, 3, 5), ones(2, 3, 1), ones(4)],
        {},
        "v: expected shape [5], got [4]",
    ),
    ("zero_finished", [ones(2, 3), -1, ints(1, 2)], {}, "step: expected a position of 0 or more, got -1"),
    ("zero_finished", [ones(2, 3), ints(0, 0), ints(1, 2)], {}, "step: expected shape [], got [2]"),
    ("beam_step", [ones(1, 2, 3), ones(1, 3), 1], {}, "beam_scores: expected shape [1, 2], got [1, 3]"),
    ("beam_step", [ones(1, 2, 3), ones(1, 2), 7], {}, "k: expected a number from 1 to K * V = 6, got 7"),
    ("beam_step", [ones(1, 2, 3), ones(1, 2), 0], {}, "k: expected a number from 1 to K * V = 6, got 0"),
    ("beam_step", [ones(1, 2, 3), ones(1, 2), 1], {"banned": flags(2)}, "broadcasts to [1, 2, 3], got [2]"),
    ("beam_step", [ones(1, 2, 3), ones(1, 2), 1], {"finished": flags(1, 2)}, "eos: expected the token"),
    ("beam_step", [ones(1, 2, 3), ones(1, 2), 1], {"eos": 3}, "eos: expected a token in [0, 3), got 3"),
    ("beam_step", [ones(1, 2, 3), ones(1, 2), 1], {"eos": [0, 3]}, "eos: expected a token in [0, 3), got 3"),
    ("beam_step", [ones(1, 2, 3), ones(1, 2), 1], {"eos": []}, "eos: expected at least one token"),
    (
        "beam_step",
        [ones(1, 2, 3), ones(1, 2), 1],
        {"finished": flags(2), "eos": 0},
        "finished: expected shape",
    ),
]

# The backward operators, called directly with tensors that do not belong together.
MISMATCHED = [
    ("_masked_softmax_backward", [ones(2, 4), ones(2, 3), None, None, None, 1.0, False], "grad"),
    ("_masked_softmax_backward", [ones(2, 3).half(), ones(2, 3), None, None, None, 1.0, True], "grad"),
    ("_layer_norm_backward", [ones(2, 3), ones(2, 3), None, None, ones(1, 3), True], "moments"),
    ("_layer_norm_backward", [ones(1, 3), ones(2, 3), None, None, ones(2, 3), True], "grad"),
    (
        "_weighted_sum_backward",
        [ones(2, 4), ones(2, 3), ones(2, 3, 5), None, None, None, ints().int(), True, True],
        "grad",
    ),
    (
        "_additive_energies_backward",
        [ones(2, 2), ones(2, 5), ones(2, 3, 5), ones(5), None, None, None],
        "grad",
    ),
]


def placed(values, device):
    return [value.to(device) if torch.is_tensor(value) else value for value in values]


@pytest.mark.parametrize(("name", "arguments", "keywords", "message"), WRONG, ids=[row[3] for row in WRONG])
def test_errors_name_their_cause(name, arguments, keywords, message, device):
    keywords = dict(zip(keywords, placed(keywords.values(), device), strict=True))
    with pytest.raises(ValueError, match=re.escape(message)):
        getattr(attention, name)(*placed(arguments, device), **keywords)


@pytest.mark.parametrize(("name", "arguments", "culprit"), MISMATCHED)
def test_backward_operators_check_their_tensors(name, arguments, culprit, device):
    with pytest.raises(ValueError, match=f"{culprit}: expected"):
        getattr(torch.ops.torchext, name)(*placed(arguments, device))


def test_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match="scale: expected a number"):
        attention.masked_softmax(ones(2, 3), scale=ones((), requires_grad=True))
    with pytest.raises(TypeError, match="step: expected an int"):
        attention.zero_finished(ones(2, 3), 1.5)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_raises_even_where_no_gradient_is_recorded(mode):
    with mode(), torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        attention.masked_softmax(torch.autograd.forward_ad.make_dual(ones(2, 3), ones(2, 3)))


@pytest.mark.parametrize("name", ["masked_softmax", "weighted_sum", "additive_attention"])
@pytest.mark.parametrize("width", [5, 9000])
@pytest.mark.parametrize(
    ("argument", "value"), [("index", -1), ("index", 3), ("index", 2**32), ("lengths", -1), ("lengths", 9001)]
)
def test_a_bad_index_or_length_spoils_only_its_item(name, width, argument, value, device, monkeypatch):
    shapes = {
        "masked_softmax": [(3, width)],
        "weighted_sum": [(3, width), (3, width, 4)],
        "additive_attention": [(3, 2), (3, width, 2), (3, width, 4), (2,)],
    }
    tensors = [torch.randn(shape, device=device) for shape in shapes[name]]
    keywords = {"lengths": ints(5, 4, 3).to(device), "index": ints(2, 1, 0).to(device)}
    function = getattr(attention, name)
    clean, incoming = results_of(function, tensors, keywords)
    keywords[argument][1] = value
    if device.type == "cuda":
        spoilt = results_of(function, tensors, keywords, incoming)[0]
        assert spoilt[0][1].isnan().all() and spoilt[-len(tensors)][1].isnan().all()
        assert_same_bits(*([x[::2] for x in results if x.dim() > 1] for results in (spoilt, clean)))
        monkeypatch.setenv("TORCHEXT_CHECK", "1")
    with pytest.raises(ValueError, match=rf"{argument}\[1\]: expected a \w+ in \[0, \d+[\])], got {value}"):
        function(*tensors, **keywords)


def test_a_negative_step_on_the_device(device, monkeypatch):
    arguments = placed([ones(2, 3), torch.tensor(-1)], device)
    if device.type == "cuda":
        assert attention.zero_finished(*arguments, mask=flags(2, 4).cuda()).isnan().all()
        monkeypatch.setenv("TORCHEXT_CHECK", "1")
    with pytest.raises(ValueError, match="step: expected a position of 0 or more, got -1"):
        attention.zero_finished(*arguments, mask=flags(2, 4).to(device))
