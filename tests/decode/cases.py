"""The beam search's operators, for test_promises.py."""

from tests.decode.samples import build, random_graph
from tests.graph.cases import frames, padding, path_of, spoil
from tests.promises import Case
from torchext import decode, lattice

ARCS, FINAL = random_graph(2, 25)


def searching(ids):
    shared = build(ARCS, FINAL, phones=[1 + arc[2] % 3 for arc in ARCS])
    return frames(ids) | {
        "graph": shared,
        "beam": 4.0,
        "max_active": 12,
        "min_active": 3,
        "word_penalty": 0.5,
    }


CASES = [
    Case(
        "decode_best_path",
        decode.best_path,
        searching,
        item_of=lambda outputs, inputs, item: [*path_of(outputs[:5], inputs, item), outputs[5][item]],
        padding=padding,
        spoil=spoil,
        capturable=False,
    ),
    Case(
        "decode_make_lattices",
        decode.make_lattices,
        lambda ids: searching(ids) | {"lattice_beam": 2.0},
        item_of=lambda outputs, inputs, item: [lattice.log_partition(None, outputs)[item]],
        padding=padding,
        capturable=False,
    ),
]
