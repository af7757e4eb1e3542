"""Real lattices: Kaldi's with its stored results and beside its programs, HTK's, and the decoder's."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

import torchext
from tests.decode.samples import hybrid_scores
from tests.decode.samples import padded as padded_scores
from tests.reference import lattice as sums
from tests.reference import words as reference
from tests.words.samples import edges_of, hypotheses, padded, rows
from tests.words.test_mbr import check as check_mbr
from torchext import LatticeBatch, decode, io, lattice

CORPUS = Path(torchext.__file__).parent / "demo" / "corpus"


@pytest.fixture(scope="module")
def stored(data):
    cases = json.loads((data / "decoding/expected.json").read_text())["lattices"]
    files = {name: dict(io.read_lattices(data / "decoding" / name)) for name in {x["file"] for x in cases}}
    assert len(cases) == 12
    return [(case, LatticeBatch.from_lattices([files[case["file"]][case["key"]]])) for case in cases]


def test_kaldis_n_best_lists(stored, device):
    """Kaldi adds in float32, so close neighbours may change places, also at the list's end."""
    for case, batch in stored:
        found = hypotheses(lattice.n_best(None, batch.to(device), 14, **case["scales"]), 0)
        for (score, words), (_, own) in zip(case["n_best"], found, strict=False):
            assert [own, dict(found)[tuple(words)]] == pytest.approx([score] * 2, abs=0.005), case["key"]
        assert len(found[:10]) == len(case["n_best"])


def test_kaldis_mbr_words(stored, device):
    moves = []
    for case, batch in stored:
        found, expected = lattice.mbr_decode(None, batch.to(device), **case["scales"]), case["mbr"]
        assert found.words[0].tolist() == expected["words"]
        assert found.expected_errors.item() == pytest.approx(expected["expected_errors"], abs=1e-3)
        # Rounding decides one of Kaldi's ties there.
        if case["key"] != "fcaw-cen4":
            assert found.confidences[0].tolist() == pytest.approx(expected["confidences"], abs=1e-3)
            moves += (found.word_frames[0].cpu() - torch.tensor(expected["starts"])).abs().tolist()
    # Kaldi moves the starts of words that overlap.
    assert len(moves) == 74 and sum(move > 0.5 for move in moves) <= 6


def test_kaldis_oracle_errors(stored, device):
    batch = LatticeBatch.from_lattices(one[0] for case, one in stored for _ in case["oracle"]).to(device)
    given, expected = zip(*(pair for case, _ in stored for pair in case["oracle"]), strict=True)
    assert lattice.oracle_errors(batch, *padded(given, device)).tolist() == list(expected)


def test_beside_kaldis_programs(peer, device, tmp_path):
    items = dict(list(io.read_lattices(CORPUS / "dev" / "lat.1.gz"))[:20])
    io.write_lattices(tmp_path / "lat", items.items())
    batch = LatticeBatch.from_lattices(items.values()).to(device)
    found = lattice.mbr_decode(None, batch, acoustic_scale=0.05)
    words = rows(found.words, found.word_lengths)
    given = [row[::-1] for row in words]
    lines = (f"{key} {' '.join(map(str, row))}\n" for key, row in zip(items, given, strict=True))
    (tmp_path / "given").write_text("".join(lines))
    for program, *arguments in [
        ("lattice-mbr-decode", "--acoustic-scale=0.05", "ark:lat", "ark,t:mbr", "ark,t:risk"),
        ("lattice-oracle", "ark:lat", "ark:given", "ark,t:nearest", "ark,t:errors"),
        ("lattice-to-nbest", "--acoustic-scale=0.05", "--n=3", "ark:lat", "ark:paths"),
        ("nbest-to-linear", "ark:paths", "ark:ali", "ark,t:lists"),
    ]:
        subprocess.run([peer(program), *arguments], cwd=tmp_path, check=True, capture_output=True)

    def results(name):
        return [list(map(float, fields)) for _, fields in io.read_text(tmp_path / name)]

    assert words == results("mbr")
    assert found.expected_errors.tolist() == pytest.approx([x for (x,) in results("risk")], abs=1e-3)
    assert lattice.oracle_errors(batch, *padded(given, device))[:, None].tolist() == results("errors")
    best = lattice.n_best(None, batch, 3, acoustic_scale=0.05)
    assert [list(own) for item in range(20) for own, _ in hypotheses(best, item)] == results("lists")


def check_all(batch, **scales):
    items = list(map(edges_of, batch))
    check_mbr(items, batch, **scales)
    best, summed = (lattice.n_best(None, batch, 6, sum_paths=x, **scales) for x in (False, True))
    given = []
    for item, edges in enumerate(items):
        w = sums.weights(None, edges, **scales)
        expected = reference.n_best(w, edges, 12)
        for (words, score), (_, wanted) in zip(hypotheses(best, item), expected[:6], strict=True):
            assert [score, dict(expected)[words]] == pytest.approx([wanted] * 2, rel=1e-12)
        words, score = hypotheses(summed, item)[-1]
        assert score == pytest.approx(reference.path_sum(w, edges, words), rel=1e-12)
        given.append(words[1:] + words[:2])
    found = lattice.oracle_errors(batch, *padded(given, batch.device))
    assert found.tolist() == list(map(reference.oracle, items, given))


def test_htks_lattices(data, device):
    paths = [*data.glob("htk/slf/*"), *data.glob("htk/cards/*.lat*")]
    items = [item.to_lattice() for path in sorted(paths) for _, item in io.read_slf(path)]
    batch = LatticeBatch.from_lattices(item for item in items if item.num_edges < 3000).to(device)
    assert len(batch) > 10
    check_all(batch, acoustic_scale=1 / 12, word_penalty=-0.4)


def test_the_decoders_lattices(data, device):
    model = io.read_transition_model(data / "an4/final.mdl")
    graph = io.read_decoding_graph(data / "graphs/HCLG.fst", model).to(device)
    scores, lengths = padded_scores(hybrid_scores(data, model, 4).values(), device)
    batch = decode.make_lattices(scores, graph, lengths, acoustic_scale=0.1, lattice_beam=4.0)
    check_all(batch, acoustic_scale=0.1)
    again = lattice.n_best(scores, batch, 6, acoustic_scale=0.1)
    torch.testing.assert_close(again.score, lattice.n_best(None, batch, 6, acoustic_scale=0.1).score.float())
