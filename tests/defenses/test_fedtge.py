"""FedTGE, and the FINCH clustering that it shares with FGGP."""

import networkx as nx
import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import cosine_similarity

from fedtd_fast import memory
from fedtd_fast.config import Config
from fedtd_fast.defenses.base import Local, Round
from fedtd_fast.defenses.parts import finch
from fedtd_fast.engine.federation import Federation
from fedtd_fast.errors import InputError
from fedtd_fast.updates import DenseUpdates


def nearest_neighbour_components(points):
    similarity = cosine_similarity(points) - 3 * np.eye(len(points))
    labels = np.zeros(len(points), int)
    for label, members in enumerate(nx.connected_components(nx.Graph(enumerate(similarity.argmax(1))))):
        labels[list(members)] = label
    return labels


def judge(serve, energies, **options):
    """Update k is the k-th unit vector, so the step shows the weights."""
    count = len(energies)
    defense = serve("fedtge", (count, count + 8), **options).defense
    updates, ids = DenseUpdates(torch.eye(count, count + 8)), torch.arange(count)
    reports = {"energies": torch.tensor(energies, dtype=torch.float32)}
    verdict = defense.aggregate(Round(1, torch.zeros(count + 8), updates, ids, ids, reports))
    return verdict.model[:count].numpy(), verdict.accepted.tolist()


def test_the_first_partition_is_the_components_of_the_nearest_neighbour_graph():
    points = np.random.default_rng(0).normal(size=(83, 5))
    with memory.limited_to(40_000):
        labels = finch.first_partition(torch.from_numpy(points))
    assert adjusted_rand_score(labels, nearest_neighbour_components(points)) == 1


def test_the_coarsest_partition_is_the_last_with_several_clusters():
    degrees = torch.tensor([0.0, 1, 10, 11, 90, 91, 100, 101]).deg2rad()
    points = torch.stack([degrees.cos(), degrees.sin()], 1)
    assert finch.first_partition(points).tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    assert finch.coarsest_partition(points).tolist() == [0, 0, 0, 0, 1, 1, 1, 1]
    assert finch.coarsest_partition(points[:1]).tolist() == [0]


@pytest.mark.parametrize(("suspect", "pick"), [("highest", np.argmax), ("lowest", np.argmin)])
@pytest.mark.parametrize("seed", range(3))
def test_the_server_follows_a_plain_transcription(serve, seed, suspect, pick):
    energies = np.random.default_rng(seed).uniform(0.1, 3, (30, 12))
    labels = nearest_neighbour_components(energies)
    left = np.flatnonzero(labels != pick([energies[labels == label].mean(0).sum() for label in np.unique(labels)]))
    links = (cosine_similarity(energies[left]) > 0.9) & ~np.eye(len(left), dtype=bool)
    expected = np.zeros(30)
    for row, client in enumerate(left):
        if links[row].any():
            share = links[row].sum() / links.sum()
            expected[client] = share * np.mean(
                0.1 * energies[client] + 0.9 * share * energies[left[links[row]]].mean(0)
            )
    with memory.limited_to(20_000):
        step, accepted = judge(serve, energies, tau=0.9, suspect=suspect)
    assert labels.any() and expected.any() and accepted == (expected > 0).tolist()
    np.testing.assert_allclose(step, expected / expected.sum(), rtol=1e-5)


@pytest.mark.parametrize(("count", "kept"), [(1, 1), (10, 7), (100, 70)])
def test_a_single_cluster_keeps_seven_in_ten(serve, count, kept):
    # Everyone's nearest neighbour is client 0.
    energies = np.ones((count, count)) + 0.1 * np.diag(np.arange(count) > 0)
    step, accepted = judge(serve, energies)
    assert sum(accepted) == kept and step.sum() == pytest.approx(1)


def test_cutting_takes_away_what_padding_gives_away(serve):
    energies = [[1, 2, 5, 5], [1.0, 2.1, 5, 5], [2, 1, 0, 0], [2.1, 1, 0, 0], [4, 4, 0, 0], [4, 4.1, 0, 0]]
    assert judge(serve, energies)[1] == [False, False, True, True, True, True]
    assert judge(serve, energies, lengths="cut")[1] == [True, True, True, True, False, False]


def test_negative_energies_give_no_negative_weight(serve):
    step, _ = judge(serve, [[-1, -2], [-1, -2.1], [3, 0.1], [3, 0.2]])
    assert step.tolist() == [0.5, 0.5, 0, 0]


def test_the_report_is_each_nodes_log_sum_exp_padded_with_zeros():
    options = {"defense": "fedtge", "attack": "none", "clients": 4, "partition": "quantity", "data.nodes": 90}
    federation = Federation(Config.from_options(options | {"device": "cpu"}))
    clients, ids = federation.task.clients, torch.tensor([0, 2, 3])
    sizes = clients.ptr.diff()[ids].tolist()
    logits = torch.randn(sum(sizes), 3, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.utils.rnn.pad_sequence(logits.exp().sum(1).log().split(sizes), batch_first=True)
    assert len(set(sizes)) > 1
    torch.testing.assert_close(federation.defense.report(Local(1, clients, ids, logits))["energies"], expected)


def test_the_calibrated_layer_norm_reaches_the_global_model_only_when_shared():
    def gain(norm):
        options = {"defense": "fedtge", "attack": "none", "clients": 4, "data.nodes": 90, "defense.norm": norm}
        federation = Federation(Config.from_options(options | {"device": "cpu"}))
        federation.step()
        return federation.task.layout.split(federation.model)["norm_weight"]

    assert torch.equal(gain("local"), torch.ones(32))
    assert gain("shared").mean() < 0.9


@pytest.mark.parametrize(("count", "options", "taken"), [(500, {}, 30), (501, {}, 10), (501, {"stride": 1}, 30)])
def test_longer_steps_start_past_500_clients_and_are_named(serve, count, options, taken):
    defense = serve("fedtge", (count, 9), **options).defense
    assert (defense.objective().steps, defense.objective().stride) == (taken, 30 / taken)
    assert ["defense.stride=1 is exact" in note for note in defense.result_notes] == [True] * (taken < 30)


def test_longer_steps_move_the_layer_norm_as_all_steps_do():
    def change(stride):
        options = {"defense": "fedtge", "attack": "none", "clients": 8, "data.nodes": 240, "defense.norm": "shared"}
        federation = Federation(Config.from_options(options | {"device": "cpu", "defense.stride": stride}))
        before = federation.model.clone()
        federation.step()
        parts = federation.task.layout.split(federation.model - before)
        return torch.cat([parts["norm_weight"], parts["norm_bias"]])

    exact, strided = change(1), change(3)
    assert 0 < (strided - exact).norm() < 0.2 * exact.norm()


@pytest.mark.parametrize("model", ["gcn", "gin"])
def test_a_model_of_one_layer_is_refused_before_training(model):
    options = {"defense": "fedtge", "attack": "none", "model": model, "model.layers": 1, "data.nodes": 90}
    with pytest.raises(InputError, match=r"LayerNorm.*model\.layers"):
        Federation(Config.from_options(options))
