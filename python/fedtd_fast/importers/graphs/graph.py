"""What all readers of the user's graphs share: matching edges to ids, missing parts, and the notes."""

import re
import unicodedata
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
import scipy.sparse

from fedtd_fast.data.client_graphs import UNLABELLED
from fedtd_fast.data.sources import Graph, GraphSource, degree_codes
from fedtd_fast.errors import InputError
from fedtd_fast.importers.gaps import Gaps
from fedtd_fast.importers.labels import Coded, Labelling, first_class_note, places_of, refuse_unless_classes
from fedtd_fast.importers.own_split import Given, OwnSplit
from fedtd_fast.importers.table_rows import TextRows
from fedtd_fast.importers.tables import Spreadsheet

# Past this, features are probably in their raw units.
LARGE_FEATURE = 1000
REFILLED = (
    "Those values come from this graph, since a saved model does not hold the ones that it was trained with. If the "
    "two differ much, fill the gaps in the file yourself."
)


@dataclass(frozen=True, eq=False)
class Parts:
    """A graph as a format gives it. `edges` is [2, E]; what the format lacks is None."""

    nodes: int
    edges: np.ndarray
    features: Any = None
    labels: Coded | None = None
    clients: Coded | None = None
    ids: Any = None
    feature_names: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    split: Given = field(default_factory=Given)


@dataclass
class OwnGraph(OwnSplit, Gaps, Labelling, GraphSource):
    own: ClassVar[bool] = True

    binarize: bool = False
    """Positive features become 1."""
    featureless: Literal["degree", "identity"] = "degree"
    """If a graph has no features, each node gets a one-hot code of its `degree`, in 32 steps, or of its `identity`. A
    model of identities fits no other graph."""

    def assemble(self, parts: Parts) -> Graph:
        if not parts.nodes:
            raise InputError("it has no nodes.")
        labels = parts.labels or Coded(np.full(parts.nodes, UNLABELLED), ())
        for what, coded in (("labels", labels), ("clients", parts.clients)):
            if coded and len(coded.numbers) != parts.nodes:
                raise InputError(f"it has {len(coded.numbers):,} {what} for {parts.nodes:,} nodes, not one per node.")
        if parts.clients and parts.clients.numbers.min() < 0:
            raise InputError(f"node {parts.clients.numbers.argmin():,}, counted from 0, has no client.")
        if self.needs_labels and (found := np.count_nonzero(np.bincount(labels.numbers + 1)[1:])) < 2:
            raise InputError(f"training needs labels of at least 2 classes, but it has {found}.")
        if self.needs_labels:
            refuse_unless_classes(labels)
        featureless = parts.features is None or parts.features.shape == (parts.nodes, 0)
        features = np.zeros((parts.nodes, 1)) if featureless else parts.features
        features, gap_notes = self.filled(unfilled := self.checked(features, parts.nodes))
        is_estimated = bool(gap_notes) and isinstance(self.fill_gaps, str)
        graph = Graph.from_arrays(parts.edges, features, labels.numbers)
        self._binarized(graph.features)
        edgeless = () if graph.adjacency.nnz else ("The graph has no edges.",)
        graph = replace(
            graph,
            class_names=labels.names,
            feature_names=parts.feature_names,
            ids=parts.ids,
            unfilled=unfilled if is_estimated else None,
            split=parts.split.roles,
            groups=parts.clients.numbers if parts.clients else None,
            group_names=parts.clients.names if parts.clients else (),
            dropped=(*parts.dropped, *graph.dropped),
            notes=(
                *_label_notes(labels),
                *parts.notes,
                *parts.split.notes,
                *gap_notes,
                *[REFILLED] * (is_estimated and not self.for_training),
                *self._scale_notes(graph),
                *edgeless,
            ),
        )
        return self._with_made_up_features(graph) if featureless else graph

    def features_for_training(self, graph: Graph, visible: np.ndarray) -> scipy.sparse.csr_array:
        return graph.features if graph.unfilled is None else self._binarized(self.filled(graph.unfilled, visible)[0])

    def _binarized(self, features: scipy.sparse.csr_array) -> scipy.sparse.csr_array:
        """In place, under `data.binarize`."""
        if self.binarize:
            features.data[features.data > 0] = 1
        return features

    def _scale_notes(self, graph: Graph) -> tuple[str, ...]:
        largest = np.abs(graph.features.data).max(initial=0)
        note = f"Features reach {largest:,.6g} and are used unscaled. Training goes better with values near 1."
        return (note,) if largest > LARGE_FEATURE and not (self.row_normalize or self.row_length) else ()

    def _with_made_up_features(self, graph: Graph) -> Graph:
        if self.featureless == "degree":
            # A degree is the node's own attribute, and holds no label or feature of a neighbour. Counting it without
            # the test nodes would train on smaller degrees than the model meets afterwards.
            (features, names), what = degree_codes(graph.adjacency), "its degree in the whole graph"
        else:
            features = scipy.sparse.eye_array(len(graph.labels), dtype=np.float32, format="csr")
            names, what = tuple(f"node {name}" for name in graph.node_ids()), "its own id"
        note = f"The graph has no features, so each node gets a one-hot code of {what} (data.featureless)."
        return replace(graph, features=features, feature_names=names, notes=(*graph.notes, note))


@dataclass
class GraphWithIds(TextRows, OwnGraph):
    unknown_ids: Literal["refuse", "drop"] = "refuse"
    """What to do with an edge that names an unknown node: `refuse` the file, or `drop` the edge with a note."""

    def edges_of(
        self, table: Spreadsheet, ends: tuple[int, int], ids: Any, nodes: Spreadsheet
    ) -> tuple[np.ndarray, list[str]]:
        """The edges by node number, and what was dropped."""
        texts = [table.filled_text(column) for column in ends]
        edges = places_of(pa.chunked_array(texts), ids).reshape(2, len(table))
        known = (edges >= 0).all(0)
        if known.all():
            return edges, list(table.dropped)
        row, unknown = int(known.argmin()), len(table) - int(known.sum())
        side = int(edges[0, row] >= 0)
        name = texts[side][row].as_py()
        if self.unknown_ids == "refuse":
            alike = next((other for other in ids.to_pylist() if _loosely(other) == _loosely(name)), None)
            hint = "" if alike is None else f" It has {alike[:40]!r}, but ids must match as typed."
            advice = f"To leave out such edges ({unknown:,} in all), set data.unknown_ids=drop."
            raise table.error(row, ends[side], f"{name[:40]!r} is not an id in {nodes.path.name}.{hint} {advice}")
        lost = f"{unknown:,} edges in {table.path.name} name an unknown id, such as {name[:40]!r}, and were left out."
        return edges[:, known], [*table.dropped, lost]


def edges_of_matrix(matrix: Any, nodes: int, name: str) -> tuple[np.ndarray, list[str]]:
    """From a dense or sparse adjacency matrix, with a note of what was dropped."""
    if matrix.shape != (nodes, nodes) or matrix.dtype.kind not in "biuf":
        raise InputError(f"the adjacency has shape {matrix.shape}, but there are {nodes:,} nodes.")
    entries = scipy.sparse.coo_array(matrix if scipy.sparse.issparse(matrix) else matrix.astype(np.float32))
    if not np.isfinite(entries.data).all():
        raise InputError(f"the adjacency {name} holds a value that is NaN or infinite.")
    is_weighted = not np.isin(entries.data, (0, 1)).all()
    return np.stack(entries.nonzero()), [f"Edges carry no values, so the weights in {name} are unused."] * is_weighted


def whole_numbers(edges: np.ndarray) -> np.ndarray:
    """Many programs have only floats to number nodes with."""
    if edges.dtype.kind != "f":
        return edges
    if (
        wrong := ~(np.abs(edges) <= 2.0 ** min(53, np.finfo(edges.dtype).nmant + 1)) | (edges != np.floor(edges))
    ).any():
        raise InputError(
            f"an edge names the node {edges[wrong][0]:g}, which is no exact whole number in {edges.dtype}."
        )
    return edges.astype(np.int64)


def _loosely(name: str) -> str:
    return re.sub(r"^0+|[.,]0+$", "", unicodedata.normalize("NFKC", name).casefold()).lstrip("0")


def _label_notes(labels: Coded) -> tuple[str, ...]:
    if not labels.names:
        return labels.notes
    unlabelled = int((labels.numbers == UNLABELLED).sum())
    note = f"{unlabelled:,} nodes have no label. They stay in the graph, and are neither trained on nor scored."
    return (first_class_note(labels), *labels.notes, *([note] if unlabelled else []))
