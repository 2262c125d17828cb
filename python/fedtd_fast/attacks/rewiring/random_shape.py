"""Triggers with random wiring on whole graphs. They change edges and leave the features."""

from dataclasses import dataclass

from torch import Tensor

from fedtd_fast.attacks.relabelling import remembered
from fedtd_fast.attacks.rewiring.attack import Rewiring, RewiringAttack
from fedtd_fast.attacks.shapes import RandomShape
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.data.whole_graphs import WholeGraphs


@dataclass
class RandomRewiring(RewiringAttack, RandomShape):
    def fit(self) -> None:
        self._shapes = self.shapes(self.size)

    @remembered
    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        return super().trigger(clients, victims, model)

    def rewire(self, clients: WholeGraphs, victims: Tensor, nodes: Tensor) -> Rewiring:
        return Rewiring(nodes, self._shapes[clients.owners()[victims]])
