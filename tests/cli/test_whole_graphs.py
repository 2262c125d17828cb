import io
import json
from pathlib import Path

import pandas
import pytest
from torch_geometric.data import Batch

from tests.toy_graphs import toy_graphs

QUICK = "--clients 4 --rounds 10"


def write(folder, graphs, labelled=True):
    union = Batch.from_data_list(graphs)
    parts = {"A": union.edge_index.T + 1, "graph_indicator": union.batch + 1, "node_labels": union.x.argmax(1)}
    Path(folder).mkdir()
    for part, values in (parts | ({"graph_labels": 2 * union.y - 1} if labelled else {})).items():
        pandas.DataFrame(values.numpy()).to_csv(f"{folder}/TREES_{part}.txt", header=False, index=False)


@pytest.fixture
def trees(fedtd):
    write("trees", toy_graphs())


def test_inspect_counts_graphs(fedtd, trees):
    found = json.loads(fedtd("inspect ./trees --clients 4 --json").out)
    assert [found[name] for name in ("graphs", "nodes", "edges", "class_names")] == [120, 1020, 900, ["-1", "1"]]
    assert [sum(client[name] for client in found["clients"]) for name in ("size", "nodes", "edges")] == [120, 1020, 900]
    assert "in the largest graph" in fedtd("inspect ./trees").out


def test_predict_labels_graphs_that_lack_a_category(fedtd, trees):
    assert fedtd(f"run --dataset ./trees {QUICK} --attack none --set model.readout=sum --out run").status == 0
    labels = pandas.read_csv(io.StringIO(fedtd("predict run ./trees").out))
    assert list(labels.id) == list(range(1, 121)) and (labels.label == [-1, 1] * 60).mean() > 0.8
    numbers = [number for number, data in enumerate(toy_graphs()) if not data.x[:, 0].any()]
    write("new", [toy_graphs()[number] for number in numbers], labelled=False)
    again = pandas.read_csv(io.StringIO(fedtd("predict run ./new").out))
    assert list(again.confidence) == pytest.approx(list(labels.confidence[numbers]), abs=0.011)
    assert "the model labels whole graphs" in fedtd("predict run synthetic").err


def test_compare_ranks_and_reports(fedtd, trees):
    done = fedtd(f"compare --dataset ./trees {QUICK} --attacks renyi --defenses median --seeds 1 --workers 0 --json")
    assert done.status == 0 and "median" in Path(json.loads(done.out)["report"]).read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--partition metis", "These do: iid, dirichlet, classes, quantity, natural"),
        ("--attack ugba", "does not work on whole-graph data"),
        ("--set model.readout=node", "'sum', 'mean' or 'max'"),
        ("--set train.batch_size=0", "train.batch_size"),
        ("--clients 121", "than the 120 graphs"),
    ],
)
def test_mistakes_are_named(fedtd, trees, flags, cause):
    refused = fedtd(f"run --dataset ./trees {flags}")
    assert refused.status and cause in " ".join(refused.err.split())
