import json
from pathlib import Path

import pytest

import fedtd_fast
from fedtd_fast.defenses import ON_THE_SUM
from fedtd_fast.report import build
from fedtd_fast.studies.comparison import comparison
from fedtd_fast.studies.runner import Plan

SMALL = "--clients 4 --rounds 2 --seeds 2 --workers 0 --device cpu --set data.nodes=200 --set attack.features=fixed"
MODEL = "from tests.own_modules import Plain\n"


@pytest.fixture(autouse=True)
def _only_the_ranking(monkeypatch):
    """Figures are most of a report's time."""
    monkeypatch.setattr(build, "SECTIONS", build.SECTIONS[:1])


def test_the_ranking_follows_from_the_runs_and_the_study_resumes(fedtd):
    learnable = "--rounds 12 --set data.nodes=600 --set data.classes=3"
    line = f"compare {SMALL} {learnable} --attacks renyi,BA --defenses no-edges,fedavg,median"
    found, runs = json.loads(fedtd(f"{line} --json").out), fedtd_fast.load_study("comparison")
    assert len(runs) == 3 * 4 * 2
    means = runs[runs.attack != "none"].groupby(["defense", "attack"]).balanced.mean()
    worst = means.groupby("defense").min().sort_values(ascending=False)
    assert [(row["rank"], row["defense"]) for row in found["ranking"]] == [
        *enumerate(worst.drop(["fedavg", "oracle"]).index, 1)
    ]
    assert {row["defense"]: row["rank"] for row in found["controls"]} == {"fedavg": None, "oracle": None}
    for row in found["ranking"] + found["controls"]:
        assert (row["ranked_by"], row["score"]) == ("balanced", pytest.approx(worst[row["defense"]]))
        assert row["balanced"] == pytest.approx(means[row["defense"], row["worst_attack"]])
        clean = runs[(runs.attack == "none") & (runs.defense == row["defense"])]
        assert row["clean_accuracy"] == pytest.approx(clean.accuracy.mean())

    again = fedtd(line)
    assert again.status == 0 and fedtd_fast.load_study("comparison").equals(runs)
    assert all(
        f"{worst[name]:.1f}" in text for name in worst.index for text in (again.out, Path(found["report"]).read_text())
    )


def test_the_usual_attackers_include_those_who_know_the_defense():
    cells = [cell.options for cell in Plan(comparison({}, [], ["fedtd"], 1)).cells]
    assert any(options["attack"] == "own-features" for options in cells)
    assert any(options.get("attack.adaptive") for options in cells)
    assert any(options.get("attack.report") == "clean" for options in cells)


def test_under_secure_aggregation_the_usual_defenses_are_those_that_need_only_the_sum(fedtd):
    cells = Plan(comparison({"secure_aggregation": True}, ["renyi"], [], 1)).cells
    assert {cell.get("defense") for cell in cells} == set(ON_THE_SUM)
    ran = fedtd("compare --secure-aggregation --defenses median --workers 0")
    assert ran.status == 2 and "cannot work under secure aggregation" in ran.err


def test_a_study_takes_the_task_and_secure_aggregation(fedtd):
    Path("study.toml").write_text('defense = "crfl"\nclients = 2\nrounds = 1\ndata.nodes = 200\n')
    assert fedtd("study study.toml --out out --workers 0 --task links --secure-aggregation").status == 0
    (row,) = fedtd_fast.load_study("out").itertuples()
    assert (row.kind, row.secure_aggregation) == ("links", True)


@pytest.mark.parametrize("aids", [{}, {"data.row_length": 10, "train.label_prior": True}])
def test_all_defenses_get_scaled_rows_and_the_label_prior_or_none_does(aids):
    cells = [cell.options for cell in Plan(comparison(aids, ["renyi"], [], 1)).cells]
    assert all(
        {name: options[name] for name in options if name.startswith(("data.", "train."))} == aids for options in cells
    )
    guard = next(options for options in cells if options["defense"] == "fedtd-guard")
    assert (guard["defense.length"], guard["defense.label_prior"]) == (0, bool(aids))


def test_a_defense_that_fails_is_reported_and_not_ranked(fedtd):
    ran = fedtd(f"compare {SMALL} --seeds 1 --attacks renyi --defenses rlr,median --set defense.threshold=99")
    assert ran.status == 1 and "defense.threshold" in ran.out
    assert "Not ranked, for lack of some runs: RLR" in ran.out


def test_editing_ones_own_model_makes_new_cells(fedtd):
    line, keys = f"compare {SMALL} --seeds 1 --rounds 1 --attacks renyi --defenses fedavg --model net.py:Plain", []
    for source in (MODEL, MODEL + "CHANGED = True\n"):
        Path("net.py").write_text(source)
        assert fedtd(line).status == 0
        keys.append(set(fedtd_fast.load_study("comparison").cell))
    assert len(keys[0]) == 4 and not keys[0] & keys[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--defenses flam", "Did you mean 'flame'"),
        ("--dataset missing.npz", "missing.npz"),
        ("--set seed=4", "use --seeds"),
        ("--set defense.tua=1", "defense.tua"),
        ("--metrics acuracy", "Did you mean 'accuracy'"),
        ("--set attack.target=spam", "Choices: 0, 1, 2"),
        ("--attacks dba", "does not work on graph data"),
    ],
)
def test_a_mistake_is_one_error_before_any_run(fedtd, line, message):
    ran = fedtd(f"compare --workers 0 {line}")
    assert ran.status == 2 and message in ran.err and not Path("comparison").exists()
