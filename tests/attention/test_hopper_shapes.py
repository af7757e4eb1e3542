"""Shapes that take the GPU's kernels for clusters and for tensor cores."""

import pytest
import torch

from tests.attention.compare import assert_matches, results_of
from tests.attention.test_layer_norm import inputs_of
from tests.attention.test_shared_states import check, problem
from tests.checks import assert_replays
from torchext import attention

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("portable", ["0", "1"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [8208, 12288, 33000, 65536, 65544])
def test_layer_norm_of_rows_that_a_cluster_shares(width, dtype, portable, monkeypatch):
    monkeypatch.setenv("TORCHEXT_PORTABLE", portable)
    assert_matches("layer_norm", inputs_of((301, width), dtype, "cuda"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("sentences", "width"), [(80, 530), (300, 75)])
def test_weighted_sum_of_many_sentences(sentences, width, dtype):
    index = torch.cat([torch.randint(sentences, (3 * sentences,)), torch.full((19,), 1)])
    check("weighted_sum", index, sentences, width, 1000, "mask", "cuda", dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["all", "lengths", "mask"])
@pytest.mark.parametrize(
    "index", [None, [2, 0, 3, 2, 2, 0], [1] * 9 + [0] * 16 + [2] * 37], ids=["none", "few", "many"]
)
def test_weighted_sum_in_whole_packets(index, kind, dtype):
    for width, depth in [(1, 8), (7, 24), (65, 72), (256, 264), (301, 64)]:
        check("weighted_sum", index, 4, width, depth, kind, "cuda", dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gradients_that_run_side_by_side_keep_to_the_stream(dtype):
    tensors, keywords = problem(
        "weighted_sum", torch.randint(64, (200,)), 64, 130, 1024, "lengths", "cuda", dtype
    )
    assert_matches("weighted_sum", tensors, **keywords)
    incoming = results_of(attention.weighted_sum, tensors, keywords)[1]
    assert_replays(lambda: results_of(attention.weighted_sum, tensors, keywords, incoming)[0], incoming[0])


def test_a_bad_index_spoils_only_its_own_weighted_sum():
    tensors, keywords = problem("weighted_sum", [0, 1, 0], 2, 20, 16, "lengths", "cuda", torch.bfloat16)
    good, incoming = results_of(attention.weighted_sum, tensors, keywords)
    keywords["index"][1] = 2
    bad, _ = results_of(attention.weighted_sum, tensors, keywords, incoming)
    for got, wanted in zip(bad[:2], good[:2], strict=True):
        assert got[1].isnan().all() and torch.equal(got[::2], wanted[::2])
    assert torch.equal(bad[2][0], good[2][0]) and not bad[2][1].any()
