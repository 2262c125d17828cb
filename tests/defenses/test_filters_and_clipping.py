"""NNM, bucketing, centered clipping, CAF, SignGuard and CRFL, against ByzFL and dense forms of their papers."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import fedtd_fast
from fedtd_fast import memory
from fedtd_fast.errors import InputError

TINY = {"clients": 8, "malicious": 0.125, "rounds": 2, "local_epochs": 1, "attack": "label-flip", "device": "cpu"}
TINY |= {"data.nodes": 240, "data.classes": 3, "data.features": 12, "data.words": 4}


@pytest.mark.parametrize("budget", [10**9, 2**12])
@pytest.mark.parametrize(("rule", "peer"), [("", "Average"), ("+median", "Median")])
def test_nnm_matches_byzfl(serve, scattered, byzfl, rule, peer, budget):
    for seed in range(3):
        updates = scattered(10, 70, seed)
        with memory.limited_to(budget):
            (server := serve(f"nnm{rule}", updates.shape, assumed=3))(updates)
        assert_allclose(server.step, getattr(byzfl, peer)()(byzfl.NNM(3)(updates)), atol=2e-6)


@pytest.mark.parametrize("chain", ["nnm", "nnm+multi-krum", "bucketing", "bucketing+krum", "bucketing+nnm+norm-clip"])
def test_the_weights_behind_a_mixing_filter_are_those_of_the_clients(serve, scattered, chain):
    updates = scattered(15, 30)
    verdict = (server := serve(chain, updates.shape, assumed=2))(updates)
    assert_allclose(server.step, verdict.weights.numpy() @ updates, atol=2e-6)


def test_buckets_are_means_of_disjoint_groups_as_in_byzfl_and_change_with_the_round(serve, byzfl):
    server, updates = serve("bucketing", (11, 11), size=3), np.eye(11)
    first, second = (server.defense.filter_round(server.round(updates)).round.updates.matrix.numpy() for _ in range(2))
    assert_allclose(np.sort(first), np.sort(byzfl.Bucketing(3)(updates)), atol=1e-7)
    assert (np.count_nonzero(first, axis=0) == 1).all() and not np.array_equal(first, second)


@pytest.mark.parametrize(
    ("later", "reason"),
    [("fedtd", "report"), ("foolsgold", "from round to round"), ("crowdguard", "validate"), ("krum", "has 4")],
)
def test_what_cannot_stand_behind_bucketing_is_refused(later, reason):
    with pytest.raises(InputError, match=reason):
        fedtd_fast.Federation(**TINY, defense=f"bucketing+{later}")


@pytest.mark.parametrize(
    "chain", ["bucketing+centered-clipping", "fedtd+bucketing+median", "nnm+caf", "crfl+signguard"]
)
def test_chains_run(chain):
    federation = fedtd_fast.Federation(**TINY, defense=chain)
    first = federation.model
    assert len(list(federation)) == 2 and federation.model.isfinite().all() and not torch.equal(federation.model, first)


@pytest.mark.parametrize("iterations", [1, 3])
def test_centered_clipping_matches_byzfl_over_several_rounds(serve, scattered, byzfl, iterations):
    server = serve("centered-clipping", (9, 30), radius=0.7, iterations=iterations)
    peer = byzfl.CenteredClipping(L=iterations, tau=0.7)
    for seed in range(4):
        server(updates := scattered(9, 30, seed))
        assert_allclose(server.step, peer(updates), atol=2e-6)


def dense_caf(updates, attackers):
    weights, found = np.ones(len(updates)), []
    while weights.sum() > len(updates) - 2 * attackers:
        mean = np.average(updates, 0, weights)
        values, vectors = np.linalg.eigh(np.cov(updates.T, aweights=weights, bias=True))
        found.append((values[-1], mean))
        squares = ((updates - mean) @ vectors[:, -1]) ** 2 * (weights > 0)
        weights = weights * (1 - squares / squares.max())
    return min(found, key=lambda pair: pair[0])[1]


@pytest.mark.parametrize(("count", "attackers"), [(10, 3), (25, 4), (300, 70)])
def test_caf_matches_the_covariance_itself(serve, scattered, count, attackers):
    for seed in range(3):
        updates = scattered(count, 20, seed)
        (server := serve("caf", updates.shape, assumed=attackers))(updates)
        assert_allclose(server.step, dense_caf(updates, attackers), atol=1e-4)


def test_caf_drops_clear_outliers_as_byzfl_does(serve, scattered, byzfl):
    updates = scattered(20, 30)
    updates[:3] = 50
    np.random.seed(0)
    verdict = (server := serve("caf", updates.shape, assumed=3))(updates)
    assert not verdict.accepted[:3].any()
    assert np.linalg.norm(server.step - byzfl.CAF(3)(updates)) < 0.3 * np.linalg.norm(server.step)


def test_signguard_rejects_odd_signs_and_odd_lengths_and_clips_the_rest(serve):
    rng = np.random.default_rng(0)
    updates = (rng.normal(size=2000) + 1) * np.array([1, 1, 1, 1, 1, 2, 4, 0.05, -1, -1])[:, None] / 100
    verdict = (server := serve("signguard", updates.shape))(updates)
    assert verdict.accepted.tolist() == [True] * 6 + [False] * 4
    assert_allclose(server.step, updates[0], atol=2e-6)


def test_crfl_clips_the_whole_model_and_adds_noise_in_all_rounds_but_the_last(serve):
    defense, model = serve("crfl", (3, 10_000), bound=9).defense, torch.ones(10_000)
    noise = defense.after_aggregate(10, model, model) - model * (2 + 0.1 * 10) / 100
    assert abs(noise.mean()) < 4e-4 and noise.std() == pytest.approx(0.01, rel=0.03)
    torch.testing.assert_close(defense.after_aggregate(100, model, model), model * 9 / 100)
    torch.testing.assert_close(defense.after_aggregate(100, model, model / 100), model / 100)
