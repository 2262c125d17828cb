"""From a study's file to its cells."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from fedtd_fast.errors import InputError
from fedtd_fast.studies import preset_names
from fedtd_fast.studies.definition import read_definition
from fedtd_fast.studies.runner import Plan
from fedtd_fast.studies.schedule import Queue


@pytest.fixture
def cells(study_file):
    return lambda text, **how: Plan(read_definition(study_file(text, base=""), **how)).cells


def test_axes_multiply_in_order(cells):
    planned = cells('SEEDS = [0, 1]\nrounds = 2\n[Grid]\nDefense = ["FedAvg", "rlr"]')
    assert [tuple(cell.axes.values()) for cell in planned] == [("fedavg", 0), ("fedavg", 1), ("rlr", 0), ("rlr", 1)]
    assert planned[3].options == {"attack": "renyi", "defense": "rlr", "rounds": 2, "seed": 1}


def test_a_setting_applies_only_where_the_method_has_it(cells):
    planned = cells('[grid]\ndefense = ["fedavg", "fedtd"]\n"defense.tau" = [0.4, 0.6]')
    assert [cell.axes for cell in planned] == [
        {"defense": "fedavg"},
        {"defense": "fedtd", "defense.tau": 0.4},
        {"defense": "fedtd", "defense.tau": 0.6},
    ]


def test_levels_later_grids_and_the_quick_size(cells):
    text = """
        [[grid]]
        clients = [2, 3]
        split = [{ label = "plain" }, { partition = "louvain", "partition.overlap" = 0.1 }]
        [[grid]]
        clients = [3, 4]
        [quick]
        clients = 5
        grid.split = ["plain"]
        """
    planned = cells(text)
    assert [cell.get("clients") for cell in planned] == [2, 2, 3, 3, 4, 4]
    assert planned[1].axes["split"] == "partition=louvain, partition.overlap=0.1"
    assert [(cell.axes, cell.get("clients")) for cell in cells(text, quick=True)] == [({"split": "plain"}, 5)]


def test_a_key_follows_what_decides_the_result(cells, saboteur):
    (plain,) = cells('description = "Defaults"')
    same = ['defense = "FedTD"', "rounds = 100", 'data_root = "elsewhere"', 'description = "words"']
    other = ["rounds = 99", "seed = 1", "set.defense.tau = 0.6", 'engine = "torch"', f'defense = "{saboteur}"']
    assert {cells(text)[0].key for text in same} == {plain.key}
    keys = {plain.key, *(cells(text)[0].key for text in other)}
    assert len(keys) == len(other) + 1
    with Path(saboteur.rpartition(":")[0]).open("a") as file:
        file.write("EDITED = True\n")
    assert cells(other[-1])[0].key not in keys


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('grid.defense = ["fedavg", "fedtf"]', "Did you mean 'fedtd'"),
        ('grid.defense = ["fedavg", "fedtd"]\nset.defense.tua = 1', "defense.tua"),
        ("grid.client = [2]", "Did you mean 'clients'"),
        ("grid.clients = [2, 0]", "clients"),
        ("grid.clients = []", "at least one"),
        ("grid.clients = 2", "list"),
        ("# Nothing", "holds no options"),
        ("grid = 2", "must be a table"),
        ('dataset = ["cora"]', r"under \[grid\]"),
        ("seeds = [1]\ngrid.seed = [2]", "twice"),
        ("grid.clients = [2]\ngrid.size = [{ clients = 3 }]", "set both"),
        ("set.model.hidden = 1979-05-27", "must be text"),
        ("set.train.learning_rat = 1", "train.learning_rate"),
        (f"grid.seed = {[*range(400)]}\ngrid.rounds = {[*range(1, 400)]}", "past the limit"),
        ("seeds = [1000]\nsearch.fedtd.tau = [0.5]", "Keep them apart"),
        ("set.defense.tau = 0.4\nsearch.fedtd.tau = [0.5]", "both set and searched"),
        ("search.fedtf.tau = [0.5]", "Did you mean 'fedtd'"),
        ("search.fedtd.tua = [0.5]", "defense.tau"),
        ("search.seed = [1]", "search.seeds"),
    ],
    ids=lambda text: text[:30],
)
def test_mistakes_are_found_before_anything_runs(cells, text, message):
    with pytest.raises(InputError, match=message):
        cells(text)


@pytest.mark.parametrize("name", preset_names())
def test_presets_are_valid(name):
    full, quick = Plan(read_definition(name, overrides={"seed": 0})), Plan(read_definition(name, quick=True))
    assert full.definition.description and 1 < len(quick.cells) <= 40
    assert len(full.cells) == {"fedtd-main": 5 * 2 * 16, "noniid-main": 30 * 11}.get(name, len(full.cells))


def test_workers_start_on_different_set_ups_and_finish_a_seed_first(cells):
    planned = cells('seeds = [0, 1]\ngrid.clients = [2, 3]\ngrid.defense = ["fedavg", "rlr"]')
    queue = Queue([SimpleNamespace(cell=cell) for cell in planned])
    first, second = queue.take(), queue.take()
    assert (first.cell.get("clients"), second.cell.get("clients")) == (2, 3)
    queue.returned(second)
    assert queue.take().cell.axes == {"clients": 3, "defense": "rlr", "seed": 0}


def test_every_set_up_of_a_seed_is_begun_before_any_is_used_again(cells):
    planned = cells('grid.clients = [2, 3, 4]\ngrid.defense = ["fedavg", "rlr"]')
    queue, taken = Queue([SimpleNamespace(cell=cell) for cell in planned]), []
    while queue:
        queue.returned(job := queue.take())
        taken.append(job.cell.get("clients"))
    assert taken == [2, 3, 4, 2, 3, 4]


def test_a_number_is_one_cell_however_it_is_written(cells):
    grid = 'defense = "fedtd"\n[grid]\n"defense.tau" = {}'
    (text,), (number,) = (cells(grid.format(values)) for values in ('["0.6"]', '[0.6, "0.60"]'))
    assert text == number and text.axes == {"defense.tau": 0.6}
    assert len(cells(grid.format('[1, 1.0, "1"]'))) == 1


@pytest.mark.parametrize("typed", ["few, slow,few", '"few, slow", few', "few,slow,few"])
def test_a_label_with_a_comma_can_be_picked(cells, typed):
    levels = '{ label = "few", clients = 2 }, { label = "few, slow", clients = 3 }, { label = "slow", clients = 4 }'
    picked = cells(f"[grid]\nsize = [{levels}]", typed_axes={"size": typed})
    assert [(cell.axes["size"], cell.options["clients"]) for cell in picked] == [("few, slow", 3), ("few", 2)]
