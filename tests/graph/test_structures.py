"""Building graphs, storing them, and holding them in modules."""

import copy
import io
import math
import pickle
from pathlib import Path

import pytest
import torch

import torchext
from tests.checks import assert_same_bits
from tests.graph.samples import PDFS, build, random_spec
from torchext import Graph, GraphBatch, HmmSet, graph
from torchext.graph import Lexicon
from torchext.nn import GraphBuffer, LatticeFreeMMILoss

LEXICON = {"ONE": [["W", "AH", "N"]], "TWO": [["T", "UW"]]}


def loop(scores=None, final=0.0, initial=0.0):
    return Graph.from_arcs([0, 0], [0, 0], [0, 1], scores, final={0: final}, initial={0: initial})


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_score_that_is_no_log_probability_is_refused(value):
    for name, given in (("scores", [0.0, value]), ("final", value), ("initial", value)):
        with pytest.raises(ValueError, match=f"{name}: expected finite scores or -inf, got {value}"):
            loop(**{name: given})


def test_a_parameter_is_not_detached_silently():
    learned = torch.nn.Parameter(torch.zeros(2))
    for call in (
        lambda: loop(learned),
        lambda: loop(list(learned)),
        lambda: loop(final=learned[0]),
        lambda: loop(initial=learned[0]),
        lambda: LatticeFreeMMILoss(log_prior=learned),
    ):
        with pytest.raises(ValueError, match="gradient"):
            call()
    for function in (graph.log_partition, graph.posteriors, lambda *a, **k: graph.best_path(*a, **k).score):
        result = function(torch.zeros(1, 3, 2), loop(), torch.tensor([3]), log_prior=learned)
        with pytest.raises(RuntimeError, match="the gradient of log_prior is not supported"):
            result.sum().backward()


def test_a_transcript_splits_at_ascii_white_space_only():
    spaced = ["NEW\u00a0YORK", "A\u3000B", "C\x1cD", "E\x85F"]
    lexicon = graph.Lexicon({word: [["N"]] for word in spaced})
    listed = graph.numerator_graph(lexicon, spaced)
    assert_same_bits(graph.numerator_graph(lexicon, " \t".join(spaced) + "\r\n").tensors(), listed.tensors())


def test_graphs_are_built_on_the_cpu_under_another_default_device():
    def built():
        lexicon = graph.Lexicon(LEXICON)
        denominator = graph.denominator_graph(lexicon, ["ONE TWO", "TWO TWO ONE"])
        items = [
            loop(),
            build(random_spec(0)),
            pickle.loads(pickle.dumps(denominator.for_chunks())),
            graph.numerator_graph(lexicon, "ONE TWO", denominator),
            graph.decoding_graph(lexicon, ["ONE TWO"]),
        ]
        return [item.tensors() for item in (*items, GraphBatch.from_graphs(items))]

    expected = built()
    with torch.device("meta"):
        actual = built()
    assert_same_bits(actual, expected)


def test_version_1_opens_whole():
    stored = torch.load(Path(__file__).with_name("version-1.pt"), weights_only=True)
    text = b"0 1 1 5\n1 2 0 6\n2 3 0 7\n3 4 0 8 1\n1 4 0 9 2\n1 1 2 0 0.5\n4\n"
    built = Graph.from_arcs(
        *([0, 0, 1], [0, 1, 1], [2, 0, 1], [-1.0, -2.0, -0.5]),
        final={1: -0.25},
        initial={0: 0.0, 1: -3.0},
        words=[[], [4, 5], [6]],
        phones=[1, 2, 3],
    )
    assert_same_bits(stored["built"].tensors(), built.tensors())
    assert_same_bits(stored["read"].tensors(), torchext.io.read_graph(io.BytesIO(text)).tensors())
    lexicons = stored["lexicon"], graph.Lexicon(LEXICON, silence_probability=0.25)
    assert_same_bits(*(graph.numerator_graph(lexicon, "TWO ONE").tensors() for lexicon in lexicons))
    with pytest.raises(ValueError, match="version 99"):
        built.__setstate__(built.__getstate__() | {"version": 99})


class Model(torch.nn.Module):
    def __init__(self, item):
        super().__init__()
        self.output = torch.nn.Linear(3, PDFS)
        self.denominator = GraphBuffer(item)

    def forward(self, features, lengths):
        return graph.log_partition(self.output(features), self.denominator.graph, lengths)


def test_a_buffer_follows_its_module_and_keeps_its_precision(device):
    item = build(random_spec(0))
    model = Model(item).to(device, torch.bfloat16).type(torch.float16)
    assert list(model.state_dict()) == ["output.weight", "output.bias"]
    for moved in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits(moved.denominator.graph.tensors(), item.to(device).tensors())
    assert model.to("meta").denominator.graph.device.type == "meta"
    assert_same_bits(model.to_empty(device=device).denominator.graph.tensors(), item.to(device).tensors())
    with pytest.raises(TypeError, match="graph: expected a Graph, got Tensor"):
        GraphBuffer(torch.zeros(1))


def test_a_module_with_a_buffer_compiles_whole(device):
    model = Model(build(random_spec(0))).to(device)
    inputs = torch.randn(2, 5, 3, device=device), torch.tensor([5, 2], device=device)
    torch.compiler.reset()
    assert_same_bits(torch.compile(model, fullgraph=True, backend="eager")(*inputs), model(*inputs))


def test_learned_probabilities_are_not_detached_silently():
    with pytest.raises(TypeError, match=r"silence_probability: .* gradient is not supported"):
        Lexicon({"a": [["a"]]}, silence_probability=torch.nn.Parameter(torch.tensor(0.5)))
    matrix = torch.nn.Parameter(torch.tensor([[0, 1, 0], [0, 0.5, 0.5], [0, 0, 0]]))
    with pytest.raises(ValueError, match="requires no gradient"):
        HmmSet.from_models({"a": ([0], matrix)})
