"""What a transition model knows beyond pdfs: which ids may follow one another, and at what cost."""

import io
import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import torchext
from tests.io import files, htk_files, test_graphs
from torchext import Alignment, Graph, LatticeBatch, graph
from torchext.io import (
    FormatError,
    TransitionModel,
    read_alignments,
    read_graph,
    read_graphs,
    read_lattices,
    read_transition_model,
    write_alignments,
    write_lattices,
    write_matrices,
)
from torchext.io._topology import misfit

DEMO = Path(torchext.__file__).parent / "demo/corpus"
# Phone 1 is a silence that can skip and step back.
TOPOLOGY = """<Topology> <TopologyEntry> <ForPhones> 2 3 4 </ForPhones>
<State> 0 <PdfClass> 0 <Transition> 0 0.9 <Transition> 1 0.1 </State>
<State> 1 <PdfClass> 1 <Transition> 1 0.3 <Transition> 2 0.7 </State>
<State> 2 </State> </TopologyEntry> <TopologyEntry> <ForPhones> 1 </ForPhones>
<State> 0 <PdfClass> 0 <Transition> 0 0.5 <Transition> 1 0.4 <Transition> 2 0.1 </State>
<State> 1 <PdfClass> 1 <Transition> 1 0.2 <Transition> 2 0.8 </State>
<State> 2 <PdfClass> 2 <Transition> 1 0.15 <Transition> 2 0.6 <Transition> 3 0.25 </State>
<State> 3 </State> </TopologyEntry> </Topology>"""
LEXICON = "0 1 2 1\n1 0 3 0\n0 2 4 2\n2 0 2 0\n0 0 1 0 0.5\n0\n"
LOOPS = b"0 1 2 0\n1 1 1 0\n1\n"


def small_model(**options):
    return read_transition_model(io.BytesIO(files.model(**options)))


@pytest.fixture
def kaldi(peer, tmp_path, monkeypatch):
    """Runs a program in a folder that has a monophone model, its tree, a lexicon and a transcript."""

    def run(line):
        name, *arguments = line.split()
        return subprocess.run([peer(name), *arguments], capture_output=True, check=True).stdout

    monkeypatch.chdir(tmp_path)
    for name, text in {"topo": TOPOLOGY, "L.txt": LEXICON, "text": "u 1 2 2 1\n"}.items():
        Path(name).write_text(text)
    run("gmm-init-mono topo 2 mdl tree")
    run("fstcompile L.txt L.unsorted")
    run("fstarcsort --sort_type=olabel L.unsorted L.fst")
    return run


@pytest.mark.parametrize("text", [False, True])
def test_attributes(text):
    model = small_model(text=text)
    assert model.self_loops.tolist() == [False, True, False, False, True, True, False]
    assert model.log_probs[1:].tolist() == pytest.approx([-0.693] * 6)


@pytest.mark.parametrize(
    ("ids", "step"),
    [
        ([1, 1, 2, 4, 3, 5, 6, 2], None),
        ([2, 1, 1, 3, 4, 6, 5, 2, 2], None),
        ([5, 6, 4], None),
        ([], None),
        ([3, 2], "2 cannot follow 3"),
        ([2, 6], "6 cannot follow 2"),
        ([1, 4], "4 cannot follow 1"),
        ([3, 3], "3 cannot follow 3"),
        ([4, 3, 5, 6, 5], "cannot follow"),
        ([2, 7], "no transition-id 7"),
    ],
)
def test_misfit(ids, step):
    model, count = small_model(), len(ids)
    pdfs = [label - 1 for label in ids]
    items = [Alignment(ids), torchext.Lattice.from_paths([pdfs])]
    items.append(torchext.Lattice.from_edges(range(count), range(1, count + 1), [[pdf] for pdf in pdfs]))
    items.append(Graph.from_arcs(range(count, 0, -1), range(count - 1, -1, -1), pdfs, final={0: 0.0}))
    for item in items:
        found = misfit(model, item)
        assert found is None if step is None else step in found


def test_another_models_files_are_refused(data):
    other = read_transition_model(data / "an4/final.mdl")
    for read, name in ((read_lattices, "dev/lat.1.gz"), (read_alignments, "dev/ali.1.gz")):
        own = read_transition_model(DEMO / "final.mdl")
        for _, item in read(DEMO / name):
            assert misfit(own, item) is None and "cannot follow" in misfit(other, item)
        assert all(misfit(other, item) is None for _, item in read(data / "an4" / name))
        with pytest.raises(FormatError, match="do not follow the model's topology"):
            next(read(DEMO / name, other))
        # A model without a topology checks only the range.
        assert next(read(DEMO / name, TransitionModel(other.pdfs[1:], other.phones[1:])))
    assert misfit(other, read_graph(data / "graphs/HCLG.fst")) is None


@pytest.mark.parametrize("name", ["den.fst", "normalization.fst", "wsj_den.fst.gz", "wsj_num.fst.gz"])
def test_labels_that_are_pdfs_plus_one_are_refused(data, name):
    for model in ("graphs/den.mdl", "an4/final.mdl"):
        with pytest.raises(FormatError, match=r"pdf \+ 1 .* without a model"):
            read_graph(data / "graphs" / name, data / model)


def test_alignments_of_pdfs_are_refused():
    write_alignments(pdfs := io.BytesIO(), read_alignments(DEMO / "dev/ali.1.gz", DEMO / "final.mdl"))
    shifted = {key: item.pdfs + 1 for key, item in read_alignments(io.BytesIO(pdfs.getvalue()))}
    write_alignments(written := io.BytesIO(), shifted)
    with pytest.raises(FormatError, match="or pdfs, which are read without a model"):
        next(read_alignments(io.BytesIO(written.getvalue()), DEMO / "final.mdl"))


@pytest.mark.parametrize("reorder", ["true", "false"])
@pytest.mark.parametrize("scales", [None, (1.0, 1.0), (0.5, 2.0), (0.0, 0.0)], ids=str)
def test_training_graphs_align_as_in_kaldi(kaldi, reorder, scales):
    kaldi(f"compile-train-graphs --reorder={reorder} tree mdl L.fst ark:text ark:graphs")
    model, scores = read_transition_model("mdl"), torch.randn(60, 9, generator=torch.manual_seed(0)) / 2
    write_matrices("scores", {"u": scores})
    flags = "--transition-scale={} --self-loop-scale={}".format(*(scales or (1.0, 0.1)))
    flags += " --acoustic-scale=1 --beam=999"
    kaldi(f"align-compiled-mapped {flags} mdl ark:graphs ark:scores ark:ali ark,t:sum")
    options = dict(zip(("transition_scale", "self_loop_scale"), scales or (), strict=False))
    [(_, item)], [(_, wanted)] = read_graphs("graphs", model, **options), read_alignments("ali", model)
    best = graph.best_path(scores[None], item, torch.tensor([60]))
    assert best.pdfs[0].tolist() == wanted.pdfs.tolist()
    assert best.score.item() == pytest.approx(float(Path("sum").read_text().split()[1]), abs=1e-3)
    assert (
        misfit(model, next(read_graphs("graphs"))[1])
        is misfit(model, next(read_alignments("ali"))[1])
        is None
    )


def test_graphs_that_have_their_probabilities_keep_them(kaldi):
    kaldi(
        "compile-train-graphs --transition-scale=1 --self-loop-scale=0.1 tree mdl L.fst ark:text ark:graphs"
    )
    [(_, plain)], [(_, mapped)] = read_graphs("graphs"), read_graphs("graphs", "mdl")
    assert torch.equal(plain.scores, mapped.scores)
    with pytest.raises(ValueError, match="self_loop_scale: expected a finite number"):
        read_graphs("graphs", "mdl", self_loop_scale=-1)


@pytest.mark.parametrize("options", ["ark", "ark,t"])
def test_kaldi_reads_our_alignments(kaldi, options):
    items = {"a": [2, 1, 1, 0], "empty": [], "long": list(range(3000))}
    write_alignments(f"{options},scp:ali,list", items)
    expected = files.archive({key: files.alignment(ids) for key, ids in items.items()})
    assert kaldi("copy-int-vector ark:ali ark:-") == kaldi("copy-int-vector scp:list ark:-") == expected


@pytest.mark.parametrize("options", ["ark", "ark,t"])
def test_kaldi_reads_lattices_that_were_made_from_its_graph(kaldi, options, device):
    kaldi("compile-train-graphs tree mdl L.fst ark:text ark:graphs")
    [(_, item)] = read_graphs("graphs", "mdl")
    scores, lengths = torch.randn(2, 30, 9, generator=torch.manual_seed(0)), torch.tensor([30, 24])
    made = graph.make_lattices(scores.to(device), item.to(device), lengths.to(device), beam=4.0)
    with pytest.raises(ValueError, match=r"'a' was made from a Kaldi graph.*model="):
        write_lattices("lat", zip("ab", made, strict=True))
    with pytest.raises(ValueError, match="'a' does not belong to this model"):
        write_lattices("lat", zip("ab", made, strict=True), DEMO / "final.mdl")
    write_lattices(f"{options}:lat", zip("ab", made, strict=True), "mdl")

    kaldi("lattice-best-path ark:lat ark:words ark:ali")
    best, model = graph.best_path(scores, item, lengths), read_transition_model("mdl")
    found = dict(read_alignments(io.BytesIO(kaldi("ali-to-pdf mdl ark:ali ark:-"))))
    assert [found[key].pdfs.tolist() for key in "ab"] == [best.pdfs[0].tolist(), best.pdfs[1, :24].tolist()]
    assert [words.pdfs.tolist() for _, words in read_alignments("words")] == [[1, 2, 2, 1]] * 2
    for _, phones in read_alignments(io.BytesIO(kaldi("ali-to-phones mdl ark:ali ark:-"))):
        assert [phone for phone in phones.pdfs.tolist() if phone != 1] == [2, 3, 4, 2, 4, 2, 2, 3]
    assert [misfit(model, lattice) for _, lattice in read_lattices("lat")] == [None, None]


@pytest.mark.parametrize("with_model", [False, True])
def test_a_batchs_lattices_are_written_as_they_were_read(with_model):
    model = read_transition_model(DEMO / "final.mdl")
    items = dict(list(read_lattices(DEMO / "dev/lat.1.gz", model if with_model else None))[:5])
    write_lattices(direct := io.BytesIO(), items)
    for given in (None, model):
        batch = LatticeBatch.from_lattices(items.values())
        write_lattices(batched := io.BytesIO(), zip(items, batch, strict=True), given)
        assert batched.getvalue() == direct.getvalue()


def test_lattices_without_transition_ids_take_no_model():
    with pytest.raises(ValueError, match="'u' has no transition-ids"):
        write_lattices(io.BytesIO(), {"u": torchext.Lattice.from_paths([[0, 2]])}, small_model())


def test_pickles():
    model, stored = small_model(), io.BytesIO()
    torch.save(model, stored)
    stored.seek(0)
    for copy in (torch.load(stored, weights_only=True), pickle.loads(pickle.dumps(model))):
        assert torch.equal(copy.log_probs, model.log_probs) and torch.equal(copy.self_loops, model.self_loops)
        assert "cannot follow" in misfit(copy, Alignment([3, 2]))
        assert read_graph(io.BytesIO(LOOPS), copy).scores.tolist() == pytest.approx([-0.0693] * 2, abs=1e-3)


def test_version_1_pickles():
    stored = torch.load(Path(__file__).with_name("version-1.pt"), weights_only=True)
    assert htk_files.hmm_content(stored["hmms"]) == htk_files.hmm_content(htk_files.hmms())
    for model in (stored["model"], pickle.loads(pickle.dumps(stored["model"]))):
        assert model.pdfs[1:].tolist() == files.MODEL_PDFS[True]
        assert model.phones[1:].tolist() == files.MODEL_PHONES
        [(_, item)] = read_alignments(io.BytesIO(b"u 2 1 6\n"), model)
        assert (item.pdfs.tolist(), item.phones.tolist()) == ([0, 1, 4], [1, 1, 3])
        old, new = (
            test_graphs.read(test_graphs.text(), given) for given in (model, small_model(two_pdfs=True))
        )
        assert test_graphs.content(old) == test_graphs.content(new)
        assert read_graph(io.BytesIO(LOOPS), model, transition_scale=0, self_loop_scale=0).num_arcs == 2
        with pytest.raises(ValueError, match=r"read the model from its \.mdl file"):
            read_graph(io.BytesIO(LOOPS), model)
        with pytest.raises(ValueError, match=r"read the model from its \.mdl file"):
            np.asarray(model.log_probs)


def test_another_default_device():
    def work():
        model = pickle.loads(pickle.dumps(small_model()))
        items = dict(read_lattices(io.BytesIO(b"u " + files.chain([2, 1, 1]).binary()), model))
        write_lattices(written := io.BytesIO(), items, model)
        write_alignments(written, read_alignments(io.BytesIO(b"u 2 1 1\n"), model))
        loops = read_graph(io.BytesIO(LOOPS), model).scores.tolist()
        return written.getvalue(), loops, misfit(model, read_graph(io.BytesIO(b"0 1 3 0\n1 2 2 0\n2\n")))

    expected = work()
    with torch.device("meta"):
        assert work() == expected
