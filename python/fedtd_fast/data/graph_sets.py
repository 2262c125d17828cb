"""A dataset of many small graphs with a label each, its settings, and how it is dealt to clients."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
import scipy.sparse
import torch

from fedtd_fast.config import Config, Kind
from fedtd_fast.data import copies, splits
from fedtd_fast.data.client_graphs import UNLABELLED, Role
from fedtd_fast.data.copies import Copies
from fedtd_fast.data.deal_graph import overlap_notes, row_normalized
from fedtd_fast.data.partitions.base import Deal, Partition
from fedtd_fast.data.roles import draw_roles
from fedtd_fast.data.sources import Graph, GraphSource, digest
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
    paper: ClassVar[dict[str, Any]] = {"train_share": 0.8, "validation_share": 0.0, "copies": "apart"}

    largest_component: bool = field(default=False, init=False)
    train_share: Share = 0.7
    validation_share: Share = 0.1
    rounding: Literal["down", "random"] | None = "random"
    """A client rounds those counts `down`, or at `random` so that the shares hold on average."""
    copies: Copies = "together"
    """Graphs that are the same but for the order of their nodes stay `together` on one side of a split that is drawn.
    `apart` splits them as any."""

    @abstractmethod
    def read(self, config: Config) -> GraphSet: ...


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
    roles, split_notes = _roles(graphs, source, deal, config.seed)
    offsets, neighbors = torch.from_numpy(edges.indptr).int(), torch.from_numpy(edges.indices).int()
    together = WholeGraphs(
        Graphs.unchecked(offsets, neighbors, offsets.new_tensor([0, edges.shape[0]])),
        Features.from_matrix(features).with_length(source.row_length),
        torch.from_numpy(graphs.labels),
        roles.new_zeros(count),
        member_ptr=torch.from_numpy(graphs.member_ptr),
    )
    notes = (*graphs.notes, *(graphs.dropped if source.own else ()), *deal.notes)
    return WholeGraphFederation(
        replace(together.regrouped(torch.from_numpy(deal.items), torch.from_numpy(deal.ptr)), roles=roles),
        graphs.classes,
        source.test_split == "halves",
        fingerprint,
        notes=(*notes, *split_notes, *overlap_notes(source, partition)),
        class_names=graphs.class_names,
        feature_names=graphs.feature_names,
        client_names=deal.client_names,
    )


def _roles(graphs: GraphSet, source: GraphSetSource, deal: Deal, seed: int) -> tuple[torch.Tensor, list[str]]:
    given, notes = splits.settled(source.split, graphs.split, graphs.labels != UNLABELLED)
    first = copies.first_graphs(graphs.adjacency, graphs.features, graphs.member_ptr)
    if given is None:
        has_room = len(np.unique(first)) * min(source.train_share, source.test_share) >= 1
        first, said = copies.kept_together(first, source.copies, has_room, "graphs")
    else:
        said = copies.shared_by_split(first, given == Role.TRAIN, given == splits.TEST, "graphs")
    return torch.from_numpy(draw_roles(deal, graphs.labels, source, seed, given, first)), notes + said


def _check_total(edges: scipy.sparse.csr_array, member_ptr: np.ndarray, members: np.ndarray) -> None:
    nodes, ends = (np.diff(starts)[members].sum(dtype=np.int64) for starts in (member_ptr, edges.indptr[member_ptr]))
    if nodes > MAX_NODES or ends > 2 * MAX_EDGES:
        raise InputError(f"the clients together would pass the limit of {MAX_NODES:,} nodes or {MAX_EDGES:,} edges.")
