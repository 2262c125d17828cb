"""DPGBA: Zhang, Lin, Dai and Wang, "Rethinking Graph Backdoor Attacks: A Distribution-Preserving Perspective", 2024."""

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

from fedtd_fast.attacks.generators.bounds import Bounds
from fedtd_fast.attacks.generators.in_distribution import train_in_distribution
from fedtd_fast.attacks.subgraphs.attack import TriggerNodes
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup
from fedtd_fast.attacks.subgraphs.learned import GeneratorAttack, Steps
from fedtd_fast.settings import Count, NonNegative


@dataclass
class Dpgba(GeneratorAttack):
    """Learns triggers against a discriminator of typical real rows. All attackers share one generator."""

    most_groups = 1

    trigger_size: TriggerNodes = 3
    features: Literal["learned", "bounded"] = "bounded"
    """`bounded` keeps each feature within its range in the attackers' data, and each row no longer than the longest
    typical one. `learned` has no limit, as published, and may give rows that are far from typical."""
    generator_steps: Steps = 100
    typical_weight: NonNegative = 1.0
    """The paper's α: the weight of passing for a typical row."""
    embedding_weight: NonNegative = 3.0
    """The paper's β: the weight of drawing victims' hidden units towards the target class and each other."""
    deviations: NonNegative = 1.0
    """The paper's r: a row is typical if its error under an autoencoder is within so many deviations of the mean."""
    discriminator_steps: Count = 1
    """The paper's k: the discriminator's steps before each of the generator's."""

    def fit(self) -> None:
        super().fit()
        self.limits = [
            replace(limit, radius=weights["radius"]) if isinstance(limit, Bounds) and "radius" in weights else limit
            for limit, weights in zip(self.limits, self.generators, strict=True)
        ]

    def train(self, group: AttackerGroup) -> dict[str, Tensor]:
        names = ("typical_weight", "embedding_weight", "deviations", "discriminator_steps")
        return self.trained(group, train_in_distribution, **{name: getattr(self, name) for name in names})
