"""Every reader of text, with a clean sample. Each takes a path and gives something that == compares."""

from tests.io import files, htk_files, test_graphs
from tests.io.files import AWKWARD, archive
from tests.io.htk_files import MMF, STATES, TRANSPROB, TYING, file, hmm_content, lattice_content
from torchext import io
from torchext.align import SubstitutionMatrix

HMMS = htk_files.hmms()


def table(read, content):
    return lambda path: [(key, content(item)) for key, item in read(path)]


def two(body):
    return archive({"café": body, "b": body}).decode()


def model(path):
    found = io.read_transition_model(path)
    return found.pdfs.tolist(), found.phones.tolist()


def script(path):
    (path.parent / "my_matrix").write_bytes(files.matrix([[1.5, 2.0], [3.0, 4.0]], True))
    return [(key, item.tolist()) for key, item in io.read_matrices(f"scp:{path}")]


def substitution(path):
    found = SubstitutionMatrix.read(path)
    return found.alphabet, found.scores.tolist()


#: The names of files. Their samples and readers.
KALDI = {
    "lattices": (two(AWKWARD.text()), table(io.read_lattices, files.edges)),
    "graphs": (
        two(b"\n" + test_graphs.text() + b"4 Infinity\n\n"),
        table(io.read_graphs, test_graphs.content),
    ),
    "alignments": (two(b"3 10 \n"), table(io.read_alignments, lambda item: item.pdfs.tolist())),
    "matrices": (two(files.matrix([[1.5, -2.25]] * 2, True)), table(io.read_matrices, lambda m: m.tolist())),
    "graph": (test_graphs.text().decode(), lambda path: test_graphs.content(io.read_graph(path))),
    "model": (files.model(True).decode(), model),
    "script": ("café my_matrix\nb my_matrix:0[1:1]\n", script),
}
LINES = {
    "slf": (htk_files.SLF, table(io.read_slf, lattice_content)),
    "mlf": (htk_files.MLF, table(lambda path: io.read_mlf(path, HMMS), lambda item: item.pdfs.tolist())),
    "mlf lattices": (htk_files.MLF, table(lambda path: io.read_mlf_lattices(path, HMMS), lattice_content)),
    "mmf": (MMF.replace("tail", "queue_é"), lambda path: hmm_content(io.read_hmms(path))),
    "tied list": (htk_files.TIED, lambda path: hmm_content(io.read_hmms(file(MMF), tied_list=path))),
    "state list": (STATES + "é\n", lambda path: hmm_content(io.read_hmms(file(MMF), state_list=path))),
    "tying": (TYING, lambda path: hmm_content(io.read_cntk_hmms(path, file(TRANSPROB), file(STATES)))),
    "transprob": (TRANSPROB, lambda path: hmm_content(io.read_cntk_hmms(file(TYING), path, file(STATES)))),
    # In UTF-8, the second byte of à is Latin-1's no-break space.
    "lexicon": ("café k a f é\nvoilà v w à\n", io.read_lexicon),
    "transcripts": ("clé the café voilà\nb\nc one\xa0word\n", lambda path: dict(io.read_text(path))),
    "symbols": ("<eps> 0\ncafé 2\nb 1\n", io.read_symbols),
    "substitution": ("# naïve\n A é\nA 4 -1\né -2 9\n", substitution),
}
READERS = KALDI | LINES
