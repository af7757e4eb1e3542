"""The kinds of file that `inspect` knows."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    """The values are what the summaries print. `--kind` takes the names, in lower case and with hyphens."""

    LATTICES = "Kaldi lattices"
    ALIGNMENTS = "Kaldi alignments"
    INTEGERS = "lists of integers by key"
    MATRICES = "Kaldi matrices"
    GRAPHS = "Kaldi graphs"
    FST = "an OpenFst graph"
    MODEL = "a Kaldi transition model"
    SLF = "HTK lattices in SLF"
    MLF = "HTK labels in an MLF"
    MMF = "HTK models in an MMF"
    TIED_LIST = "an HTK tied list"
    NAMES = "a list of names, such as a state list"
    TYING = "a CNTK tying file"
    TRANSPROB = "a CNTK transprob file"
    LEXICON = "a lexicon"
    SYMBOLS = "a symbol table"
    TRANSCRIPTS = "transcripts"

    @property
    def option(self) -> str:
        return self.name.lower().replace("_", "-")


#: Those that an scp can list.
TABLES = (Kind.LATTICES, Kind.ALIGNMENTS, Kind.INTEGERS, Kind.MATRICES, Kind.GRAPHS)


class Content(NamedTuple):
    #: None for an scp, whose kind is that of what it lists.
    kind: Kind | None
    encoding: str = "text"
    #: Whether it is one object of the kind, without a key.
    bare: bool = False


class Unknown(Exception):
    """Says what a file that torchext does not read seems to be, as in "it is empty"."""

    encoding = "binary"


class Unclear(Unknown):
    """Text that nothing marks as one kind."""

    encoding = "text"
