"""`inspect` names a kind only on evidence."""

import struct

import pytest

from torchext.cli.inspect.classify import classify
from torchext.cli.inspect.kinds import Kind, Unknown

STRESSED = "AA0 AA1 AA2\nB\nCH\nEH0 EH1 EH2\n"

#: Files of Kaldi's, HTK's and other recipes that are none of the kinds.
OTHERS = {
    "segments": "talk1-0001 talk1 0.50 3.25\ntalk1-0002 talk1 3.80 7.10\ntalk2-0001 talk2 0.00 2.45\n",
    "segments in samples": "a-1 rec_a 0 16000\na-2 rec_a 16000 48000\nb-1 rec_b 0 8000\n",
    "utt2spk": "a-1 spk-a\na-2 spk-a\nb-1 spk-b\n",
    "utt2spk with names": "u1 anna\nu2 anna\nu3 ben\n",
    "spk2utt": "s1 s1_u1 s1_u2 s1_u3\ns2 s2_u1 s2_u2\n",
    "spk2utt with sessions": "a a_s1 a_s2 a_s3\nb b_s1 b_s2\n",
    "spk2gender": "anna f\nben m\ncarl m\ndora f\n",
    "utt2dur": "u1 3.25\nu2 7.1\nu3 2\n",
    "utt2num_frames": "u1 325\nu2 710\nu3 200\n",
    "utt2num_frames with names": "anna 325\nben 710\ncarl 200\n",
    "utt2class": "u1 0\nu2 1\nu3 2\n",
    "reco2file_and_channel": "sw1-A sw1 A\nsw1-B sw1 B\n",
    "trials": "s1 u1 target\ns2 u1 nontarget\n",
    "ctm": "u1 1 0.00 1.00 good 0.9\nu2 1 0.30 0.70 day 1.0\n",
    "ctm of ids": "u1 1 0.00 0.31 17 0.9\nu2 1 0.31 0.20 4 1.0\n",
    "stm": "t1 A anna 0.0 2.5 good day\nt2 A ben 0.0 1.5 yes\n",
    "rttm": "SPEAKER t1 1 0.5 2.0 <NA> <NA> anna <NA> <NA>\nSPEAKER t1 1 3.0 1.0 <NA> <NA> ben <NA> <NA>\n",
    "word counts": "the 912\nof 455\nand 301\nrare 1\n",
    "nonsilence_phones.txt": STRESSED,
    "extra_questions.txt": "SIL SPN\nAA AE AH B CH\nAA0 AE0 AH0\nAA1 AE1 AH1\n",
    "sets.txt": "SIL SIL_B SIL_E SIL_I SIL_S\nAA_B AA_E AA_I AA_S\nT_B T_E T_I T_S\n",
    "sets.int": "1 2 3 4 5\n6 7 8 9\n10 11 12 13\n14\n",
    "roots.txt": "shared split SIL\nshared split AA AE\nshared split B\n",
    "word_boundary.txt": "SIL nonword\nAA_B begin\nAA_E end\nB_B begin\nB_E end\n",
    "align_lexicon.txt": "no no N_B OW_E\non on OW_B N_E\nnon non N_B OW_I N_E\n",
    "align_lexicon.int": "0 0 1\n1 1 5 9 7\n2 2 6 8\n3 3 5 5 6 7 8\n",
    "disambig.int": "41\n42\n43\n",
    "silence.csl": "1:2:3:4:5\n",
    "num_jobs": "8\n",
    "phone lengths": "u1 1 12 ; 5 3 ; 9 7\nu2 1 9 ; 4 4\n",
    "show-alignments": "u1  [ 2 1 1 ] [ 4 3 ]\nu1  SIL  AH\n",
    "topo": "<Topology>\n<TopologyEntry>\n<ForPhones>\n1 2 3\n</ForPhones>\n",
    "mfcc.conf": "--use-energy=false\n--sample-frequency=8000\n--num-ceps=13\n",
    "wer_10": "%WER 12.50 [ 1 / 8, 0 ins, 0 del, 1 sub ]\n%SER 50.00 [ 1 / 2 ]\n",
    "arpa": "\\data\\\nngram 1=3\n\n\\1-grams:\n-1.0 <s> -0.3\n-0.5 yes\n-0.7 no\n\n\\end\\\n",
    "HTK config": "SOURCEFORMAT = WAV\nTARGETKIND = MFCC_0\nNUMCEPS = 12\n",
    "HTK labels": "0 300000 sil\n300000 900000 ah\n900000 1200000 sil\n",
    "labels as numbers": "0 30 1\n30 90 7\n90 120 1\n",
    "HTK edits": "EX\nIS sil sil\nDE sp\n",
    "HTK statistics": '1 "aa" 310 1204.5 998.1 876.0\n2 "b" 120 300.2 280.9 199.4\n',
    "shell variables": "VERSION=1.0\nN=4\nL=2\n",
    "a table of numbers": "3 1 4 1\n5 9 2 6\n5 3 5 8\n9 7 9 3\n",
    "a table with a title": "results\n3 1 4 1\n5 9 2 6\n",
    "a long table": "".join(f"{n * 7 % 10} {n * 3 % 10} {n % 4} {n % 5}\n" for n in range(20_000)),
    "sentences": "the cat sat on the mat\nit was warm\nwe saw the cat on it\n",
    "digits": "one two five\ntwo nine one one\nfive one\nnine two\n",
    "letters": "H E L L O |\nY E S |\nO H |\n",
    "Chinese sentences": "今天天气很好\n明天下雨\n我们走吧\n",
    "numbered list": "1. Buy milk\n2. Walk the dog\n",
    "to do": "- [ ] buy milk\n- [x] walk\n",
    "references": "[1] A book\n[2] A paper\n",
    "log": "2024-01-01 started the job\n2024-01-02 done\n",
    "JSON": "[1, 2, 3]\n",
    "empty JSON": "[]\n",
    "YAML": "epochs: 10\nlayers: 6\nheads: 0\n",
    "CSV": "id,text\nu1,good day\nu2,yes we can\n",
    "manifest": "/data/audio\na1.flac\t16000\na2.flac\t32000\n",
    "BLAST's scores": "A C G\nA 5 -4 -4\nC -4 5 -4\nG -4 -4 5\n",
    "links": "# sites\nhome a.org/x\n#\nwork b.org/y\nmore c.org/z\n",
    "FASTA": ">sp|P1\nMKTAYIAK\nQRQISFVK\n",
}
KNOWN = {
    "a state list with a blank last line": ("a_s2\na_s3\nb_s2\n\n", Kind.NAMES),
    "toned lexiconp": ("妈 1.0 m a1\n马 1.0 m a3\n中国 0.5 zh ong1 g uo2\n", Kind.LEXICON),
    "lexiconp_silprob": ("yes 1 0.2 0.9 1 y eh s\nno 1 0.3 1 0.8 n ow\n", Kind.LEXICON),
    "HTK's dictionary": ("PAUSE [] sil\nYES [YES] y eh s\n", Kind.LEXICON),
    "IPA": ("ship ʃ ɪ p\nfish f ɪ ʃ\npip p ɪ p\n", Kind.LEXICON),  # noqa: RUF001
    "tokens.txt": ("<blk> 0\n▁the 1\ns 2\n", Kind.SYMBOLS),
    "units.txt": ("a 1\nb 2\nc 3\n", Kind.SYMBOLS),
    "text.int": ("u1 17 4 250\nu2 9 17\n", Kind.INTEGERS),
    "alignments with numbers for keys": ("1001 4 1 1 1 6 5 5 8 7 7\n1002 4 1 1 6 5\n", Kind.ALIGNMENTS),
    "LibriSpeech": ("19-198-0000 GOOD DAY\n19-198-0001 IT'S A FINE ONE\n", Kind.TRANSCRIPTS),
    "graphs without weights": ("u1 \n0 1 5 5\n1\n\n", Kind.GRAPHS),
    "an acceptor": ("0 1 5\n1 2 6\n2\n", Kind.FST),
    "a long graph": ("".join(f"{n} {n + 1} 1 0\n" for n in range(20_000)), Kind.FST),
    "SLF without nodes": ("N=2 L=1\nJ=0 S=0 E=1 W=a\n", Kind.SLF),
}


@pytest.mark.parametrize("name", OTHERS)
def test_an_ordinary_file_gets_no_kind(name, run, tmp_path):
    for text in (OTHERS[name], OTHERS[name] + "\n", OTHERS[name].replace(" ", "\t")):
        (tmp_path / "file").write_text(text, encoding="utf-8")
        result = run("inspect", tmp_path / "file", status=1)
        assert not result.out and "cannot tell what it is" in result.err


@pytest.mark.parametrize("name", KNOWN)
def test_less_usual_forms_of_a_kind(name):
    text, kind = KNOWN[name]
    assert classify(text.encode()[: 1 << 16]).kind is kind


def binary(*numbers):
    return b"u1 \0B" + b"".join(struct.pack("<bf" if isinstance(x, float) else "<bi", 4, x) for x in numbers)


def test_binary_lists_of_numbers():
    assert classify(binary(4, 2, 1, 1, 1) * 2).kind is Kind.ALIGNMENTS
    assert classify(binary(3, 17, 4, 250) * 2).kind is Kind.INTEGERS
    for content, what in (
        (binary(2, 1, 3, 1.0, 2, 4, 0.5, 5, 0.5), "Kaldi posteriors"),
        (binary(2, 2, 7, 8, 2, 9, 10), "nested lists"),
        (binary(325), "a number for each key"),
        (b"u1  [ 0.5 1.5 ]\n", "Kaldi vectors"),
    ):
        with pytest.raises(Unknown, match=what):
            classify(content * 2)


def test_an_option_says_what_its_file_is(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {"ali": "7 1 2\n", "lat": "7 \n0 1 5 0,0,1_2\n1\n\n", "tying": "a m one\n", "states": "one\n"}
    files |= {"trans": "m 1 1 0 0.5 0.5\n", "mlf": '#!MLF!#\n"*/x.rec"\n0 300000 one\n.\n'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert run("inspect", "lat", "--alignments", "ali").rows["alignments"].startswith("1 agree")
    assert "fits 1 of 1" in run("inspect", "mlf", "--model=tying", "--model=trans", "--state-list=states").out


def test_an_scp_of_audio(run, tmp_path):
    (tmp_path / "a.wav").write_bytes(b"RIFF\0\0\0\0WAVE")
    (tmp_path / "wav.scp").write_text("u1 a.wav\n")
    assert "a.wav, and it is audio" in run("inspect", tmp_path / "wav.scp", status=1).err


def test_real_files(run, data):
    faults = data / "faults"
    assert "holds Kaldi posteriors" in run("inspect", faults / "posteriors.ark", status=1).err
    assert "needs a byte offset" in run("inspect", faults / "feats.scp", status=1).err
    assert "cannot tell" in run("inspect", faults / "segments", status=1).err
    for name in ("lexiconp.txt", "htk.dict"):
        assert ": a lexicon" in run("inspect", faults / name).out


@pytest.mark.parametrize(("entry", "what"), [("[ 1 0.5 ] [ 2 1 ]", "posteriors"), ("[ 0 1 1 ]", "vectors")])
def test_an_scp_of_what_is_not_read(entry, what, run, tmp_path):
    (tmp_path / "x.ark").write_text(f"a {entry}\nb {entry}\n")
    (tmp_path / "x.scp").write_text("a x.ark:2\n")
    assert f"it holds Kaldi {what}" in run("inspect", tmp_path / "x.scp", status=1).err
