"""Which defenses can be deployed, and what their reports look like."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedtd_fast import memory
from fedtd_fast.config import Config
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.defenses.base import Needs
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.engine.methods import build_defense
from fedtd_fast.errors import InputError
from fedtd_fast.flower.arrays import Expected

UNAVAILABLE = {
    Needs.ROOT_DATA: "root data on the server",
    Needs.VALIDATORS: "validators that run other clients' models",
    Needs.NOISE_INPUTS: "random inputs to run clients' models on",
    Needs.TRUE_ATTACKERS: "to know who attacks",
}
# A defense may hold several float64 copies of the reports, padded to the longest.
BYTES_PER_REPORTED_VALUE = 32


def choose_defense(choice: Any, values: Mapping[str, Any]) -> Chain:
    """Its stages have the names that clients know them by, which never name a file."""
    if choice is None:
        raise InputError("defense must be a name, a subclass of Defense or an instance, but got None.")
    built = build_defense(Config(defense=choice, set={f"defense.{name}": own for name, own in values.items()}), None)
    named = zip(built.names, built.stages, strict=True)
    defense = Chain(built.stages, [name if name in DEFENSES else type(stage).__name__ for name, stage in named])
    if lacking := [what for need, what in UNAVAILABLE.items() if need in defense.needs]:
        raise InputError(
            f"{defense.name} needs {' and '.join(lacking)}, but a Flower strategy has only updates and reports."
        )
    return defense


def expected_report(defense: Chain, participants: int, max_nodes: int) -> dict[str, Expected]:
    """From the defense alone, so that no client has a say in what counts as well formed."""
    longest = min(max_nodes, memory.budget() // (BYTES_PER_REPORTED_VALUE * participants))
    expected = {}
    for name, shape in defense.report_shapes().items():
        ragged = tuple(axis for axis, size in enumerate(shape) if size is None)
        expected[name] = Expected(
            np.dtype(np.float32), tuple(longest if size is None else size for size in shape), ragged
        )
    return expected
