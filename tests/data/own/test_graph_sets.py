import shutil
import zipfile

import networkx as nx
import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.datasets import TUDataset

from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import federate, implied_options, read_graph, read_whole

# A path of three nodes, a lone node, and an edge.
TINY = {
    "A": "1, 2\n2, 1\n2, 3\n3, 2\n5, 6\n6, 5\n",
    "graph_indicator": "1\n1\n1\n2\n3\n3\n",
    "graph_labels": "7\n-1\n7\n",
    "node_labels": "2\n2\n4\n2\n4\n4\n",
    "node_attributes": "0.5, 1\n0, 0\n-2, 1e-1\n3, 0\n1, 1\n2, 2\n",
}


@pytest.fixture
def write(tmp_path):
    def written(folder="set", **changed):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for part, text in (TINY | changed).items():
            if text is not None:
                (tmp_path / folder / f"T_{part}.txt").write_bytes(text.encode())
        return tmp_path / folder.partition("/")[0]

    return written


def read(dataset, **settings):
    return read_whole(Config.from_options({"dataset": dataset, "data": settings}))


def molecules(count=40):
    rng = np.random.default_rng(0)
    paths = (nx.path_graph(size) for size in rng.integers(1, 7, count))
    return [
        Data(
            torch.full((len(path), 2), number + 1.0), torch.tensor([*path.edges]).long().view(-1, 2).T, y=number % 3 - 1
        )
        for number, path in enumerate(paths)
    ]


@pytest.mark.parametrize("name", ["MUTAG", "PROTEINS", "NCI1", "AIDS", "IMDB-BINARY"])
def test_published_sets_are_as_pyg_reads_them(name, data_root, tmp_path):
    shutil.copytree(data_root / "TU" / name / "raw", tmp_path / name / "raw")
    theirs, ours = TUDataset(tmp_path, name), read(name)
    union = Batch.from_data_list(list(theirs))
    assert (ours.classes, ours.labels.tolist()) == (theirs.num_classes, union.y.tolist())
    assert np.array_equal(ours.member_ptr, union.ptr)
    assert np.array_equal(np.stack(ours.adjacency.nonzero()), union.edge_index)
    assert union.x is None or np.array_equal(ours.features.toarray(), union.x)
    if name == "MUTAG":
        assert read(theirs).features.toarray().tolist() == ours.features.toarray().tolist()


@pytest.mark.parametrize("folder", ["set", "set/raw"])
def test_a_folder_worked_by_hand(write, folder):
    graphs = read(write(folder))
    assert (graphs.member_ptr.tolist(), graphs.adjacency.nnz) == ([0, 3, 4, 6], 6)
    assert (graphs.labels.tolist(), graphs.class_names) == ([1, 0, 1], ("-1", "7"))
    assert (graphs.feature_names, graphs.features.indices.tolist()) == (
        ("label=2", "label=3", "label=4"),
        [0, 0, 2, 0, 2, 2],
    )
    assert graphs.dropped == ("T_node_attributes.txt is unused (data.node_attributes).",)
    assert read(write(folder), node_attributes=True).features.toarray()[2] == pytest.approx([-2, 0.1, 0, 0, 1])


def test_missing_parts_have_stand_ins(write):
    assert read(write("a", node_labels=None)).feature_names == ("attribute 1", "attribute 2")
    assert read(write("b", node_labels=None, node_attributes=None)).features.indices.tolist() == [1, 2, 1, 0, 1, 1]
    assert read(write("c", graph_labels=None, graph_attributes="3.0\n1.0\n3.0\n")).labels.tolist() == [1, 0, 1]
    assert read_graph(Config(dataset=str(write("d", graph_labels=None)))).node_ids() == ["1", "2", "3"]
    assert read(write("e", A="")).adjacency.nnz == 0
    assert read(write("f", node_labels="5\n" * 5 + "-999999999999\n")).features.shape == (6, 2)


@pytest.mark.parametrize(
    "respell",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(", ", "\t").rstrip(),
        lambda text: text.replace(", ", " ") + "\n\n",
        lambda text: "\n" + text.replace(", ", ";"),
    ],
)
def test_other_spellings_read_the_same(write, respell):
    other = write("other", **{part: respell(text) for part, text in TINY.items()})
    assert read(other, node_attributes=True).fingerprint() == read(write(), node_attributes=True).fingerprint()


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"A": None}, "no file NAME_A.txt"),
        ({"graph_indicator": None}, "no file NAME_graph_indicator.txt"),
        ({"graph_labels": None}, "no file NAME_graph_labels.txt"),
        ({"graph_indicator": ""}, "T_graph_indicator.txt: it has no nodes"),
        (
            {"graph_labels": "1\n2\n"},
            "T_graph_labels.txt: it ends after 2 lines, but T_graph_indicator.txt has 3 graphs",
        ),
        ({"graph_labels": "1\n2\n1\n2\n"}, "T_graph_labels.txt: row 4, .* one too many"),
        ({"node_labels": "1\n2\n"}, "T_node_labels.txt: it ends after 2 lines, .* 6 nodes"),
        ({"A": "1, 2\n\n3, 4\n"}, "T_A.txt: row 3, .* joins graph 1 to graph 2"),
        ({"A": "1, 2\n0, 1\n"}, "T_A.txt: row 2, .* no node 0"),
        ({"A": "1, 2\n1, 7\n"}, "T_A.txt: row 2, .* no node 7"),
        ({"A": "1, 2\n1\n"}, "T_A.txt: row 2 has 1 cells"),
        ({"A": "1, 2, 3\n"}, "T_A.txt: row 1, .* needs 2"),
        ({"graph_indicator": "1\n1\n2\n1\n3\n3\n"}, "T_graph_indicator.txt: row 4, .* out of order"),
        ({"graph_indicator": "0\n0\n0\n1\n2\n2\n"}, "T_graph_indicator.txt: row 1, .* from 1"),
        ({"graph_labels": "1\n0.5\n1\n"}, "T_graph_labels.txt: row 2, .* '0.5' is not a whole number"),
        ({"graph_labels": "1\n1\n1\n"}, "at least 2 classes"),
    ],
)
def test_a_broken_folder_is_refused_with_the_file_and_line(write, changed, cause):
    with pytest.raises(InputError, match=cause):
        read(write(**changed))


def test_a_published_set_is_read_from_its_archive(write, tmp_path):
    (tmp_path / "TU").mkdir()
    with zipfile.ZipFile(tmp_path / "TU" / "MUTAG.zip", "w") as archive:
        for part, text in TINY.items():
            archive.writestr(f"MUTAG/MUTAG_{part}.txt", text)
    assert read_whole(Config("mutag", str(tmp_path))).fingerprint() == read(write()).fingerprint()


@pytest.mark.parametrize("partition", ["iid", "dirichlet", "classes", "quantity"])
def test_every_graph_reaches_one_client_whole(partition):
    graphs = molecules()
    clients = federate(Config(graphs, partition=partition, clients=4)).clients
    numbers = (clients.features.to_dense()[clients.member_ptr[:-1], 0].long() - 1).tolist()
    assert sorted(numbers) == list(range(40))
    assert clients.labels.tolist() == [number % 3 for number in numbers]
    assert clients.sizes().tolist() == [graphs[number].num_nodes for number in numbers]
    assert torch.equal(clients.graph.offsets[clients.member_ptr].diff(), 2 * (clients.sizes() - 1))
    assert clients.roles.all()


def test_graphs_may_name_their_clients_and_their_split():
    graphs = molecules()
    for number, data in enumerate(graphs):
        data.client, data.split = f"lab {number // 20}", "Test" if number % 20 < 5 else "train"
    assert implied_options({"dataset": graphs}) == {}
    assert implied_options({"dataset": graphs, "partition": "natural"}) == {"clients": 2}
    data = federate(Config(graphs, partition="natural", clients=2, set={"data.split": "given"}))
    assert data.client_names == ("lab 0", "lab 1")
    assert data.clients.has_role(Role.TRAIN).tolist() == [number % 20 >= 5 for number in range(40)]


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"y": torch.zeros(3)}, "3 values of 'y'"),
        ({"y": torch.tensor([torch.nan])}, "its label is nan"),
        ({"y": None}, "0 values of 'y'"),
        ({"x": torch.zeros(9, 5)}, "5 features, but the first has 2"),
        ({"edge_index": torch.tensor([[0], [9]])}, "node 9"),
    ],
)
def test_a_broken_graph_is_named(changed, cause):
    graphs = molecules()
    graphs[17].update(changed)
    with pytest.raises(InputError, match=rf"dataset\[17\]: .*{cause}"):
        read(graphs)
