"""A Watts–Strogatz trigger, joined to each victim node or rewired into each victim graph."""

from dataclasses import dataclass

from fedtd_fast.attacks.rewiring.random_shape import RandomRewiring
from fedtd_fast.attacks.shapes import WattsStrogatzShape
from fedtd_fast.attacks.subgraphs.random_shape import RandomShapeAttack


@dataclass
class WattsStrogatz(RandomShapeAttack, WattsStrogatzShape):
    """A ring of trigger nodes, each of whose edges is moved with probability `rewiring`."""


@dataclass
class RewiredWattsStrogatz(RandomRewiring, WattsStrogatzShape):
    """The same shape, among a graph's own nodes."""
