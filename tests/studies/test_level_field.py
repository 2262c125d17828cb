"""A study's cells differ only by its axes, and a search sees neither training nor test data."""

import numpy as np
import pytest

import fedtd_fast
from fedtd_fast import InputError, load_study
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.importers.federate import federate
from fedtd_fast.studies.comparison import comparison
from fedtd_fast.studies.definition import read_definition
from fedtd_fast.studies.runner import Plan


@pytest.fixture
def plan(study_file):
    return lambda text: Plan(read_definition(study_file(text, base="")))


@pytest.mark.parametrize(
    ("text", "optimizers"),
    [
        ("grid.clients = [10, 101]", ["adamw", "adamw"]),
        ("grid.clients = [10, 100]", ["adamw-kept", "adamw-kept"]),
        ('grid.clients = [10, 101]\nset.train.optimizer = "sgd"', ["sgd", "sgd"]),
        ('grid.clients = [10, 101]\nprotocol = "paper"', ["adam", "adam"]),
    ],
)
def test_all_cells_have_one_optimiser(study_file, tmp_path, text, optimizers):
    base = 'rounds = 1\nlocal_epochs = 1\nattack = "none"\ndefense = "fedavg"\nset.data.nodes = 2000\n'
    fedtd_fast.run_study(study_file(text, base), tmp_path / "out", workers=0)
    assert list(load_study(tmp_path / "out")["train.optimizer"]) == optimizers


def test_a_defense_that_changes_the_network_changes_it_for_its_rivals_and_controls(play, plan):
    study = play('grid.defense = ["fedavg", "fedtge", "oracle"]')
    assert load_study(study.folder)["model.layer_norm"].all()
    assert study.cells[1].controls == {"no_defense": study.cells[0].result, "oracle": study.cells[2].result}
    alone = fedtd_fast.run(
        **{name: value for name, value in study.cells[1].options.items() if name != "model.layer_norm"}, controls=True
    )
    for name, control in study.cells[1].controls.items():
        assert alone.controls[name]["auc"] == control["auc"]
    assert not any(cell.get("model.layer_norm") for cell in plan('grid.defense = ["fedavg", "median"]').cells)
    for chosen in ({}, {"model.layer_norm": False}):
        cells = Plan(comparison(chosen, ["renyi"], ["fedtge", "median"], 1)).cells
        assert {cell.get("model.layer_norm") for cell in cells} == {not chosen}


def test_a_run_on_another_network_is_no_control(play):
    study = play('grid.defense = [{ defense = "fedavg", "model.layer_norm" = false }, "fedtge"]')
    assert not study.cells[1].controls


def rows_with(role, cell):
    """The nodes of that role, each known by its features."""
    clients = federate(Config.from_options(cell.options)).clients
    return {row.tobytes() for row in clients.features.to_dense()[clients.has_role(role)].numpy()}


@pytest.mark.parametrize("using", ["", "using.clients = 3", 'using.partition = "louvain"'])
def test_no_trial_trains_or_is_scored_on_a_node_that_a_reported_cell_is_tested_on(plan, using):
    grid = 'seeds = [0, 1, 2]\nset.data.nodes = 300\ngrid.defense = ["fedavg", "rlr"]\n'
    planned = plan(f"{grid}[search]\n{using}\nrlr.threshold = [2]")
    tested = set().union(*(rows_with(Role.CLEAN_TEST | Role.ATTACK_TEST, cell) for cell in planned.cells))
    (trial,) = planned.trials
    scored, trained = rows_with(Role.VALIDATION, trial), rows_with(Role.TRAIN, trial)
    assert len(tested) > 40 < len(scored) and not tested & (scored | trained) and not scored & trained


def test_trials_may_not_split_the_data_in_their_own_way(plan):
    with pytest.raises(InputError, match="split the data anew"):
        plan("search.using.data.test_share = 0.1\nsearch.fedtd.tau = [0.5]")


def test_trials_on_a_table_hold_out_training_rows_and_reported_cells_do_not(plan, tmp_path):
    rows = np.random.default_rng(0).normal(size=100)
    (tmp_path / "t.csv").write_text("a,label\n" + "".join(f"{value},{at % 2}\n" for at, value in enumerate(rows)))
    text = f'dataset = "{tmp_path.as_posix()}/t.csv"\ndefense = "rlr"\nsearch.rlr.threshold = [2]\n'
    for given, held in (("", 0.1), ("set.train.validation_share = 0", 0.1), ("set.train.validation_share = 0.3", 0.3)):
        assert plan(text + given).trials[0].get("train.validation_share") == held
    assert plan(text).cells[0].get("train.validation_share") is None


def test_shares_that_make_the_same_attackers_say_so(play):
    table = load_study(play('defense = "fedavg"\ngrid.malicious = [0.05, 0.1, 0.5]').folder)
    assert list(table.attacker_count) == [1, 1, 2]
