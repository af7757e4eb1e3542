"""The matplotlib helpers."""

import io
import runpy
import sys
from xml.etree import ElementTree

import pytest
import torch

from torchext import Alignment
from torchext.plot import plot_alignment, plot_posteriors

NAMES = ["$x^2$", "$\\frac$", "a\\$b$", "<s>", "_y"]


@pytest.fixture
def ax():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


def texts(ax):
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.BytesIO(), format="svg")
    return {node.text for node in ElementTree.fromstring(svg.getvalue()).iterfind(".//{*}text")}


def test_posteriors_show_the_pdfs_in_use_in_their_order(ax, device):
    values = torch.zeros(1, 4, 100, device=device)
    values[0, :2, 3], values[0, 2:, 1], values[0, 3, 0], values[0, 0, 50] = 1, 0.75, 0.25, 0.001
    assert plot_posteriors(values.requires_grad_(), Alignment([3, 2, 2, -100]), symbols=NAMES, ax=ax) is ax
    assert [label.get_text() for label in ax.get_yticklabels()] == [NAMES[pdf] for pdf in (3, 2, 1, 0)]
    assert ax.images[0].get_array().tolist() == values[0, :, [3, 2, 1, 0]].T.tolist()
    assert [line.tolist() for line in ax.collections[0].get_segments()] == [
        [[0, 0], [1, 0]],
        [[1, 1], [3, 1]],
    ]
    assert set(NAMES[:4]) <= texts(ax)
    assert values[0, 1, 2] == 0


def test_max_rows_keeps_the_most_mass(ax):
    plot_posteriors(torch.tensor([[0.1, 0.6, 0.3]]), max_rows=2, ax=ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["1", "2"]


def test_alignments_show_phones_as_spans(ax, device):
    tiers = {"$ref$": Alignment([9, 8, 7, 6], [0, 0, 1, 2]), "best": torch.tensor([[3, 4, 4, -100]])}
    plot_alignment({name: tier.to(device) for name, tier in tiers.items()}, symbols=NAMES, ax=ax)
    places = {text.get_text(): text.get_position() for text in ax.texts}
    assert [places[name] for name in NAMES] == [(1, 0), (2.5, 0), (3.5, 0), (0.5, 1), (2, 1)]
    assert {*NAMES, "$ref$"} <= texts(ax)


def test_bad_input():
    for arguments, words in [
        ((torch.ones(2, 3, 4),), r"\[T, V\], got shape \[2, 3, 4\]"),
        ((torch.full((3, 4), -1.4),), "not logarithms"),
        ((torch.ones(3, 4), torch.tensor([0, 4])), "got pdf 4 at frame 1"),
        ((torch.ones(1, 4), torch.tensor([0, 0])), "at most 1 frames"),
    ]:
        with pytest.raises(ValueError, match=words):
            plot_posteriors(*arguments)
    with pytest.raises(ValueError, match="integers"):
        plot_alignment(torch.ones(3))


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.setitem(sys.modules, "matplotlib.axes", None)
    assert "plot_alignment" in runpy.run_path(plot_alignment.__code__.co_filename)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot_alignment(torch.tensor([1]))


def test_another_default_device_and_bytes_that_are_not_utf_8(ax):
    ids, posteriors = torch.tensor([0, 0, 1]), torch.eye(3)
    with torch.device("meta"):
        plot_posteriors(posteriors, ids, symbols=["caf\udce9", "b", "c"], ax=ax)
        plot_alignment({"cl\udce9": ids}, symbols=["caf\udce9", "b"], ax=ax)
    assert {"caf\\udce9", "cl\\udce9"} <= texts(ax)
