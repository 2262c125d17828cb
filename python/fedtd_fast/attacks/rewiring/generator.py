"""What GTA and Opt-GDBA share: perceptrons that read a victim's matrices and write its trigger's edges and features."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedtd_fast import memory, seeds
from fedtd_fast.attacks.generators.generator import cut, pairs
from fedtd_fast.attacks.generators.perceptron import perceptron, perceptron_weights
from fedtd_fast.attacks.rewiring.attack import Rewiring, RewiringAttack, edges_outside
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.settings import Share

LAYERS = 3
# The published layers are as wide as the largest graph, and as the features. Ours stop at this.
MAX_WIDTH = 256
# A generator trains on at most so many of its attackers' victims.
MAX_VICTIMS = 128

Weights = Mapping[str, Tensor]


def square_perceptron(name: str, size: int, rng: torch.Generator) -> dict[str, Tensor]:
    """From `size` values to as many."""
    return perceptron_weights(name, [size, *[min(size, MAX_WIDTH)] * (LAYERS - 1), size], rng)


class Victims:
    """Some graphs as the generators see them. `slot` is a node's column in its graph's padded adjacency matrix."""

    def __init__(self, clients: WholeGraphs, members: Tensor, slots: int) -> None:
        self.graphs = clients.subgraph(members)
        self.batch, self.slots = self.graphs.batch(), slots
        memory.require(32 * len(self.batch) * (slots + clients.features.width), f"triggering {len(members):,} graphs")
        self.x = self.graphs.features.to_dense()
        starts = self.graphs.member_ptr[:-1].long()
        self.slot = (torch.arange(len(self.batch), device=clients.device) - starts[self.batch]) % slots
        # Added to a node's number here, it gives that in `clients`.
        self.shift = (clients.member_ptr[members] - starts)[:, None]

    def adjacency(self, edges: Tensor) -> Tensor:
        """Nodes x `slots`."""
        return self.x.new_zeros(len(self.x), self.slots).index_put_(
            (edges[0], self.slot[edges[1]]), self.x.new_ones(())
        )

    def generated(self, nodes: Tensor, topology: Tensor, content: Tensor, weights: Weights) -> Rewiring:
        """From the m x s rows of the two inputs that belong to `nodes`."""
        columns = self.slot[nodes][:, None].expand(-1, nodes.shape[1], -1)
        scores = perceptron(topology, weights, "edges").gather(2, columns).sigmoid()
        links = cut((scores + scores.mT) / 2)[:, *pairs(nodes.shape[1], nodes.device)]
        return Rewiring(nodes, links, perceptron(content, weights, "features").relu())

    def loss(self, net: nn.Module, made: Rewiring, target: int) -> Tensor:
        """Only a model that takes edge weights passes a gradient to the links."""
        assert made.rows is not None
        x, old = self.x.index_put((made.nodes,), made.rows), edges_outside(self.graphs, made.nodes)
        new, links = made.edges(), made.links.flatten()
        edges, weights = torch.cat([old, new, new.flip(0)], 1), torch.cat([x.new_ones(old.shape[1]), links, links])
        if isinstance(net, GraphNet) and net.network.kind in ("gcn", "gin"):
            logits = net(x, edges, weights, self.batch)
        else:
            logits = net(x, edges[:, weights > 0], batch=self.batch)
        return functional.cross_entropy(logits, self.batch.new_full((len(logits),), target))


@dataclass
class GeneratedRewiring(RewiringAttack):
    """Attacker i uses generator i mod 8. `training[g]` indexes the victims in `chosen` that generator g learns on."""

    trigger_share: Share = field(default=0.0, init=False)

    @abstractmethod
    def generators(self) -> list[Weights]: ...

    @abstractmethod
    def generate(self, victims: Victims, nodes: Tensor, owners: Tensor, weights: Weights) -> Rewiring:
        """`nodes` and the result are numbered within `victims`. `owners` are their attackers' places."""

    def fit(self) -> None:
        self.slots = min(MAX_WIDTH, int(self.setup.clients.sizes().max()))
        group = self.group_of[self.own.owners()[self.chosen]]
        self.training = [(group == number).nonzero().flatten()[:MAX_VICTIMS] for number in self.group_of.unique()]

    def initial_weights(self, group: int) -> tuple[dict[str, Tensor], torch.Generator]:
        """On the CPU, with the stream that drew them."""
        rng = seeds.torch_rng(self.setup.seed, "generator", int(self.setup.attackers[group]))
        edges, features = square_perceptron("edges", self.slots, rng), self.own.features.width
        return edges | square_perceptron("features", features, rng), rng

    @torch.no_grad()
    def rewire(self, clients: WholeGraphs, victims: Tensor, nodes: Tensor) -> Rewiring:
        owners, parts = clients.owners()[victims], []
        groups, generators = self.group_of[owners], self.generators()
        for group in groups.unique().tolist():
            seen, mine = Victims(clients, victims[groups == group], self.slots), groups == group
            made = self.generate(seen, nodes[mine] - seen.shift, owners[mine], generators[group])
            parts.append((made.nodes + seen.shift, made.links, made.rows))
        place = groups.argsort(stable=True).argsort()
        return Rewiring(*(torch.cat(pieces)[place] for pieces in zip(*parts, strict=True)))
