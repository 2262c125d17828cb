"""Which defenses can be deployed, and what their reports look like."""

import copy
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from fedtd_fast import memory, seeds, settings
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.defenses.base import Defense, Needs, Reports
from fedtd_fast.errors import InputError
from fedtd_fast.flower import graphs
from fedtd_fast.flower.arrays import Expected
from fedtd_fast.flower.graph_model import GraphModel

UNAVAILABLE = {
    Needs.ROOT_DATA: "root data on the server",
    Needs.VALIDATORS: "validators that run other clients' models",
    Needs.NOISE_INPUTS: "random inputs to run clients' models on",
    Needs.HIDDEN_UNITS: "its clients' hidden units",
    Needs.TRUE_ATTACKERS: "to know who attacks",
}
# A defense may hold several float64 copies of the reports, padded to the longest.
BYTES_PER_REPORTED_VALUE = 32
# Two sizes, to tell the axes of a report that grow with the graph.
PROBE_NODES = (23, 37)

Forms = dict[str, tuple[torch.dtype, tuple[int | None, ...]]]


def choose_defense(choice: str | type[Defense], values: Mapping[str, Any]) -> tuple[Defense, str]:
    """The defense, and the name that clients know it by."""
    if isinstance(choice, str) and ":" not in choice:
        choice = choice.strip().lower()
    cls = DEFENSES.load(choice) if isinstance(choice, str) else choice
    if not (isinstance(cls, type) and issubclass(cls, Defense)):
        raise InputError(f"defense must be a name or a subclass of Defense, but got {choice!r}.")
    defense = settings.build(cls, values, "defense")
    name = choice if isinstance(choice, str) and choice in DEFENSES else cls.__name__
    if lacking := [what for need, what in UNAVAILABLE.items() if need in defense.needs]:
        raise InputError(f"{name} needs {' and '.join(lacking)}, but a Flower strategy has only updates and reports.")
    return defense, name


def expected_report(defense: Defense, model: GraphModel, features: int, max_nodes: int) -> dict[str, Expected]:
    """From the defense alone, so that no client has a say in what counts as well formed."""
    longest = min(max_nodes, memory.budget() // (BYTES_PER_REPORTED_VALUE * defense.setup.participants))
    expected = {}
    for name, (dtype, shape) in (_declared(defense) or _learnt(defense, model, features)).items():
        ragged = tuple(axis for axis, size in enumerate(shape) if size is None)
        sizes = tuple(longest if size is None else size for size in shape)
        expected[name] = Expected(torch.empty(0, dtype=dtype).numpy().dtype, sizes, ragged)
    return expected


def _declared(defense: Defense) -> Forms:
    """A parent's shapes say nothing about a report that a subclass has rewritten."""
    latest = next(cls for cls in type(defense).__mro__ if vars(cls).keys() & {"report", "report_shapes"})
    shapes = defense.report_shapes() if "report_shapes" in vars(latest) else None
    return {name: (torch.float32, shape) for name, shape in (shapes or {}).items()}


def _learnt(defense: Defense, model: GraphModel, features: int) -> Forms:
    small, large = (_probe(copy.deepcopy(defense), model, features, nodes) for nodes in PROBE_NODES)
    return {
        name: (values.dtype, tuple(a if a == b else None for a, b in zip(values.shape, small[name].shape, strict=True)))
        for name, values in large.items()
    }


def _probe(defense: Defense, model: GraphModel, features: int, nodes: int) -> Reports:
    rng, classes = seeds.torch_rng(0, "probe", nodes), defense.setup.layout.classes
    graph = SimpleNamespace(
        x=torch.rand(nodes, features, generator=rng),
        edge_index=torch.randint(nodes, (2, 2 * nodes), generator=rng),
        y=torch.arange(nodes) % classes,
    )
    client = graphs.for_training(graphs.unlabelled(graph), graph, classes)
    return model.report(defense, client, 1)
