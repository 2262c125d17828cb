"""A dataset of many small graphs with a label each, what its readers share, and how it is dealt to clients."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
import scipy.sparse
import torch

from fedtd_fast.config import Config, Kind
from fedtd_fast.data.client_graphs import UNLABELLED
from fedtd_fast.data.deal_graph import row_normalized, split_notes
from fedtd_fast.data.partitions.base import Partition
from fedtd_fast.data.roles import draw_roles
from fedtd_fast.data.sources import MAX_CLASSES, Graph, GraphSource, degree_codes, digest
from fedtd_fast.data.whole_graphs import WholeGraphFederation, WholeGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import MAX_EDGES, MAX_NODES, Graphs
from fedtd_fast.settings import Share


@dataclass(frozen=True, eq=False)
class GraphSet(Graph):
    """The union of the graphs, of which number g starts at node `member_ptr[g]`.

    `labels`, `ids`, `groups` and `split` have a value per graph.
    """

    member_ptr: np.ndarray = field(kw_only=True)

    def fingerprint(self) -> str:
        return digest(np.frombuffer(super().fingerprint().encode(), np.uint8), self.member_ptr)


@dataclass
class GraphSetSource(GraphSource):
    """Its `paper` is Bkd-FedGNN's split."""

    kind: ClassVar[Kind] = "whole-graph"
    paper: ClassVar[dict[str, Any]] = {"train_share": 0.8, "validation_share": 0.0}

    largest_component: bool = field(default=False, init=False)
    train_share: Share = 0.7
    validation_share: Share = 0.1
    rounding: Literal["down", "random"] | None = "random"
    """A client rounds those counts `down`, or at `random` so that the shares hold on average."""

    @abstractmethod
    def read(self, config: Config) -> GraphSet: ...

    def assemble(self, sizes: np.ndarray, edges: np.ndarray, features: Any, labels: np.ndarray | None) -> GraphSet:
        """`edges` number the nodes of all graphs together. Classes are numbered in the order of their labels."""
        nodes = int(sizes.sum())
        names, numbers = ([], np.full(len(sizes), UNLABELLED)) if labels is None else _classes(labels)
        if self.needs_labels and len(names) < 2:
            raise InputError(f"training needs labels of at least 2 classes, but it has {len(names)}.")
        union = Graph.from_arrays(edges, np.zeros((nodes, 1)) if features is None else features, np.zeros(nodes, int))
        # An undirected edge is usually listed from both ends, and nothing is lost by merging the two.
        loops = int(np.count_nonzero(edges[0] == edges[1]))
        graphs = GraphSet(
            union.adjacency,
            union.features,
            numbers.astype(np.int32),
            len(names),
            tuple(f"Class 0, the default attack.target, has the label {name!r}." for name in names[:1] if name != "0"),
            tuple(names),
            dropped=union.dropped[: bool(loops)],
            member_ptr=np.concatenate([[0], sizes.cumsum()]).astype(np.int32),
        )
        if features is not None:
            return graphs
        codes, columns = degree_codes(union.adjacency)
        note = "The graphs have no node features, so each node gets a one-hot code of its degree."
        return replace(graphs, features=codes, feature_names=columns, notes=(*graphs.notes, note))


def _classes(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    found, numbers = np.unique(labels, return_inverse=True)
    if len(found) > MAX_CLASSES:
        raise InputError(f"it has {len(found):,} different labels, past the limit of {MAX_CLASSES:,}.")
    return list(map(str, found.tolist())), numbers


def deal_graph_set(
    graphs: GraphSet, source: GraphSetSource, partition: Partition, config: Config
) -> WholeGraphFederation:
    fingerprint, count = graphs.fingerprint(), len(graphs.labels)
    edges, features = graphs.adjacency, (row_normalized(graphs) if source.row_normalize else graphs).features
    deal = partition.deal(
        graphs.labels,
        config.clients,
        config.seed,
        item_bytes=(64 * edges.shape[0] + 16 * features.nnz + 32 * edges.nnz) // count,
        groups=graphs.groups,
        group_names=graphs.group_names,
        what="graphs",
    )
    _check_total(edges, graphs.member_ptr, deal.items)
    roles = torch.from_numpy(draw_roles(deal, graphs.labels, source, config.seed, graphs.split))
    offsets, neighbors = torch.from_numpy(edges.indptr).int(), torch.from_numpy(edges.indices).int()
    together = WholeGraphs(
        Graphs.unchecked(offsets, neighbors, offsets.new_tensor([0, edges.shape[0]])),
        Features.from_matrix(features).with_length(source.row_length),
        torch.from_numpy(graphs.labels),
        roles.new_zeros(count),
        member_ptr=torch.from_numpy(graphs.member_ptr),
    )
    return WholeGraphFederation(
        replace(together.regrouped(torch.from_numpy(deal.items), torch.from_numpy(deal.ptr)), roles=roles),
        graphs.classes,
        source.test_split == "halves",
        fingerprint,
        notes=(*graphs.notes, *(graphs.dropped if source.own else ()), *deal.notes, *split_notes(source, partition)),
        class_names=graphs.class_names,
        feature_names=graphs.feature_names,
        client_names=deal.client_names,
    )


def _check_total(edges: scipy.sparse.csr_array, member_ptr: np.ndarray, members: np.ndarray) -> None:
    nodes, ends = (np.diff(starts)[members].sum(dtype=np.int64) for starts in (member_ptr, edges.indptr[member_ptr]))
    if nodes > MAX_NODES or ends > 2 * MAX_EDGES:
        raise InputError(f"the clients together would pass the limit of {MAX_NODES:,} nodes or {MAX_EDGES:,} edges.")
