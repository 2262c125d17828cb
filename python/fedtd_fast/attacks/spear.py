"""SPEAR: Ding et al., WWW 2025. Its trigger overwrites a few of the victim's own features, and changes no edge."""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast import cache, threads
from fedtd_fast.attacks.generators.overwriting import feature_importance, train_overwriting
from fedtd_fast.attacks.generators.perceptron import perceptron
from fedtd_fast.attacks.generators.surrogate import surrogate_for
from fedtd_fast.attacks.generators.training import GeneratorSpec, Weights
from fedtd_fast.attacks.own_features import rewritten
from fedtd_fast.attacks.relabelling import remembered
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup
from fedtd_fast.attacks.subgraphs.learned import Steps
from fedtd_fast.attacks.subgraphs.nodes import NodeAttack, VictimChoice
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Count, NonNegative

# The paper alters 30 of Cora's 1,433 features and 10 of PubMed's 500.
USUAL_SHARE, FEWEST_FEATURES = 0.02, 5


@dataclass
class Spear(NodeAttack):
    """All attackers alter the same features and share one generator, since separate ones undo each other's work."""

    most_groups = 1

    victims: VictimChoice = "entropy"
    altered_features: Count | None = None
    """The paper's d: how many features are overwritten. Unset, 2% of them, and at least 5."""
    similarity_weight: NonNegative = 0.1
    """The paper's β: the weight of keeping a row's direction."""
    generator_width: Count = 64
    """The generator's hidden units."""
    generator_steps: Steps = 200
    """The generator's training steps."""

    def fit(self) -> None:
        width, classes = self.own.features.width, self.setup.classes
        count = self.altered_features or min(width, max(FEWEST_FEATURES, round(USUAL_SHARE * width)))
        if count > width:
            raise InputError(f"attack.altered_features is {count}, but there are only {width} features.")
        (group,) = self.form_groups(self.chosen)
        with threads.limited_to(1):
            importance = group.trained(
                "importance",
                {"classes": classes},
                lambda: {"importance": feature_importance(group.graph, classes, group.seed)},
            )["importance"]
            self.columns = importance.argsort(descending=True, stable=True)[:count].sort().values
            self.generator = self._train(group)

    def planted(self, clients: ClientGraphs) -> ClientGraphs:
        return self._overwritten(clients, self.own_nodes[self.chosen], self._values(self.own, self.chosen))

    @remembered
    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        return self._overwritten(clients, victims, self.volume * self._values(clients, victims))

    def _train(self, group: AttackerGroup) -> Weights:
        shape = (self.setup.classes, self.target, 0, self.generator_width)
        spec, victims = GeneratorSpec(*shape, False, self.generator_steps, group.seed), group.find(self.chosen)
        inputs = dataclasses.asdict(spec) | {"where": cache.digest(victims, self.columns), "β": self.similarity_weight}
        return group.trained(
            "generators",
            inputs,
            lambda: train_overwriting(group.graph, victims, self.columns, spec, self.similarity_weight),
        )

    @torch.no_grad()
    @threads.limited_to(1)
    def _values(self, clients: ClientGraphs, victims: Tensor) -> Tensor:
        net = surrogate_for(clients, self.setup.classes, seed=0)
        net.load_state_dict(self.generator, strict=False)
        _, hidden = net.run(clients.features, clients.graph.edge_index())
        return perceptron(hidden[victims], self.generator, "values")

    def _overwritten(self, clients: ClientGraphs, victims: Tensor, values: Tensor) -> ClientGraphs:
        return rewritten(clients, victims, lambda rows, some: rows.index_copy_(1, self.columns, values[some]))
