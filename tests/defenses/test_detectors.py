"""The detectors, against their specifications written out over SciPy, scikit-learn and hdbscan."""

import itertools
import math
from types import SimpleNamespace
from typing import get_args

import hdbscan
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import fft, stats
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import minmax_scale, scale

from fedtd_fast import memory
from fedtd_fast.defenses import composed
from fedtd_fast.errors import InputError
from fedtd_fast.models.layout import Entry, Layout

VARIANTS = ["original", "study"]
WITH_STATISTICS = Layout((Entry("weight", (2, 7), 0), Entry("running_mean", (6,), 14, is_statistic=True)), 2)


def assert_step(server, expected):
    assert_allclose(server.step, expected, atol=2e-6)


def library_cluster(vectors, variant):
    clusterer = hdbscan.HDBSCAN(
        min_cluster_size=len(vectors) // 2 + 1,
        min_samples=1,
        allow_single_cluster=True,
        metric="precomputed" if variant == "original" else "euclidean",
        algorithm="generic",
    )
    return clusterer.fit_predict(cdist(vectors, vectors, "cosine")) == 0


def clipped(updates, bound, norms=None):
    return updates * np.minimum(1, bound / (np.linalg.norm(updates, axis=1) if norms is None else norms))[:, None]


def logit_rule(values):
    return np.clip(np.log(values / (1 - values)) + 0.5, 0, 1)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("seed", range(4))
def test_flame(serve, scattered, variant, seed):
    updates = scattered(24 + seed, 40, seed)
    server = serve("flame", updates.shape, variant=variant, noise=0)
    accepted = library_cluster(server.model.numpy() + updates, variant)
    assert_array_equal(server(updates).accepted, accepted)
    assert_step(server, clipped(updates, np.median(np.linalg.norm(updates, axis=1)))[accepted].mean(0))


def test_flames_noise_is_a_share_of_the_median_norm(serve):
    server = serve("flame", (3, 10_000), noise=0.01)
    server(np.full((3, 10_000), 0.02))
    assert stats.kstest((server.step - 0.02) / (0.01 * 2), "norm").pvalue > 0.01


def test_the_studys_flame_measures_norms_without_running_statistics(serve, scattered):
    updates = scattered(9, 20)
    server = serve("flame", updates.shape, layout=WITH_STATISTICS, variant="study", noise=0)
    accepted, norms = server(updates).accepted, np.linalg.norm(updates[:, :14], axis=1)
    assert_step(server, clipped(updates, np.median(norms), norms)[accepted].mean(0))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("width", [90, 100, 111])
def test_freqfed(serve, scattered, variant, width):
    updates, side = scattered(25, width, width), math.ceil(math.sqrt(width))
    server = serve("freqfed", updates.shape, variant=variant)
    squares = np.pad(server.model.numpy() + updates, [(0, 0), (0, side**2 - width)]).reshape(-1, side, side)
    row, column = np.indices((side, side))
    low = (row < side // 2) & (column < side // 2) & (row + column <= side // 2)
    accepted = library_cluster(fft.dctn(squares, axes=(1, 2), norm="ortho")[:, low], variant)
    assert_array_equal(server(updates).accepted, accepted)
    assert_step(server, updates[accepted].mean(0))


@pytest.mark.parametrize(("variant", "count", "kept"), [("original", 25, 7), ("study", 25, 18), ("original", 230, 69)])
def test_multi_metrics(serve, scattered, variant, count, kept):
    updates, sizes = scattered(count, 40), np.arange(1, count + 1)
    server = serve("multi-metrics", updates.shape, assumed=7, variant=variant)
    models = server.model.numpy() + updates
    lengths = np.linalg.norm(models, axis=1, keepdims=True)
    pairwise = [cdist(models, models, "cosine") ** 2, cdist(models, models, "cityblock"), cdist(lengths, lengths)]
    sums = np.sum(pairwise, 2).T
    best = cdist(sums, np.zeros((1, 3)), "mahalanobis", VI=np.linalg.inv(np.cov(sums.T))).ravel().argsort()[:kept]
    assert_allclose(server(updates, sizes=sizes).features, sums, rtol=1e-5)
    assert_step(server, np.average(updates[best], 0, sizes[best] if variant == "original" else None))


@pytest.mark.parametrize(("variant", "seen"), [("original", 20), ("study", 14)])
def test_the_studys_multi_metrics_leaves_out_running_statistics(serve, scattered, variant, seen):
    updates = scattered(9, 20)
    sums = serve("multi-metrics", updates.shape, layout=WITH_STATISTICS, variant=variant)(updates).features
    assert_allclose(sums[:, 1], cdist(updates[:, :seen], updates[:, :seen], "cityblock").sum(1))


def defender_scores(pairwise):
    points = PCA(2, svd_solver="full").fit_transform(scale(pairwise))
    return cosine_similarity(points, np.median(points, 0)[None]).ravel()


@pytest.mark.parametrize("count", [12, 270])
def test_fl_defender_sums_scores_by_client(serve, scattered, count):
    server, trust = serve("fl-defender", (count, 20), population=count + 3), np.zeros(count + 3)
    for number in range(3):
        updates, clients = scattered(count, 20, number), np.random.default_rng(number).permutation(count + 3)[:count]
        trust[clients] += defender_scores(cosine_similarity(updates[:, server.HEAD]) - np.eye(count))
        server(updates, clients)
        assert_step(server, np.average(updates, 0, np.maximum(0, trust - np.quantile(trust, 0.25))[clients]))


def test_the_studys_fl_defender_keeps_the_rounds_best(serve, scattered):
    server = serve("fl-defender", (25, 20), assumed=7, variant="study")
    for number in range(2):
        updates = scattered(25, 20, number)
        server(updates)
        heads = updates[:, server.HEAD]
        assert_step(server, updates[defender_scores(cdist(heads, heads, "cosine")).argsort()[7:]].mean(0))


@pytest.mark.parametrize(
    ("variant", "layer", "epsilon"), [("original", slice(-8, None), 1e-5), ("study", slice(-8, -2), 0)]
)
def test_foolsgold_sums_updates_by_client(serve, variant, layer, epsilon):
    server, history = serve("foolsgold", (8, 20), population=11, variant=variant), np.zeros((11, 20))
    rng = np.random.default_rng(0)
    for _ in range(4):
        updates, clients = rng.normal(size=(8, 20)) / 4, rng.permutation(11)[:8]
        history[clients] += updates
        cosines = cosine_similarity(history[clients, layer]) - np.eye(8)
        nearest = cosines.max(1) + epsilon
        for i, j in itertools.product(range(8), repeat=2):
            if nearest[i] < nearest[j]:
                cosines[i, j] *= nearest[i] / nearest[j]
        trust = np.clip(1 - cosines.max(1), 0, 1)
        trust = np.minimum(trust / trust.max(), 0.99)
        weights = np.clip(np.log(trust / (1 - trust) + epsilon) + 0.5, 0, 1)
        assert_array_equal(server(updates, clients).accepted, weights > 0)
        assert_step(server, np.average(updates, 0, weights))


def test_foolsgold_rejects_sybils_only(serve):
    updates = np.eye(9)[[1, 1, 1, 2, 3, 4]]
    assert serve("foolsgold", updates.shape)(updates).accepted.tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize("seed", range(3))
def test_alignins(serve, scattered, seed):
    updates = scattered(14, 100, seed)
    server = serve("alignins", updates.shape)
    majority, top = np.sign(np.sign(updates).sum(0)), np.abs(updates).argsort()[:, -30:]
    agreement = np.take_along_axis(np.sign(updates) == majority, top, 1).mean(1)
    features = np.stack([cosine_similarity(updates, server.model[None].double()).ravel(), agreement], 1)
    kept = updates[(np.abs(features - np.median(features, 0)) / features.std(0) < 1).all(1)]
    assert_allclose(server(updates).features, features, atol=1e-6)
    assert_step(server, clipped(kept, np.median(np.linalg.norm(kept, axis=1))).mean(0))


def critical_similarity(a, b, count):
    total = 0
    for sign in (1, -1):
        shared = np.intersect1d(*(np.argsort(sign * values, kind="stable")[:count] for values in (a, b)))
        defined = len(set(a[shared])) > 1 and len(set(b[shared])) > 1
        correlation = stats.pearsonr(a[shared], b[shared]).statistic if defined else 0
        total += len(shared) / (2 * count - len(shared)) / 2 + (1 + correlation) / 4
    return total


@pytest.mark.parametrize("zeros", [False, True])
def test_fedcpa(serve, scattered, zeros):
    server, previous = serve("fedcpa", (7, 202), critical=0.1), None
    for number in range(3):
        updates, model = scattered(7, 202, number), server.model.double().numpy()
        updates[zeros & (np.abs(updates) < 0.05)] = 0
        importance = np.abs(updates * (model + updates))[:, :200]
        normality = np.array(
            [sum(critical_similarity(a, b, 20) for b in importance if any(a != b)) / 7 for a in importance]
        )
        if previous is not None:
            normality += [critical_similarity(a, np.abs((model - previous) * model)[:200], 20) for a in importance]
        weights, previous = logit_rule(minmax_scale(normality).clip(0.01, 0.99)), model
        assert_allclose(server(updates).features.flatten(), normality, atol=1e-5)
        assert_allclose(server.step, weights @ updates / np.count_nonzero(weights), atol=1e-5)


def bfgs_matrix(moves, changes):
    """The textbook recursion, of which the compact form is a rewriting."""
    matrix = np.eye(moves.shape[1]) * (changes[-1] @ moves[-1]) / (moves[-1] @ moves[-1])
    for s, y in zip(moves, changes, strict=True):
        matrix = matrix - np.outer(matrix @ s, matrix @ s) / (s @ matrix @ s) + np.outer(y, y) / (y @ s)
    return matrix


@pytest.mark.parametrize(("population", "momentum"), [(6, 0), (8, 0), (8, 0.5)])
def test_fldetectors_scores_follow_the_bfgs_recursion(serve, scattered, population, momentum):
    server = serve("fldetector", (6, 30), population=population, variant="study", window=3, warm_up=4)
    models, latest, errors = [server.model.double().numpy()], {}, {client: [] for client in range(population)}
    steps = []
    for number in range(1, 11):
        updates, clients = scattered(6, 30, number), np.random.default_rng(number).permutation(population)[:6]
        if number > 4:
            hessian, fresh = bfgs_matrix(np.diff(models, axis=0)[-4:-1], np.diff(steps[-4:], axis=0)), {}
            for client, update in zip(clients, updates, strict=True):
                then, before = latest.get(client, (-9, None))
                if number - then <= 3:
                    fresh[client] = np.linalg.norm(before + hessian @ (models[-1] - models[then - 1]) - update)
            for client, error in fresh.items():
                errors[client].append(error / np.mean(list(fresh.values())))
        verdict = server(updates, clients)
        assert_allclose(verdict.features.flatten(), [np.mean(errors[c][-3:] or 0) for c in clients], rtol=1e-4)
        assert verdict.accepted is None if number < 7 else not verdict.accepted.all()
        latest |= {client: (number, update) for client, update in zip(clients, updates, strict=True)}
        steps.append(server.model.double().numpy() - models[-1])
        if momentum and number > 1:
            server.model = server.model + momentum * torch.from_numpy(models[-1] - models[-2]).float()
        models.append(server.model.double().numpy())


@pytest.mark.parametrize("restart", [True, False])
def test_fldetector_removes_erratic_clients_for_good(serve, restart):
    server, rng = serve("fldetector", (12, 30), window=3, warm_up=4, restart=restart), np.random.default_rng(0)
    first, targets = server.model, rng.normal(size=(12, 30))
    for number in range(1, 10):
        updates = 0.1 * (targets - server.model.numpy())
        updates[:3] += rng.normal(size=(3, 30)) * (number <= 7)
        accepted = server(updates).accepted
        assert accepted is None if number < 7 else accepted.tolist() == [False] * 3 + [True] * 9
        assert torch.equal(server.model, first) == (restart and number == 7)
    assert_step(server, updates[3:].mean(0))


@pytest.mark.parametrize(
    ("name", "options", "parts"),
    [
        ("multi-krum", {}, ("update", "neighbors", "top-k", "mean")),
        ("flame", {"noise": 0}, ("model", "peer-distances", "hdbscan", "clipped")),
        ("freqfed", {}, ("low-frequency", "peer-distances", "hdbscan", "mean")),
        ("fl-defender", {"variant": "study"}, ("last-layer", "median-reference", "top-k", "mean")),
        ("multi-metrics", {"keep": 0.8}, ("model", "multi-metrics", "top-k", "size-weighted")),
    ],
)
def test_composing_a_published_detector_gives_that_detector(serve, scattered, name, options, parts):
    updates, sizes = scattered(15, 50), np.arange(15)
    chosen = dict(zip(("metric", "amplifier", "identifier", "combiner"), parts, strict=True))
    ours = serve("composed", updates.shape, assumed=3, **chosen)(updates, sizes=sizes)
    assert torch.equal(ours.model, serve(name, updates.shape, assumed=3, **options)(updates, sizes=sizes).model)


def root_that_sends(update):
    return {"root": lambda size: SimpleNamespace(update=lambda model, round, kept: torch.as_tensor(update).float())}


def test_composed_threshold_on_the_root_update_by_hand(serve):
    updates = np.eye(9)[[0, 0, 1]] * [[2], [-1], [1]]
    parts = {"amplifier": "root-update", "identifier": "threshold", "threshold": 1.5}
    verdict = serve("composed", updates.shape, granted=root_that_sends(np.eye(9)[0]), **parts)(updates)
    assert verdict.features.flatten().tolist() == [0, 2, 1]
    assert verdict.accepted.tolist() == [True, False, True]


def test_composed_window_averages_each_clients_own_scores(serve):
    server = serve("composed", (2, 9), population=3, amplifier="length", identifier="2-means", window=2)
    rounds = [([0, 1], [1, 2], [1, 2]), ([0, 2], [3, 7], [2, 7]), ([0, 1], [9, 4], [6, 3])]
    for clients, lengths, scores in rounds:
        assert server(np.eye(9)[:2] * np.array(lengths)[:, None], clients).features.flatten().tolist() == scores


@pytest.mark.parametrize("metric", get_args(composed.Metric))
def test_every_composition_is_defined(serve, scattered, metric):
    updates = scattered(7, 30)
    for amplifier, identifier in itertools.product(get_args(composed.Amplifier), get_args(composed.Identifier)):
        parts = {"metric": metric, "amplifier": amplifier, "identifier": identifier, "combiner": "clipped"}
        parts |= {"threshold": 0.5} if identifier == "threshold" else {}
        server = serve("composed", updates.shape, assumed=2, granted=root_that_sends(updates[0]), **parts)
        for sent in (updates, 0 * updates, updates[[0] * 7], updates[:1]):
            verdict = server(sent)
            assert all(part.isfinite().all() for part in (verdict.model, verdict.weights, verdict.features)), parts


@pytest.mark.parametrize("name", ["fldetector", "fedcpa"])
def test_what_cannot_fit_is_refused_at_the_start(serve, name):
    with memory.limited_to(10**8), pytest.raises(InputError, match=r"needs about [\d,.]+ MB.*100.0 MB"):
        serve(name, (10_000, 100_000))
