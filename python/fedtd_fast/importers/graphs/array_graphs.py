"""A graph as named arrays, in NumPy's `.npz` or MATLAB's `.mat`."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import scipy.sparse
from pydantic import Field

from fedtd_fast import memory
from fedtd_fast.config import Config
from fedtd_fast.data.sources import Graph
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats
from fedtd_fast.importers.bookkeeping import part_of
from fedtd_fast.importers.graphs.graph import OwnGraph, Parts, edges_of_matrix, whole_numbers
from fedtd_fast.importers.labels import Coded, texts_of
from fedtd_fast.importers.own_split import Given
from fedtd_fast.importers.samples.sample_arrays import ImageArrays, RowArrays, arrays_by_content
from fedtd_fast.importers.tables import listed
from fedtd_fast.settings import Count

# In order of preference. Letter case is ignored.
EDGE_LISTS = ("edges", "edge_index", "edge_list", "edgelist")
NAMES = {
    "edges": ("adj", *EDGE_LISTS, "adj_matrix", "adjacency", "network", "a", "w", "homo", "net"),
    "features": (
        *("attr_matrix", "attr", "node_features", "features", "x"),
        *("node_attr", "attributes", "feature", "feat", "feats", "fea", "attrb"),
    ),
    "label": ("labels", "node_labels", "target", "y", "node_label", "label", "gnd", "group", "class"),
    "client": ("client", "clients", "node_clients"),
}
SPARSE_PARTS = ("data", "indices", "indptr", "shape")
MAX_MAT_BYTES = 2**31


class _Arrays:
    """The arrays of an `.npz`, with the parts of a sparse matrix, such as `adj_data` or `adj.data`, under one name."""

    def __init__(self, file: formats.Npz) -> None:
        self._file = file
        self._prefixes = {name[:-7]: name[:-6] for name in file.names() if re.search(".[._]indptr$", name)}
        parts = {prefix + part for prefix in self._prefixes.values() for part in (*SPARSE_PARTS, "format")}
        self.names = [*self._prefixes, *(name for name in file.names() if name not in parts)]
        self.used: set[str] = set()

    def find(self, *wanted: str) -> str | None:
        spelled = {name.lower(): name for name in self.names} | {name: name for name in self.names}
        return next(filter(None, (spelled.get(name) or spelled.get(name.lower()) for name in wanted)), None)

    def __getitem__(self, name: str) -> Any:
        if (prefix := self._prefixes.get(name)) is None:
            value = self._file.value(name)
        else:
            layout = (
                self._file.texts(f"{prefix}format").astype(str).item() if f"{prefix}format" in self._file else "csr"
            )
            value = formats.checked_sparse(layout, *(self._file[prefix + part] for part in SPARSE_PARTS))
        self.used.add(name)
        return value


@dataclass
class NpzGraph(OwnGraph):
    edges_array: str | None = None
    """Unset, `edges` (E × 2), `edge_index` (2 × E), or an adjacency matrix: `adj`, `adj_matrix`, `Network`, `A`, `W`,
    `homo` and the like."""
    features_array: str | None = None
    """Unset, `x`, `features`, `node_features`, `attr`, `attr_matrix`, `Attributes`, `fea` and the like."""
    label_array: str | None = None
    """One value or a one-hot row per node. Unset, `y`, `labels`, `node_labels`, `target`, `Label`, `gnd`, `group` and
    the like."""
    label_array_column: Count | None = None
    """Which column of that array, counted from 1, if it holds several facts about each node."""

    @classmethod
    def reader_for(cls, path: Path) -> type:
        """Without edges, the arrays may be images, or rows that are split in advance."""
        with contextlib.suppress(InputError), formats.reading(path), formats.Npz(path) as file:
            inputs = arrays_by_content(file.names())["inputs"]
            if inputs and not _Arrays(file).find(*NAMES["edges"]):
                if len(file.shape(inputs[max(inputs)])) > 2:
                    return ImageArrays
                return RowArrays if len(inputs) > 1 else cls
        return cls

    def read(self, config: Config) -> Graph:
        path = folders.path_of(config.dataset)
        with formats.reading(path):
            return self.read_npz(path)

    def read_npz(self, path: Path) -> Graph:
        with formats.Npz(path) as file:
            return self.assemble(self._parts(_Arrays(file)))

    def from_zero(self, numbers: np.ndarray, nodes: int) -> np.ndarray:
        return numbers

    def _name(self, arrays: _Arrays, role: str, *, needed: bool = False) -> str | None:
        given = getattr(self, f"{role}_array", None)
        if (name := arrays.find(*([given] if given else NAMES[role]))) is None and (needed or given):
            usual = repr(given) if given else f"with a usual name for its {role}, such as {listed(NAMES[role][:3])}"
            raise InputError(f"it has no array {usual} (data.{role}_array), only {listed(arrays.names, 20)}.")
        return name

    def _parts(self, arrays: _Arrays) -> Parts:
        edge_name, label_name = (
            self._name(arrays, "edges", needed=True),
            self._name(arrays, "label", needed=self.needs_labels),
        )
        assert edge_name
        features = arrays[name] if (name := self._name(arrays, "features")) else None
        features = features[:, None] if features is not None and features.ndim == 1 else features
        labels = _named(self._classes(_by_node(arrays[label_name])), arrays) if label_name else None
        client_name = self._name(arrays, "client")
        clients = self.values_of_texts(texts_of(_by_node(arrays[client_name])), "clients") if client_name else None
        nodes = features.shape[0] if features is not None else len(labels.numbers) if labels else 0

        edges, dropped = arrays[edge_name], list[str]()
        is_list = edge_name.lower() in EDGE_LISTS or (self.edges_array and edges.shape != (nodes, nodes))
        if scipy.sparse.issparse(edges) or not is_list:
            nodes = nodes or edges.shape[0]
            edges, dropped = edges_of_matrix(edges, nodes, edge_name)
        else:
            as_rows = edges.shape[1:] == (2,) and (edge_name == "edges" or len(edges) != 2)
            edges = (
                self.from_zero(whole_numbers(edges.T if as_rows else edges), nodes)
                if edges.size
                else np.zeros((2, 0), int)
            )
        formats.require_memory(32 * nodes)
        split = self._split(arrays, nodes)
        if unused := [name for name in arrays.names if name not in arrays.used]:
            dropped.append(f"These arrays are unused: {listed(unused, 30)}.")
        return Parts(nodes, edges, features, labels, clients, dropped=tuple(dropped), split=split)

    def _classes(self, labels: np.ndarray) -> Coded:
        columns = labels.shape[1] if labels.ndim == 2 else 1
        if (column := self.label_array_column) is not None:
            if column > columns:
                raise InputError(f"data.label_array_column is {column}, but the labels have {columns:,} column(s).")
            return self.classes_of_array(labels[:, column - 1] if labels.ndim == 2 else labels)
        try:
            return self.classes_of_array(labels)
        except InputError as error:
            if columns == 1:
                raise
            raise InputError(f"{error} Name one column in data.label_array_column, counted from 1.") from error

    def _split(self, arrays: _Arrays, nodes: int) -> Given:
        return self.split_of_arrays(arrays.names, lambda name: _by_node(arrays[name]), nodes)


@dataclass
class MatGraph(NpzGraph):
    """MATLAB counts from 1, though many files that are written from Python do not."""

    first_node: Annotated[int, Field(ge=0, le=1)] | None = None
    """Whether a list of edges counts from 0 or from 1. Asked for where it could be either."""

    @classmethod
    def reader_for(cls, path: Path) -> type:
        return cls

    def read(self, config: Config) -> Graph:
        path = folders.path_of(config.dataset)
        with formats.reading(path), tempfile.TemporaryDirectory() as scratch:
            formats.check_size(size := path.stat().st_size, MAX_MAT_BYTES)
            # SciPy's reader is native code that a damaged file can crash, so it gets a process of its own.
            script, converted = Path(__file__).with_name("mat_to_npz.py"), Path(scratch, "arrays.npz")
            command = [sys.executable, "-P", script, path.absolute(), converted, MAX_MAT_BYTES, memory.budget()]
            try:
                ran = subprocess.run(
                    list(map(str, command)),
                    capture_output=True,
                    env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                    timeout=120 + size / 1e6,
                )
            except subprocess.TimeoutExpired as error:
                raise InputError(f"SciPy's reader had not finished it after {error.timeout:.0f} seconds.") from error
            if ran.returncode:
                raise InputError(
                    ran.stdout.decode(errors="replace").strip() or "it is damaged: SciPy's reader crashed."
                )
            return self.read_npz(converted)

    def from_zero(self, numbers: np.ndarray, nodes: int, what: str = "edges") -> np.ndarray:
        if self.first_node is None and numbers.min() > 0 and numbers.max() < nodes:
            raise InputError(f"its {what} could count the nodes from 0 or from 1. Set data.first_node.")
        return numbers - (int(numbers.min() > 0) if self.first_node is None else self.first_node)

    def _split(self, arrays: _Arrays, nodes: int) -> Given:
        """Lists of nodes count from 0 or from 1, all alike."""
        found = {name: _by_node(arrays[name]) for name in arrays.names if self.seeks_split and part_of(name)}
        lists = {name: items for name, items in found.items() if items.dtype.kind in "iuf" and items.max(initial=0) > 1}
        if lists:
            numbers = whole_numbers(np.concatenate(list(lists.values()), axis=None))
            first = numbers[0] - self.from_zero(numbers, nodes, "split")[0]
            found |= {name: items - first for name, items in lists.items()}
        return self.split_of_arrays(arrays.names, lambda name: found.get(name, _by_node(arrays[name])), nodes)


def _by_node(values: Any) -> np.ndarray:
    """Dense, and flat if it is one row or one column."""
    if scipy.sparse.issparse(values):
        formats.require_memory(16 * values.shape[0] * values.shape[1])
        values = values.toarray()
    return values.ravel() if values.ndim == 2 and 1 in values.shape else values


def _named(labels: Coded, arrays: _Arrays) -> Coded:
    """The array `class_names` has a name for each class, or for each number from 0."""
    with contextlib.suppress(InputError):
        names = tuple(texts_of(_by_node(arrays["class_names"])).to_pylist())
        if len(set(names)) == len(names) and all(map(str.isdecimal, labels.names)):
            if len(names) == len(labels.names):
                return replace(labels, names=names)
            if all(int(number) < len(names) for number in labels.names):
                return replace(labels, names=tuple(names[int(number)] for number in labels.names))
    return labels
