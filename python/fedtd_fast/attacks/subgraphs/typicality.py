"""UGBA's choice of victims: nodes near the centre of a cluster of embeddings, and of low degree."""

import warnings

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.attacks.generators.training import throwaway_gcn, train_encoder
from fedtd_fast.attacks.subgraphs.crews import Crew, side_by_side
from fedtd_fast.attacks.subgraphs.victims import pool_of
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.ops import ragged

KMEANS_STEPS = 50


def cluster_scores(attackers: ClientGraphs, crews: list[Crew], crew_of: Tensor, classes: int) -> Tensor:
    """Distance to the nearest centre plus degree, each scaled to run from 0 to 1 over an attacker's pool."""
    distances = torch.zeros(attackers.graph.num_nodes, device=attackers.device)

    def measure(number: int) -> None:
        crew, members = crews[number], (crew_of == number).nonzero().flatten()
        if not len(crew.nodes):
            return
        net = throwaway_gcn(crew.graph, classes, crew.seed).requires_grad_(False)
        net.load_state_dict(
            crew.trained("encoders", {"classes": classes}, lambda: train_encoder(crew.graph, classes, crew.seed))
        )
        seen, everyone = (
            net.embed(part.features.times(net.weight1), part.graph.edge_index())
            for part in (crew.graph, attackers.select(members))
        )
        nearest = torch.cdist(everyone, _centres(seen, classes, crew.seed)).amin(1)
        distances[ragged.gather(attackers.ptr, members)[0]] = nearest

    with warnings.catch_warnings():
        # An empty cluster keeps its centre, which does no harm here.
        warnings.filterwarnings("ignore", "One of the clusters is empty")
        side_by_side(measure, range(len(crews)))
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
