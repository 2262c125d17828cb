"""Links from the command line: a graph without labels, a table of pairs, and a comparison."""

import io
import json
from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch

import fedtd_fast

GRAPH = nx.planted_partition_graph(6, 20, 0.5, 0.005, seed=0)
NAMES = np.array(["=first", *(f"{number:03}" for number in range(1, 120))])
NODES = pd.DataFrame(np.eye(6)[np.arange(120) // 20], columns=list("abcdef")).assign(id=NAMES, site=[*"NS"] * 60)
OPTIONS = "--task links --partition natural --set data.client_column=site --set model.hidden=16 --local-epochs 20"


@pytest.fixture
def graph(fedtd):
    Path("graph").mkdir()
    NODES.to_csv("graph/nodes.csv", index=False)
    pd.DataFrame(NAMES[[*GRAPH.edges]], columns=["source", "target"]).to_csv("graph/edges.csv", index=False)


def test_a_graph_without_labels_trains_and_its_pairs_are_scored(fedtd, graph):
    ran = fedtd(f"run --dataset graph {OPTIONS} --rounds 5 --attack none --defense fedavg --out run")
    assert ran.status == 0 and "2 clients" in ran.out and "AUC" in ran.out and "Macro F1" not in ran.out
    pairs = [(0, 119), (7, 3), next(iter(GRAPH.edges)), (7, 3)]
    Path("pairs.csv").write_text("From;To\n" + "".join(f"{NAMES[u]};{NAMES[v]}\n" for u, v in pairs))
    ran = fedtd("predict run graph --pairs pairs.csv")
    found = pd.read_csv(io.StringIO(ran.out), dtype={"source": str, "target": str})
    assert list(found.source[:2]) == ["'=first", "007"] and "are edges of the graph already" in ran.err
    z = fedtd_fast.load_model("run")(torch.eye(6).repeat_interleave(20, 0), torch.tensor([*GRAPH.edges]).T).detach()
    expected = torch.stack([z[u] @ z[v] for u, v in pairs])
    np.testing.assert_allclose(found[["logit", "probability"]].T, [expected, expected.sigmoid()], atol=1e-5)
    assert found.logit[0] < 0 < found.logit[1]

    Path("unknown.csv").write_text("source,target\n001,nobody\n")
    assert "'nobody' is not an id" in fedtd("predict run graph --pairs unknown.csv").err
    assert "--pairs" in fedtd("predict run graph").err
    assert "does not hold predictions" in fedtd("predict run graph --pairs pairs.csv --out pairs.csv").err
    assert [fedtd("predict run graph --pairs pairs.csv --out scores.csv").status for _ in range(2)] == [0, 0]


def test_a_comparison_ranks_by_auc(fedtd, graph):
    ran = fedtd(f"compare --dataset graph {OPTIONS} --rounds 2 --seeds 1 --defenses median --workers 0 --json")
    assert ran.status == 0, ran.err
    (row,) = json.loads(ran.out)["ranking"]
    assert row["main_score"] == "auc" and row["score"] == pytest.approx((row["auc"] + 100 - row["attack_success"]) / 2)
    assert "Worst AUC" in Path("comparison/report.html").read_text()
