"""What all readers of the user's sets of graphs share."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from fedtd_fast.data.client_graphs import UNLABELLED
from fedtd_fast.data.graph_sets import GraphSet, GraphSetSource
from fedtd_fast.data.sources import MAX_CLASSES, Graph, degree_codes
from fedtd_fast.errors import InputError
from fedtd_fast.importers.labels import Coded
from fedtd_fast.importers.own_split import Given, OwnSplit
from fedtd_fast.importers.tables import listed


@dataclass(frozen=True, eq=False)
class Members:
    """A set of graphs as a format gives it. `edges` is [2, E], and numbers the nodes of all graphs together.

    `sizes`, `labels`, `clients` and `split` have a value per graph. The format counts its graphs from `first_id`.
    """

    sizes: np.ndarray
    edges: np.ndarray
    features: Any
    labels: np.ndarray | None
    split: Given
    clients: Coded | None = None
    feature_names: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    first_id: int = 0


@dataclass
class OwnGraphSet(OwnSplit, GraphSetSource):
    own: ClassVar[bool] = True

    def assemble(self, parts: Members) -> GraphSet:
        """Classes are numbered in the order of their labels. Graphs without nodes are left out."""
        nodes, kept, ids = int(parts.sizes.sum()), parts.sizes > 0, np.arange(len(parts.sizes)) + parts.first_id
        if not nodes:
            raise InputError("it has no nodes.")
        names, numbers = ([], np.full(kept.sum(), UNLABELLED)) if parts.labels is None else _classes(parts.labels[kept])
        if self.needs_labels and len(names) < 2:
            raise InputError(f"training needs labels of at least 2 classes, but it has {len(names)}.")
        features = np.zeros((nodes, 1)) if parts.features is None else parts.features
        union = Graph.from_arrays(parts.edges, features, np.zeros(nodes, int))
        # An undirected edge is usually listed from both ends, and nothing is lost by merging the two.
        dropped = [*union.dropped[: bool((parts.edges[0] == parts.edges[1]).any())], *parts.dropped]
        if not kept.all():
            dropped.append(f"Left out for being empty, with no nodes: graph {listed(ids[~kept])}.")
        notes = [f"Class 0, the default attack.target, has the label {name!r}." for name in names[:1] if name != "0"]
        features, feature_names = union.features, parts.feature_names
        if parts.features is None:
            features, feature_names = degree_codes(union.adjacency)
            notes.append("The graphs have no node features, so each node gets a one-hot code of its degree.")
        graphs = GraphSet(
            union.adjacency,
            features,
            numbers.astype(np.int32),
            len(names),
            (*notes, *parts.split.notes),
            tuple(names),
            feature_names,
            pa.array(ids[kept]).cast(pa.string()),
            dropped=tuple(dropped),
            split=None if parts.split.roles is None else parts.split.roles[kept],
            member_ptr=np.concatenate([[0], parts.sizes[kept].cumsum()]).astype(np.int32),
        )
        if parts.clients is None:
            return graphs
        return replace(graphs, groups=parts.clients.numbers[kept], group_names=parts.clients.names)


def _classes(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    found, numbers = np.unique(labels, return_inverse=True)
    if len(found) > MAX_CLASSES:
        raise InputError(f"it has {len(found):,} different labels, past the limit of {MAX_CLASSES:,}.")
    return list(map(str, found.tolist())), numbers
