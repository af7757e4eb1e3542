"""Files that HTK, Sphinx and Kaldi wrote."""

import json

import numpy as np
import pytest
import torch

from torchext import FormatError, LatticeBatch
from torchext.io import read_cntk_hmms, read_hmms, read_mlf, read_mlf_lattices, read_slf, read_text
from torchext.lattice import best_path, log_partition


@pytest.fixture(scope="module")
def htk(data):
    return data / "htk"


@pytest.fixture(scope="module")
def cards(htk):
    return read_hmms([htk / "cards/macros", htk / "cards/hmmdefs"], state_list=htk / "cards/state.list")


def test_stored_scores(htk, device):
    expected = json.loads((htk / "expected.json").read_text())
    paths = [*htk.glob("slf/*"), *htk.glob("cards/*.lat*")]
    assert len(paths) == len(expected) - 1
    for path in paths:
        (want,) = expected[path.relative_to(htk).as_posix()]
        ((_, item),) = read_slf(path, words_on=want["words_on"])
        assert (item.num_states, item.num_edges, item.num_frames) == (
            want["nodes"],
            want["links"],
            want["frames"],
        )
        assert (item.header.get("lmscale", 1), item.header.get("wdpenalty", 0)) == (want["lmf"], want["wp"])
        batch = LatticeBatch.from_lattices([item.to_lattice()]).to(device)
        amf = want["amf"]
        scales = {
            "acoustic_scale": 1 / amf,
            "graph_scale": want["lmf"] / amf,
            "word_penalty": want["wp"] / amf,
        }
        assert log_partition(None, batch, **scales).item() == pytest.approx(want["log_total"], rel=1e-6), path
        best = best_path(None, batch, **scales)
        assert best.score.item() == pytest.approx(want["best_score"], rel=1e-6), path
        words = best.words[0, : best.word_lengths[0]].tolist()
        assert " ".join(item.symbols[word] for word in words) == want["best_words"], path


def test_keys_and_spellings(htk):
    symbols = []
    keys = [key for key, _ in read_slf(htk / "slf/*", symbols=symbols)]
    assert keys[0] == "AMI-3E0501_u3005_134168_134318"
    assert keys[5:] == [
        "AMI_ES2011a_H00_FEE041_0003427_0003714",
        "cards001",
        "pocketsphinx-goforward",
        "test",
        "utterance 123",
    ]
    assert {"'EM", "'KAY", "CAN'T", "<s>", "[SPEECH]"} <= set(symbols)


def test_only_lattices_with_units_can_be_aligned(htk, cards):
    for key, item in (next(read_slf(path)) for path in htk.glob("cards/*.lat*")):
        item._require_units()
        assert all(name in cards for name in item._arrays.model_names)
        assert item.num_frames == len(np.load(htk / f"cards/{key}.loglik.npy"))
    for _, item in read_slf(htk / "slf/*"):
        with pytest.raises(ValueError, match=r"slf/.*key .*line \d+.*has no d= fields"):
            item._require_units()
    ((_, item),) = read_slf(htk / "cards/cards001.with-states.lat")
    assert item.units[2] == [("T", 4), ("UW1", 3), ("sp", 0)]


def test_htk_and_cntk_models_agree(htk, cards):
    cntk = read_cntk_hmms(
        *(htk / "cards" / name for name in ("model.tying", "model.transprob", "state.list"))
    )
    assert (len(cards.models), cards.num_pdfs) == (70, 207)
    assert cards.senones == cntk.senones == read_hmms(htk / "cards/hmmdefs").senones
    assert cards.models == cntk.models
    for ours, theirs in zip(cards._arrays, cntk._arrays, strict=True):
        assert torch.equal(ours, theirs)
    assert cards.pdfs("sp") == cards.pdfs("sil")[1:2] == [cards.senones.index("silst")]
    assert cards.transitions("sp")[0, 2].exp() == pytest.approx(0.8337672)
    assert len(cards.pdf_classes().unique()) == 69


def test_both_kinds_of_state_label_agree(htk, cards):
    names = [htk / "cards/states.mlf", htk / "cards/states-and-models.mlf"]
    first, second = (dict(read_mlf(name, cards)) for name in names)
    paths, other_paths = (dict(read_mlf_lattices(name, cards)) for name in names)
    assert list(first) == list(second) == ["cards001", "cards003", "cards005"]
    for key, item in first.items():
        assert torch.equal(item.pdfs, second[key].pdfs)
        assert torch.equal(item.phones, second[key].phones)
        assert paths[key].units == other_paths[key].units
        assert paths[key].symbols == other_paths[key].symbols
        assert len(item) == paths[key].num_frames
    assert paths["cards001"].units[:4] == [[("sil", 3)], [("T", 19)], [("EH1", 5)], [("N", 5)]]
    assert paths["cards001"].symbols[:4] == ["!NULL", "!ENTER", "TEN", "OF"]


def test_references_give_the_expected_numerators(htk, cards):
    expected = json.loads((htk / "expected.json").read_text())
    for key, item in read_mlf(htk / "cards/states.mlf", cards):
        (want,) = expected.get(f"cards/{key}.lat") or expected[f"cards/{key}.lat.gz"]
        scores = np.load(htk / f"cards/{key}.loglik.npy").astype(np.float64)
        numerator = scores[np.arange(len(item)), item.pdfs.numpy()].sum() / want["amf"]
        assert numerator == pytest.approx(
            want["realigned"]["log_total"] - want["realigned"]["mmi_loss"], abs=1e-5
        )


def test_triphones(htk):
    want = json.loads((htk / "expected.json").read_text())["pizza"]
    hmms = read_hmms([htk / "pizza/hmmdefs", htk / "pizza/macros"], tied_list=htk / "pizza/tiedlist")
    names = [line.split() for line in (htk / "pizza/tiedlist").read_text().splitlines()]
    assert (len(hmms.models), hmms.num_pdfs, len(names)) == (
        want["physical_hmms"],
        want["senones"],
        want["logical_names"],
    )
    assert all(hmms.models[hmms._index(line[0])] == line[-1] for line in names)
    assert hmms.phones[hmms.phone_id("dx-ei+tx") - 1] == "ei"
    for read in (read_mlf, read_mlf_lattices):
        with pytest.raises(FormatError, match=r"aligned.mlf, key 's1', line 3: the label has no times"):
            next(read(htk / "pizza/aligned.mlf", hmms))


def test_pocketsphinx_needs_no_option(data):
    path = data / "htk/slf/pocketsphinx-goforward.slf"
    plain, start, end = (next(read_slf(path, words_on=side))[1] for side in (None, "start", "end"))
    assert torch.equal(plain.words, start.words) and (plain.words != end.words).sum() > 90


def test_lattices_without_lmscale_give_hvites_best_paths(data):
    folder = data / "faults"
    wanted = dict(read_text(folder / "hvite/best.txt"))
    found = [*read_slf(folder / "hvite/*.lat"), *read_slf(folder / "no_durations.slf")]
    assert len(found) == 4
    for key, item in found:
        batch = LatticeBatch.from_lattices([item.to_lattice()])
        best = best_path(None, batch, graph_scale=item.header.get("lmscale", 1.0))
        assert [item.symbols[word] for word in best.words[0, : best.word_lengths[0]]] == wanted[key]
