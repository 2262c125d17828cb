"""UGBA's choice of victims: nodes near the centre of a cluster of embeddings, and of low degree."""

import warnings

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.attacks.generators.training import throwaway_gcn, train_encoder
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup, side_by_side
from fedtd_fast.attacks.victims import pool_of
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.ops import ragged

KMEANS_STEPS = 50


def cluster_scores(attackers: ClientGraphs, groups: list[AttackerGroup], group_of: Tensor, classes: int) -> Tensor:
    """Distance to the nearest centre plus degree, each scaled to run from 0 to 1 over an attacker's pool."""
    distances = torch.zeros(attackers.graph.num_nodes, device=attackers.device)

    def measure(number: int) -> None:
        group, members = groups[number], (group_of == number).nonzero().flatten()
        if not len(group.nodes):
            return
        net = throwaway_gcn(group.graph, classes, group.seed).requires_grad_(False)
        net.load_state_dict(
            group.trained("encoders", {"classes": classes}, lambda: train_encoder(group.graph, classes, group.seed))
        )
        seen, everyone = (
            net.embed(part.features.times(net.weight1), part.graph.edge_index())
            for part in (group.graph, attackers.select(members))
        )
        nearest = torch.cdist(everyone, _centres(seen, classes, group.seed)).amin(1)
        distances[ragged.gather(attackers.ptr, members)[0]] = nearest

    with warnings.catch_warnings():
        # An empty cluster keeps its centre, which does no harm here.
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        side_by_side(measure, range(len(groups)))
    return _scaled(distances, attackers) + _scaled(attackers.graph.degrees().float(), attackers)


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
