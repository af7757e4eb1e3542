"""HMM sets and the references that name their states."""

import io
import math

import pytest
import torch

from tests.io.htk_files import (
    MACROS,
    MLF,
    MMF,
    MODELS,
    STATES,
    TIED,
    TRANSPROB,
    TYING,
    edited,
    file,
    hmm_content,
    hmms,
)
from torchext import FormatError, HmmSet
from torchext.io import read_cntk_hmms, read_hmms, read_mlf, read_mlf_lattices

TEE = [[0, 0.4, 0.6], [0, 0.5, 0.5], [0, 0, 0]]
PDFS = [0, 5, 0, 3, 3, 1, 3, 1, 0]
PHONES = [3, 3, 3, 1, 1, 1, 1, 1, 4]
UNITS = [[("sil", 3)], [("a", 3)], [("a", 2)], [("sp", 1)]]


def test_values():
    models = read_hmms(file(MMF))
    assert models.senones == ("a[2]", "tail", "b[2]", "quiet", "sil[3]")
    assert {name: models.pdfs(name) for name in models.models} == {
        "a": [0, 1],
        "b": [2, 1],
        "sil": [3, 4],
        "sp": [3],
    }
    assert torch.allclose(models.transitions("sp").exp(), torch.tensor(TEE, dtype=torch.float64), rtol=1e-14)
    assert models._arrays.matrix_starts.tolist() == [0, 0, 16, 32]
    assert models._arrays.state_ends.tolist() == [2, 4, 6, 7]
    assert hmm_content(read_hmms([file(MODELS), file(MACROS)])) == hmm_content(models)


def test_lists():
    models = hmms()
    assert (models.num_pdfs, models.pdfs("x-a+b"), models._index("x-é")) == (6, [3, 1], 1)
    assert models.phones == ("a", "b", "sil", "sp", "é")
    assert [models.phone_id(name) for name in ("a", "x-a+b", "x-é", "é")] == [1, 1, 5, 5]
    assert "x-a+b" in models
    assert "y-a+b" not in models
    for find in (models._index, models.phone_id):
        with pytest.raises(KeyError):
            find("y-a+b")


def test_cntk_files_give_the_same_set():
    models = read_cntk_hmms(file(TYING), file(TRANSPROB), file(STATES))
    assert hmm_content(models) == hmm_content(read_hmms(file(MMF), state_list=file(STATES)))
    assert models._arrays.matrix_starts.tolist() == [0, 0, 16, 32]


@pytest.mark.parametrize(
    ("written", "name"),
    [('"<STATE>"', "<STATE>"), ("a~", "a~"), ('"~h"', "~h"), (r'"\303\251"', "é"), ("'a", "'a")],
)
def test_names(written, name):
    assert read_hmms(file(edited(MMF, '~h "a"', f"~h {written}"))).models[0] == name


def test_a_lone_model_has_its_files_name():
    assert read_hmms([file(MACROS), file(edited(MODELS, '~h "a"', ""), "hmm/aa")]).models[0] == "aa"


def test_classes():
    quiet, tail, unused, a, b, sil = hmms().pdf_classes().tolist()
    assert (tail, tail, quiet) == (a, b, sil)
    assert len({quiet, tail, unused}) == 3
    assert hmms().pdf_classes("senone", ignore=["tail", 4]).tolist() == [0, -1, 2, 3, -1, 5]
    apart = HmmSet.from_models({name: ([index], [*TEE]) for index, name in enumerate(["sil", "a", "sp"])})
    assert apart.pdf_classes(ignore=[1]).tolist() == [0, -1, 0]
    assert apart.pdf_classes(silence_models=()).tolist() == [0, 1, 2]
    for senone in ("nothing", 6, -1):
        with pytest.raises(ValueError, match="ignore"):
            hmms().pdf_classes(ignore=[senone])


def test_loads_with_weights_only():
    stored = io.BytesIO()
    torch.save(hmms(), stored)
    stored.seek(0)
    copy = torch.load(stored, weights_only=True)
    assert (hmm_content(copy), copy._index("x-é")) == (hmm_content(hmms()), 1)


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ({}, "at least one"),
        ({"a": ([], TEE)}, "expected 1 to"),
        ({"a": ([0], TEE), "b": ([0, 1], TEE)}, r"models\['b'\]: expected a matrix of shape \[4, 4\]"),
        ({"a": ([0], torch.tensor(TEE).log())}, "not logarithms"),
        ({"a": ([0], [[math.nan] * 3] * 3)}, "got nan"),
        ({"a": ([2**30], TEE)}, "senones below"),
    ],
)
def test_from_models_refuses(models, message):
    with pytest.raises(ValueError, match=message):
        HmmSet.from_models(models)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0 0.6 0.4 0", "0 0.6 0.4", "line 3: expected 16 numbers after <TRANSP> 4, got 15"),
        ("0 0.6 0.4 0", "0 0.6 0.4 0 0", "line 3: expected 16 numbers"),
        ("0.6", "-0.5", "line 3: expected a transition probability from 0 to 1, got '-0.5'"),
        ("0.6", "0,6", "got '0,6'"),
        ('~t "T"', '~t "U"', "line 21: model 'a' uses the transition matrix 'T', which no file defines"),
        ('~s "tail"', '~s "other"', "model 'a' uses ~s 'tail', which no file defines"),
        ('~h "b"', '~h "a"', "model 'a' is defined twice, first in test, line 21"),
        ('~h "b"', "~h", "expected a name after ~h"),
        ("<NUMSTATES> 4", "<NUMSTATES> 5", "model 'a' has no <STATE> 4"),
        ("<NUMSTATES> 4", f"<NUMSTATES> {2**40}", "line 22: expected a number of states"),
        ("<STATE> 3", "<STATE> 2", "has state 2 twice"),
        ("<STATE> 3", "<STATE> 4", "expected a state's number from 2 to 3, got 4"),
        ('~t "T"\n<ENDHMM>', "<ENDHMM>", "model 'a' has no transition matrix"),
        ("<ENDHMM>", "", "model 'a' has no <ENDHMM>"),
        (
            "<TRANSP> 3 0 0.4 0.6 0 0.5 0.5 0 0 0",
            '~t "T"',
            "model 'sp' has 1 emitting states, and its matrix has 2",
        ),
        ("<MEAN> 2", ":\x14\0\2", "line 9: .*the file holds binary data"),
        (MODELS, "", "found no model"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_mmf(old, new, message):
    with pytest.raises(FormatError, match=message):
        read_hmms(file(edited(MMF, old, new)))


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("tied", "x-a+b a", "x-a+b c", "tied, line 3: unknown model 'c'"),
        ("tied", "x-é", "x-a+b", "tied, line 4: 'x-a.b' is tied to both 'a' and 'b'"),
        ("tied", "sil", "a b sil", "tied, line 5: expected a name"),
        ("states", "unused", "tail", "states, line 3: senone 'tail' is listed twice"),
        ("states", "unused", "unused 2", "states, line 3: expected one senone's name"),
        ("states", "tail\n", "", "model 'a' uses the senone 'tail', which is not in states"),
        ("tying", "b T", "b U", "tying, line 2: model 'b' uses the transition matrix 'U'"),
        ("tying", "T_sp quiet", "T_sp", "tying, line 4: expected a model, its matrix and its senones"),
        ("transprob", "T_sp 1", "T_sp 2", "transprob, line 3: expected 9 probabilities for 2 states, got 4"),
        (
            "transprob",
            "T_sp 1",
            "T_sp",
            "transprob, line 3: expected a matrix's name and its number of states",
        ),
        ("transprob", "T_sp", "T", "transprob, line 3: the matrix 'T' is defined twice"),
    ],
)
def test_malformed_lists(name, old, new, message):
    texts = {"tied": TIED, "states": STATES, "tying": TYING, "transprob": TRANSPROB}
    texts[name] = edited(texts[name], old, new)
    tied, states, tying, transprob = (file(text, key) for key, text in texts.items())
    with pytest.raises(FormatError, match=message):
        read_hmms(file(MMF), tied_list=tied) if name == "tied" else read_cntk_hmms(tying, transprob, states)


def mlf(*labels):
    """Labels that each follow their frames, as in "2 a[2]"."""
    lines, time = ["#!MLF!#", '"*/utt.rec"'], 0
    for label in labels:
        frames, rest = label.split(" ", 1)
        lines.append(f"{time} {(time := time + int(frames) * 100000)} {rest}")
    return "\n".join([*lines, ".\n"])


@pytest.mark.parametrize(
    "text",
    [
        MLF,
        mlf("1 s2 sil <s>", "1 s3", "1 s2", "2 s2 a café", "1 s3", "1 s2 a", "1 s3", "1 s2 sp"),
        mlf(
            "1 sil[2] -1 <s>",
            "1 sil[3]",
            "1 sil[2]",
            "1 a[2] café",
            "1 a[2]",
            "1 a[3]",
            "1 a[2]",
            "1 a[3]",
            "1 sp[2]",
        ),
        mlf(
            "1 quiet -1 sil -2 <s>",
            "1 sil[3]",
            "1 quiet",
            "2 a[2] a café",
            "1 tail",
            "1 a[2] a",
            "1 tail",
            "1 quiet sp",
        ),
    ],
    ids=["s<i>", "no scores", "model[i]", "senones"],
)
def test_kinds_of_state_label(text):
    [(_, item)] = read_mlf(file(text), hmms())
    assert (item.pdfs.tolist(), item.phones.tolist()) == (PDFS, PHONES)
    [(_, path)] = read_mlf_lattices(file(text), hmms())
    assert path.units == UNITS
    assert [path.symbols[word] for word in path.words] == ["<s>", "café", "!NULL", "!NULL"]


def test_a_word_may_be_spelt_like_a_model_or_a_number():
    [(_, path)] = read_mlf_lattices(
        file(mlf("1 a[2] -1 a", "1 a[3] -1", "1 b[2] -1 10", "1 s2 -1 sp -1 7")), hmms()
    )
    assert [path.symbols[word] for word in path.words] == ["a", "10", "7"]


def test_senones_alone_give_no_phones_and_no_units():
    text = mlf("2 quiet", "1 tail -1 WORD")
    [(_, item)] = read_mlf(file(text), hmms())
    assert (item.pdfs.tolist(), item.phones) == ([0, 0, 1], None)
    with pytest.raises(FormatError, match="line 3: the label names no model"):
        list(read_mlf_lattices(file(text), hmms()))


def test_models_alone_give_units_and_no_alignment():
    text, symbols = mlf("3 x-a+b -7.5 AB", "0 sp", "2 sil"), []
    [(_, path)] = read_mlf_lattices(file(text), hmms(), symbols=symbols)
    assert (path.units, path.num_frames) == ([[("x-a+b", 3)], [("sp", 0)], [("sil", 2)]], 5)
    assert (path.words.tolist(), symbols, path._where(1)) == (
        [1, 0, 0],
        ["!NULL", "AB"],
        "test, key 'utt', line 4",
    )
    with pytest.raises(FormatError, match="line 3: the label is a model, and an alignment needs states"):
        list(read_mlf(file(text), hmms()))


def test_joined_files_alternatives_and_frame_shift():
    text = MLF + edited(mlf("2 quiet"), "\n.", "\n///\n0 100000 tail\n.") + mlf().replace("utt", "none")
    items = [(key, item.pdfs.tolist()) for key, item in read_mlf(file(text), hmms(), frame_shift=0.005)]
    assert items == [("utt.1", [pdf for pdf in PDFS for _ in range(2)]), ("utt", [0] * 4), ("none", [])]
    [(_, item)] = read_mlf(file(MLF.replace("300000", "299999")), hmms())
    assert item.pdfs.tolist() == PDFS


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("#!MLF!#\n", "", "line 1: expected #!MLF!#"),
        ('.rec"', '.rec" -> labels', "line 2: .*folders are not read"),
        ("100000 200000 s3", "s3", "key 'utt.1', line 4: the label has no times"),
        (
            "100000 200000 s3",
            "200000 200000 s3",
            "line 4: the label starts at frame 2, and those before it cover 1",
        ),
        ("100000 200000 s3", "100000 0 s3", "line 4: the label ends at frame 0"),
        ("900000", str(2**60), "line 10: more than 16777216 frames"),
        ("900000", "inf", "line 10: the label has no times"),
        (" sp ", " pause ", "line 10: unknown model 'pause'"),
        ("s3", "c[3]", "line 4: unknown model 'c'"),
        ("s3", "zz", "line 4: unknown model or senone 'zz'"),
        ("s3", "s4", "line 4: model 'sil' has states 2 to 3, and no state 4"),
        (" sil -4.5 <s>", "", "line 3: no model is named for the state 's2'"),
        ("s2 -1.0 sp", "tail -1.0 sp", "line 10: 'tail' is no state of model 'sp'"),
        ("\n.\n", "\n", "line 10: .*the file is cut off"),
        ("\n.\n", '\n"*/next.rec"\n', r"line 11: expected a line with \. before"),
        (MLF[MLF.index("0 1") :], "0 0.25 quiet\n.\n", "units of 100 ns"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_mlf(old, new, message):
    with pytest.raises(FormatError, match=message):
        list(read_mlf(file(edited(MLF, old, new)), hmms()))


@pytest.mark.parametrize("read", [read_mlf, read_mlf_lattices])
def test_colliding_keys(read):
    entries = "".join(f'"*/{speaker}/sa1.lab"\n0 100000 sp[2]\n.\n' for speaker in ("fcjf0", "mdab0"))
    with pytest.raises(FormatError, match=r"line 5: the key 'sa1' occurs twice.*fcjf0.*folders=1"):
        dict(read(file("#!MLF!#\n" + entries), hmms()))
    for folders in (1, 3):
        found = read(file("#!MLF!#\n" + entries), hmms(), folders=folders)
        assert list(dict(found)) == ["fcjf0_sa1", "mdab0_sa1"]
