"""An attacker's own graph with triggers attached, and a network's outputs and loss on it."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedtd_fast.attacks.generators.constant import ConstantFeatures
from fedtd_fast.attacks.generators.generator import Generated, pairs
from fedtd_fast.attacks.generators.surrogate import NormedGcn
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.ops import ragged
from fedtd_fast.ops.sparse import Pattern, Sparse


def trigger_edges(first_node: int, size: int, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """The attaching edges and all possible inner edges of triggers whose nodes are numbered from `first_node`.

    `anchors[i, j]` is the real node that node j of trigger i is joined to. It may have fewer than `size` columns.
    """
    nodes = first_node + torch.arange(len(anchors) * size, device=anchors.device).view(len(anchors), size)
    attaching = torch.stack([anchors, nodes[:, : anchors.shape[1]]]).flatten(1)
    return attaching, nodes[:, pairs(size, anchors.device)].transpose(0, 1).flatten(1)


class TriggeredGraph:
    """Each victim is labelled as `target`, and has a trigger of `size` new nodes, which may be none.

    Nodes that are too far away to affect a network of `layers` layers are left out, unless that is None. `victims`
    and `scored`, which are the victims and the training nodes, are numbered among the nodes that are left.
    """

    def __init__(self, graph: ClientGraphs, victims: Tensor, target: int, size: int, layers: int | None = 2) -> None:
        graph = graph.relabelled(victims, target)
        near = graph.has_role(Role.TRAIN) | (layers is None)
        source, sink = graph.graph.edge_index()
        # Each layer reads one hop further, and the last nodes' degrees count their own neighbours.
        for _ in range((layers or 0) + 1):
            near[sink[near[source]]] = True
        self._graph, self._place, self._size = graph.subgraph(near.nonzero().flatten()), near.cumsum(0) - 1, size
        self.victims = self._place[victims]
        self.inputs = ConstantFeatures(self._graph.features.take(self.victims))
        self.features = ConstantFeatures(self._graph.features)
        self.scored = self._graph.has_role(Role.TRAIN).nonzero().flatten()
        self.labels = self._graph.labels[self.scored].long()
        self.nodes = self._graph.graph.num_nodes + len(victims) * size
        self.attach_to(victims[:, None][:, :size])

    def attach_to(self, anchors: Tensor) -> None:
        """Joins node j of trigger i to `anchors[i, j]`, a node of the whole graph within two hops of the victim."""
        attaching, inner = trigger_edges(self._graph.graph.num_nodes, self._size, self._place[anchors])
        self._added = torch.cat([attaching, attaching.flip(0), inner, inner.flip(0)], 1)
        self._certain = torch.ones(2 * attaching.shape[1], device=anchors.device)

    def edges(self) -> tuple[Tensor, int]:
        """All edges, and how many of them exist for certain. The rest are the possible inner edges, twice over."""
        real = self._graph.graph.edge_index()
        return torch.cat([real, self._added], 1), real.shape[1] + len(self._certain)

    def outputs(self, net: nn.Module, triggers: Generated, links: Tensor) -> tuple[Tensor, Tensor | None]:
        """The logits, and a built-in network's hidden units. `links` is 1 for the inner edges that exist and 0 for the
        rest. Only a GCN gives it a gradient."""
        if not isinstance(net, GraphNet):
            edges, weights = self._weighted_edges(links)
            return net(torch.cat([self.features.dense, triggers.rows.flatten(0, 1)]), edges[:, weights > 0]), None
        if isinstance(net, NormedGcn):
            return self.propagate(net, net.project(self.features, triggers.rows.flatten(0, 1)), links)
        return self.propagate(net, torch.cat([self.features.times(net.weight1), triggers.times(net.weight1)]), links)

    def propagate(self, net: GraphNet, projected: Tensor, links: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The logits and the hidden units, from X·W₁."""
        links = projected.new_empty(0) if links is None else links
        if net.network.kind == "gcn" and net.network.layers == 2:
            mix = self._gcn_mixing(links)
            hidden = net.activate(mix(projected) + net.get_parameter("bias1"))
            return mix(hidden @ net.weight2.T) + net.get_parameter("bias2"), hidden
        edges, weights = self._weighted_edges(links)
        given = (edges, weights) if net.network.kind == "gcn" else (edges[:, weights > 0], None)
        hidden = net.embed(projected, *given)
        return net.classify(hidden, *given), hidden

    def cross_entropy(self, logits: Tensor, victim_weight: float = 1.0) -> Tensor:
        """The mean over `scored`, in which each victim counts `victim_weight` times."""
        # Torch's softmax is several times faster across a few long rows than along many short ones.
        each = -logits.index_select(0, self.scored).T.contiguous().log_softmax(0).gather(0, self.labels[None])[0]
        if victim_weight == 1:
            return each.mean()
        weights = 1 + (victim_weight - 1) * self._is_victim
        return each @ weights / weights.sum()

    def loss(self, net: nn.Module, triggers: Generated, links: Tensor, victim_weight: float = 1.0) -> Tensor:
        return self.cross_entropy(self.outputs(net, triggers, links)[0], victim_weight)

    def _weighted_edges(self, links: Tensor) -> tuple[Tensor, Tensor]:
        edges, certain = self.edges()
        return edges, torch.cat([links.new_ones(certain), links.flatten(), links.flatten()])

    def _gcn_mixing(self, links: Tensor) -> Callable[[Tensor], Tensor]:
        """The real edges never change, so they are one sparse product. Only the triggers' few go edge by edge."""
        (source, sink), weights = self._added, torch.cat([self._certain, links.flatten(), links.flatten()])
        scale = self._degrees.index_add(0, sink, weights).rsqrt()[:, None]

        def mix(values: Tensor) -> Tensor:
            values = scale * values
            added = values.index_select(0, source) * weights[:, None]
            return scale * (self._with_loops @ values).index_add(0, sink, added)

        return mix

    @functools.cached_property
    def _with_loops(self) -> Sparse:
        graph, loops = self._graph.graph, torch.arange(self.nodes, device=self.victims.device).expand(2, -1)
        rows, columns = torch.cat([graph.edge_index(), loops], 1)
        pattern = Pattern(ragged.ptr_of(self._degrees), columns[rows.argsort(stable=True)], self.nodes)
        return Sparse(pattern, torch.ones(len(rows), device=rows.device))

    @functools.cached_property
    def _degrees(self) -> Tensor:
        degrees = self._graph.graph.degrees()
        return 1.0 + functional.pad(degrees, (0, self.nodes - len(degrees)))

    @functools.cached_property
    def _is_victim(self) -> Tensor:
        return torch.isin(self.scored, self.victims).float()
