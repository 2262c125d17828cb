"""A published value is set beside a run only when they are of the same thing."""

import csv
from pathlib import Path

import pytest

from fedtd_fast.attacks import ATTACKS
from fedtd_fast.data import PARTITIONS
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.importers import DATASETS
from fedtd_fast.models import GRAPH_MODELS, SAMPLE_MODELS
from fedtd_fast.report import published
from fedtd_fast.report.sections.papers import beside_published
from tests.report.made_up import Unpainted, cell, grid_of, texts

CORA = {"dataset": "cora", "defense": "fedtd"}
CIFAR = {"dataset": "cifar10", "partition": "dirichlet", "partition.alpha": 0.1, "attack": "dba", "model": "resnet18"}


def rows_of(paper):
    return list(csv.DictReader((Path(published.__file__).parent / "papers" / f"{paper}.csv").read_text().splitlines()))


def values(folder, options):
    return published.published(grid_of(folder, [cell({}, options=options)]).groups[0])


def test_the_tables_use_our_names_and_repeat_values_alike():
    rows, seen = rows_of("fedtd") + rows_of("noniid"), {}
    registries = {"dataset": [DATASETS], "partition": [PARTITIONS], "attack": [ATTACKS], "defense": [DEFENSES]}
    for column, known in (registries | {"model": [GRAPH_MODELS, SAMPLE_MODELS]}).items():
        assert {row[column].split()[0] for row in rows} <= {name for registry in known for name in registry.names()}
    for row in rows:
        for metric in filter(row.get, row.keys() - {"table", *published.KEY}):
            assert seen.setdefault((metric, *map(row.get, published.KEY)), float(row[metric])) == float(row[metric])


def test_the_caveat_about_b_counts_right():
    doubts = [published.PAPERS[0].doubt(row | {"table": ""}, "balanced") for row in rows_of("fedtd")]
    assert len([doubt for doubt in doubts if doubt and "18 rows" in doubt]) == 18


def test_a_match_has_the_papers_value_and_table(tmp_path):
    found = values(tmp_path, {"dataset": "cora"})
    assert {name: (at.value, at.table) for name, at in found.items()} == {
        "accuracy": (74.25, "1"),
        "failure_rate": (19.47, "1"),
        "balanced": (46.86, "1"),
    }


def test_values_of_several_tables_meet_in_one_run(tmp_path):
    found = values(tmp_path, CIFAR | {"defense": "flshield"})
    assert (found["tpr"].value, found["tpr"].table, found["accuracy"].table) == (80.73, "V", "IV")
    assert "12.7" in found["tpr"].doubt
    assert found["accuracy"].doubt is None


@pytest.mark.parametrize(
    ("base", "change"),
    [
        *((CORA, {name: value}) for name, value in {"dataset": "citeseer", "attack": "ugba", "malicious": 0.2}.items()),
        (CORA, {"partition": "dirichlet", "partition.alpha": 0.5}),
        (CORA, {"defense": "fedavg", "model": "gat"}),
        (CORA, {"defense": "oracle"}),
        (CORA, {"defense.esc": False}),
        (CORA, {"participation": 0.5}),
        (CORA, {"partition.overlap": 0.1}),
        (CORA, {"attack.report": "collude"}),
        (CORA | {"rounds": 100, "attack.last_round": 100}, {"attack.last_round": 30}),
        (CORA | {"attack.first_round": 1}, {"attack.first_round": 50}),
        (CORA | {"attack.count_target": True}, {"attack.features": "fixed"}),
        (CORA, {"attack.scale": 5.0}),
        (CORA, {"attack.trigger_size": 1}),
        (CIFAR, {"partition.alpha": 0.15}),
        (CIFAR, {"model": "mlp"}),
        (CIFAR, {"attack.poison_rate": 0.5}),
        (CIFAR | {"dataset": "loan", "partition": "natural", "model": "mlp"}, {"data.file": "loans_full_schema.csv"}),
    ],
)
def test_any_difference_ends_the_match(tmp_path, base, change):
    assert values(tmp_path / "same", base)
    assert not values(tmp_path / "other", base | change)


def test_the_section_credits_the_paper_and_marks_doubts(tmp_path):
    options = {"dataset": "cora", "partition": "louvain", "attack": "gta", "attack.scale": 1.0}
    section = beside_published(grid_of(tmp_path, [cell({}, 81, options=options)]), Unpainted())
    notes, _, table = section.blocks
    assert texts(table)[0][1].startswith("81.0 (") and texts(table)[0][1].endswith("†)")
    assert notes.lines[0].startswith("Table 13 of “Topology-")
    assert "plus a constant" in notes.lines[1]
    assert "attack.scale=1.0" in notes.lines[2]


def test_ours_is_read_as_the_paper_reads_it_whatever_the_run_counted(tmp_path):
    options = {"dataset": "cora", "attack.count_target": False}
    grid = grid_of(tmp_path, [cell({}, 80, 90, options=options, attack_success_with_target=40.0)])
    table = beside_published(grid, Unpainted()).blocks[-1]
    assert texts(table)[0][1:] == ["80.0 (74.25)", "60.0 (19.47)", "70.0 (46.86)"]
    assert "count victims that truly have the target class" in table.caption and "leaves out" not in table.caption
