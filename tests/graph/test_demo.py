"""`python -m torchext demo lattice-free`."""

import re

import pytest
import torch

from torchext import cli
from torchext.io import write_matrices

WORDS = {"UP": "a b", "DOWN": "c a", "ON": "b d c"}
PHONES = ["SIL", "a", "b", "c", "d"]


@pytest.fixture
def folder(tmp_path):
    """Features that are a noisy code of the phone, with transcripts and nothing else."""
    folder = tmp_path / "my [data]"
    for part, size in (("train", 40), ("dev", 10)):
        (folder / part).mkdir(parents=True)
        said = {f"{part}{i}": [list(WORDS)[w] for w in torch.randint(3, (1 + i % 3,))] for i in range(size)}
        features = {}
        for key, words in said.items():
            phones = [PHONES.index(p) for p in " ".join(["SIL", *map(WORDS.get, words), "SIL"]).split()]
            frames = torch.tensor(phones).repeat_interleave(torch.randint(6, 10, (len(phones),)))
            features[key] = torch.eye(5)[frames] + 0.1 * torch.randn(len(frames), 5)
        if part == "train":
            said["short"], features["short"] = ["ON"], torch.zeros(9, 5)
        write_matrices(folder / part / "feats.ark", features)
        (folder / part / "text").write_text("".join(f"{k} {' '.join(w)}\n" for k, w in said.items()))
    (folder / "lexicon.txt").write_text("".join(f"{word} {phones}\n" for word, phones in WORDS.items()))
    return folder


@pytest.fixture
def demo(capsys, folder):
    def run(*options, status=0):
        assert cli.main(["demo", "lattice-free", "--data", str(folder), *map(str, options)]) == status
        return capsys.readouterr()

    return run


def errors(output):
    return [int(number) for number in re.findall(r"% \((\d+)/19\)", output)]


def test_learns_from_transcripts_alone(demo, device):
    assert min(errors(demo("--device", device, "--mmi-epochs", 0, "--epochs", 0).out)) > 8
    output = demo("--device", device, "--mmi-epochs", 8, "--epochs", 2, "--batch-frames", 150).out
    assert len(errors(output)) == 2 and max(errors(output)) <= 3
    assert "skipped short" in output


def test_smbr_lowers_its_loss(demo, device):
    options = "--mmi-epochs", 0, "--epochs", 3, "--batch-frames", 150
    losses = re.findall(r"sMBR epoch \d: loss (\S+)", demo("--device", device, *options).out)
    assert 0 < float(losses[2]) < 0.8 * float(losses[0])


def test_where_the_lexicon_is(demo, folder):
    untrained = "--device", "cpu", "--mmi-epochs", 0, "--epochs", 0
    moved = (folder / "lexicon.txt").rename(folder.parent / "words")
    assert "--lexicon" in demo(*untrained, status=1).err
    assert f"from {moved}" in demo(*untrained, "--lexicon", moved).out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("lexicon.txt", "UP a b\nDOWN c a\n", "has 'ON', which the lexicon lacks"),
        ("train/text", "train0 UP\n", "found none for 'train1'"),
        ("dev/feats.ark", "dev0 [ 1 2 ]\n", "expected 5 features a frame, got 2 in 'dev0'"),
        ("dev/feats.ark", "", "holds no utterance"),
        ("train/feats.ark", "train0 [ nan ]\n", "expected finite features"),
        ("train/feats.ark", "train0 [ 1 ]\n", "enough frames"),
    ],
)
def test_bad_folder(demo, folder, name, content, message):
    (folder / name).write_text(content)
    assert message in demo("--device", "cpu", status=1).err
