"""Figures of single clients, against what the engine recorded in a real study."""

import numpy as np
import pytest
from scipy.special import softmax

from fedtd_fast.report.examples import Example
from fedtd_fast.report.grid import Grid
from fedtd_fast.report.sections import clients, features
from fedtd_fast.studies.results import open_study
from tests.report.made_up import cell, grid_of


@pytest.fixture
def runs(real):
    grid = Grid(open_study(real))
    return [Example(group, grid.details(group.first)) for group in grid.groups if group.defense == "fedtd"]


def test_the_virtual_graph_gives_the_weights_that_fedtd_used(runs):
    assert len(runs) == 2
    for run in runs:
        judged = features.Judged.last_of(run, 100)
        degrees = features.links(judged.features, 0.8, True).sum(1)
        assert len(set(degrees)) > 1
        assert judged.shares == pytest.approx(len(degrees) * softmax(degrees / degrees.max()))


def test_homophily_counts_only_where_it_is_known_and_used():
    reports = np.array([[1, 0, 0.9], [1, 0, 0.1], [1, 1, -1], [0, 0, 0.9]])
    assert features.links(reports, 0.5, True).sum(1).tolist() == [1, 1, 2, 0]
    assert features.links(reports, 0.5, False).sum(1).tolist() == [2, 2, 2, 0]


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
