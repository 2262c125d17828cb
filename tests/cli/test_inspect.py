import json
from pathlib import Path

import pandas as pd
import pytest

from fedtd_fast import run


def write_graph(folder="mine", *, site_of_first="north"):
    """A ring of 30. North holds 10 of class a; south holds 5 of a, 14 of b and one with no label."""
    Path(folder).mkdir(exist_ok=True)
    labels, sites = ["a"] * 15 + ["[b]\x1b"] * 14 + [""], [site_of_first] + ["north"] * 9 + ["south"] * 20
    nodes = pd.DataFrame({"id": range(30), "label": labels, "client": sites, "x": range(30)})
    nodes.to_csv(f"{folder}/nodes.csv", index=False)
    edges = [(node, (node + 1) % 30) for node in range(30)] + [(4, 4), (1, 0)]
    pd.DataFrame(edges, columns=["source", "target"]).to_csv(f"{folder}/edges.csv", index=False)


def test_inspect_counts_what_was_read_and_how_it_is_split(fedtd):
    write_graph()
    found = json.loads(fedtd("inspect mine --partition natural --json").out)
    assert [found[name] for name in ("nodes", "edges", "unlabelled", "class_counts")] == [30, 30, 1, [14, 15]]
    assert found["homophily"] == pytest.approx(27 / 28)
    north, south = found["clients"]
    assert [north[name] for name in ("name", "size", "edges", "train", "largest_class")] == ["north", 10, 9, 6, 1]
    assert (north["skew"], south["skew"]) == pytest.approx((14 / 29, 14 / 19 - 14 / 29))
    for part in ("1 of the 32 listed edges join a node to itself", "1 of the 32 listed edges repeat", "2 of the 30"):
        assert any(line.startswith(part) for line in found["dropped"])
    shown = fedtd("inspect mine --partition natural").out
    assert "1 south" in shown and "[b]\\x1b (74%)" in shown and "Dropped: 2 of the 30 edges are cut" in shown


def test_inspect_stays_short_with_thousands_of_clients(fedtd):
    shown = fedtd("inspect synthetic --clients 2000 --partition dirichlet").out
    assert "2,000 clients" in shown and "median" in shown and len(shown.splitlines()) < 50


def test_inspect_shows_data_that_the_default_split_does_not_fit(fedtd):
    Path("t.csv").write_text("label,x\n" + "a,1\nb,2\n" * 5)
    shown = fedtd("inspect t.csv")
    assert shown.status == 0 and "The default split fails: there are more clients" in shown.out
    assert fedtd("inspect t.csv --clients 10").status == 2
    assert [one["size"] for one in json.loads(fedtd("inspect t.csv --clients 2 --json").out)["clients"]] == [4, 4]


def test_inspect_gives_the_published_counts_of_cora(fedtd, data_root):
    found = json.loads(fedtd("inspect cora --json").out)
    assert (found["nodes"], found["edges"], found["features"], round(found["homophily"], 3)) == (2708, 5278, 1433, 0.81)


def test_a_folder_named_like_a_built_in_dataset_is_not_mistaken_for_it(fedtd):
    write_graph("synthetic")
    assert "write ./synthetic" in fedtd("inspect synthetic").out
    result = run(dataset=Path("synthetic"), clients=2, rounds=1, attack="none")
    assert any("1 nodes have no label" in note for note in result.notes)
    assert any("join a node to itself" in note for note in result.notes)


def test_a_comparison_keeps_the_graphs_own_clients(fedtd):
    write_graph()
    line = "compare --dataset mine --partition natural --attacks renyi --defenses median --rounds 1 --seeds 1"
    assert fedtd(f"{line} --malicious 0.5 --workers 0 --out done").status == 0
    assert set(pd.read_csv("done/results.csv").clients) == {2}


def test_a_graph_to_be_labelled_may_lack_the_columns_that_are_no_features(fedtd):
    write_graph()
    nodes = pd.read_csv("mine/nodes.csv")
    nodes.rename(columns={"label": "kind", "client": "site"}).assign(who="Ann").to_csv("mine/nodes.csv", index=False)
    names = "--set data.label_column=kind --set data.client_column=site --set data.ignore_columns=who"
    assert fedtd(f"run --dataset mine --clients 2 --rounds 1 --attack none --out model {names}").status == 0
    assert fedtd("predict model mine --out first.csv").status == 0
    write_graph("other")
    for columns in (["id", "x"], nodes.columns):
        nodes[columns].to_csv("other/nodes.csv", index=False)
        assert fedtd("predict model other --out second.csv").status == 0
        assert Path("second.csv").read_text() == Path("first.csv").read_text()


def test_a_study_sees_a_node_move_to_another_client(fedtd):
    write_graph()
    Path("s.toml").write_text('dataset = "mine"\npartition = "natural"\nrounds = 1\nattack = "none"\n')

    def study():
        assert fedtd("study s.toml --out done --workers 0").status == 0
        return pd.read_csv("done/results.csv").iloc[0]

    first = study()
    assert first.clients == 2 and study().setup_seconds == first.setup_seconds
    write_graph(site_of_first="south")
    assert study().setup_seconds != first.setup_seconds
