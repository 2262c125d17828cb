"""Clean graphs on which a defense may have models run: the server's root data, validators and random inputs."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.training.client_state import ClientState
from fedtd_fast.training.trainer import Trainer, Training


@dataclass(frozen=True, eq=False)
class ReferenceGraph:
    """One client, whose rows `nodes` are scored. `complete` adds running statistics to the defense's models."""

    graph: ClientGraphs
    nodes: Tensor
    trainer: Trainer
    training: Training
    complete: Callable[[Tensor], Tensor]

    @property
    def labels(self) -> Tensor:
        return self.graph.labels[self.nodes].long()

    def logits(self, models: Tensor) -> Tensor:
        return self._layers(models, self.nodes, hidden=False)[-1]

    def activations(self, models: Tensor, samples: slice) -> list[Tensor]:
        return self._layers(models, self.nodes[samples], hidden=True)

    def _layers(self, models: Tensor, nodes: Tensor, *, hidden: bool) -> list[Tensor]:
        outputs = self.trainer.run(self.graph, self.nodes.new_zeros(len(models)), self.complete(models), hidden=hidden)
        layers, shape = (outputs.hidden if hidden else None, outputs.logits), (len(models), len(self.graph.labels))
        return [layer.unflatten(0, shape)[:, nodes] for layer in layers if layer is not None]

    def update(self, model: Tensor, round: int, kept: dict[str, Tensor]) -> Tensor:
        only, start = self.nodes.new_zeros(1), self.complete(model[None])
        training = ClientState(1, model.device, kept).with_moments(replace(self.training, round=round), self.trainer)
        updates, _ = self.trainer.train(self.graph, only, start, training)
        return updates.rows(only)[0, : len(model)]


def root_graph(clients: ClientGraphs, size: int, seed: int) -> tuple[ClientGraphs, Tensor]:
    """A copy of at most `size` training graphs, or nodes with the edges among them. Clients keep theirs."""
    train = clients.has_role(Role.TRAIN).nonzero().flatten()
    if not len(train):
        raise InputError("the defense needs root data, but no client has training data.")
    chosen = torch.randperm(len(train), generator=seeds.torch_rng(seed, "root data"))[:size].to(train.device)
    return clients.subgraph(train[chosen].sort().values), torch.arange(len(chosen), device=train.device)


def validator_graph(clients: ClientGraphs, client: int, per_class: int | None) -> tuple[ClientGraphs, Tensor]:
    graph = clients.select(torch.tensor([client], device=clients.device))
    nodes = graph.has_role(Role.TRAIN | Role.VALIDATION).nonzero().flatten()
    if per_class is None:
        return graph, nodes
    labels, order = graph.labels[nodes].sort(stable=True)
    rank_in_class = torch.arange(len(nodes), device=nodes.device) - torch.searchsorted(labels, labels)
    return graph, nodes[order[rank_in_class < per_class]].sort().values


def noise_graph(like: ClientGraphs, count: int, seed: int, draw: int) -> tuple[ClientGraphs, Tensor]:
    """Isolated nodes with features uniform on 0 to 1. Among whole graphs, each is a graph."""
    memory.require(4 * count * like.features.width, f"a set of {count:,} random inputs")
    features = torch.rand(count, like.features.width, generator=seeds.torch_rng(seed, "noise inputs", draw))
    graph = Graphs.from_edge_index(torch.zeros(2, 0, dtype=torch.long), count)
    zeros = torch.zeros(count, dtype=torch.int32)
    noise = ClientGraphs(graph, Features.from_dense(features), zeros, zeros.byte())
    if like.member_ptr is not None:
        noise = WholeGraphs(graph, noise.features, zeros, noise.roles, member_ptr=torch.arange(count + 1).int())
    return noise.to(like.device), torch.arange(count, device=like.device)
