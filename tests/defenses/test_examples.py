"""The two example defenses, loaded the ways a user would."""

from pathlib import Path

import networkx as nx
import numpy as np
import torch

import fedtd_fast
from fedtd_fast.config import Config
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.importers.federate import federate

EXAMPLES = Path(__file__).parents[2] / "examples"
CUSTOM = f"{EXAMPLES / 'custom_defense.py'}:MedianAlignment"
NUMBA = f"{EXAMPLES / 'numba_feature.py'}:TwoHopFedTD"
TINY = {"rounds": 2, "data.nodes": 400, "attack.features": "fixed"}


def test_the_custom_defense_remembers_who_strayed(serve):
    server = serve(CUSTOM, (4, 9), assumed=1, memory=0.75)
    server(np.eye(9)[[0, 0, 0, 0]] * [[1], [1], [1], [-1]])
    verdict = server(np.eye(9)[[1, 0, 0, 0]])
    assert verdict.features.flatten().tolist() == [0.25, 0, 0, 0.375]
    assert verdict.accepted.tolist() == [True, True, True, False]


def test_a_defense_runs_from_a_file_with_its_own_setting():
    result = fedtd_fast.run(defense=CUSTOM, **TINY, set=["defense.memory=0.8", "attack.scale=-1"])
    assert (result.tpr, result.tnr, result.config["set"]["defense.memory"]) == (100, 100, 0.8)


def test_a_defense_runs_from_an_installed_packages_entry_point(tmp_path, monkeypatch):
    package = tmp_path / "my_defenses-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: my-defenses\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[fedtd_fast.defenses]\naligned = custom_defense:MedianAlignment\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    assert "aligned" in DEFENSES.names()
    by_name, by_file = (fedtd_fast.run(defense=choice, **TINY).model for choice in ("aligned", CUSTOM))
    torch.testing.assert_close(by_name, by_file, rtol=0, atol=0)


def test_the_numba_feature_matches_networkx_and_reaches_the_server():
    clients = federate(Config.from_options({"clients": 2, "data.nodes": 200})).clients
    graph = nx.empty_graph(clients.graph.num_nodes)
    graph.add_edges_from(clients.graph.edge_index().T.tolist())
    defense = DEFENSES.load(NUMBA)
    expected = [len(nx.single_source_shortest_path_length(graph, node, cutoff=2)) - 1 for node in graph]
    assert defense().node_features(clients)[:, -1].tolist() == expected
    extended, plain = (fedtd_fast.run(defense=choice, keep_features=True, **TINY) for choice in (defense, "fedtd"))
    assert extended.history[-1]["features"] != plain.history[-1]["features"]
