"""The matrix operators, for test_promises.py. An item is a matrix, or a row of one."""

import torch

from tests.promises import Case
from torchext import matrix

SHAPES = [(2, 3), (1, 1), (4, 2)]


def drawn(ids, seed, *shape):
    """[B, *shape]."""
    items = [
        torch.randn(shape, generator=torch.Generator().manual_seed(100 * item + seed), dtype=torch.float64)
        for item in [0, *ids]
    ]
    return torch.stack(items)[1:].clone()


def numbers(values):
    return torch.tensor(list(values), dtype=torch.int64)


def case(function, make, *differentiable, **options):
    return Case(function.__name__, function, make, differentiable, **options)


def of_tensors(function, shapes, options=None, **more):
    """A function of random tensors, all differentiable, and of fixed options."""

    def make(ids):
        tensors = {name: drawn(ids, seed, *shape) for seed, (name, shape) in enumerate(shapes.items())}
        return tensors | {name: x.clone() if torch.is_tensor(x) else x for name, x in (options or {}).items()}

    return case(function, make, *shapes, **more)


def spoil(name, value):
    return lambda inputs: inputs[name].view(-1)[:1].fill_(value)


def utterances(ids):
    lengths = numbers(1 + (5 * item) % 7 for item in ids)
    frames = max(lengths.tolist(), default=1) + 1
    return {"x": drawn(ids, 0, 8, 5)[:, :frames].clone(), "offsets": [-2, 0, 3], "lengths": lengths}


def frames(ids):
    targets = numbers(target for item in ids for target in (item % 11, -100, (3 * item) % 11)).view(-1, 3)
    return {"logits": drawn(ids, 0, 3, 11), "targets": targets, "reduction": "none"}


def entries(ids):
    return {
        "probs": drawn(ids, 0, 5).sigmoid(),
        "rows": torch.arange(len(ids)).repeat_interleave(3),
        "columns": numbers(column % 5 for item in ids for column in (item, item + 2, item)),
        "weights": drawn(ids, 1, 3).abs().flatten(),
    }


def blocks(ids):
    return {
        "x": drawn(ids, 0, 7),
        "blocks": [drawn([9], seed, *shape)[0] for seed, shape in enumerate(SHAPES)],
    }


def with_blocks_like_x(x, blocks):
    """The promise tests change the dtypes of tensors, but not of lists of them."""
    return matrix.block_diag_matmul(x, [block.to(x.dtype) for block in blocks])


def square_for_both(inputs):
    square = inputs["a"][:, :4, :4].detach().clone().requires_grad_()
    return inputs | {"a": square, "b": square} | ({"shapes": [(1, 3), (3, 1)]} if "shapes" in inputs else {})


def quotients(ids):
    return {"a": drawn(ids, 0, 9), "b": drawn(ids, 1, 9), "c": drawn(ids, 2, 9).abs() + 0.5}


def biases(ids):
    activity = drawn(ids, 1, 9).sigmoid() * 8
    return {"bias": drawn(ids, 0, 9), "activity": activity, "target": 0.5, "max_factor": 1.5, "total": 8.0}


def l1_step(ids):
    return {"weight": drawn(ids, 0, 9), "grad": drawn(ids, 1, 9), "l1": 0.25, "lr": 0.5}


INDEX = {"index": numbers([2, -1, 0, 2, 3])}
RANGES = {"ranges": numbers([0, 3, 2, 2, 1, 6, 5, 6]).view(4, 2)}

CASES = [
    case(
        matrix.splice,
        utterances,
        "x",
        item_of=lambda outputs, inputs, item: [outputs[0][item, : inputs["lengths"][item].clamp(min=1)]],
        padding=lambda inputs: {
            "x": (torch.arange(inputs["x"].shape[1]) >= inputs["lengths"].cpu()[:, None])[..., None]
        },
        spoil=spoil("lengths", 99),
    ),
    of_tensors(matrix.group_pnorm, {"x": (2, 12)}, {"group_size": 3}),
    of_tensors(matrix.scale_groups, {"x": (12,), "scales": (4,)}, twice=lambda x: x | {"x": x["scales"]}),
    of_tensors(matrix.gather_rows, {"x": (4, 6)}, INDEX),
    of_tensors(matrix.gather_columns, {"x": (4, 6)}, INDEX),
    of_tensors(matrix.sum_column_ranges, {"x": (4, 6)}, RANGES),
    Case("block_diag_matmul", with_blocks_like_x, blocks, ("x",)),
    of_tensors(
        matrix.matmul_diag_blocks, {"a": (7, 4), "b": (4, 6)}, {"shapes": SHAPES}, twice=square_for_both
    ),
    of_tensors(matrix.diag_matmul, {"a": (5, 6), "b": (6, 5)}, twice=square_for_both),
    of_tensors(matrix.trace_matmul, {"a": (5, 6), "b": (6, 5)}, twice=square_for_both),
    of_tensors(matrix.pack_triangle, {"x": (4, 4)}, {"source": "mean"}),
    of_tensors(matrix.unpack_triangle, {"packed": (10,)}, {"fill": "symmetric"}),
    of_tensors(matrix.packed_diagonal, {"packed": (10,)}),
    of_tensors(matrix.update_packed_diagonal, {"packed": (10,)}, {"scale": 0.5, "shift": 2.0}),
    of_tensors(matrix.symmetrize, {"x": (4, 4)}, {"source": "upper"}),
    of_tensors(matrix.triangular_gram, {"l": (4, 4)}),
    case(matrix.mul_div, quotients, "a", "b", "c"),
    case(matrix.l1_step_, l1_step, written=("weight", "grad")),
    case(
        matrix.frame_cross_entropy,
        frames,
        "logits",
        padding=lambda inputs: {"logits": (inputs["targets"] == -100)[..., None]},
        spoil=spoil("targets", 11),
        inductor=True,
    ),
    case(matrix.sparse_log_likelihood, entries, "probs", "weights", item_of=None),
    case(matrix.rescale_bias, biases, "bias", "activity", spoil=spoil("activity", 9)),
]
