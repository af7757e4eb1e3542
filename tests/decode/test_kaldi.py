"""Beside real Kaldi, on real graphs."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.checks import assert_near
from tests.decode.samples import hybrid_scores, padded, words_of
from torchext import decode, io, lattice


def numbers(source):
    return {key: list(map(int, words)) for key, words in io.read_text(source)}


@pytest.fixture(scope="module")
def latgen(data, peer, tmp_path_factory):
    """The model, the scores, and the folder with latgen-faster-mapped's results."""
    folder, model = tmp_path_factory.mktemp("latgen"), io.read_transition_model(data / "an4/final.mdl")
    scores = hybrid_scores(data, model, 12)
    io.write_matrices(folder / "scores.ark", scores)
    options = ["--beam=16", "--max-active=7000", "--lattice-beam=6", "--determinize-lattice=false"]
    files = [
        data / "an4/final.mdl",
        data / "graphs/HCLG.fst",
        "ark:scores.ark",
        "ark:lat.ark",
        "ark,t:words",
        "ark,t:ali",
    ]
    subprocess.run(
        [peer("latgen-faster-mapped"), *options, *files], cwd=folder, check=True, capture_output=True
    )
    return model, scores, folder


def test_words_pdfs_and_lattices_are_those_of_latgen_faster_mapped(data, device, latgen):
    model, items, folder = latgen
    shared = io.read_decoding_graph(data / "graphs/HCLG.fst", model).to(device)
    assert (shared.num_states, shared.num_arcs) == (1449, 4455)
    scores, lengths = padded(items.values(), device)
    best = decode.best_path(scores, shared, lengths, acoustic_scale=0.1)
    assert dict(zip(items, words_of(best), strict=True)) == numbers(folder / "words")
    assert best.word_lengths.sum() > 40
    for (_, alignment), pdfs in zip(io.read_alignments(folder / "ali", model), best.pdfs, strict=True):
        assert torch.equal(pdfs[: len(alignment)].cpu(), alignment.pdfs)

    # Kaldi also drops the arcs that its beam did not take, which carry little.
    ours = decode.make_lattices(scores, shared, lengths, acoustic_scale=0.1, lattice_beam=6.0)
    theirs = ours.from_lattices(item for _, item in io.read_lattices(folder / "lat.ark", model)).to(device)
    totals = [lattice.log_partition(None, each, acoustic_scale=0.1) for each in (ours, theirs)]
    torch.testing.assert_close(*totals, rtol=0, atol=0.02)
    assert ours.num_edges == pytest.approx(theirs.num_edges, rel=0.05)


def test_kaldi_reads_the_lattices(data, device, latgen, peer, tmp_path):
    model, items, folder = latgen
    shared = io.read_decoding_graph(data / "graphs/HCLG.fst", model).to(device)
    scores, lengths = padded(items.values(), device)
    found = decode.make_lattices(scores, shared, lengths, acoustic_scale=0.1, lattice_beam=6.0)
    with pytest.raises(ValueError, match="model"):
        io.write_lattices(tmp_path / "lat.ark", zip(items, found, strict=True))
    io.write_lattices(tmp_path / "lat.ark", zip(items, found, strict=True), model)
    for program, *arguments in (
        ("lattice-determinize-pruned", "--acoustic-scale=0.1", "ark:lat.ark", "ark:det.ark"),
        ("lattice-best-path", "--acoustic-scale=0.1", "ark:det.ark", "ark,t:words", "ark,t:ali"),
        ("lattice-to-post", "--acoustic-scale=0.1", "ark:lat.ark", "ark:post.ark"),
        ("post-to-pdf-post", data / "an4/final.mdl", "ark:post.ark", "ark,t:post"),
    ):
        subprocess.run([peer(program), *arguments], cwd=tmp_path, check=True, capture_output=True)
    for name in ("words", "ali"):
        assert numbers(tmp_path / name) == numbers(folder / name)
    posteriors = torch.zeros_like(scores, device="cpu")
    for item, line in enumerate((tmp_path / "post").read_text().splitlines()):
        for frame, entries in enumerate(line.replace("]", "").split("[")[1:]):
            pdfs, weights = torch.tensor(list(map(float, entries.split()))).view(-1, 2).T
            posteriors[item, frame, pdfs.long()] = weights
    assert_near(lattice.posteriors(scores, found, acoustic_scale=0.1), posteriors, 1e-3)


def test_a_trigram_graph_gives_kaldis_sentences(data, device):
    """On the graph of 7.8 million arcs that Kaldi's programs build from the test data's language model."""
    folder = Path(
        os.environ.get("TORCHEXT_TEST_TLG") or pytest.skip("TORCHEXT_TEST_TLG names no folder with TLG.fst")
    )
    expected = json.loads((data / "decoding/expected.json").read_text())["tlg"]
    stored, symbols = np.load(data / "decoding/test-other.npz"), io.read_symbols(folder / "words.txt")
    scores, lengths = padded((torch.from_numpy(stored[key]) for key in expected["best"]), device)
    inputs = scores, io.read_decoding_graph(folder / "TLG.fst").to(device), lengths
    lattices = decode.make_lattices(*inputs, lattice_beam=10.0, **expected["search"])
    for best in (
        decode.best_path(*inputs, **expected["search"]),
        lattice.best_path(None, lattices, acoustic_scale=1.5),
    ):
        for words, score, wanted in zip(
            words_of(best), best.score.tolist(), expected["best"].values(), strict=True
        ):
            assert " ".join(symbols[word] for word in words) == wanted["words"]
            assert score == pytest.approx(wanted["score"], abs=1e-3)
    two = lattice.n_best(None, lattices, 2, acoustic_scale=1.5).score
    margins = (two[:, 0] - two[:, 1]).clamp(max=10).tolist()
    assert margins == pytest.approx([wanted["margin"] for wanted in expected["best"].values()], abs=5e-3)
