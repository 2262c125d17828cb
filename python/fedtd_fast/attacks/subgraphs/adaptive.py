"""A trigger trained against the deployed model, through its guard, by an attacker who knows both."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from fedtd_fast import seeds, threads
from fedtd_fast.attacks.base import AttackSetup
from fedtd_fast.attacks.generators.triggered_graph import trigger_edges
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.own_graph_net import Net
from fedtd_fast.ops.features import Features

STEPS = 40
# The pattern trains on a sample of the victims, with at most so many of their neighbours.
VICTIMS, NEIGHBOURS = 32, 1024
# The victim's own features, mixed in at this weight, keep the attaching edges past a test of similarity.
DISGUISE = 0.3
# A step turns the pattern by about this angle, and changes the logarithm of its length by as much.
RATE = 0.2


@dataclass(frozen=True)
class SharedPattern:
    """One direction for each node of a trigger, and the logarithm of their common length."""

    directions: Tensor
    log_length: Tensor

    def rows(self, victims: Tensor) -> Tensor:
        """The features of the triggers of victims with these dense features, trigger by trigger."""
        return self.with_disguises(DISGUISE * normalize(victims, dim=1))

    def with_disguises(self, disguises: Tensor) -> Tensor:
        length = self.log_length.exp()
        return (length * normalize(self.directions, dim=1) + (length * disguises)[:, None]).flatten(0, 1)


def train_pattern(
    setup: AttackSetup, model: Tensor, clients: ClientGraphs, links: Tensor, anchors: Tensor, size: int, target: int
) -> SharedPattern:
    """The best pattern of `STEPS` steps. Trigger i has the inner edges `links[i]` and its victim is `anchors[i, 0]`."""
    net = setup.module.eval().requires_grad_(False)
    assert isinstance(net, Net)
    setup.layout.load(net, model)
    rng = seeds.torch_rng(setup.seed, "adaptive")
    picks = torch.randperm(len(anchors), generator=rng)[:VICTIMS].to(anchors.device)
    nearby, anchors = _surroundings(clients, anchors[picks])
    attaching, inner = trigger_edges(nearby.graph.num_nodes, size, anchors)
    edges = torch.cat([attaching, inner[:, links[picks].flatten().bool()]], 1)
    victims = nearby.features.take(anchors[:, 0]).to_dense()
    owners = anchors.new_zeros(len(anchors) * size)
    disguises = DISGUISE * normalize(victims, dim=1)
    # Only the triggers' rows change from step to step. They are the last of the dense ones.
    wired = nearby.attach(owners, Features.from_dense(victims.new_zeros(len(owners), victims.shape[1])), edges)
    real = nearby.features.dense

    def loss_of(pattern: SharedPattern) -> Tensor:
        rows = pattern.with_disguises(disguises)
        triggered = replace(
            wired, features=replace(wired.features, dense=torch.cat([real, rows]) if len(real) else rows)
        )
        scores = setup.predict(triggered, lambda graphs: net.run(graphs.features, graphs.graph.edge_index()))
        # The trigger's own nodes count too, since a guard that saturates or cuts passes no gradient from the victim.
        parts = scores[anchors[:, 0]], scores[nearby.graph.num_nodes :]
        return torch.stack([cross_entropy(part, owners.new_full((len(part),), target)) for part in parts]).sum()

    directions = normalize(torch.randn(size, victims.shape[1], generator=rng), dim=1).to(victims.device)
    typical_length = victims.norm(dim=1).mean().clamp(min=1e-6)
    with threads.limited_to(1), torch.enable_grad():
        return _descend(loss_of, SharedPattern(directions, typical_length.log()))


def _surroundings(clients: ClientGraphs, anchors: Tensor) -> tuple[ClientGraphs, Tensor]:
    source, sink = clients.graph.edge_index()
    nodes = torch.cat([anchors.flatten(), sink[torch.isin(source, anchors[:, 0])][:NEIGHBOURS]]).unique()
    return clients.subgraph(nodes), torch.searchsorted(nodes, anchors.contiguous())


def _descend(loss_of: Callable[[SharedPattern], Tensor], best: SharedPattern) -> SharedPattern:
    """Steps of a fixed size, which go on where the gradient has all but vanished."""
    pattern, lowest = best, torch.inf
    for _ in range(STEPS):
        variables = [pattern.directions.detach().requires_grad_(), pattern.log_length.detach().requires_grad_()]
        loss = loss_of(SharedPattern(*variables))
        if loss.item() <= lowest:
            best, lowest = pattern, loss.item()
        turn, growth = (slope.nan_to_num(0, 0, 0) for slope in torch.autograd.grad(loss, variables))
        # With no slope left, every further step would be this one.
        if not (growth or turn.any()):
            break
        directions = normalize(pattern.directions - RATE * normalize(turn.double(), dim=1, eps=1e-300).float(), dim=1)
        pattern = SharedPattern(directions, pattern.log_length - RATE * growth.sign())
    return best
