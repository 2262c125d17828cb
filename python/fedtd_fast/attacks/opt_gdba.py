"""Our adaptation to nodes of Opt-GDBA: Yang, Li, Jia, Hong and Wang, CCS 2024, an attack on graph classification.

The original rewrites a graph's most important nodes. This joins new nodes to the victim and to the most important nodes
around it, so that victims close to each other do not conflict, and the budget equals that of the other attacks.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.attacks.generators.adam import descend
from fedtd_fast.attacks.generators.constant import ConstantFeatures
from fedtd_fast.attacks.generators.generator import Generated, Limit, cut, initial_weights, linear_layer
from fedtd_fast.attacks.generators.triggered_graph import TriggeredGraph
from fedtd_fast.attacks.subgraphs import importance
from fedtd_fast.attacks.subgraphs.attack import SubgraphAttack, Triggers
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup, side_by_side
from fedtd_fast.attacks.subgraphs.importance import Neighbourhoods
from fedtd_fast.attacks.subgraphs.learned import GeneratorAttack, Steps
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.ops.features import Features

REHEARSAL_STEPS = 30


@dataclass
class OptGdba(GeneratorAttack):
    """Takes `generator_steps` steps against the global model in every active round."""

    generator_steps: Steps = 1
    """The generator's steps in each round."""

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
        ids = self.setup.attackers
        self._codes = (ids[:1].expand_as(ids) if self.report == "collude" else ids) / len(self.setup.clients)
        self._net = self.setup.module.eval().requires_grad_(False)
        self._moments: list[dict[str, Tensor]] = [{} for _ in self.groups]
        self._publish(round=0)

    def poison(self, round: int, model: Tensor) -> ClientGraphs:
        self._adopt_state()
        if round != int(self.state["round"]):
            self._retrain(model, self.generator_steps)
            self._publish(round)
            self._poisoned = self.poisoned()
        return self._poisoned

    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        self._adopt_state()
        if self.state["round"] > 0:
            return SubgraphAttack.trigger(self, clients, victims, model)
        # An untrained generator would make any model look safe, so a copy first rehearses against this one.
        self._unpack_state()
        self._retrain(model, REHEARSAL_STEPS)
        triggered = SubgraphAttack.trigger(self, clients, victims, model)
        self._unpack_state()
        return triggered

    def triggers(self, clients: ClientGraphs, victims: Tensor) -> Triggers:
        owner = clients.graph.graph_of_node()

        def generate(number: int, nodes: Tensor) -> Triggers:
            weights, around = self.generators[number], Neighbourhoods(clients, nodes)
            made = self._generate(number, weights, ConstantFeatures(clients.features.take(nodes)), owner[nodes])
            anchors = around.anchors(around.importance(weights), self.trigger_size)
            return Triggers(Features.from_dense(made.rows.flatten(0, 1)), _links(made).bool(), anchors)

        return self.group_by_group(generate, clients, victims)

    def _generate(self, number: int, weights: dict[str, Tensor], inputs: ConstantFeatures, owners: Tensor) -> Generated:
        slope, bias = weights["client"]
        return Generated.of(inputs, weights, self.limits[number], self._codes[owners, None] * slope + bias)

    def _retrain(self, model: Tensor, steps: int) -> None:
        self.setup.layout.load(self._net, model)
        owner = self.own.graph.graph_of_node()
        layers = self._net.network.layers if isinstance(self._net, GraphNet) else 0

        @torch.enable_grad()
        def train(number: int) -> None:
            group = self.groups[number]
            victims = group.find(self.chosen)
            if not len(victims):
                return
            weights = {name: weight.detach().requires_grad_() for name, weight in self.generators[number].items()}
            around = Neighbourhoods(group.graph, victims)
            # With no training nodes, the loss is that of the victims alone.
            graph = replace(group.graph, roles=torch.zeros_like(group.graph.roles))
            for _ in range(steps):
                ranks = around.importance(weights)
                anchors = around.anchors(ranks.detach(), self.trigger_size)
                triggered = TriggeredGraph(
                    graph, anchors, self.target, self.trigger_size, whole=not layers, layers=layers
                )
                made = self._generate(number, weights, triggered.inputs, owner[group.nodes[victims]])
                loss = triggered.loss(self._net, made, _links(made)) + around.indecision(ranks)
                descend(loss, weights, self._moments[number])

        side_by_side(train, range(len(self.groups)), self.generator_bytes * (self.copies_held() + 2))

    def _publish(self, round: int) -> None:
        """`state` shares its tensors with the generators and their optimisers."""
        self.state = self._published = {"round": torch.tensor(round)} | {
            f"{part}/{number}/{name}": value
            for part, groups in (("weights", self.generators), ("moments", self._moments))
            for number, values in enumerate(groups)
            for name, value in values.items()
        }

    def _adopt_state(self) -> None:
        """A resumed run replaces `state`."""
        if self.state is not self._published:
            self._unpack_state()
            self._publish(int(self.state["round"]))
            self._poisoned = self.poisoned()

    def _unpack_state(self) -> None:
        """Gives the generators and their optimisers a copy of `state`."""
        self.generators, self._moments = [{} for _ in self.groups], [{} for _ in self.groups]
        for key, value in self.state.items():
            if key != "round":
                part, number, name = key.split("/")
                (self.generators if part == "weights" else self._moments)[int(number)][name] = value.clone()


def _links(made: Generated) -> Tensor:
    return cut(made.edge_scores.sigmoid())
