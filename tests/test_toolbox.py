"""The C++ toolbox of csrc/parallel, against NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from torchext import align, matrix

toolbox = torch.ops.torchext_toolbox
# Around a warp, and past the sizes at which the GPU changes its method and the CPU starts its threads.
sizes = pytest.mark.parametrize("size", [0, 1, 33, 1000, 70_001])


def same(tensors, *arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        np.testing.assert_array_equal(tensor.cpu().numpy(), array)


@sizes
@pytest.mark.parametrize(("dtype", "most"), [(np.int32, 1000), (np.int64, 2**40)])
def test_scan(device, size, dtype, most):
    values = np.random.default_rng(size).integers(-most, most, size, dtype=dtype)
    sums = torch.tensor(values, device=device)
    toolbox.scan_(sums)
    same([sums], values.cumsum())


def test_lists_that_no_array_can_hold_are_refused(device):
    def total(*sizes):
        return toolbox.lists_of_(torch.tensor(sizes, dtype=torch.int32, device=device))

    assert total() == 0
    assert total(2**30, 0, 2**30 - 2) == 2**31 - 2
    with pytest.raises((ValueError, RuntimeError), match="too large"):
        total(*[2**30] * 4, 5)  # which would wrap round to 5


@sizes
@pytest.mark.parametrize(("width", "bits"), [(32, 0), (32, 3), (32, 17), (32, 32), (64, 41), (64, 64)])
@pytest.mark.parametrize("holes", [0, 0x00FF_F0F0])
def test_sort_is_stable_and_looks_only_at_the_lowest_bits(device, size, width, bits, holes):
    random = np.random.default_rng(size)
    unsigned = np.dtype(f"uint{width}").type
    keys = random.integers(0, 2**width, size, dtype=unsigned) | unsigned(holes)
    order = np.argsort(keys & unsigned(2**bits - 1), kind="stable")
    keys, values = keys.view(f"int{width}"), random.integers(-9, 9, size, dtype=np.int32)
    given = torch.tensor(keys, device=device)
    same(toolbox.stable_sort(given, bits, None), keys[order], order)
    same(toolbox.stable_sort(given, bits, torch.tensor(values, device=device)), keys[order], values[order])
    same([given], keys)


@sizes
@pytest.mark.parametrize("groups", [0, 1, 8, 300, 600_000])
@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_group_by_puts_keys_without_a_group_last(device, size, groups, dtype):
    keys = np.random.default_rng(size).integers(-1, groups + 2, 2 * size, dtype=dtype)
    keys[::14] = np.iinfo(dtype).min
    own = np.where((keys >= 0) & (keys < groups), keys, groups)[::2]
    ends = np.bincount(own, minlength=groups)[:groups].cumsum()
    same(toolbox.group_by(torch.tensor(keys, device=device)[::2], groups), ends, own.argsort(kind="stable"))


@sizes
@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_compact(device, size, share):
    keep = np.random.default_rng(size).random(size) < share
    new_of_old, old_of_new = np.where(keep, keep.cumsum() - 1, -1), keep.nonzero()[0]
    flags = torch.tensor(keep, device=device)
    same(toolbox.compact(flags, False), new_of_old, old_of_new)
    padded = np.concatenate([old_of_new, np.full(size - len(old_of_new), -1)])
    same(toolbox.compact(flags, True), new_of_old, padded)


@sizes
@pytest.mark.parametrize("groups", [1, 9, 5000])
def test_launchers_sum_each_group(device, size, groups):
    random = np.random.default_rng(size)
    keys, values = random.integers(0, groups, size), random.integers(-(2**40), 2**40, size)
    expected = np.zeros(groups, np.int64)
    np.add.at(expected, keys, values)
    sums = toolbox.sums(torch.tensor(keys, device=device), torch.tensor(values, device=device), groups)
    same(sums, expected, expected, expected)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float64])
@pytest.mark.parametrize(("low", "high"), [(-99, 100), (-99, -2), (3, 100)])
def test_atomics_lose_no_update(device, dtype, low, high):
    values = torch.randint(low, high, (50_000,), generator=torch.Generator().manual_seed(0))
    words = torch.tensor([0, 1000, -1000], dtype=dtype, device=device)
    toolbox.update_(words, values.to(device, dtype))
    assert words.tolist() == [values.sum().item(), low, high - 1]


@pytest.mark.cuda
def test_threads_launch_one_kernel_with_different_amounts_of_shared_memory():
    def agrees(symbols):
        """A warp's profile takes a kilobyte for each symbol."""
        random = torch.Generator().manual_seed(symbols)
        a, b = torch.randint(symbols, (2, 4, 40), generator=random)
        options = {"matrix": torch.randint(-3, 5, (symbols, symbols), generator=random), "gap_open": 4}
        expected = align.local_score(a, b, **options)
        a, b, options["matrix"] = a.cuda(), b.cuda(), options["matrix"].cuda()
        return (torch.stack([align.local_score(a, b, **options) for _ in range(200)]).cpu() == expected).all()

    with ThreadPoolExecutor() as pool:
        assert all(pool.map(agrees, [44, 50, 56, 63]))


@pytest.mark.cuda
def test_the_integer_results_of_bad_items_do_not_cancel():
    a = torch.zeros(2, 3, dtype=torch.int64, device="cuda")
    bad = torch.tensor([4, 9], device="cuda")
    counts = align.error_counts(a, a, bad)
    argmax = matrix.frame_cross_entropy(a.float(), bad)[1]
    for result in (align.edit_distance(a, a, bad), align.local_score(a, a, bad), counts.insertions, argmax):
        assert result.sum().item() == -(2**41)
