"""Several ranks give one rank's loss and gradient."""

import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import torchext
from tests.training.processes import on_ranks, values
from torchext.data import BucketSampler, LatticeDataset, collate
from torchext.lattice import mmi_loss, smbr_loss
from torchext.training import mean_over_ranks

DEV = Path(torchext.__file__).parent / "demo" / "corpus" / "dev"
LOSSES = {
    "smbr": lambda logits, batch: smbr_loss(logits, batch.lattices, batch.targets, acoustic_scale=0.1),
    "mmi": lambda logits, batch: mmi_loss(logits, batch.lattices, batch.targets, acoustic_scale=0.1),
    "ce": lambda logits, batch: nn.functional.cross_entropy(
        logits.flatten(0, 1), batch.targets.pdfs.flatten()
    ),
}
# Steps of three utterances, of two and of one, so ranks have unequal frames, and some have none.
UTTERANCES, MAX_FRAMES = 9, 400


def epoch(cache, device):
    """For each step and loss: the keys, the loss and the gradient."""
    rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    sources = (DEV / name for name in ("feats.ark", "lat.1.gz", "ali.1.gz"))
    dataset = LatticeDataset(*sources, DEV.parent / "final.mdl", cache_dir=cache)
    sampler = BucketSampler(dataset.lengths[:UTTERANCES], MAX_FRAMES, rank=rank, world_size=world_size)
    torch.manual_seed(0)
    network = nn.Conv1d(dataset[0].features.shape[1], 87, 5, padding=2).to(device, torch.float64)
    model = DistributedDataParallel(network) if dist.is_initialized() else network
    steps = []
    for batch in DataLoader(dataset, batch_sampler=sampler, collate_fn=collate):
        batch = batch.to(device)
        for loss_of in LOSSES.values():
            logits = model(batch.features.double().mT / 10).mT
            loss = mean_over_ranks(loss_of(logits, batch), batch.lattices.lengths)
            loss.backward()
            gradient = torch.cat([parameter.grad.flatten() for parameter in network.parameters()])
            steps.append((batch.keys, loss.item(), gradient.cpu()))
            network.zero_grad()
    return steps


@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_give_one_ranks_gradient(tmp_path, device, world_size):
    # The ranks come first, and so fill the cache together.
    ranks = values(on_ranks(world_size, epoch, tmp_path, device))
    alone = epoch(tmp_path, device)
    assert {len(keys) for keys, _, _ in alone} == {1, 2, 3}
    for (keys, loss, gradient), *shares in zip(alone, *ranks, strict=True):
        assert sorted(key for share in shares for key in share[0]) == sorted(keys)
        assert gradient.abs().max() > 1e-6
        for _, shared_loss, shared_gradient in shares:
            assert shared_loss == pytest.approx(loss, rel=1e-12)
            torch.testing.assert_close(shared_gradient, gradient, rtol=0, atol=1e-10 * gradient.abs().max())


# Each rank's loss and frames, then the mean and each rank's derivative.
CASES = [
    ((2.0, 30), (6.0, 10), 3.0, (1.5, 0.5)),
    ((2.0, 30), (math.nan, 0), 2.0, (2.0, 0.0)),
    ((0.0, 0), (math.nan, 0), 0.0, (0.0, 0.0)),
    ((2.0, 10), (math.nan, 10), math.nan, (1.0, 1.0)),
    ((2.0, 10), (math.inf, 0), math.inf, (2.0, 0.0)),
    ((1.0, 2**40), (3.0, 2**40), 2.0, (1.0, 1.0)),
]


def corner_cases(device):
    rank, found = dist.get_rank(), []
    for case in CASES:
        value, frames = case[rank]
        loss = torch.tensor(value, dtype=torch.float16, device=device, requires_grad=True)
        mean = mean_over_ranks(loss, torch.tensor([frames, 0]) if rank else frames)
        (3 * mean).backward()
        assert mean.dtype == loss.dtype
        found.append([mean.item(), loss.grad.item() / 3])
    own_group = [dist.new_group([other]) for other in range(2)][rank]
    return found, mean_over_ranks(torch.tensor(5.0 + rank), 7, group=own_group).item()


def test_corner_cases(device):
    for rank, (found, own) in enumerate(values(on_ranks(2, corner_cases, device))):
        expected = [[mean, derivatives[rank]] for _, _, mean, derivatives in CASES]
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        assert own == 5 + rank


def sampling(early):
    for make in (
        lambda: BucketSampler([5] * 4, 10),
        lambda: BucketSampler([5] * 4, 10, world_size=2),
        early.__iter__,
    ):
        with pytest.raises(ValueError, match=r"rank=dist.get_rank\(\).*Accelerate.*rank=0, world_size=1"):
            list(make())
    return list(BucketSampler([5] * 4, 10, shuffle=False, rank=0, world_size=1))


def test_a_sampler_in_a_process_group_needs_its_rank():
    assert values(on_ranks(2, sampling, BucketSampler([5] * 4, 10))) == 2 * [[[0, 1], [2, 3]]]


def test_without_ranks_and_with_bad_arguments():
    loss = torch.tensor(2.0)
    assert mean_over_ranks(loss, 5) is loss
    with pytest.raises(ValueError, match=r"loss: expected a floating-point scalar, got torch.float32 \[2\]"):
        mean_over_ranks(torch.ones(2), 5)
    with pytest.raises(TypeError, match="loss: expected a tensor, got tuple"):
        mean_over_ranks((loss, None), 5)
    with pytest.raises(ValueError, match="frames: expected 0 or more"):
        mean_over_ranks(loss, -1)
