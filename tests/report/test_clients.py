"""Figures of single clients, against what the engine recorded in a real study."""

import numpy as np
import pytest
from scipy.special import softmax

from fedtd_fast.report.examples import Example
from fedtd_fast.report.grid import Grid
from fedtd_fast.report.sections import clients, features
from fedtd_fast.studies.results import open_study
from tests.report.made_up import Unpainted, cell, grid_of


@pytest.fixture
def runs(real):
    grid = Grid(open_study(real))
    return [Example(group, grid.details(group.first)) for group in grid.groups if group.defense == "fedtd"]


def test_the_virtual_graph_gives_the_weights_that_fedtd_used(runs):
    assert len(runs) == 2
    for run in runs:
        judged = features.Judged.last_of(run, 100)
        degrees = features.links(run.group, judged.features).sum(1)
        assert len(set(degrees)) > 1
        assert judged.shares == pytest.approx(len(degrees) * softmax(degrees / degrees.max()))


@pytest.mark.parametrize(
    ("defense", "stored", "width", "names"),
    [
        ("mine.py:Mine", ["loss", "size"], 3, ["loss", "size"]),
        ("mine.py:Mine", ["loss"], 1, ["client", "loss"]),
        ("mine.py:Mine", ["code…", "size"], 5, ["code, component 1", "size"]),
        ("mine.py:Mine", ["code…"], 5, ["code, component 1", "code, component 2"]),
        ("mine.py:Mine", None, 2, ["feature 1", "feature 2"]),
        ("fltrust", None, 2, ["cosine to the root's update", "length"]),
    ],
)
def test_a_defense_names_its_own_features(tmp_path, monkeypatch, defense, stored, width, names):
    grid = grid_of(tmp_path, [cell({"defense": defense}, options={"keep_features": True}, feature_names=stored)])
    values = np.random.default_rng(0).normal(size=(4, width))
    record = {"clients": None, "features": values.tolist(), "rejected": None, "weights": None}
    monkeypatch.setattr(grid, "details", lambda cell: {"history": [record], "attackers": []})
    (panel,) = features.detectors(grid, Unpainted()).blocks[0].panels
    assert [panel.get_xlabel(), panel.get_ylabel()] == names
    if names[1] == "size":
        assert panel.lines[0].get_ydata().tolist() == values[:, 1 if width == 3 else -1].tolist()


def test_weights_go_to_the_clients_that_took_part(runs):
    run = runs[0]
    matrix, attacks = clients.relative_weights(run, np.arange(10)), run.attacks(np.arange(10))
    for column, record in zip(matrix.T, run.details["history"], strict=True):
        assert np.flatnonzero(~np.isnan(column)).tolist() == sorted(record["clients"])
        assert np.nanmean(column) == pytest.approx(1)
        assert 100 * np.nansum(column[attacks]) / 8 == pytest.approx(record["attacker_weight"])


def test_a_client_without_features_shifts_nobodys_verdict(tmp_path):
    record = {"clients": [0, 2, 3], "features": [None, [1.0], [2.0]], "rejected": [0, 2], "weights": [0, 100, 0]}
    run = Example(grid_of(tmp_path, [cell({})]).groups[0], {"history": [record], "attackers": [3]})
    judged = features.Judged.last_of(run, 10)
    assert (judged.clients.tolist(), judged.shares.tolist()) == ([2, 3], [3, 0])
    assert judged.rejected.tolist() == judged.attacks.tolist() == [False, True]
