"""What is averaged with what, and the intervals."""

import numpy as np
import pytest
from scipy import stats

from fedtd_fast.evaluation.controls import CONTROLS
from fedtd_fast.evaluation.verdicts import NO_TARGET
from fedtd_fast.report.document import Notes, Table
from fedtd_fast.report.estimates import estimate, paired
from fedtd_fast.report.sections import means, summary
from tests.report.made_up import Unpainted, cell, grid_of, texts


def tables_of(make, grid):
    return [block for block in make(grid, Unpainted()).blocks if isinstance(block, Table)]


def partners(grid, name):
    (control,) = (control for control in CONTROLS if control.name == name)
    return [(group.axes, partner.axes) for group, partner in grid.partners(control).items()]


@pytest.mark.parametrize("n", [2, 3, 5, 30])
def test_intervals_are_scipys(n):
    ours, control = np.random.default_rng(n).normal(70, 5, (2, n))
    single, pair = estimate(ours).columns(), paired(dict(enumerate(ours)), dict(enumerate(control))).columns()
    assert (single["ci95_low"], single["ci95_high"]) == pytest.approx(stats.ttest_1samp(ours, 0).confidence_interval())
    assert (pair["ci95_low"], pair["ci95_high"]) == pytest.approx(stats.ttest_rel(ours, control).confidence_interval())


def test_one_seed_has_no_interval_and_none_has_no_mean():
    assert estimate([3.0]).columns() == {"n": 1, "mean": 3.0, "ci95_low": None, "ci95_high": None}
    assert estimate([]) is None
    assert paired({0: 1.0}, {1: 1.0}) is None


def test_a_table_has_defenses_down_datasets_across_and_marks_missing_seeds(tmp_path):
    cells = [
        cell({"dataset": dataset, "defense": defense, "seed": seed}, base + gain + 2 * seed, 10)
        for dataset, base in (("cora", 70), ("cs", 80))
        for defense, gain in (("fedavg", 0), ("fedtd", 4), ("oracle", 9))
        for seed in (0, 1)
    ]
    cells[-3] = cell(cells[-3]["axes"], error="broke")
    (table,) = tables_of(means.results, grid_of(tmp_path, cells))
    assert table.spans == [("", 1), ("Cora", 3), ("CS", 3)]
    # Two seeds 2 apart: the standard error is 1, and t is 12.706.
    assert texts(table)[1] == ["FedTD", "75.0 ±12.7", "90.0 ±0.0", "42.5 ±6.4", "84.0^n=1", "90.0^n=1", "47.0^n=1"]
    assert [row[1].bold for row in table.rows] == [False, True, False]
    assert "n = 2 seeds, unless marked" in table.caption


def test_levels_with_one_label_are_not_averaged(tmp_path):
    cells = [cell({"defense": "mine"}, 10 * k, options={"defense": "fedtd", "defense.tau": k}) for k in (1, 2)]
    (table,) = tables_of(means.results, grid_of(tmp_path, cells))
    assert [row[:2] for row in texts(table)] == [["mine", "10.0"], ["mine (no. 2)", "20.0"]]


def test_an_axis_may_be_called_as_a_column_is(tmp_path):
    cells = [cell({"n": size}, options={"clients": len(size)}) for size in ("few", "many")]
    row = means.results(grid_of(tmp_path, cells), Unpainted()).data["means"][0]
    assert (row["n_label"], row["n"]) == ("few", 1)


def test_differences_pair_by_seed_and_drop_seeds_that_one_side_lacks(tmp_path):
    cells = [cell({"defense": "fedavg", "seed": seed}, score) for seed, score in ((2, 90), (0, 10), (1, 50))]
    cells += [cell({"defense": "fedtd", "seed": seed}, score) for seed, score in ((0, 15), (1, 55.2), (3, 20))]
    (table,) = tables_of(means.differences, grid_of(tmp_path, cells))
    assert texts(table)[0][:3] == ["FedTD", "+5.1 ±1.3", "+0.0 ±0.0"]
    assert [entry.tone for entry in table.rows[0][1:3]] == [1, 0]


def test_less_attack_success_is_better_and_successes_follow_the_studys_rule(tmp_path):
    scores = {"fedavg": (90, 0), "flame": (88, 95), "krum": (80, 99)}
    cells = [
        cell({"defense": name, "seed": seed}, *pair, kind="image") for name, pair in scores.items() for seed in (0, 1)
    ]
    (table,) = tables_of(summary.summary, grid_of(tmp_path, cells))
    assert [(row[0].text, row[3].tone, row[4].text) for row in table.rows] == [
        ("Krum", 1, "0 of 1"),
        ("FLAME", 1, "1 of 1"),
        ("FedAvg", 0, "–"),
    ]


def test_a_control_serves_every_setting_of_a_defense_in_its_own_scenario(tmp_path):
    controls = [{"dataset": name, "defense": "fedavg"} for name in ("cora", "cs")]
    tuned = [
        {"dataset": name, "defense": "fedtd", "defense.tau": tau} for name in ("cs", "photo") for tau in (0.4, 0.6)
    ]
    grid = grid_of(tmp_path, [cell(axes) for axes in controls + tuned])
    assert partners(grid, "no_defense") == [(axes, controls[1]) for axes in tuned[:2]]
    assert grid.methods == ["FedAvg", "FedTD, defense.tau=0.4", "FedTD, defense.tau=0.6"]
    assert partners(grid, "oracle") == partners(grid, "no_attack") == []


def test_the_run_without_attack_has_the_same_defense_and_share(tmp_path):
    places = [
        {"attack": attack, "malicious": share, "defense": defense}
        for attack in ("none", "ba")
        for share in (0.1, 0.5)
        for defense in ("krum", "fedtd")
    ]
    found = partners(grid_of(tmp_path, [cell(axes) for axes in places]), "no_attack")
    assert found == [(axes, axes | {"attack": "none"}) for axes in places[4:]]


def test_a_search_does_not_part_a_defense_from_its_control(tmp_path):
    chosen = {"none": {"defense.tau": 0.4}, "ba": {"defense.tau": 0.7}}
    cells = [cell({"attack": name}, options={"defense": "fedtd"} | tau) for name, tau in chosen.items()]
    search = [{"axes": {"attack": name}, "chosen": tau} for name, tau in chosen.items()]
    assert partners(grid_of(tmp_path, cells, search=search), "no_attack") == [({"attack": "ba"}, {"attack": "none"})]


def test_the_summary_pools_only_scenarios_that_every_row_has_and_says_so(tmp_path):
    scores = {"cora": 10, "cs": 30, "photo": 99}
    cells = [
        cell({"dataset": name, "defense": defense}, score + gain, finished=(name, defense) != ("photo", "fedtd"))
        for name, score in scores.items()
        for defense, gain in (("fedavg", 0), ("fedtd", 2))
    ]
    cells.append(cell({"dataset": "cora", "defense": "krum"}, error="too few clients"))
    grid = grid_of(tmp_path, cells)
    (table,) = tables_of(summary.summary, grid)
    assert [row[:2] for row in texts(table)] == [["FedTD", "22.0"], ["FedAvg", "20.0"]]
    assert "over the 2 scenarios that every row has finished, which differ in dataset" in table.caption
    assert summary.summary(grid, Unpainted()).text.endswith("for lack of results: Krum.")


def test_an_attack_on_accuracy_hides_no_backdoor_from_the_summary_and_is_not_hidden_itself(tmp_path):
    untargeted = dict.fromkeys(("attack_success", "failure_rate", "balanced"))
    cells = []
    for defense, accuracy, resisted, left in (("median", 80, 10, 78), ("flame", 78, 90, 60)):
        aimed = cell({"attack": "ipm", "defense": defense}, left, undefined={"attack_success": NO_TARGET})
        aimed["result"] |= untargeted
        cells += [cell({"attack": "renyi", "defense": defense}, accuracy, resisted), aimed]
    grid = grid_of(tmp_path, cells)
    (table,) = tables_of(summary.summary, grid)
    assert [(*row[:3], row[-1]) for row in texts(table)] == [
        ("FLAME", "78.0", "10.0", "60.0"),
        ("Median", "80.0", "90.0", "78.0"),
    ]
    assert "its lowest is 60.0" in summary.summary(grid, Unpainted()).text


def test_notes_that_differ_only_in_numbers_are_said_once_with_their_mean(tmp_path):
    cells = [
        cell({"seed": seed}, notes=["A subset."], warnings=[f"{seed}.5% of 1,000 in 'class 2' were lost."])
        for seed in range(3)
    ]
    (notes,) = (at for at in summary.summary(grid_of(tmp_path, cells), Unpainted()).blocks if isinstance(at, Notes))
    assert notes.lines == ["Mean of 3 cells: 1.5% of 1,000 in 'class 2' were lost.", "A subset."]


@pytest.mark.parametrize(("fooled", "warned"), [(19, True), (21, False)])
def test_an_attack_that_fails_by_itself_is_pointed_out(tmp_path, fooled, warned):
    cells = [cell({}, 90, 50, attack_success_without_target=fooled)]
    (table,) = tables_of(summary.summary, grid_of(tmp_path, cells))
    assert (table.rows[0][0].verdict == "attack failed with no defense") == warned


def test_the_summary_of_an_unfinished_study_names_the_part_that_it_covers(tmp_path):
    places = [{"dataset": name, "partition": partition} for name in ("cora", "cs") for partition in ("iid", "louvain")]
    cells = [cell(at | {"defense": name}, finished=at["dataset"] == "cs") for at in places for name in ("krum", "rlr")]
    (table,) = tables_of(summary.summary, grid_of(tmp_path, cells))
    assert "differ in partition (CS only)" in table.caption
