"""Nothing in tests/interface.txt has been broken. `python -m scripts.interface` records additions."""

from scripts import interface


def test_the_recorded_interface_holds():
    recorded = interface.recorded()
    assert {"torchext.lattice.smbr_loss", "torch.ops.torchext.splice", "$ torchext demo --data"} <= set(
        recorded
    )
    assert interface.breaks(recorded, interface.current()) == []


def test_a_break_is_seen():
    recorded = interface.recorded() | {"torchext.gone": "", "torchext.lattice.best_path": "(other, /, name)"}
    broken = {line.partition(": ")[0] for line in interface.breaks(recorded, interface.current())}
    assert broken == {"torchext.gone", "torchext.lattice.best_path"}
