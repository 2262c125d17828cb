import os

import numpy as np
import pytest
import torch

import fedtd_fast
from fedtd_fast.config import Config
from fedtd_fast.data.inspection import describe_data
from fedtd_fast.importers.federate import read_graph
from tests.data.graph_writers import FORMATS, SETTINGS, Plain, random_graph

RUN = {"clients": 4, "rounds": 2, "local_epochs": 1, "seed": 3, "defense": "fedavg", "device": "cpu", "threads": 1}
RUN["attack.features"] = "fixed"
COUNTS = ("nodes", "edges", "features", "classes", "class_counts", "homophily", "isolated", "unlabelled")
SMALL = {"data.nodes": 150, "data.features": 20}
# These hold the same tables as formats that Cora is written in, and differ only in a separator or a wrapper.
VARIANTS = ("tsv", "parquet_of_lists", "npz_features", "csc_features", "coo_features")
VARIANTS += ("edge_list", "wide_features", "parquet_parts", "archive", "pickled_npz")
# Four million values are too many for these.
VARIANTS += ("workbook", "graphml", "gml", "gexf")


@pytest.fixture(scope="module")
def named():
    options = {"dataset": "cora"} if os.environ.get("FEDTD_DATA") else SMALL
    graph = read_graph(Config.from_options(options))
    plain = Plain(np.stack(graph.adjacency.nonzero(), 1), graph.features.toarray(), graph.labels)
    return plain, describe_data(graph), fedtd_fast.run(**RUN, **options)


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in VARIANTS])
def test_a_named_graph_gives_the_same_counts_and_result_in_each_format(name, named, tmp_path, monkeypatch):
    from fedtd_fast.importers import federate

    plain, counts, expected = named
    dataset = FORMATS[name](plain, tmp_path)
    graph = read_graph(Config(dataset))
    assert [describe_data(graph)[count] for count in COUNTS] == [counts[count] for count in COUNTS]
    # Once is enough to parse four million cells.
    monkeypatch.setattr(federate.reader_of(dataset), "read", lambda *_: graph)
    result = fedtd_fast.run(dataset=dataset, **RUN)
    assert (result.accuracy, result.attack_success) == (expected.accuracy, expected.attack_success)
    assert all(torch.equal(weights, expected.model[key]) for key, weights in result.model.items())


@pytest.mark.parametrize("name", FORMATS)
def test_random_graphs_come_back_as_they_were_written(name, read, tmp_path):
    # Each MATLAB file starts a process.
    for seed in range(2 if name == "matlab" else 5):
        rng = np.random.default_rng(seed)
        plain = random_graph(rng, *([2, 1], rng.integers([3, 1], [40, 6]))[seed > 0])
        (folder := tmp_path / str(seed)).mkdir()
        graph = read(FORMATS[name](plain, folder), **SETTINGS.get(name, {}))
        pairs = {(u, v) for edge in plain.edges.tolist() for u, v in (edge, edge[::-1]) if u != v}
        assert set(zip(*graph.adjacency.nonzero(), strict=True)) == pairs
        np.testing.assert_array_equal(graph.features.toarray(), plain.features)
        np.testing.assert_array_equal(graph.labels, plain.labels)
        assert graph.node_ids() in (plain.ids.tolist(), list(map(str, range(len(plain.labels)))))
        assert any("itself" in line for line in graph.dropped) == any(u == v for u, v in plain.edges)


def test_the_published_files_read_by_path_as_by_name(read, data_root):
    for name, path, values in (
        ("actor", "Actor", {}),
        ("photo", "Photo/raw/amazon_electronics_photo.npz", {"binarize": True}),
    ):
        ours, theirs = read(data_root / path, **values), read(name)
        assert (ours.adjacency != theirs.adjacency).nnz == (ours.features != theirs.features).nnz == 0
        np.testing.assert_array_equal(ours.labels, theirs.labels)
    assert not ours.class_names[0].isdigit()
