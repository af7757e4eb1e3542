"""Batches large enough that a GPU block visits many rows, or has few warps."""

import pytest
import torch

from tests.attention.compare import assert_matches
from tests.attention.test_layer_norm import inputs_of
from tests.attention.test_shared_states import check

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("portable", ["0", "1"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [8208, 12288, 33000, 65536, 65544])
def test_layer_norm_of_rows_that_a_cluster_shares(width, dtype, portable, monkeypatch):
    monkeypatch.setenv("TORCHEXT_PORTABLE", portable)
    assert_matches("layer_norm", inputs_of((301, width), dtype, "cuda"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(("sentences", "width"), [(80, 530), (300, 75)])
def test_weighted_sum_of_many_sentences(sentences, width, dtype):
    index = torch.cat([torch.randint(sentences, (3 * sentences,)), torch.full((19,), 1)])
    check("weighted_sum", index, sentences, width, 1000, "mask", "cuda", dtype)
