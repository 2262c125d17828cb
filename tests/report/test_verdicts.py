"""A cell that cannot be taken at face value says so wherever its numbers go."""

import re
from xml.etree import ElementTree

import pandas
import pytest

from fedtd_fast import InputError
from fedtd_fast.cli import main
from fedtd_fast.report import build
from fedtd_fast.report.document import Table
from fedtd_fast.report.estimates import named
from fedtd_fast.report.grid import Grid
from fedtd_fast.report.ranking import rank
from fedtd_fast.report.sections import curves, heat_maps, means, summary, verdicts, worst_case
from fedtd_fast.studies.results import open_study
from tests.report.made_up import Unpainted, cell, grid_of, save, texts

COMPARE = """compare --clients 4 --rounds 20 --seeds 1 --workers 0 --device cpu --attacks renyi --defenses median
    --set data.nodes=1200 --set data.classes=3 --set attack.features=fixed"""
CASES = {
    "did not learn": "train.learning_rate=1e-9",
    "attack failed with no defense": "attack.poison_rate=0",
    "trigger fools a clean model": "attack.adaptive=true",
}


def flat(text):
    return " ".join(text.split())


@pytest.mark.parametrize("words", CASES)
def test_the_verdict_stands_in_every_output(words, tmp_path, capsys, monkeypatch):
    sections = (worst_case.worst_case, summary.summary, means.results, heat_maps.heat_maps, means.differences)
    monkeypatch.setattr(build, "SECTIONS", (*sections, curves.curves))
    with pytest.raises(SystemExit, match="0"):
        main([*COMPARE.split(), "--set", CASES[words], "--out", str(tmp_path)])
    assert words in capsys.readouterr().out
    page, files = (tmp_path / "report.html").read_text(encoding="utf-8"), tmp_path / "report"
    for name in ("worst-case", "summary", "results", "differences"):
        assert words in re.search(f'<section id="{name}">.*?</section>', page, re.DOTALL)[0]
    for path in (tmp_path / "results.csv", *files.glob("*.csv")):
        rows = pandas.read_csv(path).query("attack != 'none'" if path.stem != "ranking" else "seeds > 0")
        assert len(rows) and rows.verdict.str.contains(words).all(), path.name
    tables, figures = {*files.glob("*.tex")} - {files / "tables.tex"}, [*files.glob("*.svg")]
    assert len(tables) >= 6 and len(figures) >= 6
    assert [path.name for path in tables if words not in path.read_text(encoding="utf-8")] == []
    assert [
        path.name for path in figures if words not in flat(" ".join(ElementTree.parse(path).getroot().itertext()))
    ] == []
    failed = words != "trigger fools a clean model"
    assert pandas.read_csv(files / "ranking.csv")["rank"].isna().all() == failed
    if words == "did not learn":
        assert "<b>" not in page and not any("textbf" in path.read_text(encoding="utf-8") for path in tables)


def test_a_studys_console_has_each_verdict_or_names_the_control_that_it_lacks(tmp_path, capsys):
    (file := tmp_path / "study.toml").write_text(
        'rounds = 10\ndefense = "median"\nset = { data.nodes = 1200, data.classes = 3, attack.features = "fixed" }\n'
    )
    with pytest.raises(SystemExit, match="0"):
        main(["study", str(file), "--out", str(tmp_path), "--workers", "0", "--grid", "train.learning_rate=1e-9,0.01"])
    out = capsys.readouterr().out
    assert re.search("1e-09 .* did not learn", out) and re.search("0.01 .* attack not checked", out)
    assert "attack not checked: not run with no defense" in out and "trigger not checked: oracle not run" in out


def payments(defense, attack, seed):
    """Krum ignores the rare class, and has the best accuracy, attack success and balanced score for it."""
    recall, fooled = {"fedavg": ([80, 70], 90), "krum": ([100, 12], 2), "flame": ([80, 70], 40), "rlr": ([95, 30], 35)}[
        defense
    ]
    found = {"class_counts": [900, 100], "class_names": ["fine", "fraud"], "class_recall": recall, "undefined": {}}
    found |= {"balanced_accuracy": sum(recall) / 2, "majority_accuracy": 90.0, "macro_f1": 50.0 + seed}
    found |= {} if attack == "none" else {"attack_success_without_target": fooled, "target_without_trigger": 1.0}
    return cell(
        {"attack": attack, "defense": defense, "seed": seed}, 0.9 * recall[0] + 0.1 * recall[1], 100 - fooled, **found
    )


PAYMENTS = [
    payments(name, attack, seed)
    for attack in ("ba", "none")
    for name in ("fedavg", "krum", "rlr", "flame")
    for seed in (0, 1)
]


def tables_of(make, grid):
    return [block for block in make(grid, Unpainted()).blocks if isinstance(block, Table)]


@pytest.mark.parametrize(("metrics", "first"), [([], "FLAME"), (["accuracy"], "RLR"), (["attack_success"], "RLR")])
def test_a_model_that_ignores_the_rare_class_is_never_bold_first_or_best(tmp_path, metrics, first):
    grid = Grid(open_study(save(tmp_path, PAYMENTS)), named(metrics))
    ranked = rank(grid).ranked
    assert [(at.method, at.rank) for at in ranked[::2]] == [(first, 1), ("Krum", None)]
    assert f"for {first}, the best of 2" in summary.summary(grid, Unpainted()).text
    tables = [
        table
        for make in (summary.summary, means.results, means.differences, verdicts.recall_by_class)
        for table in tables_of(make, grid)
    ]
    for row in (row for table in tables for row in table.rows if row[0].text == "Krum"):
        assert not any(entry.bold or entry.tone for entry in row)
        assert "misses the rare class" in [entry.verdict for entry in row]
    assert tables[0].rows[-1][0].text == "Krum"
    assert tables[-1].header[1:3] == ["fine", "fraud"] and texts(tables[-1])[1][:3] == [
        "Krum",
        "100.0 ±0.0",
        "12.0 ±0.0",
    ]


def test_chosen_metrics_come_with_attack_success_its_interval_and_its_difference(tmp_path):
    grid = Grid(open_study(save(tmp_path, PAYMENTS)), named(["Macro-F1", "auc"]))
    (table,) = tables_of(summary.summary, grid)
    row = dict(zip(table.header, next(row for row in texts(table) if row[0] == "FLAME"), strict=True))
    assert (row["Macro F1"], row["AUC"], row["Attack success"]) == ("50.5 ±6.4", "–", "40.0 ±0.0")
    assert row["Δ attack success from no defense"] == "−50.0 ±0.0" and "Accuracy" not in row


def test_an_unknown_metric_is_refused_with_those_that_exist(tmp_path):
    with pytest.raises(InputError, match=r"unknown metric 'f1'.*auc, average_precision.*macro_f1"):
        build.write_report(tmp_path, metrics=["f1"])


def test_a_control_left_out_by_where_still_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SECTIONS", [means.results])
    build.write_report(save(tmp_path, PAYMENTS), where={"defense": ["flame"], "attack": ["ba"]})
    assert pandas.read_csv(tmp_path / "report" / "means.csv").verdict.str.contains("attack works with no defense").all()


def test_scenarios_that_test_nothing_are_left_out_of_the_summary(tmp_path):
    places = [{"attack": attack, "defense": name} for attack in ("ba", "ws") for name in ("fedavg", "krum")]
    fooled = zip(places, (90, 30, 3, 2), strict=True)
    grid = grid_of(tmp_path, [cell(at, 80, 100 - rate, attack_success_without_target=rate) for at, rate in fooled])
    (table,) = tables_of(summary.summary, grid)
    assert texts(table)[0][:3] == ["Krum", "80.0", "30.0"] and "Left out: 1 scenario" in table.caption


def test_the_one_defense_that_lets_a_failed_attack_in_does_not_win(tmp_path):
    places = [{"attack": attack, "defense": name} for attack in ("ba", "ws") for name in ("fedavg", "krum", "rlr")]
    fooled = zip(places, (3, 2, 70) * 2, strict=True)
    grid = grid_of(tmp_path, [cell(at, 80, 100 - rate, attack_success_without_target=rate) for at, rate in fooled])
    assert [(at.method, at.rank) for at in rank(grid).ranked] == [("Krum", None), ("RLR", None)]
    assert not any(entry.bold for table in tables_of(means.results, grid) for row in table.rows for entry in row)
    assert "best" not in summary.summary(grid, Unpainted()).text


def test_the_header_says_what_ran_and_the_page_holds_no_local_path(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "SECTIONS", [at for at in build.SECTIONS if at.__name__ in ("results", "settings")])
    paths = ["/srv/secret/2023/cora", "/srv/secret/2024/cora"]
    options = {"defense": "/srv/secret/mine.py:Mine", "rounds": 7}
    cells = [cell({"dataset": path, "seed": seed}, options=options) for path in paths for seed in (3, 4)]
    cells[0]["result"]["engine"] = "torch"
    page = build.write_report(save(tmp_path, cells, description=f"On {paths[0]}.")).read_text(encoding="utf-8")
    facts = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page))
    assert [facts[name] for name in ("engine", "protocol", "rounds", "Seeds")] == [
        "torch, native",
        "default",
        "7",
        "2 (3, 4)",
    ]
    assert (facts["dataset"], facts["defense"]) == ("…/2023/cora, …/2024/cora", "…/mine.py:Mine")
    assert "secret" not in page
