"""The shared parts, against libraries."""

import hdbscan
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA

from fedtd_fast import memory
from fedtd_fast.defenses.parts import amplifiers, identifiers, numerics
from fedtd_fast.defenses.parts.limits import count_of
from fedtd_fast.defenses.parts.vectors import Vectors
from fedtd_fast.updates import DenseUpdates


def test_majority_cluster_matches_hdbscan():
    rng = np.random.default_rng(0)
    for count in [*range(3, 40), 200]:
        points = rng.normal(size=(count, 3))
        distances = cdist(points, points)
        library = hdbscan.HDBSCAN(count // 2 + 1, min_samples=1, allow_single_cluster=True, metric="precomputed")
        assert_array_equal(identifiers.majority_cluster(torch.tensor(distances)), library.fit_predict(distances) == 0)


def test_majority_cluster_joins_equal_links_at_once():
    rng = np.random.default_rng(1)
    for count in range(1, 40):
        points = rng.integers(6, size=(count, 2))
        distances = cdist(points, points, "cityblock")
        groupings = (connected_components(distances <= height)[1] for height in np.unique(distances))
        labels = next(labels for labels in groupings if np.bincount(labels).max() > count // 2)
        assert_array_equal(
            identifiers.majority_cluster(torch.tensor(distances)), labels == np.bincount(labels).argmax()
        )


@pytest.mark.parametrize("count", [2, 3, 10, 31])
def test_two_means_matches_scikit_learn(count):
    scores = np.random.default_rng(count).exponential(size=count)
    fitted = KMeans(2, n_init=30, random_state=0).fit(scores[:, None])
    assert_array_equal(identifiers.two_means(torch.tensor(scores)), fitted.labels_ == fitted.cluster_centers_.argmin())


def test_the_gap_statistic_tells_two_groups_from_one():
    rng = np.random.default_rng(0)

    def alarms(shift):
        draws = (torch.tensor(rng.normal(size=50) + shift * (np.arange(50) < 15)) for _ in range(20))
        return sum(identifiers.has_several_clusters(scores, rng) for scores in draws)

    assert (alarms(0), alarms(10)) == (0, 20)


@pytest.mark.parametrize("budget", [2_000, 10**9])
def test_cosines_between_nearly_equal_models_keep_their_digits(budget):
    rng = np.random.default_rng(0)
    origin, updates = rng.normal(size=50).astype(np.float32), 1e-5 * rng.normal(size=(9, 50)).astype(np.float32)
    models = origin.astype(np.float64) + updates
    units = models / np.linalg.norm(models, axis=1, keepdims=True)
    vectors = Vectors(DenseUpdates(torch.tensor(updates)), torch.tensor(origin))
    with memory.limited_to(budget):
        assert_allclose(vectors.matrix(vectors.cosine_distances), cdist(units, units, "sqeuclidean") / 2, rtol=1e-4)


@pytest.mark.parametrize("scale", [1e-12, 1e12, 1e30])
def test_cosines_hold_between_updates_of_very_different_lengths(scattered, scale):
    updates = scattered(5, 40) * np.array([scale, scale, 1, 1, 1])[:, None]
    vectors = Vectors.of(torch.tensor(updates))
    distances = vectors.matrix(vectors.cosine_distances)
    assert_allclose(distances, cdist(updates, updates, "cosine"), atol=1e-6)


def test_equal_updates_tie_exactly(scattered):
    updates, origin = torch.tensor(scattered(2, 5_000)).float()
    for vectors in (Vectors(DenseUpdates(updates.repeat(7, 1)), shift) for shift in (None, origin, 1e4 * origin)):
        assert not vectors.squared_distances().any() and not vectors.cosine_distances().any()


def test_a_zero_vector_is_orthogonal_to_others():
    vectors = Vectors.of(torch.tensor([[0, 0], [3, 4], [-3, -4], [0, 0]]))
    assert vectors.peer_cosines().tolist() == [[0, 0, 0, 0], [0, 0, -1, 0], [0, -1, 0, 0], [0, 0, 0, 0]]


@pytest.mark.parametrize("count", [1, 2, 201])
def test_l1_sums_match_scipy_with_ties(count):
    updates = np.random.default_rng(0).integers(-5, 5, (count, 17)).astype(np.float32)
    sums = amplifiers.l1_distance_sums(DenseUpdates(torch.tensor(updates)))
    assert_array_equal(sums, cdist(updates, updates, "cityblock").sum(1))


@pytest.mark.parametrize("count", [3, numerics.LARGEST_FULL_DECOMPOSITION, numerics.LARGEST_FULL_DECOMPOSITION + 1])
def test_principal_components_match_scikit_learn(count):
    points = np.random.default_rng(0).normal(size=(count, 20))
    ours, theirs = numerics.principal_components(torch.tensor(points)).numpy(), PCA(2).fit_transform(points)
    assert_allclose(ours * np.sign(ours[0] * theirs[0]), theirs, atol=1e-8)


@pytest.mark.parametrize("count", [1, 2, 300])
def test_missing_principal_axes_are_zero(count):
    line = torch.arange(count).double()[:, None] * torch.tensor([3.0, 4.0])
    assert not numerics.principal_components(0 * line).any()
    expected = np.stack([5 * np.abs(np.arange(count) - (count - 1) / 2), np.zeros(count)], 1)
    assert_allclose(numerics.principal_components(line).abs(), expected, rtol=1e-9)


def test_ties_go_to_the_earliest():
    values = torch.tensor([1.0, 3, 1, 0, 1])
    assert numerics.largest(values, 3).tolist() == [True, True, True, False, False]
    assert identifiers.keep_lowest(values, 2).tolist() == [True, False, False, True, False]


def test_a_share_is_read_as_typed():
    assert [count_of(100, 0.29), count_of(25, 0.3), count_of(10, 1e-7)] == [29, 7, 0]
