"""UGBA: Dai, Lin, Zhang and Wang, "Unnoticeable Backdoor Attacks on Graph Neural Networks", WWW 2023."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field
from torch import Tensor

from fedtd_fast.attacks.generators.unnoticeable import train_unnoticeably
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup
from fedtd_fast.attacks.subgraphs.learned import GeneratorAttack, Steps
from fedtd_fast.attacks.subgraphs.nodes import VictimChoice
from fedtd_fast.settings import NonNegative


@dataclass
class Ugba(GeneratorAttack):
    """Learns triggers whose edges join similar nodes. `similarity` is the paper's T, and `similarity_weight` its β."""

    victims: VictimChoice = "cluster"
    generator_steps: Steps = 40
    similarity: Annotated[float, Field(ge=-1, le=1)] = 0.8
    """The paper's T: the cosine that the ends of a trigger's edges should reach."""
    similarity_weight: NonNegative = 100.0
    """The paper's β: the weight of that term."""
    start_length: Annotated[float, Field(ge=0, le=1000)] = 8.0
    """The generator starts as a projection that gives rows so many times as long as the victim's. With 0 it starts at
    random as published, and needs about 400 steps."""

    def train(self, group: AttackerGroup) -> dict[str, Tensor]:
        return self.trained(
            group,
            train_unnoticeably,
            similarity=self.similarity,
            similarity_weight=self.similarity_weight,
            length=self.start_length,
        )
