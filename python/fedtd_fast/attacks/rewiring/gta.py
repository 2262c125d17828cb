"""GTA: Xi, Pang, Ji and Wang, "Graph Backdoor", USENIX Security 2021, with the generator of its released code."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedtd_fast import seeds, threads
from fedtd_fast.attacks.generators.adam import descend
from fedtd_fast.attacks.relabelling import remembered
from fedtd_fast.attacks.rewiring.attack import Rewiring, TriggerNodes, edges_outside
from fedtd_fast.attacks.rewiring.generator import GeneratedRewiring, Victims, Weights
from fedtd_fast.attacks.subgraphs.learned import Steps
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.models import own

# The attacker's model takes so many steps between the generator's turns, on so many graphs each.
MODEL_STEPS, BATCH_SIZE = 40, 32


@dataclass
class RewiredGta(GeneratedRewiring):
    """Before the first round, a generator and the attacker's own copy of the model learn in turns."""

    trigger_size: TriggerNodes | None = 5
    alternations: Steps = 4
    """Turns that the generator and the model take."""
    generator_steps: Steps = 20
    """The generator's steps in a turn."""

    def fit(self) -> None:
        super().fit()
        with threads.limited_to(1), torch.enable_grad():
            self._generators = [self._train(group) for group in range(len(self.training))]

    @remembered
    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        return super().trigger(clients, victims, model)

    def generators(self) -> list[Weights]:
        return self._generators

    def generate(self, victims: Victims, nodes: Tensor, owners: Tensor, weights: Weights) -> Rewiring:
        return victims.generated(nodes, *_two_hops_away(victims, nodes), weights)

    def _train(self, group: int) -> Weights:
        initial, rng = self.initial_weights(group)
        weights = {name: value.to(self.own.device).requires_grad_() for name, value in initial.items()}
        if not len(picked := self.training[group]):
            return weights
        victims = Victims(self.own, self.chosen[picked], self.slots)
        nodes = self.places[picked] - victims.shift
        inputs = _two_hops_away(victims, nodes)
        members = self.own.has_role(Role.TRAIN) & (self.group_of[self.own.owners()] == group)
        clean = self.own.subgraph(members.nonzero().flatten())
        net, net_moments, moments = copy.deepcopy(self.setup.module), dict[str, Tensor](), dict[str, Tensor]()
        with own.seeded(seeds.key(self.setup.seed, "gta", group)):
            for turn in range(self.alternations):
                with torch.no_grad():
                    poisoned = victims.generated(nodes, *inputs, weights).applied_to(victims.graphs)
                for _ in range(MODEL_STEPS):
                    loss = _loss(net.train(), clean, rng)
                    loss = loss + _loss(net, poisoned, rng, self.target) if turn else loss
                    descend(
                        loss,
                        {name: value for name, value in net.named_parameters() if value.requires_grad},
                        net_moments,
                    )
                for _ in range(self.generator_steps):
                    made = victims.generated(nodes, *inputs, weights)
                    descend(victims.loss(net.eval(), made, self.target), weights, moments)
        return weights


def _two_hops_away(victims: Victims, nodes: Tensor) -> tuple[Tensor, Tensor]:
    """With the trigger's place wiped: which others are two hops from each of `nodes`, and their summed features."""
    source, sink = edges = edges_outside(victims.graphs, nodes)
    blank, adjacency = victims.x.index_fill(0, nodes.flatten(), 0), victims.adjacency(edges)
    reached = torch.zeros_like(adjacency).index_add_(0, source, adjacency[sink])[nodes].clamp(max=1)
    reached.scatter_(2, victims.slot[nodes][..., None], 0)
    padded = blank.new_zeros(len(nodes), victims.slots, blank.shape[1])
    return reached, reached @ padded.index_put_((victims.batch, victims.slot), blank, accumulate=True)


def _loss(net: nn.Module, graphs: WholeGraphs, rng: torch.Generator, label: int | None = None) -> Tensor:
    """On a random batch."""
    some = graphs.subgraph(torch.randperm(len(graphs.labels), generator=rng)[:BATCH_SIZE].to(graphs.device))
    logits = net(some.features.to_dense(), some.graph.edge_index(), batch=some.batch())
    return functional.cross_entropy(
        logits, some.labels.long() if label is None else torch.full_like(some.labels, label).long()
    )
