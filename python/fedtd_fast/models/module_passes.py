"""The passes of one client's step, made by calling a graph module on dense features."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.own_graph_net import Net, OwnGraphNet
from fedtd_fast.ops.adjacency import Adjacency
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.passes import NOT_KEPT, Frozen, Group, Pass
from fedtd_fast.ops.segments import Segments


def group_of(data: ClientGraphs, numbers: Tensor) -> Group:
    rows, train = Segments(data.ptr), data.has_role(Role.TRAIN)
    return Group(numbers.contiguous(), data.graph, data.features, data.member_ptr, rows, data.labels.long(), train)


class ModulePasses:
    """`x` is the group's features. `frozen` holds models by parameter name. Without `hidden`, the logits stand in."""

    def __init__(
        self,
        module: nn.Module,
        group: Group,
        x: Tensor,
        frozen: Mapping[Frozen, Mapping[str, Tensor]],
        *,
        slopes: bool = False,
        hidden: bool = True,
    ) -> None:
        self._module, self._group, self._frozen = module, group, frozen
        self._x = x.detach().requires_grad_() if slopes else x
        self._call = _Call(module, None if group.members is None else group.members.owner, hidden)

    def run(self, edges: Adjacency, features: Features | None, order: Tensor | None, dropout: bool) -> Pass:
        x = self._x
        if features is not None:
            x = features.to_dense() + (x - x.detach()) if x.requires_grad else features.to_dense()
        x = x if order is None else x[:, order]
        if dropout or not torch.is_grad_enabled():
            return self._call.train(dropout)(x, edges)
        # A later pass would move BatchNorm's statistics before this one's backward pass reads them.
        return self._with({name: value.clone() for name, value in self._module.named_buffers()}, x, edges)

    def run_frozen(self, which: Frozen) -> Pass:
        if which not in self._frozen:
            raise ValueError(NOT_KEPT)
        return self._with(self._frozen[which], self._x, self._group.edges)

    def squared_distance(self) -> Tensor:
        received = self._frozen["received"]
        trainable = ((name, value) for name, value in self._module.named_parameters() if value.requires_grad)
        return torch.stack([(value - received[name]).square().sum() for name, value in trainable]).sum(0, keepdim=True)

    def squared_slopes(self, scores: Tensor, columns: Tensor | None) -> Tensor:
        (slopes,) = torch.autograd.grad(scores.sum(), self._x, create_graph=True)
        return (slopes if columns is None else slopes * columns).square().sum(1)

    def _with(self, state: Mapping[str, Tensor], x: Tensor, edges: Adjacency) -> Pass:
        renamed = {f"module.{name}": value for name, value in state.items()}
        return torch.func.functional_call(self._call.eval(), renamed, (x, edges))


class _Call(nn.Module):
    """A module, because `functional_call` can call nothing else."""

    def __init__(self, module: nn.Module, batch: Tensor | None, hidden: bool) -> None:
        super().__init__()
        self.module, self._hidden = module, hidden
        self._pooling = {} if batch is None else {"batch": batch}

    def forward(self, x: Tensor, edges: Adjacency) -> Pass:
        net = self.module
        if isinstance(net, GraphNet) and (self._hidden or edges.weights is not None):
            edges = edges if net.network.kind in ("gcn", "gin") else edges.unweighted()
            hidden = net.embed(net.drop_inputs(x) @ net.weight1, edges.edge_index, edges.weights, **self._pooling)
            return Pass(net.classify(hidden, edges.edge_index, edges.weights), hidden)
        if isinstance(net, OwnGraphNet) and self._hidden:
            return Pass(*net.logits_and_hidden(x, edges.unweighted().edge_index, **self._pooling))
        logits = net(x, edges.unweighted().edge_index, **self._pooling)
        return Pass(logits, logits)


@torch.no_grad()
def outputs_of(module: nn.Module, data: ClientGraphs) -> Pass:
    """Without dropout. A bare module has no hidden units that we know of, so its logits stand in for them."""
    module, edges, batch = module.eval(), data.graph.edge_index(), data.batch()
    pooling = {} if batch is None else {"batch": batch}
    if isinstance(module, Net):
        return Pass(*module.run(data.features, edges, **pooling))
    logits = module(data.features.to_dense(), edges, **pooling)
    return Pass(logits, logits)
