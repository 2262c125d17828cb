"""Our adaptation to nodes of Opt-GDBA: Yang, Li, Jia, Hong and Wang, CCS 2024, an attack on graph classification.

The original rewrites a graph's most important nodes. This joins new nodes to the victim and to the most important nodes
around it, so that victims close to each other do not conflict, and the budget equals that of the other attacks.
"""

from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.attacks.generators.adam import descend
from fedtd_fast.attacks.generators.constant import ConstantFeatures
from fedtd_fast.attacks.generators.generator import Generated, Limit, cut, initial_weights, linear_layer
from fedtd_fast.attacks.generators.training import Weights
from fedtd_fast.attacks.generators.triggered_graph import TriggeredGraph
from fedtd_fast.attacks.retraining import RetrainedOnGlobalModel
from fedtd_fast.attacks.subgraphs import importance
from fedtd_fast.attacks.subgraphs.attack import Triggers
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup
from fedtd_fast.attacks.subgraphs.importance import Neighbourhoods
from fedtd_fast.attacks.subgraphs.learned import GeneratorAttack, Steps
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.ops.features import Features
from fedtd_fast.settings import Count


@dataclass
class OptGdba(RetrainedOnGlobalModel, GeneratorAttack):
    """Takes `generator_steps` steps against the global model each time that it retrains its triggers."""

    generator_steps: Steps = 5
    """The generator's steps each time that it is retrained."""
    retrain_every: Count = 5
    """The triggers are retrained in each of the first so many rounds of the attack, and then in one of so many."""
    surrogate_norms: bool = field(default=False, init=False)

    def copies_held(self) -> int:
        return 3 * len(self.groups)

    def limit(self, group: AttackerGroup) -> Limit | None:
        return super().limit(group) or torch.relu

    def train(self, group: AttackerGroup) -> dict[str, Tensor]:
        """Only the initial weights: there is no global model yet."""
        rng, features = seeds.torch_rng(group.seed, "generator"), group.graph.features.width
        weights = initial_weights(features, self.hidden, self.trigger_size, True, rng)
        weights |= importance.initial_weights(features, rng) | {"client": linear_layer(1, self.hidden, rng=rng)}
        return {name: weight.to(group.graph.device) for name, weight in weights.items()}

    def fit(self) -> None:
        super().fit()
        self._codes = self.identities() / len(self.setup.clients)
        self._seen: WeakKeyDictionary[ClientGraphs, dict[int, _Victims]] = WeakKeyDictionary()
        net, self._training = self.setup.module, {}
        layers = net.network.layers if isinstance(net, GraphNet) else None
        for number, group in enumerate(self.groups):
            if len(nodes := group.find(self.chosen)):
                # With no training nodes, the loss is that of the victims alone.
                graph = replace(group.graph, roles=torch.zeros_like(group.graph.roles))
                victims = _Victims(graph, nodes, self.own.owners()[group.nodes[nodes]])
                self._training[number] = victims, TriggeredGraph(graph, nodes, self.target, self.trigger_size, layers)
        self.begin(
            self.generators, self.generator_steps, self.retrain_every, self.generator_bytes * (self.copies_held() + 2)
        )

    @property
    def is_frozen(self) -> bool:
        return False

    def triggers(self, clients: ClientGraphs, victims: Tensor) -> Triggers:
        seen, owners = self._seen.setdefault(clients, {}), clients.owners()

        @torch.no_grad()
        def generate(number: int, nodes: Tensor) -> Triggers:
            if number not in seen or not torch.equal(seen[number].nodes, nodes):
                seen[number] = _Victims(clients, nodes, owners[nodes])
            weights, around = self.weights_of(number), seen[number].around
            made = self._generate(number, weights, seen[number])
            anchors = around.anchors(around.importance(weights), self.trigger_size)
            return Triggers(Features.from_dense(made.rows.flatten(0, 1)), _links(made).bool(), anchors)

        return self.group_by_group(generate, clients, victims)

    def descend(self, group: int, weights: Weights, moments: Weights) -> None:
        if group not in self._training:
            return
        victims, triggered = self._training[group]
        ranks, made = victims.around.importance(weights), self._generate(group, weights, victims)
        triggered.attach_to(victims.around.anchors(ranks.detach(), self.trigger_size))
        loss = triggered.loss(self.setup.module, made, _links(made)) + victims.around.indecision(ranks)
        descend(loss, weights, moments)

    def _generate(self, group: int, weights: Weights, victims: "_Victims") -> Generated:
        slope, bias = weights["client"]
        gain = self._codes[victims.owners, None] * slope + bias
        return Generated.of(victims.inputs, weights, self.limits[group], gain)


class _Victims:
    """What the generator reads of some nodes, which is the same in every round."""

    def __init__(self, clients: ClientGraphs, nodes: Tensor, owners: Tensor) -> None:
        self.nodes, self.owners = nodes, owners
        self.inputs, self.around = ConstantFeatures(clients.features.take(nodes)), Neighbourhoods(clients, nodes)


def _links(made: Generated) -> Tensor:
    return cut(made.edge_scores.sigmoid())
