"""The command line: `info`, and the lattice demo."""

import ast
import gzip
import math
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

import torchext
from torchext import cli, decode
from torchext.data import collate
from torchext.demo._htk import read_htk
from torchext.demo._kaldi import read_kaldi
from torchext.demo.network import Network
from torchext.demo.report import word_errors
from torchext.io import read_matrices, write_matrices
from torchext.lattice import best_path

CORPUS = Path(torchext.__file__).parent / "demo" / "corpus"
UNTRAINED = ["--ce-epochs", 0, "--epochs", 0]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHEXT_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def demo(capsys):
    def run(*options, status=0):
        assert cli.main(["demo", *map(str, options)]) == status
        return capsys.readouterr()

    return run


@pytest.fixture
def kaldi(tmp_path):
    """The shipped corpus, cut to the features of its first 12 utterances, in a folder with an odd name."""
    folder = shutil.copytree(CORPUS, tmp_path / "my [data]")
    for part in ("train", "dev"):
        write_matrices(folder / part / "feats.ark", list(read_matrices(CORPUS / part / "feats.ark"))[:12])
    return folder


def write_htk(folder):
    """Twelve utterances: silence, two of the words A and B, silence. Lattices allow any two words."""
    random = np.random.default_rng(0)
    matrix = "<TRANSP> 4\n0 1 0 0\n0 .5 .5 0\n0 0 .5 .5\n0 0 0 0\n"
    states = "".join(f"<STATE> {i}\n<MEAN> 1\n0\n<VARIANCE> 1\n1\n" for i in (2, 3))
    models = ("sil", "a", "b")
    hmms = (f'~h "{name}"\n<BEGINHMM>\n<NUMSTATES> 4\n{states}{matrix}<ENDHMM>\n' for name in models)
    (folder / "hmmdefs").write_text("".join(hmms))
    links = [(0, "!ENTER", "sil"), *((s, m.upper(), m) for s in (1, 2) for m in "ab"), (3, "!EXIT", "sil")]
    lattice = "VERSION=1.0\nlmscale=8 wdpenalty=-2\nN=5 L=6\n"
    lattice += "".join(f"I={node} t={node * 0.08:.2f}\n" for node in range(5))
    for j, (start, word, model) in enumerate(links):
        lattice += f"J={j} S={start} E={start + 1} W={word} l={-0.5 * (word == 'B')} d=:{model},0.08:\n"
    mlf = "#!MLF!#\n"
    (folder / "lattices").mkdir()
    for number in range(12):
        said = [("!ENTER", 0), *[("A", 1), ("B", 2)][:: 1 if number % 3 else -1], ("!EXIT", 0)]
        mlf += f'"*/u{number}.rec"\n'
        pdfs = []
        for word, model in said:
            for state, frames in enumerate((first := int(random.integers(2, 7)), 8 - first)):
                times = f"{len(pdfs) * 100000} {(len(pdfs) + frames) * 100000}"
                mlf += f"{times} {models[model]}[{state + 2}] -1.0 {'' if state else word}\n"
                pdfs += [2 * model + state] * frames
        mlf += ".\n"
        features = np.eye(6)[pdfs] + 0.5 * random.standard_normal((32, 6))
        np.save(folder / f"u{number}{'.fbank' * (number % 2)}.npy", features)
        name, pack = (f"u{number}.lat.gz", gzip.compress) if number % 2 else (f"u{number}.lat", bytes)
        (folder / "lattices" / name).write_bytes(pack(lattice.encode()))
    (folder / "aligned.mlf").write_text(mlf)


@pytest.fixture
def htk(tmp_path):
    folder = tmp_path / "my [data]"
    folder.mkdir()
    write_htk(folder)
    return folder


def losses(output, stage):
    return [float(loss) for loss in re.findall(rf"^{stage} epoch \d+: loss (\S+)$", output, re.MULTILINE)]


def results(output, stage):
    """The stage's row: accuracy and word error rate in percent, errors, words, and any times."""
    (row,) = re.findall(rf"^{stage}  +(.*)$", output, re.MULTILINE)
    return [float(number) for number in re.findall(r"[\d.]+", row)]


def test_info_runs_as_a_program():
    command = [sys.executable, "-m", "torchext", "info"]
    output = subprocess.run(command, cwd=CORPUS.parents[2], capture_output=True, text=True, check=True).stdout
    rows = dict(re.findall(r"^([^:]+): +(.*)$", output, re.MULTILINE))
    assert rows["torchext"].startswith(torchext.__version__) and rows["PyTorch"] == torch.__version__
    assert {"CPU library", "CUDA library", "GPUs"} <= rows.keys()


@pytest.mark.parametrize("name", ["lattice", "lattice_free"])
def test_a_demo_to_copy_imports_nothing_private(name):
    tree = ast.parse((CORPUS.parent / f"{name}.py").read_text("utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = [f"{getattr(node, 'module', '')}.{alias.name}" for node in imports for alias in node.names]
    assert "torchext.demo.loop.train" in names and not [name for name in names if "._" in name]


@pytest.mark.filterwarnings("ignore:skipped")
def test_a_copy_of_the_demo_runs(kaldi, tmp_path, monkeypatch, capsys):
    copy = shutil.copy(CORPUS.parent / "lattice.py", tmp_path / "recipe.py")
    monkeypatch.setattr(sys, "argv", ["recipe.py", "--data", str(kaldi), "--ce-epochs", "1", "--epochs", "1"])
    runpy.run_path(str(copy), run_name="__main__")
    assert len(losses(capsys.readouterr().out, "sMBR")) == 1


def test_training_on_the_shipped_corpus(demo, device):
    output, bars = demo("--device", device, "--ce-epochs", 2, "--epochs", 2)
    assert "train: 45,156 frames in 300 of" in output and f"87 pdfs, on {device}" in output
    assert f"by decoding with {CORPUS / 'HCLG.fst'}" in output
    assert "cross-entropy: 100%" in bars and "sMBR: 100%" in bars
    first, second = losses(output, "cross-entropy")
    assert 0 < second < first < math.log(87)
    first, second = losses(output, "sMBR")
    assert 0 < second < first < 0.2
    for stage in ("cross-entropy", "sMBR"):
        accuracy, rate, errors, words, loss_time, step_time = results(output, stage)
        assert words == 508 and rate == round(100 * errors / words, 2)
        assert 85 < accuracy < 100 and 0 < rate < 33 and 0 < loss_time < step_time
    assert results(output, "sMBR")[0] > results(output, "cross-entropy")[0]


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize("name", ["MPFE", "MMI"])
def test_other_criteria(demo, kaldi, device, name):
    output = demo("--data", kaldi, "--device", device, "--criterion", name.lower(), "--ce-epochs", 1).out
    assert "frames in 12 of" in output and losses(output, name)[-1] < losses(output, name)[0]


@pytest.mark.filterwarnings("ignore:skipped")
def test_only_the_seed_changes_the_result(demo, kaldi):
    def figures(*options):
        output = demo("--data", kaldi, "--device", "cpu", "--ce-epochs", 1, "--epochs", 1, *options).out
        return losses(output, "sMBR"), results(output, "sMBR")[:4]

    assert figures() == figures("--workers", 1) != figures("--seed", 1)


def test_word_errors_of_the_stored_scores_are_kaldis():
    corpus = read_kaldi(CORPUS)
    batch = collate(corpus.dev[index] for index in range(len(corpus.dev)))
    paths = best_path(None, batch.lattices, acoustic_scale=0.1).words.tolist()
    found = list(map(corpus.spell, batch.keys, paths))
    errors = word_errors(found, [corpus.transcripts[key] for key in batch.keys])
    assert f"{errors / 508:.2%}" == "13.39%"


def test_the_shipped_graph_made_the_shipped_lattices():
    corpus = read_kaldi(CORPUS)
    lattices = collate(corpus.dev[index] for index in range(len(corpus.dev))).lattices
    pdfs = best_path(None, lattices, acoustic_scale=0.1).pdfs
    forced = one_hot(pdfs.clamp(min=0), corpus.num_pdfs).log()
    found = decode.best_path(forced, corpus.graph, lattices.lengths, beam=math.inf, allow_partial=False)
    torch.testing.assert_close(found.score, best_path(forced, lattices).score, rtol=0, atol=2e-3)


@pytest.mark.filterwarnings("ignore:skipped")
def test_word_errors_come_from_the_graph_or_else_the_lattices(demo, kaldi, tmp_path):
    def run(*options):
        output = demo("--data", kaldi, *UNTRAINED, *options).out
        return re.search(", by (.*)", output)[1], results(output, "sMBR")[2:4]

    method, decoded = run()
    assert method == f"decoding with {kaldi / 'HCLG.fst'}"
    moved = (kaldi / "HCLG.fst").rename(tmp_path / "moved.fst")
    assert run("--graph", moved) == (f"decoding with {moved}", decoded)
    # The lattices help an untrained network.
    method, rescored = run()
    assert method == "rescoring the lattices" and rescored[0] < decoded[0]
    (silent := tmp_path / "silent.txt").write_text("0 0 1 0\n0\n")
    assert run("--graph", silent)[1] == [decoded[1]] * 2
    (kaldi / "words.txt").write_text("<eps> 0\n")
    assert re.search(r"best path .* which words\.txt lacks", demo("--data", kaldi, *UNTRAINED, status=1).err)


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize("name", ["sMBR", "MMI"])
def test_fresh_lattices_need_no_stored_ones(demo, kaldi, device, name):
    for part in ("train", "dev"):
        (kaldi / part / "lat.1.gz").unlink()
    options = ["--device", device, "--criterion", name.lower(), "--ce-epochs", 3, "--batch-frames", 700]
    output = demo("--data", kaldi, "--fresh-lattices", *options).out
    assert losses(output, name)[-1] < losses(output, name)[0] - 0.01
    assert results(output, name)[0] > results(output, "cross-entropy")[0]


def test_a_graph_that_cannot_be_used(demo, kaldi, tmp_path):
    def error(*options, folder=kaldi):
        return demo("--data", folder, *UNTRAINED, *options, status=1).err

    assert f"--graph: {tmp_path / 'absent'} is not a file" in error("--graph", tmp_path / "absent")
    (kaldi / "HCLG.fst").write_text("0 0 999 0\n0\n")
    assert re.search(r"HCLG\.fst.*999", error())
    (kaldi / "HCLG.fst").write_text("0 0 1 0\n0 1 1 999\n0\n")
    assert "HCLG.fst has word 999, which words.txt lacks" in error()
    for useless in ("0\n", "0 0 1 0\n"):
        (kaldi / "HCLG.fst").write_text(useless)
        assert "HCLG.fst: expected a graph with arcs that take frames and a final state" in error()
    (kaldi / "HCLG.fst").unlink()
    assert "has no HCLG.fst, so name a graph with --graph" in error("--fresh-lattices")
    write_htk(tmp_path)
    assert "need a Kaldi folder" in error("--fresh-lattices", folder=tmp_path)


@pytest.mark.parametrize(
    ("hypothesis", "reference", "errors"),
    [("", "", 0), ("ab", "", 2), ("", "abc", 3), ("kitten", "sitting", 3), ("xabc", "abcy", 2)],
)
def test_word_errors(hypothesis, reference, errors):
    assert word_errors([list(hypothesis)], [list(reference)]) == errors


def test_the_network_ignores_padding():
    network = Network(torch.full([3], 5.0), torch.ones(3), num_pdfs=4)
    features, lengths = torch.randn(1, 20, 3), torch.tensor([6])
    torch.testing.assert_close(network(features, lengths)[:, :6], network(features[:, :6], lengths))


@pytest.mark.filterwarnings("ignore:skipped")
def test_text_files_as_windows_saves_them(demo, kaldi):
    expected = demo("--data", kaldi, *UNTRAINED).out
    for name in ("words.txt", "dev/text", "silence.csl"):
        text = (kaldi / name).read_text().replace(" ", "\t").replace("\n", "\r\n\r\n")
        (kaldi / name).write_bytes(text.encode("utf-8-sig"))
    assert demo("--data", kaldi, *UNTRAINED).out == expected


@pytest.mark.filterwarnings("ignore:skipped")
def test_words_are_bytes_and_a_key_has_one_transcript(kaldi):
    key = read_kaldi(kaldi).dev.keys[0]
    word = b"CAF\xc9S\xc2\xa0NOIRS"
    (kaldi / "HCLG.fst").unlink()
    (kaldi / "words.txt").write_bytes(b"<eps> 0\n" + word + b" 1\n")
    first, *others = (kaldi / "dev/text").read_bytes().splitlines(keepends=True)
    (kaldi / "dev/text").write_bytes(b"".join([key.encode() + b" " + word + b"\n", *others]))
    corpus = read_kaldi(kaldi)
    assert corpus.spell(key, [1]) == corpus.transcripts[key] == ["CAF\udcc9S\xa0NOIRS"]
    (kaldi / "dev/text").write_bytes(b"".join([first, first, *others]))
    with pytest.raises(torchext.FormatError, match="each key once"):
        read_kaldi(kaldi)


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("final.mdl", None, "lacks final.mdl, which a Kaldi folder needs"),
        ("dev/lat.1.gz", None, r"lacks dev/lat\.\*,"),
        ("final.mdl", "nonsense", "final.mdl"),
        ("train/feats.ark", "nonsense nonsense", "feats.ark"),
        ("train/feats.ark", "", "no features: 300"),
        ("words.txt", "<eps> 0\nA\n", "words.txt, line 2: expected a symbol and its id, got 'A'"),
        ("words.txt", "<eps> 0\n", r"has word \d+, which words.txt lacks"),
        ("silence.csl", "sil", "silence.csl: expected phone ids"),
        ("dev/text", "other A\n", "text: expected a line for every held-out utterance"),
    ],
)
def test_a_malformed_kaldi_folder(demo, kaldi, name, content, message):
    (kaldi / name).unlink()
    if content is not None:
        (kaldi / name).write_text(content)
    assert re.search(f"^torchext demo: .*{message}", demo("--data", kaldi, *UNTRAINED, status=1).err)


@pytest.mark.filterwarnings("ignore:skipped")
@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda rows: rows[:, :5], "expected 5 held-out features"), (lambda rows: rows / 0, "expected finite")],
)
def test_unusable_features(demo, kaldi, change, message):
    path = kaldi / "train/feats.ark"
    write_matrices(path, [(key, change(rows)) for key, rows in read_matrices(path)])
    assert message in demo("--data", kaldi, *UNTRAINED, status=1).err


@pytest.mark.parametrize(("name", "workers"), [("sMBR", 0), ("MPFE", 0), ("MMI", 1)])
def test_a_lattice_loss_alone_learns_an_htk_folder(demo, htk, device, name, workers):
    options = ["--criterion", name.lower(), "--workers", workers, "--batch-frames", 160]
    output = demo("--data", htk, "--device", device, "--ce-epochs", 0, "--epochs", 6, *options).out
    assert "held out: 64 frames in 2 of the utterances (u0, u8)" in output
    assert f"against {htk / 'aligned.mlf'}" in output
    assert losses(output, name)[-1] < losses(output, name)[0] - 0.02
    accuracy, _, errors, words, *_ = results(output, name)
    # Half the frames are on silence edges, which are never correct.
    assert results(output, "cross-entropy")[0] + 10 < accuracy <= 50 and errors <= 1 and words == 4


def test_an_htk_folders_own_split_and_transcripts(demo, htk):
    (htk / "dev.list").write_text("u1\nu3\n")
    (htk / "text").write_text("u1 <s> A B A </s>\nu3 B B\n")
    (htk / "u5.fbank.npy").unlink()
    with pytest.warns(UserWarning, match="of the 12 utterances .* 11 both"):
        output = demo("--data", htk, "--epochs", 0).out
    assert "frames in 9 of" in output and "(u1, u3)" in output and f"against {htk / 'text'}" in output
    # The utterances say A B and B A.
    assert results(output, "cross-entropy")[2:4] == [2, 5]


def test_an_htk_utterance_of_the_wrong_length_is_skipped(demo, htk):
    np.save(htk / "u2.npy", np.zeros((31, 6)))
    with pytest.warns(UserWarning, match="skipped.*u2"):
        assert "frames in 9 of" in demo("--data", htk, *UNTRAINED).out


def test_an_htk_folders_scales_are_its_lattices(htk):
    corpus = read_htk(htk)
    assert (corpus.acoustic_scale, corpus.word_penalty) == (1 / 8, -2 / 8)
    # Without lmscale, the language model's scores are scaled already.
    for path in (htk / "lattices").iterdir():
        unpack, pack = (gzip.decompress, gzip.compress) if path.suffix == ".gz" else (bytes, bytes)
        path.write_bytes(pack(unpack(path.read_bytes()).replace(b"lmscale=8 wdpenalty=-2", b"acscale=1.00")))
    corpus = read_htk(htk)
    assert (corpus.acoustic_scale, corpus.word_penalty) == (1, 0)


def test_training_on_real_htk_files(demo, data, device):
    output = demo("--data", data / "htk/cards", "--device", device).out
    assert "held out: 108 frames in 1 of the utterances (cards001)" in output
    assert losses(output, "sMBR")[-1] < losses(output, "sMBR")[0]
    assert results(output, "sMBR")[3] == len(["TEN", "OF", "CLUBS"])


def rewrite(path, pattern, replacement):
    path.write_text(re.sub(pattern, replacement, path.read_text()))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda at: (at / "hmmdefs").unlink(), "lacks hmmdefs, which an HTK folder needs"),
        (lambda at: (at / "words.mlf").touch(), r"several MLFs \(aligned.mlf, words.mlf\)"),
        (lambda at: shutil.rmtree(at / "lattices"), r"12 have features \(KEY.npy\), 0 a lattice"),
        (lambda at: (at / "u1.npy").touch(), "expected one such file for 'u1'"),
        (lambda at: (at / "u2.npy").write_text(""), "u2.npy: expected a NumPy array"),
        (lambda at: np.save(at / "u2.npy", np.zeros(32)), r"u2.npy: expected numbers of shape \[T, D\]"),
        (lambda at: np.save(at / "u2.npy", np.zeros((32, 5))), "'u2'"),
        (lambda at: rewrite(at / "lattices/u2.lat", " d=.*", ""), "u2.lat.* no d= fields"),
        (lambda at: rewrite(at / "lattices/u2.lat", "(?s).+", r"\g<0>.\n\g<0>"), "one lattice, got 2"),
        (lambda at: rewrite(at / "aligned.mlf", r"-1.0 \S+", "-1.0"), "aligned.mlf has no words"),
        (lambda at: (at / "dev.list").write_text("other\n"), "to train on and to hold out, got 12 and 0"),
    ],
)
def test_a_malformed_htk_folder(demo, htk, spoil, message):
    spoil(htk)
    assert re.search(f"^torchext demo: .*{message}", demo("--data", htk, *UNTRAINED, status=1).err)


def test_a_missing_folder(demo, tmp_path):
    assert "is neither a Kaldi folder" in demo("--data", tmp_path, status=1).err
    assert f"{tmp_path / 'absent'} is not a folder" in demo("--data", tmp_path / "absent", status=1).err


def test_a_device_that_cannot_be_used(demo):
    assert "expected cpu, cuda or cuda:N, got 'meta'" in demo("--device", "meta", status=1).err
    assert re.search("CUDA|GPU", demo("--device", "cuda:99", status=1).err)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--epochs", "-1"], "--epochs: expected a whole number"),
        (["--acoustic-scale", "nan"], "--acoustic-scale: expected a number above 0"),
        (["--device", "gpu"], "expected cpu, cuda or cuda:N, got 'gpu'"),
        (["unknown"], "invalid choice: 'unknown'"),
    ],
)
def test_bad_options(demo, capsys, options, message):
    with pytest.raises(SystemExit, match="2"):
        demo(*options)
    assert message in capsys.readouterr().err
