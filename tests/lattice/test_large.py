"""More than 2^31 elements."""

import pytest
import torch

from tests.checks import assert_near
from tests.lattice.samples import random_sample
from tests.lattice.test_projection import layer_for, results_of
from torchext import lattice


def test_offsets_beyond_2_to_the_31(device):
    """The rows lie far apart in memory that is otherwise never touched."""
    sample = random_sample(0, device=device, dtype=torch.float16)
    storage = torch.empty(2**31 + 2**28, dtype=torch.float16, device=device)
    far = storage.as_strided(sample.scores.shape, (2**31 // 3 + 1, 2**20, 1)).copy_(sample.scores)
    results = []
    for scores in (far.requires_grad_(), sample.scores.requires_grad_()):
        loss = lattice.mmi_loss(scores, sample.lattices, sample.targets, ce_weight=0.1, reduction="none")
        results.append((loss, *torch.autograd.grad(loss.sum(), scores)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.large
@pytest.mark.parametrize("ce_weight", [0.0, 0.1])
def test_a_gradient_of_more_than_2_to_the_31_elements(ce_weight):
    sample = random_sample(0, lengths=(40,) * 64, device="cuda", dtype=torch.bfloat16)
    narrow = sample.scores.requires_grad_()
    wide = torch.nn.functional.pad(narrow.detach(), (0, 900_000), value=-torch.inf).requires_grad_()
    assert wide.numel() > 2**31
    losses = [
        lattice.smbr_loss(x, sample.lattices, sample.targets, ce_weight=ce_weight) for x in (wide, narrow)
    ]
    actual, expected = torch.autograd.grad(losses, (wide, narrow))
    assert_near(*losses, 1e-6)
    assert_near(actual[:, :, :11], expected, 1e-2)
    assert not actual[:, :, 11:].any()


def test_a_projections_rows_beyond_2_to_the_31(device):
    sample = random_sample(0, device=device, dtype=torch.float16)
    layer = layer_for(sample.scores, 16)
    storage = torch.empty(2**31 + 2**28, dtype=torch.float16, device=device)
    hidden = storage.as_strided(layer[0].shape, (2**31 // 3 + 6, 2**20, 1)).copy_(layer[0])
    weight = storage.as_strided(layer[1].shape, (2**28 - 2**25, 1), 64).copy_(layer[1])
    results = [
        results_of(lambda x: lattice.mmi_loss(x, sample.lattices, sample.targets), lattice.Projection, given)
        for given in (layer, (hidden, weight, layer[2]))
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.large
def test_a_hidden_gradient_of_more_than_2_to_the_31_elements():
    sample = random_sample(0, device="cuda", dtype=torch.bfloat16)
    hidden, weight, bias = layer_for(sample.scores, 1024)
    padded = torch.nn.functional.pad(hidden, (0, 0, 0, 700_000))
    assert padded[:3].numel() > 2**31

    def loss(scores):
        return lattice.smbr_loss(scores, sample.lattices, sample.targets)

    actual, expected = (results_of(loss, lattice.Projection, (x, weight, bias))[1] for x in (padded, hidden))
    assert not actual[0][:, 42:].any()
    torch.testing.assert_close((actual[0][:, :42], *actual[1:]), expected, rtol=0, atol=0)
