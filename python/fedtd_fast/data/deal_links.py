"""From a whole graph to its clients' subgraphs, each with its edges split and as many non-links held out."""

from dataclasses import replace

import numpy as np
import scipy.sparse
import torch

from fedtd_fast import seeds
from fedtd_fast.config import Config
from fedtd_fast.data import deal_graph
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.data.link_graphs import CLASS_NAMES, HeldOut, LinkFederation, LinkGraphs
from fedtd_fast.data.partitions.base import EVERYBODY, NOBODY, Deal, Partition, ranks_within
from fedtd_fast.data.sources import DEGREE_NAMES, Graph, GraphSource, degree_codes
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.pairs import NonEdges, edge_counts, non_edge_counts, pairs_of

# The shares are those of PyG's example.
LINK_DEFAULTS = {"train_share": 0.85, "validation_share": 0.05, "test_share": 0.1, "split": "random"}
_OF_NODES_ONLY = {"split": "random", "rounding": None, "test_split": "all", "shared_roles": "same"}
_IN_ORDER = np.array([Role.CLEAN_TEST, Role.VALIDATION, Role.UNUSED, Role.TRAIN], np.uint8)


def deal_links(graph: Graph, source: GraphSource, partition: Partition, config: Config) -> LinkFederation:
    _refuse_settings_of_nodes(source, partition)
    fingerprint = graph.fingerprint()
    if source.largest_component:
        graph = deal_graph.largest_component(graph)
    deal = deal_graph.deal_nodes(graph, partition, config)
    edges = np.stack(scipy.sparse.triu(graph.adjacency, format="csr").nonzero())
    roles = _roles(edges, deal, source, config.seed)

    def held(pairs: np.ndarray) -> Graphs:
        return deal_graph.induced_subgraphs(_adjacency(pairs, graph), deal)

    known = held(edges)
    train, validation, test = (held(edges[:, roles == at]) for at in (Role.TRAIN, Role.VALIDATION, Role.CLEAN_TEST))
    usable = (edge_counts(train) > 0) & (non_edge_counts(known) > edge_counts(validation) + edge_counts(test))
    train, validation, test = (_only(usable, part) for part in (train, validation, test))
    if not len(test.neighbors):
        raise InputError(
            "no client has enough edges to split into training and test edges, beside as many pairs that are not "
            "linked. Use fewer clients, or --partition metis."
        )
    non_links = _non_links(known, validation, test, config.seed)
    barred = held(np.concatenate([edges, *(deal.items[pairs_of(part).numpy()] for part in non_links)], 1))

    if graph.feature_names == DEGREE_NAMES:
        # A node's degree would give away that one of its edges is held out.
        visible = _adjacency(edges[:, (roles != Role.CLEAN_TEST) & (roles != Role.VALIDATION)], graph)
        graph = replace(graph, features=degree_codes(visible)[0])
    if source.row_normalize:
        graph = deal_graph.row_normalized(graph)
    features = Features.from_matrix(graph.features[deal.items]).with_length(source.row_length)
    labels = torch.full((len(deal.items),), UNLABELLED, dtype=torch.int32)
    nodes = features, labels, torch.zeros_like(labels, dtype=torch.uint8)
    left_out = (
        f"{int((~usable).sum()):,} of {len(usable):,} clients have too few edges to split, or too few pairs that are "
        "not linked, so they neither train nor are scored."
    )
    return LinkFederation(
        LinkGraphs(train, *nodes, links=train, barred=barred),
        len(CLASS_NAMES),
        fingerprint=fingerprint,
        notes=(*graph.notes, *(graph.dropped if source.own else ()), *deal.notes, *[left_out] * (not usable.all())),
        class_names=CLASS_NAMES,
        feature_names=graph.feature_names,
        client_names=deal.client_names,
        edges_kept=deal_graph.edges_kept(graph.adjacency, deal.owner, False),
        validation=HeldOut(ClientGraphs(train, *nodes), validation, non_links[0]),
        test=HeldOut(ClientGraphs(_like(known, pairs_of(train), pairs_of(validation)), *nodes), test, non_links[1]),
    )


def _refuse_settings_of_nodes(source: GraphSource, partition: Partition) -> None:
    if partition.one_hop:
        raise InputError("partition.one_hop cannot be used on links: a copied neighbour gives away its held-out edge.")
    for name, usual in _OF_NODES_ONLY.items():
        if (value := getattr(source, name)) not in (usual, None):
            raise InputError(f"data.{name}={value} is for a split of labelled nodes, but --task links splits edges.")


def _roles(edges: np.ndarray, deal: Deal, source: GraphSource, seed: int) -> np.ndarray:
    """Each edge has one role, also where several clients hold it. A share above 0 gets at least one of a client's."""
    near, far = deal.owner[edges]
    together = ((near == far) | (near == EVERYBODY) | (far == EVERYBODY)) & (near != NOBODY) & (far != NOBODY)
    groups = np.where(together, np.maximum(near, far), NOBODY) - EVERYBODY
    if source.split_seed is not None:
        groups, together, seed = np.zeros_like(groups), np.ones_like(together), source.split_seed
    sizes, unused = np.bincount(groups), 1 - source.train_share - source.validation_share - source.test_share
    held_out = (np.maximum(np.floor(at * sizes + 0.5), at > 0) for at in (source.test_share, source.validation_share))
    ends = np.cumsum([*held_out, np.floor(unused * sizes + 1e-9)], 0)
    ranks = ranks_within(groups, seeds.numpy_rng(seed, "edge roles"))
    roles = _IN_ORDER[sum(ranks >= end[groups] for end in ends)]
    return np.where(together & (sizes > ends[-1])[groups], roles, Role.UNUSED)


def _non_links(known: Graphs, validation: Graphs, test: Graphs, seed: int) -> tuple[Graphs, Graphs]:
    """For validation and for test, with none in both."""
    counts = edge_counts(validation) + edge_counts(test)
    pairs = NonEdges(known, counts).pairs(seeds.torch_rng(seed, "non-links"))
    owner = ragged.owners(ragged.ptr_of(counts))
    ranks = torch.from_numpy(ranks_within(owner.numpy(), seeds.numpy_rng(seed, "non-link roles")))
    tested = ranks < edge_counts(test)[owner]
    return _like(known, pairs[:, ~tested]), _like(known, pairs[:, tested])


def _only(clients: torch.Tensor, graphs: Graphs) -> Graphs:
    """With the edges of the flagged clients alone."""
    pairs = pairs_of(graphs)
    return graphs if clients.all() else _like(graphs, pairs[:, clients[graphs.graph_of_node()[pairs[0]]]])


def _like(graphs: Graphs, *pairs: torch.Tensor) -> Graphs:
    return Graphs.from_edge_index(torch.cat(pairs, 1), graphs.num_nodes, graphs.ptr)


def _adjacency(pairs: np.ndarray, graph: Graph) -> scipy.sparse.csr_array:
    ends = np.concatenate([pairs, pairs[::-1]], 1)
    return scipy.sparse.csr_array((np.ones(ends.shape[1], bool), tuple(ends)), shape=graph.adjacency.shape)
