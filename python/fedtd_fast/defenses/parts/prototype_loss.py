"""FGGP's local loss."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.defenses.parts.augmented_graph import AugmentedGraph, View
from fedtd_fast.defenses.parts.sparse_products import Csr, product
from fedtd_fast.models.own_graph_net import Net, OwnGraphNet


class PrototypeLoss:
    """One client's, for one round: cross-entropy in the real view and in a random one, the reconstruction of A⁺, and
    InfoNCE between the two views' prototypes. Only a GCN has a gradient through the random view's edges."""

    def __init__(
        self, client: ClientGraphs, graph: AugmentedGraph, temperature: float, generator: torch.Generator
    ) -> None:
        self._client, self._graph, self._temperature, self._generator = client, graph, temperature, generator
        self._features = Csr(client.features.offsets, client.features.columns, client.features.values)
        self._by_column = self._features.transposed(client.features.width)
        self._train = client.has_role(Role.TRAIN).nonzero().flatten()
        self._truth = client.labels[self._train].long()[None]

    def __call__(self, net: Net) -> Tensor:
        graph, projected = self._graph, self._project(net)
        codes = self._run(net, projected, graph.augmented, dropout=False)[1].relu()
        scores = graph.scores(codes)
        hidden, logits = self._run(net, projected, graph.real)
        other_hidden, other_logits = self._run(net, projected, graph.sample(codes, scores))

        # With classes first, softmax works across nodes, which is several times faster for few classes.
        logs, other_logs = (values.T.log_softmax(0) for values in (logits, other_logits))
        errors = -(logs + other_logs).index_select(1, self._train).gather(0, self._truth).sum()
        membership = memberships(logs, self._client)
        # Prototypes are compared by cosine, so weighted sums serve as well as means.
        membership = membership[membership.any(1)]
        alignment = _contrast(membership @ other_hidden, membership @ hidden, self._temperature)
        return errors / max(1, len(self._train)) + graph.reconstruction_loss(scores) + alignment

    def _project(self, net: Net) -> Tensor:
        """X·W₁, which all views share. The user's module takes X itself."""
        own = self._client.features
        if isinstance(net, OwnGraphNet):
            return own.to_dense()
        if net.network.kind == "gat":
            return replace(own, values=net.drop_inputs(own.values), dense=net.drop_inputs(own.dense)).times(net.weight1)
        sparse = product(self._features, self._by_column, net.weight1)
        return sparse.index_add(0, own.dense_nodes, own.dense @ net.weight1) if len(own.dense) else sparse

    def _run(self, net: Net, projected: Tensor, view: View, *, dropout: bool = True) -> tuple[Tensor, Tensor]:
        """The hidden units and the logits."""
        if isinstance(net, OwnGraphNet):
            if dropout:
                return net.train().logits_and_hidden(projected, view.edge_index)[::-1]
            # The other views move BatchNorm's statistics before this one's backward pass reads them.
            buffers = {name: value.clone() for name, value in net.named_buffers()}
            logits = torch.func.functional_call(net.eval(), buffers, (projected, view.edge_index))
            return logits, logits
        if net.network.kind != "gcn":
            hidden = net.train(dropout).embed(projected, view.edge_index)
            return hidden, net.classify(hidden, view.edge_index)
        hidden = kept = net.activate(view.smoothed(projected) + net.get_parameter("bias1"))
        weight, share = net.weight2.T, 1 - net.network.dropout
        if dropout:
            noise = torch.rand(hidden.shape, generator=self._generator, device=hidden.device)
            kept, weight = hidden * noise.lt_(share), weight / share
        return hidden, view.smoothed(kept @ weight) + net.get_parameter("bias2")


def memberships(log_probabilities: Tensor, clients: ClientGraphs) -> Tensor:
    """Classes x nodes, like its input: 1 at a training node's label, and elsewhere the confidence at the prediction."""
    known = clients.has_role(Role.TRAIN)
    best, predicted = log_probabilities.max(0, keepdim=True)
    labels, confidence = torch.where(known, clients.labels, predicted), best.exp().masked_fill(known, 1)
    return torch.zeros_like(log_probabilities).scatter(0, labels, confidence)


def _contrast(anchors: Tensor, partners: Tensor, temperature: float) -> Tensor:
    """InfoNCE: row c of `anchors` must pick row c of `partners` from among all other rows of both."""
    units = functional.normalize(torch.cat([partners, anchors]), dim=1)
    own = torch.arange(len(anchors), device=units.device)
    logits = (units[len(own) :] @ units.T / temperature).scatter(1, own[:, None] + len(own), -torch.inf)
    return functional.cross_entropy(logits, own)
