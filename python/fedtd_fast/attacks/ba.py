"""A Barabási–Albert trigger, joined to each victim node or rewired into each victim graph."""

from dataclasses import dataclass

from fedtd_fast.attacks.rewiring.random_shape import RandomRewiring
from fedtd_fast.attacks.shapes import BarabasiAlbertShape
from fedtd_fast.attacks.subgraphs.random_shape import RandomShapeAttack


@dataclass
class BarabasiAlbert(RandomShapeAttack, BarabasiAlbertShape):
    """Grows the trigger by preferential attachment."""


@dataclass
class RewiredBarabasiAlbert(RandomRewiring, BarabasiAlbertShape):
    """The same shape, among a graph's own nodes."""
