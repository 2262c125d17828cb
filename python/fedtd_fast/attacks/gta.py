"""GTA: Xi, Pang, Ji and Wang, "Graph Backdoor", USENIX Security 2021, in Bkd-FedGNN's version for nodes."""

from dataclasses import dataclass

from torch import Tensor

from fedtd_fast.attacks.generators.training import train_jointly
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup
from fedtd_fast.attacks.subgraphs.learned import GeneratorAttack


@dataclass
class Gta(GeneratorAttack):
    """Learns both the features and the inner edges of each victim's trigger."""

    def train(self, group: AttackerGroup) -> dict[str, Tensor]:
        return self.trained(group, train_jointly, links=None)
