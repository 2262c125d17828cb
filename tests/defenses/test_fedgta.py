import numpy as np
import pytest
import torch
from scipy import special, stats

from fedtd_fast import memory
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.defenses.base import Local, Round
from fedtd_fast.errors import InputError
from fedtd_fast.ops import Graphs
from fedtd_fast.ops.features import Features
from fedtd_fast.updates import DenseUpdates

PTR = [0, 9, 15, 15, 16, 27]


def described(adjacency, labels, known, logits, kind):
    truth = np.eye(3)[labels]
    start = spread = np.where(known[:, None], truth, special.softmax(logits, 1))
    scale = (adjacency.sum(1) + 1) ** -0.5
    for _ in range(5):
        spread = 0.5 * (scale[:, None] * (adjacency + np.eye(len(scale))) * scale) @ spread + 0.5 * start
        spread[known] += start[known]
    sharp, soft = special.softmax(spread, 1), special.softmax(spread / 20, 1)
    sharp[known] = soft[known] = truth[known]
    raw = np.array([(sharp**order).mean(0) for order in range(1, 5)])
    central = stats.moment(sharp, [1, 2, 3, 4])
    moments = {"raw": raw, "central": central, "hybrid": np.hstack([raw, central])}[kind]
    return moments.flatten(), adjacency.sum(1) @ (1 / np.e - special.entr(soft)).sum(1)


@pytest.mark.filterwarnings("ignore:Precision loss")
@pytest.mark.parametrize("kind", ["raw", "central", "hybrid"])
@pytest.mark.parametrize("ids", [[0, 1, 2, 3, 4], [1, 4]])
def test_the_report_follows_a_dense_transcription(serve, kind, ids):
    rng, owner = np.random.default_rng(0), np.repeat(range(5), np.diff(PTR))
    adjacency = np.triu(rng.random((27, 27)) < 0.3, 1) & (owner[:, None] == owner)
    adjacency = adjacency | adjacency.T
    labels, known, logits = rng.integers(3, size=27), rng.random(27) < 0.5, rng.normal(size=(27, 3))
    graph = Graphs.from_edge_index(torch.from_numpy(adjacency).nonzero().T, 27, PTR)
    roles = torch.from_numpy(np.where(known, Role.TRAIN, Role.VALIDATION)).byte()
    clients = ClientGraphs(graph, Features.from_dense(torch.ones(27, 1)), torch.from_numpy(labels).int(), roles)
    local = Local(1, clients, torch.tensor(ids), torch.from_numpy(logits[np.isin(owner, ids)]).float())
    reports = serve("fedgta", (5, 9), moments=kind, orders=4).defense.report(local)
    for row, client in enumerate(ids):
        own = owner == client
        expected = (
            described(adjacency[own][:, own], labels[own], known[own], logits[own], kind) if own.any() else (0, 0)
        )
        np.testing.assert_allclose(reports["moments"][row], expected[0], atol=1e-6)
        np.testing.assert_allclose(reports["confidence"][row], expected[1], rtol=1e-5)


def test_each_client_gets_its_groups_mean_by_confidence_and_absent_ones_keep_theirs(serve):
    defense = serve("fedgta", (3, 9), population=4).defense

    def play(ids, steps, moments, confidence):
        updates = DenseUpdates(torch.tensor(steps)[:, None].repeat(1, 9))
        reports = {"moments": torch.tensor(moments), "confidence": torch.tensor(confidence)}
        verdict = defense.aggregate(Round(1, torch.ones(9), updates, torch.tensor(ids), torch.ones(len(ids)), reports))
        torch.testing.assert_close(verdict.model, defense.client_models().mean(0))
        return defense.client_models()[:, 0].tolist()

    assert defense.client_models() is None
    # The middle client resembles both others, which do not resemble each other.
    assert play([0, 1, 3], [4.0, 8, 16], [[1.0, 0], [1, 1], [0, 1]], [3.0, 1, 0]) == [6, 6, 1, 9]
    # Updates are relative to the clients' own models, and a group with no confidence takes the plain mean.
    assert play([2, 3], [1.0, 1], [[1.0, 0], [1, 0]], [0.0, 0]) == [6, 6, 6, 6]


def test_models_that_do_not_fit_are_refused_before_training(serve):
    with memory.limited_to(10**6), pytest.raises(InputError, match="model for each client"):
        serve("fedgta", (10, 1000), population=1000)
