"""Defenses that compare all pairs of clients, with a budget that has no room for the K x K matrix."""

import shutil
import tempfile

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.preprocessing import scale

from fedtd_fast import memory
from fedtd_fast.defenses.parts.amplifiers import distance_sum
from fedtd_fast.defenses.parts.pairwise import fits_in_memory
from fedtd_fast.defenses.parts.vectors import Vectors
from fedtd_fast.errors import InputError
from fedtd_fast.ops.overlaps import overlap_sums
from fedtd_fast.updates import RowSparseUpdates

COUNT, WIDTH, ATTACKERS = 301, 40, 60
# A third of one matrix.
SMALL = 8 * COUNT**2 // 3
CASES = [(name, {}) for name in ("flame", "freqfed", "fl-defender", "dnc", "bulyan", "krum", "multi-metrics", "fedcpa")]
CASES += [(name, {"variant": "study"}) for name in ("flame", "freqfed", "fl-defender")]
CASES += [("caf", {}), ("nnm+krum", {}), ("composed", {}), ("composed", {"amplifier": "median-reference"})]


@pytest.fixture(params=[10**9, SMALL], ids=["in memory", "on disk"])
def budget(request):
    with memory.limited_to(request.param):
        assert fits_in_memory(COUNT) == (request.param != SMALL)
        yield


@pytest.mark.parametrize(("name", "options"), CASES, ids=str)
def test_a_small_budget_changes_no_verdict(serve, scattered, name, options):
    def verdict(updates):
        return serve(name, updates.shape, assumed=ATTACKERS, **options)(updates)

    updates = scattered(COUNT, WIDTH)
    usual = verdict(updates)
    with memory.limited_to(SMALL):
        streamed = verdict(updates)
        assert verdict(0 * updates).model.isfinite().all() and verdict(updates[[0] * COUNT]).model.isfinite().all()
    assert torch.equal(streamed.accepted, usual.accepted) and 0 < usual.accepted.sum() < COUNT
    torch.testing.assert_close(streamed.model, usual.model)
    torch.testing.assert_close(streamed.features, usual.features, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("of_models", [False, True])
def test_one_product_for_all_rows_gives_what_blocks_give(of_models):
    """Here the matrix exceeds a block and fits the budget."""
    generator = torch.Generator().manual_seed(0)
    shared, values, tail, model = (
        torch.randn(size, generator=generator) for size in ((5, 4), (5 * COUNT, 4), (COUNT, 3), 23)
    )
    ids = torch.arange(5, dtype=torch.int32).repeat(COUNT)
    updates = RowSparseUpdates(shared, torch.ones(COUNT), 5 * torch.arange(COUNT + 1), ids, values, tail)
    vectors = Vectors(updates, model if of_models else None)
    points = updates.columns(0, 23).double() + of_models * model
    with memory.limited_to(5 * 8 * COUNT**2):
        assert vectors.fits_whole
        for method, metric in ((vectors.cosine_distances, "cosine"), (vectors.squared_distances, "sqeuclidean")):
            whole = vectors.pairwise(method).rows(slice(0, COUNT))
            assert torch.equal(whole, whole.T)
            assert_allclose(whole, cdist(points, points, metric), rtol=1e-5, atol=1e-6)
        assert_allclose(distance_sum(vectors, 2), (cdist(points, points, "cosine") ** 2).sum(1), rtol=1e-5)


def test_pairwise_matches_scipy_and_scikit_learn(scattered, budget):
    points = scattered(COUNT, WIDTH)
    vectors, expected = Vectors.of(torch.tensor(points)), cdist(points, points, "cosine")
    distances = vectors.pairwise(vectors.cosine_distances)
    whole = distances.rows(slice(0, COUNT))
    assert torch.equal(whole, whole.T)
    assert_allclose(whole, expected, atol=1e-6)
    assert_array_equal(distances[200], whole[200])
    assert_allclose(distances.distances_between_rows().rows(slice(0, COUNT)), cdist(expected, expected), atol=1e-5)
    for standardize, rows in ((False, expected), (True, scale(expected))):
        components = PCA(2, svd_solver="full").fit_transform(rows)
        assert_allclose(distances.principal_components(standardize=standardize).abs(), abs(components), atol=1e-4)


def test_dnc_scores_by_the_leading_singular_vector(serve, scattered, budget):
    updates = scattered(COUNT, 200)
    centred = updates - updates.mean(0)
    expected = (centred @ np.linalg.svd(centred)[2][0]) ** 2
    for size in (1, 1e25):
        scores = serve("dnc", updates.shape, assumed=ATTACKERS)(size * updates).features.flatten()
        assert_allclose(scores / size**2, expected, atol=1e-5 * expected.max())


@pytest.mark.parametrize("ties", [False, True])
def test_bulyan_picks_as_plain_repeated_krum(serve, scattered, budget, ties):
    """Whole numbers make many distances equal, and all of them exact."""
    updates = np.random.default_rng(0).integers(3, size=(COUNT, 9)) if ties else scattered(COUNT, WIDTH)
    squares, left = cdist(updates, updates, "sqeuclidean"), list(range(COUNT))
    while len(left) > 2 * ATTACKERS:
        left.pop(np.sort(squares[np.ix_(left, left)])[:, : len(left) - ATTACKERS - 1].sum(1).argmin())
    accepted = serve("bulyan", updates.shape, assumed=ATTACKERS)(updates).accepted
    assert (~accepted).nonzero().flatten().tolist() == left


def check_overlaps(sets, device):
    rng, size, universe = np.random.default_rng(0), 6, 14
    positions = np.int32([rng.permutation(universe)[:size] for _ in range(sets)])
    values, shares = np.float32(rng.integers(3, size=(sets, size)) / 7), rng.random(sets)

    def similarity(i, j):
        both, *places = np.intersect1d(positions[i], positions[j], return_indices=True)
        x, y = values[i, places[0]], values[j, places[1]]
        correlation = np.corrcoef(x, y)[0, 1] if len(set(x)) > 1 and len(set(y)) > 1 else 0
        return len(both) / (2 * size - len(both)) + (1 + correlation) / 2

    def ours(offset=0):
        parts = [torch.from_numpy(part).to(device) for part in (positions + offset, values, shares)]
        return overlap_sums(*parts[:2], universe, parts[2]).cpu()

    expected = [sum(shares[j] * similarity(i, j) for j in range(sets) if j != i) for i in range(sets)]
    with memory.limited_to(8000):
        assert_allclose(ours(), expected, atol=1e-9)
    with pytest.raises(InputError, match="outside 0 to 13"):
        ours(universe)
    return ours


@pytest.mark.parametrize("sets", [1, 8, 19])
def test_overlaps_match_numpy(sets, device):
    check_overlaps(sets, device)


def test_overlaps_on_every_instruction_set_and_thread_count(instruction_set, at_thread_counts):
    at_thread_counts(check_overlaps(19, "cpu"))


def test_what_fits_neither_memory_nor_disk_is_refused_at_the_start(serve):
    clients = int(shutil.disk_usage(tempfile.gettempdir()).total ** 0.5)
    with memory.limited_to(10**8), pytest.raises(InputError, match=r"FLAME's comparisons .* TMPDIR"):
        serve("flame", (clients, 100))
