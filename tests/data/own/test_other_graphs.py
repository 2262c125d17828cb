import networkx
import numpy as np
import pytest
import torch

import fedtd_fast
from fedtd_fast.errors import InputError
from tests.data.graph_writers import WRITERS, Plain, lines, pyg_data, random_graph

PATH = Plain(np.array([[0, 1], [1, 2], [2, 3]]), np.eye(4, dtype=np.float32), np.array([0, 1, 0, 1]))


@pytest.mark.parametrize(
    ("name", "file", "rows", "message"),
    [
        ("linqs", "g.cites", ["NA 00", "NA x"], "g.cites: row 2, column 2: 'x' is not an id in g.content"),
        ("linqs", "g.content", ["a\t1\tx", "b\tq\ty"], "g.content: row 2, column 2: 'q' is not a finite"),
        ("linqs", "g.content", ["a\t1\tx", "b\ty"], "g.content: row 2 has 2 cells"),
        ("geom_gcn", "out1_graph_edges.txt", ["node_id\tnode_id", "0\t9"], "edges.txt: row 2.*'9' is not an id"),
        ("geom_gcn", "out1_node_feature_label.txt", ["node_id\tf\tl", "0\t1,2\t0", "1\t1\t1"], "row 3.*1 features"),
        ("geom_gcn", "out1_node_feature_label.txt", ["node_id\tf\tl", "0\t1,2\t0", "1\t,1\t1"], "row 3.*is empty"),
        ("ogb", "raw/edge.csv.gz", ["0,1", "1,2", "2,4"], "edge.csv.gz: row 3, column 2: '4' is not a number from"),
        ("ogb", "raw/edge.csv.gz", ["0,1"], "num-edge-list says 3, but the other files hold 1"),
        ("ogb", "raw/num-node-list.csv.gz", [2, 2], "lists 2 graphs"),
        ("ogb", "raw/node-label.csv.gz", ["0,1"] * 4, "needs 1 cell"),
    ],
    ids=range(10),
)
def test_a_fault_in_a_published_format_is_named_with_its_place(read, tmp_path, name, file, rows, message):
    dataset = WRITERS[name](PATH, tmp_path)
    lines(tmp_path / file, rows)
    with pytest.raises(InputError, match=message):
        read(dataset)


def test_ogb_nodes_may_lack_a_label(read, tmp_path):
    WRITERS["ogb"](PATH, tmp_path)
    lines(tmp_path / "raw/node-label.csv.gz", ['""', "1.0", "nan", "0.0"])
    assert read(tmp_path / "raw").labels.tolist() == [-1, 1, -1, 0]


def test_an_npz_may_hold_text_labels_and_clients_and_no_features(read, tmp_path):
    arrays = {"edge_index": PATH.edges.T, "y": ["b", "a", "", "b"], "client": [7, 7, 3, 3], "masks": [1]}
    np.savez(tmp_path / "g.npz", **arrays)
    graph = read(tmp_path / "g.npz")
    assert (graph.labels.tolist(), graph.groups.tolist(), graph.adjacency.nnz) == ([1, 0, -1, 1], [1, 1, 0, 0], 6)
    assert graph.dropped == ("These arrays are unused: 'masks'.",)


def test_pyg_features_may_be_sparse_and_labels_a_float_column(read):
    data = pyg_data(PATH)
    data.x, data.y, data.age = data.x.to_sparse(), torch.tensor([[2], [0], [torch.nan], [-1]]), data.y > 0
    graph = read(data)
    assert (graph.labels.tolist(), graph.classes) == ([1, 0, -1, -1], 2) and "'age'" in graph.dropped[0]
    np.testing.assert_array_equal(graph.features.toarray(), PATH.features)


def test_reading_leaves_the_users_own_matrix_alone(read):
    import scipy.sparse

    data = pyg_data(PATH)
    data.x = scipy.sparse.csr_array(5 * PATH.features)
    data.num_nodes = 4
    assert read(data, binarize=True).features.max() == 1 and data.x.max() == 5


def test_each_graph_of_a_list_is_one_client(build):
    plains = [random_graph(np.random.default_rng(seed), nodes) for seed, nodes in enumerate((20, 11, 30))]
    graphs = list(map(pyg_data, plains))
    result = fedtd_fast.run(dataset=graphs, rounds=1, attack="none")
    assert (result.config["partition"], result.config["clients"]) == ("natural", 3)
    clients = build(graphs, partition="natural", clients=3).clients
    for number, plain in enumerate(plains):
        client = clients.select(torch.tensor([number]))
        np.testing.assert_array_equal(client.features.to_dense(), plain.features)
        pairs = {frozenset(edge) for edge in plain.edges.tolist() if edge[0] != edge[1]}
        assert set(map(frozenset, client.graph.edge_index().T.tolist())) == pairs


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"edge_index": torch.tensor([[0], [4]])}, "node 4, which is out of range"),
        ({"x": torch.ones(4, 2)}, "2 features, but the first has 4"),
        ({"y": torch.tensor([1])}, "not one per node"),
        ({"y": None}, "no 'y'"),
    ],
)
def test_the_wrong_graph_of_a_list_is_named(read, change, message):
    graphs = [pyg_data(PATH) for _ in range(3)]
    for name, value in change.items():
        setattr(graphs[1], name, value)
    with pytest.raises(InputError, match=rf"dataset\[1\].*{message}"):
        read(graphs)


def test_networkx_attributes_are_columns(read):
    karate = networkx.karate_club_graph()
    graph = read(karate, label_column="club")
    assert (graph.class_names, graph.adjacency.nnz, graph.features.shape) == (("Mr. Hi", "Officer"), 156, (34, 32))
    assert "'weight'" in graph.dropped[0]
    with pytest.raises(InputError, match=r"no node has the attribute 'label'.*'club'"):
        read(karate)
    networkx.set_node_attributes(karate, dict(karate.degree), "degree")
    assert read(karate, label_column="club").features.data.tolist() == [degree for _, degree in karate.degree]
    del karate.nodes[5]["degree"]
    with pytest.raises(InputError, match="node 5, attribute 'degree'"):
        read(karate, label_column="club")
