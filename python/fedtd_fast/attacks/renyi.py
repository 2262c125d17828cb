"""An Erdős–Rényi trigger, joined to each victim node or rewired into each victim graph."""

from dataclasses import dataclass

from fedtd_fast.attacks.rewiring.random_shape import RandomRewiring
from fedtd_fast.attacks.shapes import ErdosRenyiShape
from fedtd_fast.attacks.subgraphs.random_shape import RandomShapeAttack


@dataclass
class Renyi(RandomShapeAttack, ErdosRenyiShape):
    """Joins each pair of trigger nodes with probability `density`."""


@dataclass
class RewiredRenyi(RandomRewiring, ErdosRenyiShape):
    """The same shape, among a graph's own nodes."""
