"""More than 2^31 elements."""

import pytest
import torch

from tests.checks import assert_near, assert_same_bits
from tests.graph.samples import PDFS, build, random_spec
from torchext import Graph, GraphBatch, graph


@pytest.mark.parametrize(("extra", "shared"), [(6, False), (4200, False), (4200, True)])
def test_offsets_beyond_2_to_the_31(device, extra, shared):
    """The rows lie far apart in memory that is otherwise never touched."""
    item = build(random_spec(0, 20, extra))
    graphs = (item if shared else GraphBatch.from_graphs([item] * 4)).to(device)
    near, lengths = torch.randn(4, 9, PDFS).to(device, torch.float16), torch.full((4,), 9, device=device)
    storage = torch.empty(2**31 + 2**28, dtype=torch.float16, device=device)
    far = storage.as_strided(near.shape, (2**31 // 3 + 1, 2**20, 1)).copy_(near)
    results = []
    for scores in (far.requires_grad_(), near.requires_grad_()):
        total = graph.log_partition(scores, graphs, lengths)
        path = graph.best_path(scores, graphs, lengths)
        made = graph.make_lattice_list(scores, graphs, lengths, beam=1.0)[-1]
        results.append((total, *torch.autograd.grad(total.sum(), scores), *path, made.acoustic_scores))
    assert_same_bits(*results)


@pytest.mark.cuda
@pytest.mark.large
def test_a_gradient_of_more_than_2_to_the_31_elements():
    denominator = build(random_spec(0, 20, 4200)).to("cuda")
    numerators = GraphBatch.from_graphs([build(random_spec(1))] * 64).to("cuda")
    lengths = torch.full((64,), 40, device="cuda")
    narrow = torch.randn(64, 40, PDFS, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    wide = torch.nn.functional.pad(narrow.detach(), (0, 900_000)).requires_grad_()
    assert wide.numel() > 2**31
    losses = [graph.mmi_loss(scores, denominator, numerators, lengths) for scores in (wide, narrow)]
    actual, expected = torch.autograd.grad(losses, (wide, narrow))
    assert_near(*losses, 1e-6)
    assert_near(actual[:, :, :PDFS], expected, 1e-2)
    assert not actual[:, :, PDFS:].any()


@pytest.mark.cuda
@pytest.mark.large
def test_a_trellis_of_more_than_2_to_the_31_entries():
    states, frames = 2**16, 1100
    targets = torch.cat([torch.arange(states), torch.randint(states, (states,))])
    item = Graph.from_arcs(
        torch.arange(states).repeat(2), targets, torch.randint(PDFS, (2 * states,)), final={0: 0.0, 1: 0.0}
    ).to("cuda")
    scores, lengths = torch.randn(32, frames, PDFS, device="cuda"), torch.full((32,), frames, device="cuda")
    assert 32 * frames * states > 2**31
    for function in (
        graph.posteriors,
        lambda *inputs: graph.best_path(*inputs).pdfs,
        lambda *inputs: graph.make_lattices(*inputs, beam=1.0).edge_offsets.diff(),
    ):
        assert_near(function(scores, item, lengths)[-2:], function(scores[-2:], item, lengths[-2:]), 1e-5)
