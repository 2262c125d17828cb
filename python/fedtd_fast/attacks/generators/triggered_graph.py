"""The attacker's loss on its own graph with triggers attached."""

import torch
from torch import Tensor, nn

from fedtd_fast.attacks.generators.constant import ConstantFeatures
from fedtd_fast.attacks.generators.generator import Generated, pairs
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.models.graph_net import GraphNet


def trigger_edges(first_node: int, size: int, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """The attaching edges and all possible inner edges of triggers whose nodes are numbered from `first_node`.

    `anchors[i, j]` is the real node that node j of trigger i is joined to. It may have fewer than `size` columns.
    """
    nodes = first_node + torch.arange(len(anchors) * size, device=anchors.device).view(-1, size)
    attaching = torch.stack([anchors, nodes[:, : anchors.shape[1]]]).flatten(1)
    return attaching, nodes[:, pairs(size, anchors.device)].transpose(0, 1).flatten(1)


class TriggeredGraph:
    """Mean cross-entropy over a graph's training nodes and `anchors[:, 0]`, the victims, labelled as `target`.

    Nodes that are too far away to affect a network of `layers` layers are left out, unless `whole` is set.
    """

    def __init__(
        self, graph: ClientGraphs, anchors: Tensor, target: int, size: int, whole: bool = False, layers: int = 2
    ) -> None:
        graph = graph.relabelled(anchors[:, 0], target)
        near = graph.has_role(Role.TRAIN) | whole
        source, sink = graph.graph.edge_index()
        # Each layer reads one hop further, and the last nodes' degrees count their own neighbours.
        for _ in range(layers + 1):
            near[sink[near[source]]] = True
        graph, anchors = graph.subgraph(near.nonzero().flatten()), (near.cumsum(0) - 1)[anchors]
        self.inputs = ConstantFeatures(graph.features.take(anchors[:, 0]))
        self.features = ConstantFeatures(graph.features)
        self.scored = graph.has_role(Role.TRAIN).nonzero().flatten()
        self.labels = graph.labels[self.scored].long()
        attaching, inner = trigger_edges(graph.graph.num_nodes, size, anchors)
        self.edges = torch.cat([graph.graph.edge_index(), attaching, attaching.flip(0), inner, inner.flip(0)], 1)
        self.certain = torch.ones(self.edges.shape[1] - 2 * inner.shape[1], device=graph.device)

    def loss(self, net: nn.Module, triggers: Generated, links: Tensor) -> Tensor:
        """`links` is 1 for the inner edges that exist and 0 for the rest. Only a GCN gives it a gradient."""
        weights = torch.cat([self.certain, links.flatten(), links.flatten()])
        if isinstance(net, GraphNet):
            edges = (self.edges, weights) if net.network.kind == "gcn" else (self.edges[:, weights > 0], None)
            projected = torch.cat([self.features.times(net.weight1), triggers.times(net.weight1)])
            logits = net.classify(net.embed(projected, *edges), *edges)
        else:
            features = torch.cat([self.features.features.to_dense(), triggers.rows.flatten(0, 1)])
            logits = net(features, self.edges[:, weights > 0])
        return nn.functional.cross_entropy(logits.index_select(0, self.scored), self.labels)
