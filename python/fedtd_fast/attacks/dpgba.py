"""DPGBA: Zhang, Lin, Dai and Wang, "Rethinking Graph Backdoor Attacks: A Distribution-Preserving Perspective", 2024."""

from dataclasses import dataclass

from torch import Tensor

from fedtd_fast.attacks.generators.in_distribution import train_in_distribution
from fedtd_fast.attacks.subgraphs.attack import TriggerNodes
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup
from fedtd_fast.attacks.subgraphs.learned import GeneratorAttack, Steps
from fedtd_fast.settings import Count, NonNegative


@dataclass
class Dpgba(GeneratorAttack):
    """Learns triggers that a discriminator cannot tell from typical real rows."""

    trigger_size: TriggerNodes = 3
    generator_steps: Steps = 150
    typical_weight: NonNegative = 1.0
    """The paper's α: the weight of passing for a typical row."""
    embedding_weight: NonNegative = 3.0
    """The paper's β: the weight of drawing victims' hidden units towards the target class and each other."""
    deviations: NonNegative = 1.0
    """The paper's r: a row is typical if its error under an autoencoder is within so many deviations of the mean."""
    discriminator_steps: Count = 3
    """The paper's k: the discriminator's steps before each of the generator's."""

    def train(self, group: AttackerGroup) -> dict[str, Tensor]:
        names = ("typical_weight", "embedding_weight", "deviations", "discriminator_steps")
        return self.trained(group, train_in_distribution, **{name: getattr(self, name) for name in names})
