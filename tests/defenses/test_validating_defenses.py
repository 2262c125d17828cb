"""The defenses that run models on clean data, on a small network whose sites the test makes."""

import warnings
from dataclasses import dataclass

import hdbscan
import numpy as np
import pytest
import torch
from matplotlib import cbook
from scipy import special, stats
from scipy.spatial import distance
from sklearn import cluster, decomposition, preprocessing
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from sklearn.metrics import adjusted_rand_score
from sklearn.metrics.pairwise import cosine_similarity

from fedtd_fast import memory
from fedtd_fast.defenses import deepsight
from fedtd_fast.defenses.parts import clusters, imputation, pruning
from fedtd_fast.models.layout import Entry, Layout

CLASSES, WIDTH = 4, 54
LAYOUT = Layout((Entry("body", (6, 5), 0), Entry("weight", (CLASSES, 5), 30), Entry("bias", (CLASSES,), 50)), CLASSES)


@dataclass
class Site:
    inputs: torch.Tensor
    labels: torch.Tensor
    own_update: np.ndarray | None = None

    @classmethod
    def of(cls, seed, count=24, classes=CLASSES):
        inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
        return cls(inputs, torch.arange(count) % classes)

    def activations(self, models, samples=slice(None)):
        parts = LAYOUT.split(torch.as_tensor(models).float())
        hidden = self.inputs[samples] @ parts["body"]
        return [hidden, hidden.tanh() @ parts["weight"].mT + parts["bias"][:, None]]

    def logits(self, models):
        return self.activations(models)[-1]

    def update(self, model, round, kept):
        return torch.tensor(self.own_update).float()

    def probabilities(self, model):
        return special.softmax(self.logits(model[None])[0].double().numpy(), 1)

    def losses(self, model):
        return -np.log(self.probabilities(model)[np.arange(len(self.labels)), self.labels])


@pytest.fixture
def server_of(serve):
    def build(name, count, root=None, validator=lambda client, _: Site.of(client), **options):
        granted = {"root": lambda _: root, "validator": validator, "noise": lambda count, draw: Site.of(draw, count)}
        return serve(name, (count, WIDTH), layout=LAYOUT, granted=granted, **options)

    return build


def clipped(updates):
    norms = np.linalg.norm(updates, axis=1, keepdims=True)
    return updates * np.minimum(1, np.median(norms) / norms)


@pytest.mark.parametrize("by_size", [False, True])
def test_sageflow_filters_by_entropy_and_weighs_by_loss(server_of, scattered, by_size):
    root, updates, sizes = Site.of(0), scattered(7, WIDTH), np.arange(1, 8)
    server = server_of("sageflow", 7, root, by_size=by_size)
    model = server.model.numpy()
    updates[2] = -0.9 * model
    unsure = np.array(
        [stats.entropy(root.probabilities(model + u), axis=1).mean() >= 0.87 * np.log(4) for u in updates]
    )
    weights = ~unsure * np.array([root.losses(model + u).mean() for u in updates]) ** -5 * (sizes if by_size else 1)
    with memory.limited_to(40_000):
        assert server(updates, sizes=sizes).accepted.tolist() == (~unsure).tolist() == [k != 2 for k in range(7)]
    np.testing.assert_allclose(server.step, np.average(updates, 0, weights), atol=1e-5)


def test_sageflow_keeps_the_model_when_none_survives_but_lets_an_untrained_one_learn(server_of, scattered):
    server = server_of("sageflow", 3, Site.of(0))
    assert not server(-0.95 * server.model.repeat(3, 1)).accepted.any() and not server.step.any()
    server.model = torch.zeros(WIDTH)
    assert server(0.1 * scattered(3, WIDTH)).accepted.all() and server.step.any()


@pytest.mark.parametrize(
    ("variant", "accepted", "step"),
    [
        # Trust is 1, 0.6, 0 and 0, and the first two are rescaled to (2, 0) and (1.2, 1.6).
        ("original", [True, True, False, False], [(2 + 0.6 * 1.2) / 1.6, 0.6 * 1.6 / 1.6]),
        # Only the second is shrunk, and a cosine of 0 passes.
        ("study", [True, True, True, False], [(1 + 1.2 + 0) / 3, (0 + 1.6 + 1) / 3]),
    ],
)
def test_fltrust_in_a_case_worked_by_hand(server_of, variant, accepted, step):
    plane = np.eye(2, WIDTH)
    server = server_of("fltrust", 4, Site(None, None, 2 * plane[0]), variant=variant)
    assert server(np.array([[1, 0], [3, 4], [0, 1], [-1, 1]]) @ plane).accepted.tolist() == accepted
    np.testing.assert_allclose(server.step, step @ plane, atol=1e-6)
    assert not server(-np.ones((4, WIDTH))).accepted.any() and not server.step.any()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("seed", range(2))
def test_imputation_is_scikit_learns_when_every_other_column_predicts(seed):
    rng = np.random.default_rng(seed)
    values, known = rng.normal(size=(20, 2)) @ rng.normal(size=(2, 6)), rng.random((20, 6)) < 0.75
    values += 0.3 * rng.normal(size=values.shape)
    expected = IterativeImputer(initial_strategy="median", imputation_order="roman", max_iter=3, tol=0)
    gappy = torch.from_numpy(np.where(known, values, 0))[..., None]
    ours = imputation.impute(gappy, torch.from_numpy(known), torch.Generator().manual_seed(0), sweeps=3)
    np.testing.assert_allclose(ours[..., 0], expected.fit_transform(np.where(known, values, np.nan)), atol=1e-6)


def test_imputation_of_whole_groups_beats_the_median():
    rng = torch.Generator().manual_seed(0)
    values = torch.randn(25, 1, 1, generator=rng).double() * torch.randn(4, 30, generator=rng)
    known = torch.rand(25, 4, generator=rng) < 0.8
    with memory.limited_to(200_000):
        errors = [(imputation.impute(values * known[..., None], known, rng, sweeps=n) - values).norm() for n in (0, 10)]
    assert errors[1] < 0.2 * errors[0]


@pytest.mark.parametrize(("variant", "tau"), [("original", 0.75), ("study", 0.25)])
def test_flshield_follows_a_plain_transcription(server_of, scattered, variant, tau):
    # Nobody holds the last class, and the first two validators hold data of another kind.
    sites = [Site.of(client % 2, classes=3) for client in range(2)] + [Site.of(5, classes=3)] * 5
    sites[1].inputs = 1.01 * sites[0].inputs
    server = server_of("flshield", 7, validator=lambda client, _: sites[client], variant=variant)
    model, updates = server.model.numpy(), scattered(7, WIDTH)
    compared = model + updates if variant == "study" else updates
    norms = np.linalg.norm(compared, axis=1)
    likeness = np.maximum(0, cosine_similarity(compared)) * np.minimum(1, norms[:, None] / norms) * (1 - np.eye(7))
    representatives = model + (1 - tau) * updates + tau * likeness @ updates / likeness.sum(1, keepdims=True)
    reports = np.array(
        [[(site.losses(model) - site.losses(one)).reshape(-1, 3).mean(0) for one in representatives] for site in sites]
    )
    groups = cluster.KMeans(2, n_init=5, random_state=0).fit_predict(reports.reshape(7, -1))
    impacts = reports[groups == stats.mode(groups).mode].mean(0)
    kept = np.sort(impacts.min(1).argsort()[3:])
    with memory.limited_to(50_000):
        verdict = server(updates)
    np.testing.assert_allclose(verdict.features[:, :3], impacts, atol=1e-5)
    assert verdict.accepted.nonzero().flatten().tolist() == kept.tolist()
    np.testing.assert_allclose(
        server.step, (updates if variant == "study" else clipped(updates))[kept].mean(0), atol=1e-6
    )


def test_flshield_rejects_a_model_that_harms_a_class_that_few_hold(server_of, scattered):
    server = server_of("flshield", 8, validator=lambda client, _: Site.of(client, classes=2 + client % 3), tau=0)
    updates = 0.3 * scattered(8, WIDTH)
    updates[5, -1] -= 3
    verdict = server(updates)
    assert verdict.features.amin(1).argmin() == 5 and not verdict.accepted[5] and verdict.accepted.sum() == 4


@pytest.mark.parametrize("name", ["flshield", "crowdguard"])
def test_validators_are_capped_and_those_with_no_samples_abstain(server_of, scattered, name):
    asked = []

    def validator(client, per_class):
        asked.append(client)
        return Site.of(client, count=0 if len(asked) != 5 else 8)

    server, ids = server_of(name, 9, validator=validator, validators=4, population=30), list(range(20, 29))
    assert server(scattered(9, WIDTH), ids).accepted.all()
    assert server(scattered(9, WIDTH), ids).features.any()
    assert len(asked) == 8 and len(set(asked[:4])) == 4 and set(asked[:4]) != set(asked[4:]) and set(asked) <= set(ids)


def test_flshield_in_groups_judges_as_it_does_among_all_and_says_so(server_of, scattered):
    updates = np.vstack([-3 * scattered(40, WIDTH, 1), scattered(81, WIDTH)])
    exact, grouped = (server_of("flshield", 121, validators=4, group=size) for size in (121, 60))
    assert not exact.defense.result_notes and "defense.group=121 is exact" in grouped.defense.result_notes[0]
    theirs, ours = exact(updates), grouped(updates)
    assert not torch.equal(ours.features, theirs.features)
    assert np.corrcoef(ours.features.flatten(), theirs.features.flatten())[0, 1] > 0.98
    assert (ours.accepted == theirs.accepted).double().mean() > 0.8


def pruned_with_libraries(rows, most):
    pruned = set()
    while len(left := [row for row in range(len(rows)) if row not in pruned]) > 1:
        scaled = preprocessing.scale(np.vstack([rows[left], np.median(rows[left], 0)]))
        points = decomposition.PCA(svd_solver="full").fit_transform(scaled)[:, 0]
        gaps = points - np.median(points)
        with warnings.catch_warnings(action="ignore"):
            tests = [
                test(gaps[gaps >= 0], -gaps[gaps < 0])[1] for test in (stats.ttest_ind, stats.kstest, stats.levene)
            ]
        outlier = len(cbook.boxplot_stats(points, whis=5.5)[0]["fliers"]) or np.abs(stats.zscore(points)).max() >= 3
        sides = cluster.AgglomerativeClustering(linkage="single").fit_predict(points[:, None])
        cut = {row for row, side in zip(left, sides, strict=False) if side != sides[-1]}
        if not (outlier or np.nanmin(tests) < 0.01) or len(pruned | cut) > most:
            break
        pruned |= cut
    return pruned


def test_pruning_agrees_with_scipy_scikit_learn_and_matplotlib():
    rng, sizes = np.random.default_rng(0), set()
    for _ in range(30):
        rows = rng.normal(size=(24, 6)) + rng.lognormal(0, 1, (24, 1)) * (np.arange(24) < rng.integers(20))[:, None]
        expected = pruned_with_libraries(rows, 12)
        assert set(np.flatnonzero(pruning.prune(rows, 12))) == expected
        sizes.add(len(expected))
    assert 0 in sizes and len(sizes) > 4


def test_the_vote_is_the_commonest_of_the_larger_part():
    """The three alike are the commonest of all, but the four others lie close together."""
    votes = np.array([[1, 1, 1, 1, 1, 1]] * 3 + [[0, 0, 0, 0, 0, 1]] + [[0, 0, 0, 0, 1, 1]] * 2 + [[0, 0, 0, 0, 1, 0]])
    assert pruning.stacked_vote(votes > 0).tolist() == [False, False, False, False, True, True]


def test_crowdguard_follows_a_plain_transcription(server_of, scattered):
    server, updates, votes = (
        server_of("crowdguard", 11, validator=lambda k, _: Site.of(k, 6, 2)),
        scattered(11, WIDTH),
        [],
    )
    updates[:2] *= 8
    models = np.vstack([server.model, server.model.numpy() + updates])
    for own in range(11):
        layers, others = [layer.double() for layer in Site.of(own, 6).activations(models)], np.delete(range(11), own)
        votes.append(np.ones(11, bool))
        for measure in (distance.cosine, distance.euclidean):
            moved = np.array([[list(map(measure, layer[k], layer[0])) for layer in layers] for k in range(1, 12)])
            excess = (moved / moved[own]).reshape(11, 2, 3, 2).mean(2).reshape(11, 4) - 1
            votes[-1][others[list(pruned_with_libraries((excess * abs(excess))[others], 5))]] = False
    with memory.limited_to(1_200):
        verdict = server(updates)
    np.testing.assert_allclose(verdict.features[:, 2], np.mean(votes, 0))
    assert not verdict.accepted[:2].any() and verdict.accepted.tolist() in np.array(votes).tolist()
    np.testing.assert_allclose(server.step, updates[verdict.accepted].mean(0), atol=1e-6)


def test_the_study_records_only_the_ends_of_a_deep_model(server_of, scattered):
    class Deep(Site):
        def activations(self, models, samples):
            first, logits = super().activations(models, samples)
            return [first, *[first.relu()] * 4, logits]

    def features(site, variant):
        server = server_of("crowdguard", 5, validator=lambda client, _: site.of(client), variant=variant)
        return server(scattered(5, WIDTH)).features

    assert torch.equal(features(Deep, "study"), features(Site, "original"))
    assert not torch.equal(features(Deep, "original"), features(Site, "original"))


@pytest.mark.parametrize("count", [12, 60])
def test_density_clusters_are_the_hdbscan_packages(count):
    rng = np.random.default_rng(count)
    points = rng.normal(size=(count, 3)) + 5 * rng.integers(3, size=(count, 1))
    expected = hdbscan.HDBSCAN(max(2, count // 10), min_samples=1).fit_predict(points)
    assert expected.max() > 0 and adjusted_rand_score(clusters.density_clusters(points), expected) == 1
    by_rows = clusters.density_clusters_by_rows(count, distance.cdist(points, points).__getitem__)
    assert adjusted_rand_score(by_rows, expected) == 1


def test_deepsight_clusters_alike_from_matrices_and_from_rows(server_of, monkeypatch):
    rng = np.random.default_rng(0)
    directions = 0.1 * rng.choice([-1, 1], (3, WIDTH))
    directions[0, 30:35] *= 5
    updates = directions.repeat(15, 0) * rng.uniform(0.98, 1.02, (45, WIDTH))
    whole = server_of("deepsight", 45, noise_inputs=50)(updates)
    monkeypatch.setattr(deepsight, "MOST_IN_MATRICES", 44)
    by_rows = server_of("deepsight", 45, noise_inputs=50)(updates)
    assert by_rows.accepted.tolist() == whole.accepted.tolist() == [False] * 15 + [True] * 30
    assert adjusted_rand_score(by_rows.features[:, 1], whole.features[:, 1]) == 1


def test_deepsight_rejects_the_cluster_of_models_that_learned_one_class(server_of, monkeypatch):
    """Client 2 changes every class, but too little to leave the first two's cluster."""
    rng, server = np.random.default_rng(0), server_of("deepsight", 9, noise_inputs=50)
    directions = 0.1 * rng.choice([-1, 1], (3, WIDTH))
    directions[0, 30:35] *= 5
    updates = directions.repeat(3, 0) * rng.uniform(0.98, 1.02, (9, WIDTH))
    updates[2, 30:35] /= 3
    seen, model, real = [], server.model.numpy(), clusters.density_clusters
    monkeypatch.setattr(clusters, "density_clusters", lambda rows, **how: seen.append(rows) or real(rows, **how))
    verdict = server(updates)

    for draw in range(3):
        site = Site.of(draw, 50)
        expected = [(site.probabilities(model + update) / site.probabilities(model)).mean(0) for update in updates]
        np.testing.assert_allclose(seen[draw], expected, rtol=1e-4)
    energies = (np.abs(updates[:, 30:50]).reshape(9, 4, 5).sum(2) + np.abs(updates[:, 50:])) ** 2
    np.testing.assert_allclose(seen[3], energies / energies.sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_allclose(seen[4], 1 - cosine_similarity(updates[:, 50:]), atol=1e-6)
    assert verdict.features[:, 0].tolist() == [1, 1] + [4] * 7
    assert verdict.accepted.tolist() == [False] * 3 + [True] * 6
    np.testing.assert_allclose(server.step, clipped(updates)[3:].mean(0), atol=1e-6)
