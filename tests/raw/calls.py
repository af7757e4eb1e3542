"""Valid calls of every registered operator, recorded while the families' cases run."""

import collections
import dataclasses
import functools
import math
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.graph import samples as graphs
from tests.lattice import samples as lattices
from tests.lattice.cases import take_apart
from tests.lm.samples import TINY, read
from tests.raw.memory import Held
from tests.test_promises import CASES, flatten, inputs_of, operator_of, with_leaves
from torchext import align, lattice
from torchext.decode._ctc_graph import FreeWord, Word, build_graph
from torchext.structures._graph_tables import LEAST_ARCS

#: By the name in torch.ops.torchext, with the overload if that is not the default. Private operators that are
#: written in Python touch no memory themselves, and are left out.
SCHEMAS = {
    f"{schema.name.removeprefix('torchext::')}.{schema.overload_name}".rstrip("."): schema
    for schema in sorted(
        torch._C._jit_get_all_schemas(), key=lambda schema: (schema.name, schema.overload_name)
    )
    if schema.name.startswith("torchext::")
    and schema.overload_name != "plain"  # the same kernel
    and not (
        schema.name.startswith("torchext::_")
        and torch._C._dispatch_has_kernel_for_dispatch_key(schema.name, "CompositeExplicitAutograd")
    )
}
BATCHES = [
    (torch.float32, [3, 0, 5]),
    (torch.float64, [1, 2]),
    (torch.bfloat16, [4]),
    (torch.float32, []),
]


def case_of(operator):
    return next(case for case in CASES if case.operator == operator)


def changed(operator, change, **fields):
    case = case_of(operator)
    return dataclasses.replace(case, make=lambda ids: change(case.make(ids)), **fields)


@functools.cache
def wide_lattices():
    """Its nodes have more arcs than a warp holds, and its tables fill several blocks."""
    return lattices.sample_of(
        [lattices.random_edges(0, 6, states=6, extra=600), lattices.random_edges(1, 40)]
    )


def with_wide_lattices(inputs):
    sample = wide_lattices()
    return {"scores": sample.scores, "lattices": sample.lattices, "targets": sample.targets, "boost": 0.1}


@functools.cache
def large_graph(arcs=LEAST_ARCS):
    return graphs.build(graphs.random_spec(0, states=300, extra=arcs))


@functools.cache
def graph_without_a_schedule():
    with mock.patch("torchext.structures._graph_tables.MOST_SCHEDULED_ARCS", 0):
        return graphs.build(graphs.random_spec(0, states=300, extra=4200))


def on_word_lattices(operator):
    """Aligned ones have transition scores, pieces without frames and impossible edges."""

    def make(ids):
        inputs = case_of("lattice_align_edges").make(ids)
        return {"scores": inputs["scores"], "lattices": lattice.align_edges(**inputs)}

    return dataclasses.replace(case_of(operator), make=make, differentiable=("scores",))


def tracing(operator, mode):
    def function(**inputs):
        align.traceback(**inputs, mode=mode)
        return []

    return changed(operator, dict, function=function)


def building_a_ctc_graph(**inputs):
    words = [
        Word("the", [[2, 3, 1]]),
        Word("cat", [[3, 2, 1], [3, 1]], bonus=1.0),
        Word("hat", [[2, 1]], -5.0),
    ]
    letters = [-math.inf, -math.inf, -1.0, -1.0]
    build_graph(read(TINY), words, 0, 1, FreeWord(letters, letters, np.ones((2, 4), np.int32), [False, True]))
    return []


#: Operators and paths that the promises' small cases do not reach.
MORE_CASES = [
    changed("decode_best_path", dict, function=building_a_ctc_graph),
    changed("lattice_smbr_loss", with_wide_lattices, differentiable=("scores",)),
    changed("lattice_best_path", lambda x: x | {"scores": None, "log_prior": None}, differentiable=()),
    changed("lattice_log_partition", dict, differentiable=("log_prior",)),  # which is not supported
    changed("lattice_align_edges", dict, function=take_apart),
    changed("lattice_n_best", lambda x: x | {"sum_paths": False, "n": 200}),
    on_word_lattices("lattice_best_path"),
    on_word_lattices("lattice_posteriors"),
    on_word_lattices("lattice_edge_acoustic_scores"),
    changed("graph_mmi_loss", lambda x: x | {"denominator": large_graph()}),
    changed("graph_best_path", lambda x: x | {"graphs": large_graph()}),
    # Above 4,096 arcs the search has a sweep of its own.
    changed("graph_best_path", lambda x: x | {"graphs": large_graph(4200)}),
    changed("graph_make_lattices", lambda x: x | {"graphs": large_graph(4200)}),
    changed("graph_best_path", lambda x: x | {"graphs": graph_without_a_schedule()}),
    changed("graph_mmi_loss", lambda x: x | {"denominator": graph_without_a_schedule()}),
    changed("graph_log_partition", lambda x: x | {"graphs": large_graph(), "leaky_hmm": 0.0}),
    changed("edit_distance", lambda x: x | {"all_pairs": True, "a": x["a"].byte(), "b": x["b"].byte()}),
    tracing("edit_distance", "edit"),
    tracing("local_score", "local"),
]


def mapped(function, kind, value):
    """Applies a function to an argument, or to the entries of a list, where they are of a kind."""
    if isinstance(value, list | tuple):
        return [mapped(function, kind, entry) for entry in value]
    return function(value) if isinstance(value, kind) else value


def name_of(operator):
    return operator.name().removeprefix("torchext::").removesuffix(".plain")


class Recorder(TorchDispatchMode):
    """Keeps each call as a dict with all the arguments of its schema."""

    def __init__(self):
        super().__init__()
        self.calls = collections.defaultdict(list)

    def note(self, operator, args, kwargs):
        name = name_of(operator)
        values = {argument.name: argument.default_value for argument in SCHEMAS[name].arguments}
        values |= dict(zip(values, args, strict=False)) | kwargs

        def hold(tensor):
            return Held(tensor.detach().to("cpu", copy=True), tensor.device)

        self.calls[name].append({key: mapped(hold, torch.Tensor, value) for key, value in values.items()})

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if name_of(operator) in SCHEMAS:
            self.note(operator, args, kwargs or {})
        return operator(*args, **kwargs or {})


def differentiate(result):
    tracked = [output for output in flatten([] if result is None else result) if output.requires_grad]
    torch.autograd.backward(tracked, [output.new_ones(()).expand_as(output) for output in tracked])


@functools.cache
def record(case, device):
    recorder = Recorder()
    for dtype, ids in BATCHES:
        with recorder:
            inputs = with_leaves(case, inputs_of(case, device, dtype, ids))
            # A mode sees a public operator's parts, and not the operator.
            recorder.note(operator_of(case), (), case.for_operator(inputs))
            if not case.capturable:  # its public operator has a private one that the function goes around
                operator_of(case)(**case.for_operator(inputs))
            result = case.function(**inputs)
            try:
                differentiate(result)
            except RuntimeError as error:
                if "is not supported" not in str(error):
                    raise
    return recorder.calls


def valid_calls(name, device):
    """Only the cases that reach the operator on the CPU are run on another device, unless none does."""
    cases = [*CASES, *MORE_CASES]
    reaching = [case for case in cases if name in record(case, torch.device("cpu"))]
    return [call for case in reaching or cases for call in record(case, device).get(name, [])]
