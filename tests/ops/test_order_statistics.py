"""Each operation against NumPy or SciPy, on either side of a vector's width, with and without ties."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from fedtd_fast.ops import order_statistics as ours

SHAPES = [(1, 1), (2, 15), (3, 16), (17, 33), (64, 5), (131, 300)]


def matrices():
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        yield np.float32(rng.normal(size=shape))
        yield np.float32(rng.integers(-2, 3, shape))
    yield np.float32(rng.integers(-5, 6, (5, 40)) * [[1e-40], [0], [1e37], [1], [-1]])


def check(device):
    found, rng = [], np.random.default_rng(1)

    def run(operation, matrix, *arguments):
        results = operation(torch.from_numpy(matrix).to(device), *arguments)
        results = [part.cpu() for part in (results if isinstance(results, tuple) else [results])]
        found.extend(part.double().flatten() for part in results)
        return results

    for matrix in matrices():
        (count, width), wide = matrix.shape, matrix.astype(np.float64)
        keys = rng.integers(-(2**62), 2**62, matrix.shape) * (matrix != 0)
        assert_array_equal(*run(ours.sorted_keys, keys.copy()), np.sort(keys))

        ranks = rng.integers(width, size=6).tolist()
        assert_array_equal(*run(ours.row_ranks, matrix, ranks), np.sort(matrix)[:, ranks])

        part = wide[:, width // 3 :]
        ends, moments = run(ours.row_summaries, matrix, [part.shape[1] - 1, 0], slice(width // 3, None))
        assert_array_equal(ends.T, [part.max(1), part.min(1)])
        above = (part > np.float32(part.mean(1, keepdims=True))).sum(1)
        assert_allclose(moments.T, [part.sum(1), part.var(1) * part.shape[1], above], rtol=1e-9)

        for taken in {1, (width + 1) // 2, width}:
            expected = [np.sort((sign * abs(matrix)).argsort(1, kind="stable")[:, :taken]) for sign in (-1, 1)]
            assert_array_equal(*run(ours.row_ends, abs(matrix), taken), expected)

        assert_allclose(*run(ours.column_distances, matrix), cdist(wide, wide, "cityblock").sum(1), rtol=1e-12)

        chosen = np.sort(rng.permutation(count)[: count - count // 4])
        ordered = np.sort(wide[chosen], 0)
        nearest = np.take_along_axis(ordered, abs(ordered - np.median(ordered, 0)).argsort(0, kind="stable"), 0)
        for dropped in {0, len(chosen) // 2, len(chosen) - 1}:
            (means,) = run(ours.column_cores, matrix, torch.from_numpy(chosen).to(device), dropped)
            assert_allclose(means, nearest[: len(chosen) - dropped].mean(0), rtol=1e-6, atol=1e-7)
    return torch.cat(found)


def test_order_statistics_match_numpy(device):
    check(device)


def test_order_statistics_on_every_instruction_set_and_thread_count(instruction_set, at_thread_counts):
    at_thread_counts(lambda: check("cpu"))


def test_equal_rows_have_equal_sums_of_distances():
    matrix = torch.randn(7, 1000, generator=torch.Generator().manual_seed(0)).repeat(5, 1)
    sums = ours.column_distances(matrix).view(5, 7)
    assert (sums == sums[0]).all()


def test_values_that_are_not_finite_sort_to_the_ends():
    row = torch.tensor([[1, torch.inf, torch.nan, -torch.inf] * 10])
    assert_array_equal(ours.row_ranks(row, [0, 10, 20, 30]), [[-np.inf, 1, np.inf, np.nan]])
    assert ours.row_ends(row.abs(), 2).tolist() == [[[2, 6]], [[0, 4]]]


def test_indices_out_of_range_are_refused():
    matrix = torch.zeros(3, 4)
    for call in (
        lambda: ours.row_ranks(matrix, [4]),
        lambda: ours.row_summaries(matrix, [0], slice(2, 2)),
        lambda: ours.row_ends(matrix, 5),
        lambda: ours.column_cores(matrix, torch.tensor([0, 3]), 0),
        lambda: ours.column_cores(matrix, torch.tensor([0, 1]), 2),
    ):
        with pytest.raises(ValueError, match=r"row_|column"):
            call()
