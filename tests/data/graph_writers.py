"""Writes one graph in every format, with other libraries than our readers use wherever there are any."""

import functools
import gzip
import json
import zipfile
from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.io
import scipy.sparse
import torch

WRITERS = {}
# The `data.*` settings that a format's files need.
SETTINGS = {}


@dataclass
class Plain:
    edges: np.ndarray  # [E, 2]
    features: np.ndarray
    labels: np.ndarray

    @functools.cached_property
    def ids(self):
        """Any two of 7, 07 and 007 would be one node if they were read as numbers."""
        return np.array(["NA", *("0" * (node % 3) + str(node // 3) for node in range(1, len(self.labels)))])

    @property
    def words(self):
        return np.array([f"topic {label}" for label in self.labels])

    @functools.cached_property
    def _rows(self):
        texts = np.full(self.features.shape, "0", object)
        texts[self.features != 0] = [f"{value:.9g}" for value in self.features[self.features != 0]]
        return [",".join(row) for row in texts.tolist()]

    def rows(self, separator):
        return [row.replace(",", separator) for row in self._rows]


def writer(function):
    """`function(graph, folder)` returns what to pass as the dataset, if that is not the folder."""
    WRITERS[function.__name__] = lambda graph, folder: function(graph, folder) or str(folder)
    return function


def lines(path, rows):
    text = "".join(f"{row}\n" for row in rows).encode()
    path.write_bytes(gzip.compress(text, 1, mtime=0) if path.suffix == ".gz" else text)


def frames(graph):
    edges = pd.DataFrame(graph.ids[graph.edges], columns=["source", "target"])
    return pd.DataFrame({"id": graph.ids, "label": graph.words}), edges


def bare_tables(graph, folder):
    for name, frame in zip(("nodes", "edges"), frames(graph), strict=True):
        frame.to_csv(folder / f"{name}.csv", index=False)


def delimited(graph, folder, ending, separator):
    header = separator.join(["id", "label", *(f"f{column}" for column in range(graph.features.shape[1]))])
    rows = map(separator.join, zip(graph.ids, graph.words, graph.rows(separator), strict=True))
    lines(folder / f"nodes.{ending}", [header, *rows])
    frames(graph)[1].to_csv(folder / f"edges.{ending}", sep=separator, index=False)


@writer
def csv(graph, folder):
    delimited(graph, folder, "csv", ",")


@writer
def tsv(graph, folder):
    delimited(graph, folder, "tsv", "\t")


@writer
def parquet(graph, folder):
    nodes, edges = frames(graph)
    nodes.join(pd.DataFrame(graph.features).add_prefix("f")).to_parquet(folder / "nodes.parquet")
    edges.to_parquet(folder / "edges.parquet")


@writer
def parquet_of_lists(graph, folder):
    nodes, edges = frames(graph)
    nodes.assign(x=list(graph.features)).to_parquet(folder / "nodes.parquet")
    edges.to_parquet(folder / "edges.parquet")


@writer
def npy_features(graph, folder):
    bare_tables(graph, folder)
    np.save(folder / "features.npy", np.asfortranarray(graph.features))


@writer
def npz_features(graph, folder):
    bare_tables(graph, folder)
    np.savez(folder / "features.npz", graph.features)


for layout in ("csr", "csc", "coo"):

    def sparse_features(graph, folder, layout=layout):
        bare_tables(graph, folder)
        matrix = scipy.sparse.coo_array(graph.features).asformat(layout)
        scipy.sparse.save_npz(folder / "features.npz", matrix, compressed=False)

    sparse_features.__name__ = f"{layout}_features"
    writer(sparse_features)


@writer
def json_features(graph, folder):
    bare_tables(graph, folder)
    entries = [f"{json.dumps(name)}: [{row}]" for name, row in zip(graph.ids, graph.rows(","), strict=True)]
    (folder / "features.json").write_text("{" + ", ".join(reversed(entries)) + "}")


@writer
def gnn_benchmark(graph, folder):
    adjacency = scipy.sparse.csr_array((np.ones(len(graph.edges), bool), graph.edges.T), (len(graph.labels),) * 2)
    matrices = {"adj": adjacency, "attr": scipy.sparse.csr_array(graph.features)}
    parts = ("data", "indices", "indptr", "shape")
    arrays = {f"{name}_{part}": getattr(matrix, part) for name, matrix in matrices.items() for part in parts}
    np.savez(folder / "graph.npz", **arrays, labels=graph.labels)
    return str(folder / "graph.npz")


@writer
def npz_of_edges(graph, folder):
    np.savez(folder / "graph.npz", node_features=graph.features, node_labels=graph.labels, edges=graph.edges)
    return str(folder / "graph.npz")


@writer
def linqs(graph, folder):
    lines(folder / "g.content", map("\t".join, zip(graph.ids, graph.rows("\t"), graph.words, strict=True)))
    lines(folder / "g.cites", map("\t".join, graph.ids[graph.edges]))


@writer
def geom_gcn(graph, folder):
    rows = [f"{node}\t{row}\t{graph.labels[node]}" for node, row in enumerate(graph.rows(","))]
    lines(folder / "out1_node_feature_label.txt", ["node_id\tfeature\tlabel", *reversed(rows)])
    lines(folder / "out1_graph_edges.txt", ["node_id\tnode_id", *(f"{u}\t{v}" for u, v in graph.edges)])


@writer
def ogb(graph, folder):
    (raw := folder / "raw").mkdir()
    for stem, rows in {
        "edge": (f"{u},{v}" for u, v in graph.edges),
        "node-feat": graph.rows(","),
        "node-label": graph.labels,
        "num-node-list": [len(graph.labels)],
        "num-edge-list": [len(graph.edges)],
    }.items():
        lines(raw / f"{stem}.csv.gz", rows)


def pyg_data(graph, _=None):
    from torch_geometric.data import Data

    return Data(torch.tensor(graph.features), torch.tensor(graph.edges.T), y=torch.tensor(graph.labels))


def networkx_graph(graph, _=None):
    import networkx

    result = networkx.MultiDiGraph()
    for name, row, word in zip(graph.ids.tolist(), graph.features, graph.words, strict=True):
        result.add_node(name, x=row, label=word)
    result.add_edges_from(graph.ids[graph.edges].tolist())
    return result


def wide(graph):
    return pd.DataFrame(graph.features).add_prefix("f")


@writer
def edge_list(graph, folder):
    frames(graph)[0].join(wide(graph)).to_csv(folder / "town_target.csv", index=False)
    lines(folder / "town.edges.gz", ["# From To", *(f"{u}  {v} {{}}" for u, v in graph.ids[graph.edges])])


@writer
def wide_features(graph, folder):
    bare_tables(graph, folder)
    wide(graph).assign(id=graph.ids)[::-1].to_csv(folder / "features.csv", index=False)


@writer
def long_features(graph, folder):
    bare_tables(graph, folder)
    entries = [
        f"{graph.ids[row]},{column},{graph.features[row, column]:.9g}" for row, column in np.argwhere(graph.features)
    ]
    last = f"NA,{graph.features.shape[1] - 1},{graph.features[0, -1]:.9g}"
    lines(folder / "features.csv", ["node_id,feature_id,value", *entries, last])


@writer
def parquet_parts(graph, folder):
    nodes, edges = frames(graph)
    for name, frame in (("nodes", nodes.join(wide(graph))), ("edges", edges)):
        (parts := folder / f"{name}.parquet").mkdir()
        (parts / "_SUCCESS").touch()
        for number, rows in zip((2, 9, 10), np.array_split(np.arange(len(frame)), 3), strict=True):
            frame.iloc[rows].to_parquet(parts / f"part.{number}.parquet", index=False)


@writer
def workbook(graph, folder):
    nodes, edges = frames(graph)
    with pd.ExcelWriter(folder / "town.xlsx") as book:
        nodes.join(wide(graph)).to_excel(book, sheet_name="Nodes", index=False, startrow=2, startcol=1)
        edges.to_excel(book, sheet_name="Edges", index=False)
    return str(folder / "town.xlsx")


@writer
def archive(graph, folder):
    csv(graph, folder)
    with zipfile.ZipFile(folder / "town.zip", "w", zipfile.ZIP_DEFLATED) as packed:
        for path in sorted(folder.glob("*.csv")):
            packed.write(path, f"town/{path.name}")
            path.unlink()
    return str(folder / "town.zip")


for ending in ("graphml", "gml", "gexf"):

    def graph_file(graph, folder, ending=ending):
        import networkx

        saved = networkx.MultiDiGraph()
        for name, row, word in zip(
            graph.ids.tolist(), wide(graph).to_dict("records"), graph.words.tolist(), strict=True
        ):
            saved.add_node(name, **row, topic=word)
        saved.add_edges_from(graph.ids[graph.edges].tolist())
        getattr(networkx, f"write_{ending}")(saved, folder / f"town.{ending}")
        return str(folder / f"town.{ending}")

    graph_file.__name__ = ending
    writer(graph_file)
    SETTINGS[ending] = {"label_column": "topic"}


@writer
def matlab(graph, folder):
    adjacency = scipy.sparse.csc_matrix((np.ones(len(graph.edges)), graph.edges.T), (len(graph.labels),) * 2)
    arrays = {"Network": adjacency, "Attributes": graph.features, "Label": graph.labels[:, None] + 1.0}
    scipy.io.savemat(folder / "town.mat", arrays)
    return str(folder / "town.mat")


@writer
def saved_data(graph, folder):
    torch.save(pyg_data(graph), folder / "town.pt")
    return str(folder / "town.pt")


@writer
def pickled_npz(graph, folder):
    adjacency = scipy.sparse.csr_matrix((np.ones(len(graph.edges)), graph.edges.T), (len(graph.labels),) * 2)
    arrays = {"adj_matrix": adjacency, "node_attr": scipy.sparse.csc_matrix(graph.features)}
    np.savez(folder / "town.npz", **arrays, node_label=graph.words.astype(object))
    return str(folder / "town.npz")


FORMATS = WRITERS | {"pyg": pyg_data, "networkx": networkx_graph}


def random_graph(rng, nodes=12, width=3):
    """With self-loops, repeated edges, lone nodes, and every class."""
    features = rng.normal(size=(nodes, width)) * 10.0 ** rng.integers(-3, 4) * (rng.random((nodes, width)) < 0.6)
    labels = rng.permutation(np.arange(nodes) % rng.integers(2, min(nodes, 12) + 1))
    return Plain(rng.integers(nodes, size=(rng.integers(2 * nodes), 2)), features.astype(np.float32), labels)
