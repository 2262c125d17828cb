"""From a whole graph to its clients' induced subgraphs."""

from dataclasses import replace

import numpy as np
import scipy.sparse
import torch

from fedtd_fast import memory
from fedtd_fast.config import Config
from fedtd_fast.data import splits
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, GraphFederation, Role
from fedtd_fast.data.partitions.base import EVERYBODY, NOBODY, Deal, Partition
from fedtd_fast.data.roles import draw_roles
from fedtd_fast.data.sources import Graph, GraphSource
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import MAX_EDGES, MAX_NODES, Graphs


def deal_graph(graph: Graph, source: GraphSource, partition: Partition, config: Config) -> GraphFederation:
    fingerprint = graph.fingerprint()
    if source.largest_component:
        graph = largest_component(graph)
    if (graph := graph.without_empty_classes()).classes < 2:
        raise InputError(f"training needs labels of at least 2 classes, but the graph has {graph.classes}.")
    given, given_notes = splits.settled(source.split, graph.split, graph.labels != UNLABELLED)
    deal = deal_nodes(graph, partition, config)

    notes = [*graph.notes, *(graph.dropped if source.own else ()), *deal.notes, *given_notes]
    roles = draw_roles(deal, graph.labels, source, config.seed, given)
    if source.split == source.rounding == "random":
        notes.append("Clients round the sizes of their splits at random, as tiny ones must (data.rounding).")
    notes += overlap_notes(source, partition)
    visible = np.ones(len(graph.labels), bool)
    visible[deal.items[roles & splits.TEST > 0]] = False
    graph = replace(graph, features=source.features_for_training(graph, visible))
    if source.row_normalize:
        graph = row_normalized(graph)
    clients = ClientGraphs(
        induced_subgraphs(graph.adjacency, deal),
        Features.from_matrix(graph.features[deal.items]).with_length(source.row_length),
        torch.from_numpy(graph.labels[deal.items]),
        torch.from_numpy(roles),
    )
    if partition.one_hop:
        clients = with_one_hop(clients, graph, deal, _node_bytes(graph), source.row_length)
    return GraphFederation(
        clients,
        graph.classes,
        source.test_split == "halves",
        fingerprint,
        notes=tuple(notes),
        class_names=graph.class_names,
        feature_names=graph.feature_names,
        client_names=deal.client_names,
        edges_kept=edges_kept(graph.adjacency, deal.owner, partition.one_hop),
    )


def deal_nodes(graph: Graph, partition: Partition, config: Config) -> Deal:
    return partition.deal(
        graph.labels,
        config.clients,
        config.seed,
        item_bytes=_node_bytes(graph),
        groups=graph.groups,
        adjacency=graph.adjacency,
        group_names=graph.group_names,
    )


def _node_bytes(graph: Graph) -> int:
    return 64 + (16 * graph.features.nnz + 32 * graph.adjacency.nnz) // len(graph.labels)


def overlap_notes(source: GraphSource, partition: Partition) -> list[str]:
    by_client = source.split == "random" and source.split_seed is None
    if not (by_client and partition.overlap) or source.shared_roles == "same":
        return []
    items = f"{source.item}s"
    return [
        f"Clients split the shared {items} independently, so one's test {items} are another's training {items} and "
        "accuracy is inflated (data.shared_roles)."
    ]


def largest_component(graph: Graph) -> Graph:
    from scipy.sparse.csgraph import connected_components

    component = connected_components(graph.adjacency, directed=False)[1]
    kept = np.flatnonzero(component == np.bincount(component).argmax())
    if len(kept) == len(component):
        return graph
    lost = f"{len(component) - len(kept):,} nodes outside the largest component were left out (data.largest_component)."
    return replace(
        graph,
        adjacency=graph.adjacency[kept][:, kept].sorted_indices(),
        features=graph.features[kept],
        labels=graph.labels[kept],
        ids=None if graph.ids is None else graph.ids.take(kept),
        groups=None if graph.groups is None else graph.groups[kept],
        dropped=(*graph.dropped, lost),
        split=None if graph.split is None else graph.split[kept],
        unfilled=None if graph.unfilled is None else graph.unfilled[kept],
    )


def row_normalized(graph: Graph) -> Graph:
    """The absolute values of each row then sum to 1. Rows of zeros stay."""
    features = graph.features.copy()
    features.eliminate_zeros()
    features.data /= np.repeat(abs(features).sum(axis=1), np.diff(features.indptr))
    return replace(graph, features=features)


def induced_subgraphs(adjacency: scipy.sparse.csr_array, deal: Deal) -> Graphs:
    holders, rows = deal.holders(), adjacency[deal.items]
    client, owner = np.repeat(holders, np.diff(rows.indptr)), deal.owner[rows.indices]
    kept = np.flatnonzero((owner == client) | (owner == EVERYBODY))
    if len(holders) > MAX_NODES or len(kept) > 2 * MAX_EDGES:
        raise InputError(f"the clients together would pass the limit of {MAX_NODES:,} nodes or {MAX_EDGES:,} edges.")
    # A client's nodes keep their order, so each row stays sorted.
    total = len(deal.owner)
    neighbors = np.searchsorted(holders * total + deal.items, client[kept] * total + rows.indices[kept])
    offsets = np.searchsorted(kept, rows.indptr)
    return Graphs.unchecked(_int32(offsets), _int32(neighbors), _int32(deal.ptr))


def with_one_hop(clients: ClientGraphs, graph: Graph, deal: Deal, node_bytes: int, row_length: float) -> ClientGraphs:
    """Adds to each client the other clients' nodes that are joined to its own, with those edges and no label."""
    total, rows = len(deal.owner), graph.adjacency[deal.items]
    near = np.repeat(np.arange(len(deal.items)), np.diff(rows.indptr))
    client, owner = deal.holders()[near], deal.owner[rows.indices]
    outward = (owner >= 0) & (owner != client)
    keys, copy = np.unique(client[outward] * total + rows.indices[outward], return_inverse=True)
    memory.require(len(keys) * node_bytes, f"partition.one_hop, which copies {len(keys):,} nodes,")
    holders, originals = np.divmod(keys, total)
    edges = torch.from_numpy(np.stack([near[outward], len(deal.items) + copy]))
    features = Features.from_matrix(graph.features[originals]).with_length(row_length)
    grown = clients.attach(torch.from_numpy(holders), features, edges)

    tested = np.zeros(total, bool)
    tested[deal.items] = clients.has_role(splits.TEST).numpy()
    # Each client's copies follow its own nodes, in the order of `keys`.
    places = torch.from_numpy((np.arange(len(keys)) + deal.ptr[holders + 1])[tested[originals]])
    return replace(grown, roles=grown.roles.index_fill(0, places, Role.TEST_ELSEWHERE))


def edges_kept(adjacency: scipy.sparse.csr_array, owner: np.ndarray, one_hop: bool) -> float | None:
    if not adjacency.nnz:
        return None
    near, far = np.repeat(owner, np.diff(adjacency.indptr)), owner[adjacency.indices]
    together = one_hop | (near == far) | (near == EVERYBODY) | (far == EVERYBODY)
    return 100 * float((together & (near != NOBODY) & (far != NOBODY)).mean())


def _int32(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array).int()
