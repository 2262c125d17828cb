"""Choices of victims that read a GCN trained on the clean graph: UGBA's typical nodes, and SPEAR's uncertain ones."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.attacks.generators.surrogate import surrogate_for
from fedtd_fast.attacks.generators.training import train_encoder
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup, side_by_side
from fedtd_fast.attacks.victims import pool_of, sorted_by
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.ops import ragged

KMEANS_STEPS = 50
# (a group, what gives its GCN's logits and hidden units on a graph, its members' graphs) -> values for each node
Measure = Callable[[AttackerGroup, Callable[[ClientGraphs], tuple[Tensor, Tensor]], ClientGraphs], Tensor]


def cluster_scores(attackers: ClientGraphs, groups: list[AttackerGroup], group_of: Tensor, classes: int) -> Tensor:
    """Distance to the nearest centre plus degree, each scaled to run from 0 to 1 over an attacker's pool."""

    def distances(group: AttackerGroup, run: Callable[..., tuple[Tensor, Tensor]], members: ClientGraphs) -> Tensor:
        return torch.cdist(run(members)[1], _centres(run(group.graph)[1], classes, group.seed)).amin(1)[:, None]

    with warnings.catch_warnings():
        # An empty cluster keeps its centre, which does no harm here.
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        nearest = _measured(attackers, groups, group_of, classes, distances, 1)[:, 0]
    return _scaled(nearest, attackers) + _scaled(attackers.graph.degrees().float(), attackers)


def entropy_scores(attackers: ClientGraphs, groups: list[AttackerGroup], group_of: Tensor, classes: int) -> Tensor:
    """A node's rank by falling entropy, among the nodes of its attacker's pool that are given the same class. So the
    lowest scores take the classes in rotation."""
    logits = _measured(attackers, groups, group_of, classes, lambda _, run, members: run(members)[0], classes)
    entropy = torch.special.entr(logits.softmax(1)).sum(1)
    cells = 2 * (attackers.owners() * classes + logits.argmax(1)) + pool_of(attackers)
    order = sorted_by(cells, -entropy)
    ranks = torch.arange(len(order), device=order.device) - torch.searchsorted(cells[order], cells[order])
    return ranks[order.argsort()]


def _measured(
    attackers: ClientGraphs, groups: list[AttackerGroup], group_of: Tensor, classes: int, measure: Measure, width: int
) -> Tensor:
    values = torch.zeros(attackers.graph.num_nodes, width, device=attackers.device)

    def fill(number: int) -> None:
        group, members = groups[number], (group_of == number).nonzero().flatten()
        if not len(group.nodes):
            return
        net = surrogate_for(group.graph, classes, group.seed).requires_grad_(False)
        net.load_state_dict(
            group.trained("encoders", {"classes": classes}, lambda: train_encoder(group.graph, classes, group.seed))
        )
        found = measure(group, lambda part: net.run(part.features, part.graph.edge_index()), attackers.select(members))
        values[ragged.gather(attackers.ptr, members)[0]] = found

    side_by_side(fill, range(len(groups)))
    return values


def _centres(embeddings: Tensor, count: int, seed: int) -> Tensor:
    from scipy.cluster.vq import kmeans2

    count = min(count, len(embeddings.unique(dim=0)))
    points = embeddings.double().cpu().numpy()
    centres, _ = kmeans2(points, count, KMEANS_STEPS, minit="++", seed=seeds.numpy_rng(seed, "centres"))
    return torch.from_numpy(centres).to(embeddings)


def _scaled(values: Tensor, clients: ClientGraphs) -> Tensor:
    owner, pool = clients.graph.graph_of_node(), pool_of(clients)
    low, high = (
        values.new_zeros(len(clients)).scatter_reduce(0, owner[pool], values[pool], how, include_self=False)[owner]
        for how in ("amin", "amax")
    )
    return (values - low) / (high - low).clamp(min=1e-12)
