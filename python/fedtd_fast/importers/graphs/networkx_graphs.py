"""NetworkX graphs, in memory or from GraphML, GML and GEXF. Node attributes are as a table's columns."""

import io
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Graph
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats
from fedtd_fast.importers.columns import Columns
from fedtd_fast.importers.graphs.graph import OwnGraph, Parts
from fedtd_fast.importers.tables import Spreadsheet, Text, listed
from fedtd_fast.importers.tables.table import check_width
from fedtd_fast.importers.tables.text import Encoding
from fedtd_fast.importers.tensors import array_of

MAX_BYTES = 2**28
# NetworkX holds a graph in many times the bytes of its file.
GROWTH = 20


@dataclass
class NetworkX(Columns, OwnGraph):
    def read(self, config: Config) -> Graph:
        with formats.reading(path := Path("the graph")):
            return self.read_graph(config.dataset, path)

    def read_graph(self, graph: Any, path: Path) -> Graph:
        if not len(graph):
            raise InputError("it has no nodes.")
        table, number = _Attributes(graph, path), {node: number for number, node in enumerate(graph)}
        self.check_named([table])
        rows = self.rows_of(table)
        dropped, names = list(rows.features.dropped), rows.features.names
        if unused := {str(name) for *_, values in graph.edges(data=True) for name in values}:
            dropped.append(f"Edges carry no values, so these attributes are unused: {listed(sorted(unused))}.")
        # One vector is a matrix like any other, with no names.
        is_one_vector = len(names) > 1 and len({name.rpartition("[")[0] or name for name in names}) == 1
        parts = Parts(
            len(number),
            np.array([(number[source], number[target]) for source, target in graph.edges()], int).reshape(-1, 2).T,
            rows.features.matrix,
            rows.labels,
            rows.clients,
            pa.array([str(node) for node in graph], pa.large_string()),
            () if is_one_vector else names,
            tuple(dropped),
            split=rows.split,
        )
        return self.assemble(parts)


@dataclass
class GraphFile(NetworkX):
    def read(self, config: Config) -> Graph:
        import networkx

        path = folders.path_of(config.dataset)
        with formats.reading(path), warnings.catch_warnings(action="ignore"):
            formats.require_memory(GROWTH * formats.unpacked_size(path, MAX_BYTES))
            try:
                graph = self.parse(path)
            except networkx.NetworkXException as error:
                raise InputError(f"NetworkX refuses it: {str(error)[:200]}.") from error
            defaults = graph.graph.get("node_default", {})
            formats.check_size(len(graph) * sum(len(str(value)) + 8 for value in defaults.values()), MAX_BYTES)
            for values in graph.nodes.values():
                values.update({**defaults, **values})
            return self.read_graph(graph, path)

    def parse(self, path: Path) -> Any:
        raise NotImplementedError


class GraphMl(GraphFile):
    def parse(self, path: Path) -> Any:
        import networkx

        return networkx.read_graphml(_xml(path))


class Gexf(GraphFile):
    def parse(self, path: Path) -> Any:
        import networkx

        # Gephi has written more namespaces, and types of attribute, than NetworkX knows. Values are parsed later.
        content = re.sub(rb"(<gexf\b[^<>]*?)\sxmlns\s*=\s*(\"[^\"]*\"|'[^']*')", rb"\1", _xml(path).read(), count=1)
        content = re.sub(rb"<gexf\b", b'<gexf xmlns="http://www.gexf.net/1.2draft"', content, count=1)
        content = re.sub(rb"(<attribute\s[^<>]*?\btype\s*=\s*.)\w+", rb"\1string", content)
        graph = networkx.read_gexf(io.BytesIO(content))
        for values in graph.nodes.values():
            # NetworkX gives every node a label, if only None.
            if values.get("label", "") is None:
                del values["label"]
        return graph


@dataclass
class Gml(GraphFile):
    encoding: Encoding = "utf-8"
    """Any that Python knows, as `cp1252`. It is never guessed."""

    def parse(self, path: Path) -> Any:
        import networkx

        text = Text(path, self.encoding).read(growth=GROWTH)
        # Published files repeat edges, which NetworkX allows only in a multigraph.
        if not re.search(r"\bmultigraph\s+1", text):
            text = re.sub(r"\bgraph\s*\[", "graph [ multigraph 1 ", text, count=1)
        return networkx.parse_gml(text, label=None)

    def read_graph(self, graph: Any, path: Path) -> Graph:
        """GML numbers its nodes, and has their names as labels."""
        found, names = super().read_graph(graph, path), [values.get("label") for values in graph.nodes.values()]
        if None in names or len(set(map(str, names))) < len(names):
            return found
        return replace(found, ids=pa.array(map(str, names), pa.large_string()))


class _Attributes(Spreadsheet):
    def __init__(self, graph: Any, path: Path) -> None:
        self._nodes, rows = list(graph), list(graph.nodes.values())
        names = list(dict.fromkeys(name for values in rows for name in values))
        check_width(len(names))
        formats.require_memory(16 * len(names) * len(rows))
        # How a node is drawn.
        nested = {name for values in rows for name, value in values.items() if isinstance(value, dict)}
        names = [name for name in names if name not in nested]
        columns = {str(at): _column([values.get(name) for values in rows]) for at, name in enumerate(names)}
        # A table without columns would have no rows.
        super().__init__(path, [*map(str, names), ""], pa.table(columns | {"": pa.nulls(len(rows), pa.string())}))
        if nested:
            self.dropped.append(f"These attributes of nodes are unused: {listed(sorted(map(str, nested)))}.")

    def error(self, row: int, column: int, problem: str) -> InputError:
        place = f"node {repr(self._nodes[row])[:60]}, attribute {self.header[column][:60]!r}"
        return formats.unreadable(self.path, f"{place}: {problem}")

    def column(self, name: str, setting: str) -> int:
        if self.find(name) is None:
            have = listed(self.header[:-1]) or "none"
            raise formats.unreadable(self.path, f"no node has the attribute {name!r} ({setting}). They have: {have}.")
        return super().column(name, setting)


def _column(values: list[Any]) -> Any:
    """Lists of numbers if every value is one, and otherwise texts."""
    if any(isinstance(value, list | tuple | np.ndarray | torch.Tensor) for value in values):
        try:
            arrays = [None if value is None else array_of(value).ravel() for value in values]
        except InputError:
            return pa.array(map(str, values), pa.string())
        present = [array for array in arrays if array is not None]
        if all(array.size == 1 for array in present):
            values = [None if array is None else array.item() for array in arrays]
        elif all(array.dtype.kind in "biuf" for array in present):
            return pa.array(
                [None if array is None else array.astype(float) for array in arrays], pa.large_list(pa.float64())
            )
        else:
            return pa.array(map(str, values), pa.string())
    plain = (value.item() if isinstance(value, np.generic) else value for value in values)
    # NaN differs from itself.
    return pa.array([None if value is None or value != value else str(value) for value in plain], pa.string())


def _xml(path: Path) -> io.BytesIO:
    from defusedxml import DefusedXmlException, ElementTree

    with Text(path).stream() as stream:
        content = stream.read()
    try:
        # Entities can swell a file without bound. They are declared before its first element.
        next(ElementTree.iterparse(io.BytesIO(content), events=("start",)))
    except DefusedXmlException as error:
        raise InputError("it declares XML entities, which are not read.") from error
    if len(re.findall(rb"<graph[\s>]", content)) > 1:
        raise InputError("it holds several graphs, or graphs inside nodes. Save the one to be used by itself.")
    return io.BytesIO(content)
