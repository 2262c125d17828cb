"""FedProx (Li et al., MLSys 2020): each client is drawn towards the model that it received.

fedtd run --defense examples/fedprox.py:FedProx --set defense.mu=0.1
"""

from dataclasses import dataclass

from fedtd_fast.defenses.base import Defense


@dataclass
class FedProx(Defense):
    mu: float = 0.01

    def local_loss(self, step):
        return self.mu / 2 * step.squared_distance
