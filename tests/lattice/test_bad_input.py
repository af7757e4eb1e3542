"""Bad arguments get errors that name the cause."""

import math

import pytest
import torch

from tests.lattice.samples import build, random_edges, random_sample
from torchext import Lattice, LatticeBatch, lattice


@pytest.fixture
def sample(device):
    return random_sample(0, device=device)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: {"scores": s.scores[0]}, r"scores: expected shape \[B, T, V\], got \[42, 11\]"),
        (lambda s: {"scores": s.scores[:3]}, "scores: expected 4 items, one for each lattice, got 3"),
        (
            lambda s: {"scores": s.scores[:, :39]},
            r"scores: expected at least 40 frames.*got 39.*item 1 \('utt1'\)",
        ),
        (lambda s: {"scores": s.scores[:, :, :8]}, r"scores: expected at least 9 pdfs.*got 8.*'utt\d'"),
        (lambda s: {"scores": s.scores.long()}, "scores: expected dtype float16, .* got int64"),
        (lambda s: {"targets": s.targets.pdfs[:, :39]}, "targets: expected at least 40 frames.*'utt1'"),
        (lambda s: {"targets": s.targets.pdfs[:2]}, "targets: expected 4 items"),
        (
            lambda s: {"targets": s.targets.pdfs.float()},
            "targets: expected dtype int32 or int64, got float32",
        ),
        (lambda s: {"log_prior": s.scores[0, 0, :9]}, r"log_prior: expected shape \[11\], got \[9\]"),
        (lambda s: {"edge_scores": s.scores[0, 0]}, r"edge_scores: expected shape \[92\], got \[11\]"),
        (lambda s: {"pdf_classes": [0, 1]}, "pdf_classes: expected at least 9 entries"),
        (lambda s: {"reduction": "avg"}, "reduction: expected one of 'none', 'sum', 'mean', got 'avg'"),
        (lambda s: {"boost_unit": "word"}, "boost_unit: expected one of 'pdf', 'phone', got 'word'"),
        (lambda s: {"acoustic_scale": math.nan}, "acoustic_scale: expected a finite number"),
        (lambda s: {"ce_weight": -1.0}, "ce_weight: expected a finite number of 0 or more"),
        (lambda s: {"silence_phones": [-1]}, "silence_phones: expected ids from 0"),
        (lambda s: {"silence_phones": range(0, 1000, 2)}, "silence_phones: expected at most 128 runs"),
        (lambda s: {"lattices": s.lattices.tensors()[:5]}, "lattices: expected the 14 tensors"),
    ],
)
def test_bad_arguments(sample, change, message):
    arguments = {"scores": sample.scores, "lattices": sample.lattices, "targets": sample.targets}
    with pytest.raises(ValueError, match=message):
        lattice.smbr_loss(**arguments | change(sample))


def test_wrong_types(sample):
    with pytest.raises(TypeError, match="lattices: expected a LatticeBatch, got Lattice"):
        lattice.log_partition(sample.scores, build(sample.items[0]))
    with pytest.raises(
        TypeError, match=r"scores: expected a \[B, T, V\] tensor or a Projection, got NoneType"
    ):
        lattice.mmi_loss(None, sample.lattices, sample.targets)
    with pytest.raises(
        TypeError, match="targets: expected an Alignment or a tensor of pdfs, got LatticeBatch"
    ):
        lattice.smbr_loss(sample.scores, sample.lattices, sample.lattices)
    with pytest.raises(TypeError, match="silence_phones: expected a list of phone ids, got '1:2'"):
        lattice.smbr_loss(sample.scores, sample.lattices, sample.targets, silence_phones="1:2")
    with pytest.raises(TypeError, match="log_prior: expected a tensor, got list"):
        lattice.log_partition(sample.scores, sample.lattices, log_prior=[0.0] * 11)
    with pytest.raises(ValueError, match="log_prior: expected None"):
        lattice.log_partition(None, sample.lattices, log_prior=sample.scores[0, 0])
    with pytest.raises(ValueError, match="num_pdfs: expected at least 9 pdfs"):
        lattice.scatter_edges(sample.scores.new_zeros(92), sample.lattices, 8)


@pytest.mark.parametrize(
    "name", ["acoustic_scale", "graph_scale", "word_penalty", "boost", "max_silence", "ce_weight"]
)
def test_a_learnable_scalar_raises(sample, name):
    with pytest.raises(TypeError, match=f"{name}: expected a number; its gradient is not supported"):
        lattice.mmi_loss(
            sample.scores, sample.lattices, sample.targets, **{name: torch.tensor(0.5, requires_grad=True)}
        )


def test_options_that_need_phones(sample, device):
    bare = LatticeBatch.from_lattices(
        build(edges, phones=bool(item)) for item, edges in enumerate(sample.items)
    )
    for function, options in [
        (lattice.mpfe_loss, {}),
        (lattice.mmi_loss, {"boost": 0.1}),
        (lattice.smbr_loss, {"silence_phones": [1], "one_silence_class": True}),
    ]:
        with pytest.raises(ValueError, match="needs phones, and the lattices have none"):
            function(sample.scores, bare.to(device), sample.targets, **options)
        with pytest.raises(ValueError, match="needs phones, and the targets have none"):
            function(sample.scores, sample.lattices, sample.targets.pdfs, **options)
    assert lattice.mmi_loss(
        sample.scores, bare.to(device), sample.targets.pdfs, boost=0.1, boost_unit="pdf"
    ).isfinite()


def test_numerators_must_match(sample, device, monkeypatch):
    for option in ("boost", "drop_frames", "ce_weight"):
        with pytest.raises(ValueError, match=f"{option}: needs an alignment"):
            lattice.mmi_loss(sample.scores, sample.lattices, sample.lattices, **{option: 1})
    short = LatticeBatch.from_lattices(build(random_edges(0, length)) for length in (7, 40, 1, 18)).to(device)
    message = "expected a numerator of 19 frames, like the denominator, got 18 in item 3"
    with pytest.raises(ValueError, match=message + r" \('utt3'\)"):
        lattice.mmi_loss(sample.scores, sample.lattices, short)
    arguments = (sample.scores, sample.lattices.tensors(), short.tensors())
    if device.type == "cuda":
        loss = torch.ops.torchext.lattice_mmi_loss(*arguments, reduction="none")
        assert loss.isnan().tolist() == [False, False, False, True]
        monkeypatch.setenv("TORCHEXT_CHECK", "1")
    with pytest.raises(ValueError, match=message):
        torch.ops.torchext.lattice_mmi_loss(*arguments)


def test_a_short_alignment_names_its_key(sample, monkeypatch):
    monkeypatch.setenv("TORCHEXT_CHECK", "1")
    sample.targets.pdfs[3, 18] = -100
    with pytest.raises(ValueError, match=r"got -100 \(padding.* at frame 18 of item 3 \('utt3'\)"):
        lattice.mmi_loss(sample.scores, sample.lattices, sample.targets)
    sample.targets.pdfs[3, 18], sample.targets.phones[3, 18] = 0, -100
    with pytest.raises(ValueError, match=r"expected a phone of 0 or more, got -100 at frame 18 of item 3"):
        lattice.mpfe_loss(sample.scores, sample.lattices, sample.targets)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, 1, 2, 2], [1, 2, 1, 3], [[]] * 4), "cycle through state [12]"),
        (([0, 0], [0, 1], [[], [1]]), "cycle through state 0"),
        (([0, 0], [1, 1], [[1], [1, 2]]), "unequal length: 1 and 2 frames on reaching state 1"),
        (([0], [1, 2], [[1]]), "targets: expected 1 values, got 2"),
        (([0], [1], [[1], [2]]), "pdfs: expected 1 lists, got 2"),
        (([0], [1], [3]), r"pdfs\[0\]: expected a flat list"),
        (([0], [1], [[-1]]), "pdfs: expected integers from 0 to 2147483646, got -1"),
        (([0], [1], [[2**32 + 1]]), "pdfs: expected integers from 0"),
        (([0], [1], [[1.5]]), "pdfs: expected integers, got float64"),
        (([0], [2**30], [[1]]), "states; the limit is 67108864"),
        (([0], [1], [[1]], [0.0, 0.0]), "graph_scores: expected 1 values, got 2"),
    ],
)
def test_bad_lattices(arguments, message):
    with pytest.raises(ValueError, match=message):
        Lattice.from_edges(*arguments)


def test_an_operator_names_the_one_that_returns_statistics(sample):
    arguments = sample.scores, sample.lattices.tensors(), sample.targets.pdfs
    expected = lattice.smbr_loss(*arguments)
    assert torch.ops.torchext.lattice_smbr_loss(*arguments, return_stats=False) == expected
    with pytest.raises(ValueError, match="lattice_smbr_loss_with_stats returns"):
        torch.ops.torchext.lattice_smbr_loss(*arguments, return_stats=True)
