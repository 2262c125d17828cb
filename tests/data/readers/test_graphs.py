import collections
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

from fedtd_fast.config import Config
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import reader_of


def load_with_pyg(name, data_root, scratch):
    from torch_geometric import datasets, io

    raw = data_root / name / "raw"
    if name == "Actor":
        assert len(list(raw.iterdir())) == 12, "PyTorch Geometric would download what is missing"
        (scratch / "raw").symlink_to(raw.absolute())
        return datasets.Actor(str(scratch))[0]
    archive = next(raw.glob("*.npz"), None)
    return io.read_npz(str(archive)) if archive else io.read_planetoid_data(str(raw), name)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["Cora", "CiteSeer", "PubMed", "Photo", "CS", "Actor"])
def test_named_graphs_equal_those_of_pytorch_geometric(name, data_root, tmp_path):
    from torch_geometric.utils import remove_self_loops, to_undirected

    ours, theirs = reader_of(name)().read(Config(data_root=str(data_root))), load_with_pyg(name, data_root, tmp_path)
    np.testing.assert_array_equal(ours.adjacency.nonzero(), to_undirected(remove_self_loops(theirs.edge_index)[0]))
    assert ours.features.shape == theirs.x.shape and ours.features.nnz == theirs.x.count_nonzero()
    np.testing.assert_array_equal(ours.features.data, theirs.x.numpy()[ours.features.nonzero()])
    # PyTorch Geometric puts the nodes that have no label in class 0.
    np.testing.assert_array_equal(ours.labels.clip(0), theirs.y)
    assert (ours.labels < 0).sum() == (15 if name == "CiteSeer" else 0)


def test_physics_has_its_published_size(data_root):
    graph = reader_of("physics")().read(Config(data_root=str(data_root)))
    assert (graph.features.shape, graph.adjacency.nnz, graph.classes) == ((34_493, 8_415), 2 * 247_962, 5)


@pytest.fixture
def tiny_cora(tmp_path):
    """Four training nodes, then the test nodes 6 and 4; node 5 has no row."""
    folder = tmp_path / "Cora/raw"
    folder.mkdir(parents=True)
    rows, one_hot = scipy.sparse.csr_matrix(np.arange(1.0, 7)[:, None]), np.eye(2, dtype=int)[[0, 1, 0, 1, 1, 0]]
    graph = collections.defaultdict(list, {node: [(node + 1) % 7] for node in range(7)})
    for part, value in {
        "allx": rows[:4],
        "tx": rows[4:],
        "ally": one_hot[:4],
        "ty": one_hot[4:],
        "graph": graph,
    }.items():
        (folder / f"ind.cora.{part}").write_bytes(pickle.dumps(value, 3))
    (folder / "ind.cora.test.index").write_text("6\n4\n")
    return folder


def test_planetoid_test_rows_go_to_their_nodes(build, tiny_cora):
    clients = build("cora", clients=1).clients
    assert clients.features.to_dense().flatten().tolist() == [1, 2, 3, 4, 6, 0, 5]
    assert clients.labels.tolist() == [0, 1, 0, 1, 0, -1, 1]
    assert clients.graph.degrees().tolist() == [2] * 7


@pytest.mark.parametrize("part", ["allx", "ty", "graph", "test.index"])
def test_a_truncated_planetoid_file_is_named(build, tiny_cora, part):
    path = tiny_cora / f"ind.cora.{part}"
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match=path.name):
        build("cora", clients=1)


def test_a_truncated_actor_file_is_named(build, tmp_path):
    (folder := tmp_path / "Actor/raw").mkdir(parents=True)
    (folder / "out1_node_feature_label.txt").write_text("id\twords\tlabel\n1\t0,2\t1\n0\t1\t0\n")
    (folder / "out1_graph_edges.txt").write_text("id\tid\n0\t1\n1\t")
    with pytest.raises(InputError, match=r"out1_graph_edges.txt.*truncated"):
        build("actor")


def test_a_file_keeps_its_values_unless_asked(build, write_graph):
    path = write_graph([], 10, idx_to_node=np.array({"a": 1}))
    assert build(path, clients=1).clients.features.values.tolist() == list(range(1, 11))
    assert torch.equal(build(path, clients=1, data__binarize=True).clients.features.values, torch.ones(10))


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"adj_indices": [10]}, "index 10 is out of range"),
        ({"adj_indices": [-1]}, "index -1 is out of range"),
        ({"adj_indptr": [0, 9] + [1] * 9}, "must rise"),
        ({"adj_shape": [10**12, 10**12]}, "offsets"),
        ({"attr_shape": [10, 10**12]}, "16,777,216 columns"),
        ({"attr_data": [np.nan] * 10}, "NaN"),
        ({"attr_data": [1e300] * 10}, "finite float32"),
        ({"attr_matrix": np.ones((9, 2))}, "adjacency has shape"),
        ({"labels": [0, 1]}, "2 labels for 10 nodes"),
        ({"labels": [0.5] * 10}, "one integer per node"),
        ({"labels": [10**9] * 10}, "at least 2 classes"),
    ],
)
def test_a_wrong_file_is_named_with_its_fault(build, write_graph, replaced, message):
    with pytest.raises(InputError, match=f"graph.npz.*{message}"):
        build(write_graph([(0, 1)], 10, **replaced))
