"""The aggregation rules, against ByzFL, SciPy and cases worked by hand."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.spatial.distance import cdist

from fedtd_fast.errors import InputError


def assert_step(server, expected):
    assert_allclose(server.step, expected, atol=2e-6)


@pytest.mark.parametrize("count", [9, 10, 40])
@pytest.mark.parametrize(
    ("name", "peer"),
    [
        ("median", lambda rules: rules.Median()),
        ("trimmed-mean", lambda rules: rules.TrMean(3)),
        # ByzFL sums K − f − 1 neighbours, one more than the paper.
        ("krum", lambda rules: rules.Krum(3 + 1)),
        ("rfa", lambda rules: rules.GeometricMedian(nu=1e-6, T=3)),
    ],
)
def test_rule_matches_byzfl(serve, scattered, byzfl, name, peer, count):
    for seed in range(5):
        updates = scattered(count, 30, seed)
        server = serve(name, updates.shape, assumed=3)
        server(updates)
        assert_step(server, peer(byzfl)(updates))


def test_multi_krum_matches_byzfl_and_keeps_all_but_the_attackers(serve, scattered, byzfl):
    updates = scattered(15, 30)
    server = serve("multi-krum", updates.shape, assumed=3, keep=11)
    server(updates)
    assert_step(server, byzfl.MultiKrum(4)(updates))
    assert serve("multi-krum", updates.shape, assumed=3)(updates).accepted.sum() == 12


def test_trimming_a_share_matches_scipy(serve, scattered):
    updates = scattered(23, 20)
    server = serve("trimmed-mean", updates.shape, trim=0.2)
    server(updates)
    assert_step(server, stats.trim_mean(updates, 0.2))


def test_trimming_half_the_clients_is_the_median(serve, scattered):
    updates = scattered(10, 20)
    server = serve("trimmed-mean", updates.shape, assumed=5)
    server(updates)
    assert_step(server, np.median(updates, 0))


def test_rfa_converges_to_the_weighted_geometric_median(serve, scattered):
    updates, sizes = scattered(9, 10), np.arange(1, 10)
    server = serve("rfa", updates.shape, iterations=200, by_size=True)
    server(updates, sizes=sizes)
    best = optimize.minimize(lambda z: sizes @ np.linalg.norm(updates - z, axis=1), updates.mean(0), tol=1e-9)
    assert_allclose(server.step, best.x, atol=1e-5)


@pytest.mark.parametrize(("count", "attackers"), [(3, 0), (7, 1), (11, 2), (16, 3), (60, 5), (90, 21)])
def test_bulyan_is_plain_repeated_krum_then_byzfls_mean_around_the_median(serve, scattered, byzfl, count, attackers):
    updates = scattered(count, 12, count)
    updates[:attackers] *= 1e12
    squares, left, chosen = cdist(updates, updates, "sqeuclidean"), list(range(count)), []
    while len(left) > 2 * attackers:
        nearest = np.sort(squares[np.ix_(left, left)])[:, 1 : 1 + max(1, len(left) - attackers - 2)]
        chosen.append(left.pop(nearest.sum(1).argmin()))
    server = serve("bulyan", updates.shape, assumed=attackers)
    assert server(updates).accepted.nonzero().flatten().tolist() == sorted(chosen)
    picked = updates[chosen]
    nearest = np.abs(picked - np.median(picked, 0)).argsort(0)[: count - 4 * attackers]
    assert_step(server, np.take_along_axis(picked, nearest, 0).mean(0))
    if 4 * attackers < len(chosen):
        assert_step(server, byzfl.Meamed(2 * attackers)(picked))


def test_clipping_matches_byzfl_and_defaults_to_the_median_norm(serve, scattered, byzfl):
    updates = scattered(10, 30)
    for options, bound in [({"bound": 0.9}, 0.9), ({}, float(np.median(np.linalg.norm(updates, axis=1))))]:
        server = serve("norm-clip", updates.shape, **options)
        server(updates)
        assert_step(server, np.mean(byzfl.Clipping(bound)(updates.copy()), 0))


def test_weak_dp_adds_fresh_gaussian_noise_to_the_clipped_mean(serve):
    updates = np.full((2, 10_000), 1.0)
    server, noises = serve("weak-dp", updates.shape, bound=50, noise=0.1), []
    for _ in range(2):
        server(updates)
        noises.append(server.step - 0.5)
        assert stats.kstest(noises[-1] / 0.1, "norm").pvalue > 0.01
    assert abs(np.corrcoef(noises)[0, 1]) < 0.05


def test_rlr_by_hand(serve):
    updates = np.zeros((4, 9))
    updates[:, :4] = [[1, 1, -2, 4], [1, 1, -2, 0], [1, 1, -2, 0], [5, -1, 0, 0]]
    server = serve("rlr", updates.shape, assumed=2)
    server(updates, sizes=[1, 1, 1, 5])
    # The net votes are 4, 2, 3 and 1, against a threshold of 3.
    assert_step(server, [28 / 8, 2 / 8, -6 / 8, -4 / 8, 0, 0, 0, 0, 0])


@pytest.mark.parametrize(("assumed", "votes", "sign"), [(0, 8, 1), (0, 6, -1), (10, 10, -1), (10, 12, 1)])
def test_rlrs_threshold_grows_with_clients_and_attackers(serve, assumed, votes, sign):
    updates = np.where(np.arange(40) < 20 + votes // 2, 1.0, -1.0)[:, None].repeat(9, 1)
    server = serve("rlr", updates.shape, assumed=assumed)
    server(updates)
    assert_step(server, sign * updates.mean(0))


@pytest.mark.parametrize("count", [12, 300])
def test_dnc_drops_the_largest_projections_on_the_top_singular_vector(serve, scattered, count):
    updates = scattered(count, 40)
    centred = updates - updates.mean(0)
    scores = (centred @ np.linalg.svd(centred)[2][0]) ** 2
    server = serve("dnc", updates.shape, assumed=2, filtered=1.5)
    assert_allclose(server(updates).features.flatten(), scores, rtol=1e-5, atol=1e-9)
    assert_step(server, updates[scores.argsort()[:-3]].mean(0))


def test_dnc_keeps_only_those_that_every_sample_keeps(serve):
    updates = np.eye(9)
    server = serve("dnc", updates.shape, assumed=1, coordinates=1, repeats=100)
    assert not server(updates).accepted.any()
    assert_step(server, 0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("krum", {"attackers": 4}, "at least 11 clients.*defense.attackers=3"),
        ("multi-krum", {"keep": 11}, "only 10 clients"),
        ("bulyan", {}, "at least 15 clients.*defense.attackers=1"),
        ("trimmed-mean", {"attackers": 5}, "at least 11 clients.*defense.attackers=4"),
        ("trimmed-mean", {"attackers": 1, "trim": 0.1}, "both"),
        ("trimmed-mean", {"trim": 0.5}, "defense.trim"),
        ("rlr", {"threshold": 11}, "never reach"),
        ("dnc", {"filtered": 4}, "drop all 10"),
        ("fl-defender", {"variant": "study", "attackers": 10}, "defense.attackers=9"),
        ("flame", {"variant": "paper"}, "'original' or 'study'"),
        ("composed", {"identifier": "threshold"}, "defense.threshold"),
    ],
)
def test_a_failed_precondition_says_what_would_work(serve, name, options, message):
    with pytest.raises(InputError, match=message):
        serve(name, (10, 20), assumed=3, **options)


@pytest.mark.parametrize("name", ["median", "trimmed-mean", "krum", "multi-krum", "bulyan", "rfa", "norm-clip", "dnc"])
def test_a_few_huge_updates_cannot_move_a_robust_rule_far(serve, scattered, name):
    updates = scattered(15, 30)
    updates[:3] += 1e6
    server = serve(name, updates.shape, assumed=3)
    assert torch.isfinite(server(updates).model).all()
    assert np.abs(server.step).max() < 1
