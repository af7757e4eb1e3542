"""Small HTK files, and the ways in which people save them."""

import gzip
import io

from torchext.io import read_hmms

SLF = """\
VERSION=1.0
UTTERANCE=feats/utt.mfc
lmscale=2.00 wdpenalty=-0.50
N=3 L=4
I=0 t=0.00 W=!NULL
I=1 t=0.03 W=café
I=2 t=0.04 W=END
J=0 S=0 E=1 a=-5.25 l=-1.0 d=:a,0.03,-5.0:sp,0.00,-0.25:
J=1 S=0 E=1 W=B a=-7.0 l=-0.5 d=:b,0.02:sp,0.01:
J=2 S=1 E=2 W=!NULL a=-2.0 d=:sil,0.01:
J=3 S=0 E=2 a=-7.5 l=-1.5 r=-0.25 d=:b,0.03:sp,0.01:
"""
UNITS = [[("a", 3), ("sp", 0)], [("b", 2), ("sp", 1)], [("sil", 1)], [("b", 3), ("sp", 1)]]

GAUSSIAN = "<MEAN> 2\n 0.5 -1.0e+00\n<VARIANCE> 2\n 1.0 2.0\n<GCONST> 3.1\n"
MACROS = f"""\
~o <STREAMINFO> 1 2 <VECSIZE> 2<NULLD><MFCC><DIAGC>
~t "T"
<TRANSP> 4
0 1 0 0
0 0.6 0.4 0
0 0 0.7 0.3
0 0 0 0
~s "quiet"
{GAUSSIAN}~s "tail"
{GAUSSIAN}"""
MODELS = f"""\
~h "a"
<BEGINHMM>
<NUMSTATES> 4
<STATE> 2
{GAUSSIAN}<STATE> 3
~s "tail"
~t "T"
<ENDHMM>
~h "b"
<BeginHMM><NumStates>4<State>3~s"tail"<State>2<NumMixes>1<Mixture>1 1.0 ~m "mix"~t"T"<EndHMM>
~h sil
<BEGINHMM> <NUMSTATES> 4 <STATE> 2 ~s quiet <STATE> 3
{GAUSSIAN}<TRANSP> 4
0 1 0 0
0 0.5 0.25 0.25
0 0.25 0.5 0.25
0 0 0 0
<ENDHMM>
~h "sp"
<BEGINHMM> <NUMSTATES> 3 <STATE> 2 ~s "quiet"
<TRANSP> 3 0 0.4 0.6 0 0.5 0.5 0 0 0<ENDHMM>
"""
MMF = MACROS + MODELS
TIED = "a\nb\nx-a+b a\nx-é b\nsil\nsp\n"
STATES = "quiet\ntail\nunused\na[2]\nb[2]\nsil[3]\n"
TYING = "a T a[2] tail\nb T b[2] tail\nsil T_sil quiet sil[3]\nsp T_sp quiet\n"
TRANSPROB = (
    "T 2 1 0 0 0.6 0.4 0 0 0.7 0.3\nT_sil 2 1 0 0 0.5 0.25 0.25 0.25 0.5 0.25\nT_sp 1 0.4 0.6 0.5 0.5\n"
)

MLF = """\
#!MLF!#
"*/utt.1.rec"
0 100000 s2 -1.5 sil -4.5 <s>
100000 200000 s3 -1.5
200000 300000 s2 -1.5
300000 500000 s2 -2.0 a -3.0 café
500000 600000 s3 -1.0
600000 700000 s2 -2.0 a -3.0
700000 800000 s3 -1.0
800000 900000 s2 -1.0 sp -1.0
.
"""

SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "crlf twice": lambda text: text.replace("\n", "\r\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "spaces": lambda text: text.replace(" ", "   ").replace("\n", " \n ").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n\n")).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def file(content, name="test"):
    source = io.BytesIO(content.encode() if isinstance(content, str) else content)
    source.name = name
    return source


class Trickle:
    """A file that gives one byte at a time, so that every token meets the end of a read."""

    name = "test"

    def __init__(self, content):
        self._file = file(content)

    def read(self, size):
        return self._file.read(1)


def edited(text, old, new):
    assert old in text
    return text.replace(old, new, 1)


def hmms():
    return read_hmms(file(MMF), tied_list=file(TIED), state_list=file(STATES))


def lattice_content(item):
    scores = item.graph_scores, item.acoustic_scores, item.pronunciation_scores
    words = [item.symbols[word] for word in item.words]
    arrays = [array.tolist() for array in (item.sources, item.targets, *scores)]
    return item.num_states, item.num_frames, words, item.units, arrays


def hmm_content(models):
    return (
        models.senones,
        models.phones,
        [(name, models.pdfs(name), models.transitions(name).tolist()) for name in models.models],
    )
