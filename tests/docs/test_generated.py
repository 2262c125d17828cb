"""The generated blocks of the docs are current."""

import pandas
import pytest

from docs import generate
from docs.results import figure, guard, noniid, tables


@pytest.mark.parametrize("page", generate.PAGES, ids=lambda page: page.name)
def test_the_page_is_as_the_generator_would_write_it(page):
    text = page.read_text(encoding="utf-8")
    assert text == generate.filled(text), "Run `python -m docs.generate`."


def test_a_block_is_replaced_and_the_rest_is_kept(monkeypatch):
    monkeypatch.setitem(generate.MAKERS, "row", lambda *cells: generate.table("AB", [cells], numbers_from=1))
    page = "Before\n<!-- generated: row a|b \\1 -->\n{}<!-- end -->\nAfter\n"
    expected = page.format("| A | B |\n|---|--:|\n| a\\|b | \\1 |\n")
    assert generate.filled(2 * page.format("")) == generate.filled(2 * page.format("stale\n")) == 2 * expected


def test_a_block_without_its_end_does_not_swallow_the_page():
    with pytest.raises(ValueError, match="two comments"):
        generate.filled("<!-- generated: defenses -->\nProse\n<!-- generated: defenses -->\n<!-- end -->\n")


def test_a_table_of_settings_follows_the_code():
    lines = generate.settings("train/graph", "upload", "server_*", "!server_e*").splitlines()[2:]
    names = ["upload", "server_optimizer", "server_rate", "server_momentum", "server_beta2"]
    assert [line.split("`")[1] for line in lines] == [f"train.{name}" for name in names]
    assert lines[0].startswith("| `train.upload` | last (paper: best) |")
    with pytest.raises(ValueError, match="no setting like 'gone'"):
        generate.settings("gcn", "gone")


def test_the_figure_shows_the_recorded_runs():
    assert figure.is_current(), "Run `python -m docs.generate`."


def test_a_mean_skips_seeds_that_a_rival_lacks_and_counts_each_graph_once(monkeypatch):
    scores = {("cora", 0): (10, 20), ("cora", 1): (30, 40), ("cora", 2): (99,), ("cs", 0): (60, 90)}
    rows = [
        ("nothing", dataset, partition, defense, seed, score)
        for (dataset, seed), found in scores.items()
        for defense, score in zip(("fedavg", "fedtd"), found, strict=False)
        for partition in ("iid", "louvain")
    ]
    runs = pandas.DataFrame(rows, columns=["change", "dataset", "partition", "defense", "seed", "B"])
    monkeypatch.setattr(tables, "_runs", lambda: runs)
    means = tables.means(tables.matched(["nothing"], ["fedavg", "fedtd"]), "defense")
    assert means.B.to_dict() == {"fedavg": 40, "fedtd": 60}


def test_a_defense_succeeds_only_with_few_backdoors_and_little_accuracy_lost(monkeypatch):
    scores = {"fedavg": (98, 99), "flame": (95, 19), "freqfed": (94, 1), "multi-metrics": (98, 20)}
    rows = [("mnist", "iid", defense, 70, *pair) for defense, pair in scores.items()]
    runs = pandas.DataFrame(rows, columns=["dataset", "partition", "defense", "rounds", "accuracy", "attack_success"])
    monkeypatch.setattr(noniid, "recorded", lambda _: runs)
    monkeypatch.setattr(noniid, "COLUMNS", {"IID": ("mnist", "iid")})
    cells = dict(noniid.outcomes())
    expected = ["99", "**19**", "1", "20 †", "Not run"]
    assert [cells[f"`{name}`"] for name in (*scores, "fltrust")] == expected
    assert cells["Accuracies"] == "94.0–98.0"


def test_each_score_of_the_guard_is_its_worst_mean_over_the_threats():
    scores = {"a": [(90, 40), (80, 80)], "b": [(70, 50), (80, 60)], "not asked for": [(0, 100)]}
    rows = [(threat, guard.GUARD, *pair) for threat, pairs in scores.items() for pair in pairs]
    runs = pandas.DataFrame(rows, columns=["threat", "defense", "accuracy", "attack_success"])
    assert guard.worst(runs, ["a", "b"]).to_dict() == {"accuracy": 75, "attack_success": 60}
