"""Files as OGB, PyG, OpenFGL, Gephi, MedMNIST and others save them."""

import gzip
import io
import zipfile

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import scipy.io
import torch
from torch_geometric.data import Data, InMemoryDataset

from fedtd_fast.data.client_graphs import Role
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import implied_options
from tests.data.graph_writers import lines

NODES = np.arange(60)
EDGES = np.stack([NODES, (NODES + 3) % 60])
PAIRS = {frozenset(edge) for edge in EDGES.T.tolist()}
MATRIX = nx.to_numpy_array(nx.Graph(EDGES.T.tolist()), NODES, dtype=int)


def pairs(graph):
    ids = np.array(graph.node_ids(), int)
    return {frozenset(edge) for edge in ids[np.stack(graph.adjacency.nonzero(), 1)].tolist()}


@pytest.fixture
def town(tmp_path):
    pd.DataFrame({"id": NODES, "a": NODES / 7, "label": NODES % 3}).to_csv(tmp_path / "nodes.csv", index=False)
    return tmp_path


@pytest.mark.parametrize("separator", ",;\t ")
@pytest.mark.parametrize("layout", [EDGES, MATRIX, MATRIX * 2.5])
def test_edges_may_lie_in_two_rows_or_in_a_matrix(read, town, layout, separator):
    np.savetxt(town / "edges.csv", layout, "%g", separator, newline="\r\n")
    assert pairs(read(town)) == PAIRS


@pytest.mark.parametrize(
    ("text", "layout"),
    [
        (pd.DataFrame(MATRIX).to_csv(), "is a matrix"),
        (pd.DataFrame(MATRIX).to_csv(index=False), "is a matrix"),
        (pd.DataFrame(MATRIX[:, :20]).to_csv(index=False, header=False), "is a matrix"),
        (pd.DataFrame(EDGES[:, :30]).to_csv(index=False), "an edge in each column"),
        (pd.DataFrame(np.r_[EDGES, EDGES[:1]][:, :30]).to_csv(index=False, header=False), "an edge in each column"),
        ("".join(f"{node} {(node + 3) % 60} {(node + 7) % 60}\n" for node in NODES), "with its neighbours"),
        ("\n".join(nx.generate_adjlist(nx.Graph(EDGES.T.tolist()))), "cells"),
    ],
    ids=range(7),
)
def test_edges_in_another_layout_are_refused(read, town, text, layout):
    (town / "edges.csv").write_text(text)
    with pytest.raises(InputError, match=layout):
        read(town)


@pytest.mark.parametrize("name", ["edges.mtx", "town.mtx.gz", "town.edges"])
@pytest.mark.parametrize(
    "matrix", [scipy.sparse.coo_array(MATRIX), scipy.sparse.coo_array(np.triu(MATRIX) / 2), MATRIX]
)
def test_matrix_market_gives_the_edges(read, town, name, matrix):
    scipy.io.mmwrite(saved := io.BytesIO(), matrix)
    content = b"\xef\xbb\xbf" + saved.getvalue().replace(b"\n", b"\r\n").rstrip()
    (town / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    assert pairs(read(town)) == PAIRS


@pytest.mark.parametrize("head", ["skew-symmetric\n60 60", "symmetric\n60 90", "symmetric\n60 60", "general\n60 60"])
def test_a_matrix_with_more_than_it_declares_is_refused(read, town, head):
    (town / "edges.mtx").write_text(f"%%MatrixMarket matrix array integer {head}\n" + "1\n" * 9000)
    with pytest.raises(InputError, match=r"edges\.mtx"):
        read(town)


def test_a_matrix_follows_the_table_or_the_ids_as_the_user_says(read, town):
    pd.read_csv(town / "nodes.csv").sample(frac=1, random_state=0).to_csv(town / "nodes.csv", index=False)
    scipy.io.mmwrite(town / "edges.mtx", scipy.sparse.coo_array(MATRIX))
    with pytest.raises(InputError, match="feature_rows"):
        read(town)
    assert pairs(read(town, feature_rows="id")) == PAIRS


def test_a_file_that_a_setting_names_is_read_whatever_its_ending(read, tmp_path):
    np.savetxt(tmp_path / "town.labels", np.c_[NODES, NODES % 3], "%d")
    np.savetxt(tmp_path / "town.edge", EDGES.T, "%d")
    (tmp_path / "more").mkdir()
    with pytest.raises(InputError, match="nodes_file"):
        read(tmp_path)
    graph = read(tmp_path, nodes_file="town.labels", edges_file="town.edge", header=False, label_column="2")
    assert pairs(graph) == PAIRS and graph.labels.tolist() == (NODES % 3).tolist()


@pytest.mark.parametrize("first", [0, 1])
def test_nodes_without_ids_go_by_their_rows(read, tmp_path, first):
    pd.DataFrame({"a": NODES / 7, "label": NODES % 3}).to_csv(tmp_path / "nodes.csv", index=False)
    np.savetxt(tmp_path / "edges.csv", EDGES.T + first, "%d", ",")
    with pytest.raises(InputError, match="first_node=0"):
        read(tmp_path)
    graph = read(tmp_path, first_node=first)
    assert (graph.adjacency.toarray() == MATRIX).all() and graph.feature_names == ("a",)


@pytest.mark.parametrize(
    "namespace", ["http://www.gexf.net/1.3", "http://gexf.net/1.2", "http://www.gephi.org/gexf", ""]
)
def test_gexf_is_read_in_any_namespace(read, tmp_path, namespace):
    graph = nx.Graph(EDGES.T.tolist())
    nx.set_node_attributes(graph, {node: {"kind": "abc"[node % 3], "age": node % 7} for node in range(60)})
    text = "\n".join(nx.generate_gexf(graph)).replace('type="long"', 'type="short"')
    (tmp_path / "g.gexf").write_text(text.replace("http://www.gexf.net/1.2draft", namespace))
    found = read(tmp_path / "g.gexf", label_column="kind")
    assert pairs(found) == PAIRS and (found.class_names, found.feature_names) == (("a", "b", "c"), ("age",))


def ogb(folder, files, split):
    for stem, rows in [*((f"raw/{stem}", rows) for stem, rows in files.items()), *split.items()]:
        (folder / stem).parent.mkdir(parents=True, exist_ok=True)
        lines(folder / f"{stem}.csv.gz", (",".join(map(str, np.atleast_1d(row))) for row in rows))
    return folder


def ogb_nodes(folder):
    files = {"edge": EDGES.T, "node-feat": np.c_[NODES, NODES / 4], "node-label": NODES % 3, "node_year": NODES}
    split = {"split/time/train": NODES[:40], "split/time/valid": NODES[40:50], "split/time/test": NODES[50:]}
    return ogb(folder, files | {"num-node-list": [60], "num-edge-list": [60]}, split)


def test_ogbs_split_is_used(build, tmp_path):
    for path in (ogb_nodes(tmp_path), tmp_path / "raw"):
        assert build(path, clients=1).clients.roles.tolist() == [Role.TRAIN] * 40 + [Role.VALIDATION] * 10 + [12] * 10


@pytest.mark.parametrize("title", ["Town of 2024\n", "first,second\n", '"Town, saved",\r\n,\r\n'])
def test_ogbs_files_may_have_a_title(read, tmp_path, title):
    clean = read(ogb_nodes(tmp_path))
    for path in tmp_path.rglob("*.gz"):
        path.write_bytes(gzip.compress(title.encode() + gzip.decompress(path.read_bytes())))
    assert read(tmp_path).fingerprint() == clean.fingerprint()


def test_ogbs_first_label_may_be_a_word_or_a_gap(read, tmp_path):
    for labels, first in ((["cat", "7", "dog"] * 20, 1), (["unknown", *NODES[1:] % 3], -1)):
        assert read(ogb(ogb_nodes(tmp_path), {"node-label": labels}, {})).labels[0] == first


@pytest.mark.parametrize("is_counted", [True, False])
def test_only_the_empty_rows_after_ogbs_last_node_are_left_out(read, tmp_path, is_counted):
    rows = [f"{node},1" for node in range(59)] + [","] * 4
    ogb(ogb_nodes(tmp_path), {"node-feat": rows}, {})
    if not is_counted:
        (tmp_path / "raw/num-node-list.csv.gz").unlink()
    assert read(tmp_path, fill_gaps=7).features.toarray()[58:].tolist() == [[58, 1], [7, 7]]
    with pytest.raises(InputError, match="60 rows"):
        read(ogb(tmp_path, {"node-feat": [*rows, "1,1"]}, {}), fill_gaps=7)


@pytest.mark.parametrize("is_packed", [False, True])
def test_arxiv_has_a_random_split_unless_asked(build, tmp_path, is_packed):
    folder = ogb_nodes(tmp_path / ("packed" if is_packed else "ogbn_arxiv"))
    if is_packed:
        with zipfile.ZipFile(tmp_path / "arxiv.zip", "w") as archive:
            for path in folder.rglob("*.gz"):
                archive.write(path, "arxiv" / path.relative_to(folder))
    drawn, given = (build("ogbn-arxiv", clients=1, **more).clients for more in ({}, {"data__split": "given"}))
    assert (drawn.has_role(Role.TRAIN).sum(), given.has_role(Role.TRAIN).sum()) == (36, 40)
    assert (len(drawn.graph.neighbors), drawn.features.width) == (120, 2)


def test_ogbs_whole_graphs_number_their_own_nodes(read, tmp_path):
    files = {"edge": [[0, 1], [1, 2], [1, 0]], "node-feat": np.arange(6), "graph-label": [5, 2, 5]}
    files |= {"num-node-list": [3, 1, 2], "num-edge-list": [2, 0, 1]}
    graphs = read(ogb(tmp_path, files, {"split/scaffold/train": [0, 1], "split/scaffold/test": [2]}))
    assert np.argwhere(np.triu(graphs.adjacency.toarray())).tolist() == [[0, 1], [1, 2], [4, 5]]
    assert (graphs.labels.tolist(), graphs.split.tolist()) == ([1, 0, 1], [1, 1, 12])
    with pytest.raises(InputError, match=r"edge.csv.gz: row 3, .* from 0 to 1"):
        read(ogb(tmp_path, {"edge": [[0, 1], [1, 2], [2, 0]]}, {}))


def test_an_empty_graph_is_left_out_and_messages_name_the_archive(read, tmp_path):
    def packed(name, edges):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            for part, text in {"A": edges, "graph_indicator": "1\n1\n3\n4\n", "graph_labels": "0\n9\n1\n0\n"}.items():
                archive.writestr(f"set/set_{part}.txt", text)
        return tmp_path / name

    graphs = read(packed("set.zip", "1, 2\n"))
    assert (graphs.node_ids(), graphs.class_names) == (["1", "3", "4"], ("0", "1")) and "graph '2'" in graphs.dropped[0]
    with pytest.raises(InputError) as refusal:
        read(packed("bad.zip", "1, 9\n"))
    assert str(refusal.value).startswith(f"cannot read {tmp_path / 'bad.zip/set/set_A.txt'}:")


def client(number):
    return Data(torch.full((20, 2), float(number)), torch.tensor(EDGES[:, :17]), y=torch.arange(20) % 2)


def test_a_file_for_each_client_with_its_masks_beside_it(build, tmp_path):
    (masks := tmp_path / "node_cls/default_split").mkdir(parents=True)
    for number in (0, 2, 10):
        torch.save(client(number), tmp_path / f"data_{number}.pt")
        for part, mask in {"train": torch.arange(20) < 5, "test": torch.arange(20) >= 12}.items():
            torch.save(mask, masks / f"{part}_{number}.pt")
    torch.save("None", tmp_path / "pre_transform.pt")
    assert implied_options({"dataset": tmp_path}) == {"partition": "natural", "clients": 3}
    clients = build(tmp_path, partition="natural", clients=3).clients
    assert clients.features.to_dense()[::20, 0].tolist() == [0, 2, 10] and len(clients.graph.neighbors) == 3 * 34
    assert clients.roles.tolist() == ([1] * 5 + [0] * 7 + [12] * 8) * 3


@pytest.mark.parametrize(
    "save", [InMemoryDataset.save, torch.save, lambda g, p: torch.save(InMemoryDataset.collate(g), p)]
)
def test_saved_whole_graphs_are_those_in_memory(read, tmp_path, save):
    graphs = [Data(edge_index=torch.tensor([[0], [1]]), y=torch.tensor([n % 2]), num_nodes=2 + n) for n in range(6)]
    (tmp_path / "processed").mkdir()
    save(graphs, str(tmp_path / "processed/data.pt"))
    for path in (tmp_path, tmp_path / "processed/data.pt"):
        assert read(path).fingerprint() == read(graphs).fingerprint()


def test_reading_leaves_the_callers_torch_load_as_it_was(read, tmp_path):
    torch.save(client(0), tmp_path / "g.pt")
    before = set(torch.serialization.get_safe_globals())
    with torch.serialization.safe_globals(list({Data} - before)):
        read(tmp_path / "g.pt")
        assert set(torch.serialization.get_safe_globals()) == before | {Data}


def test_a_torch_that_could_run_code_reads_no_file(read, tmp_path, monkeypatch):
    torch.save(client(0), tmp_path / "g.pt")
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.9.1+cpu"))
    with pytest.raises(InputError, match=r"Install torch 2\.10"):
        read(tmp_path / "g.pt")


def test_the_label_may_be_one_column_of_an_array(read, tmp_path):
    np.savez(path := tmp_path / "g.npz", A=MATRIX, facts=np.c_[NODES, NODES % 3 + 1])
    with pytest.raises(InputError, match="label_array_column"):
        read(path, label_array="facts")
    assert read(path, label_array="facts", label_array_column=2).labels.tolist() == (NODES % 3).tolist()


PIXELS = np.random.default_rng(0).integers(0, 256, (60, 8, 6, 3), np.uint8)


@pytest.mark.parametrize("names", [("{}_images", "{}_labels"), ("X_{}", "y_{}")])
@pytest.mark.parametrize("stored", [PIXELS, PIXELS.transpose(0, 3, 1, 2), PIXELS / 255, PIXELS[..., 0]], ids=range(4))
def test_images_in_arrays_keep_their_split(read, tmp_path, names, stored):
    parts = {"train": slice(40), "val": slice(40, 45), "test": slice(45, 60)}
    arrays = zip(names, (stored, NODES[:, None] % 3 + 1), strict=True)
    np.savez(
        tmp_path / "g.npz", **{name.format(part): all[rows] for name, all in arrays for part, rows in parts.items()}
    )
    found, expected = read(tmp_path / "g.npz"), PIXELS.transpose(0, 3, 1, 2)[:, : 3 if stored.ndim == 4 else 1]
    np.testing.assert_array_equal(found.train.inputs, expected[:40])
    np.testing.assert_array_equal(found.test.inputs, expected[45:])
    np.testing.assert_allclose(found.std, expected[:40].std((0, 2, 3)) / 255)
    assert found.class_names == ("1", "2", "3") and found.test.labels.tolist() == (NODES[45:] % 3).tolist()
    assert read(tmp_path / "g.npz", image_size=4).train.inputs.shape[2:] == (4, 4)


def test_rows_in_arrays_are_a_table(build, tmp_path):
    np.savez(tmp_path / "t.npz", x_train=MATRIX[:50], y_train=NODES[:50] % 2, x_test=MATRIX[50:], y_test=NODES[50:] % 2)
    data = build(tmp_path / "t.npz", clients=2)
    assert (data.kind, data.clients.inputs.shape, len(data.test_labels)) == ("table", (50, 60), 10)


@pytest.mark.parametrize(
    "name", ["g.npz", "g.pt", "g.mat", "t.csv", "t.xlsx", "t.parquet", "g.gml", "g.zip", "edges.csv"]
)
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        ("\n<!DOCTYPE html>", "web page"),
    ],
)
def test_what_only_stands_in_for_a_file_is_named(read, town, name, text, cause):
    (town / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: it is a {cause}"):
        read(town if name == "edges.csv" else town / name)


def test_a_table_of_only_text_says_what_became_of_it(read, tmp_path):
    pd.DataFrame({"text": [f"a walk of {n} miles" for n in NODES], "label": NODES % 2}).to_csv(tmp_path / "t.csv")
    with pytest.raises(InputError, match=r"no feature is left.*free text: 'text'"):
        read(tmp_path / "t.csv")
