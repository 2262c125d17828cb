import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from fedtd_fast import memory, ops
from fedtd_fast.errors import InputError

SHAPES = [(0, 3), (1, 1), (7, 15), (24, 17), (25, 257), (31, 32), (32, 33), (33, 1025), (65, 16), (130, 5), (3, 8200)]


def random_rows(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def check_cosines(x):
    expected = 1 - cdist(x.cpu(), x.cpu(), "cosine")
    cosines = ops.pairwise_cosine(x)
    np.testing.assert_allclose(cosines.cpu(), expected, atol=1e-6)
    np.testing.assert_allclose(ops.reference.pairwise_cosine(x).cpu(), expected, atol=1e-12)
    assert torch.equal(cosines, cosines.T)


@pytest.mark.parametrize("shape", SHAPES)
def test_cosines_match_scipy(shape, device):
    check_cosines(random_rows(*shape).to(device))


@pytest.mark.parametrize("depth", [64, 2000])
def test_cosines_keep_float32_under_tf32_and_autocast(device, depth):
    x, before = random_rows(64, depth).to(device), torch.get_float32_matmul_precision()
    with torch.autocast("cuda" if device.type == "cuda" else "cpu", torch.bfloat16):
        check_cosines(x)
    try:
        torch.set_float32_matmul_precision("high")
        check_cosines(x)
    finally:
        torch.set_float32_matmul_precision(before)


def check_degrees(count, tau, device):
    z = random_rows(count, 9) + 0.5
    homophily = torch.rand(count, generator=torch.Generator().manual_seed(1))
    homophily[::5] = torch.nan
    gap = np.nan_to_num(cdist(homophily[:, None], homophily[:, None], "cityblock"))
    similarity = (1 - cdist(z, z, "cosine")) * (1 - gap)
    np.fill_diagonal(similarity, -np.inf)
    assert not (abs(similarity - tau) < 1e-6).any(), "a pair is too near the threshold to judge"
    expected = (similarity >= tau).sum(1).tolist()
    assert ops.virtual_degrees(z.to(device), homophily.to(device), tau).tolist() == expected
    assert ops.reference.virtual_degrees(z, homophily, tau).tolist() == expected


@pytest.mark.parametrize("tau", [-2, 0.4, 1.5])
@pytest.mark.parametrize("count", [0, 1, 2, 31, 32, 33, 65, 131])
def test_virtual_degrees_match_a_thresholded_matrix(count, tau, device):
    check_degrees(count, tau, device)


@pytest.mark.parametrize("tau", [-0.5, 0.5, 0.9])
@pytest.mark.parametrize("levels", [2, 1000])
def test_degrees_of_clients_so_alike_that_whole_groups_are_linked_at_once(levels, tau, instruction_set):
    rng = np.random.default_rng(0)
    z = (1 + rng.normal(size=(1203, 6)) * rng.lognormal(-2, 1, (1203, 1))).astype(np.float32)
    z[:40], z[40:80] = 0, -z[40:80]
    homophily = (rng.integers(levels, size=len(z)) / (levels - 1)).astype(np.float32)
    homophily[::3] = np.nan
    gap = np.nan_to_num(abs(homophily[:, None] - homophily))
    similarity = np.nan_to_num(1 - cdist(z, z, "cosine")) * (1 - gap)
    np.fill_diagonal(similarity, -np.inf)
    degrees = ops.virtual_degrees(z, homophily, tau)
    assert ((similarity >= tau + 1e-6).sum(1) <= degrees).all() and (degrees <= (similarity >= tau - 1e-6).sum(1)).all()


def test_every_instruction_set(instruction_set):
    check_cosines(random_rows(9, 300))
    check_cosines(random_rows(43, 1030))
    check_degrees(43, 0.4, "cpu")


def test_the_threshold_is_inclusive_and_a_zero_row_has_cosine_zero(device):
    z = torch.tensor([[2.0, 0], [1, 0], [0, 0]], device=device)
    homophily = torch.tensor([0.25, 0.75, 0.5], device=device)
    assert ops.virtual_degrees(z, homophily, 0.5).tolist() == [1, 1, 0]
    assert ops.virtual_degrees(z, homophily, 0).tolist() == [2, 2, 2]


@pytest.mark.parametrize(("dtype", "size"), [(np.float32, 1e30), (np.float64, 1e300)])
def test_huge_and_tiny_rows_neither_overflow_nor_vanish(dtype, size):
    x = np.array([[3 * size, 4 * size], [0, 1 / size], [0, 0]], dtype)
    cosines = ops.pairwise_cosine(x)
    assert cosines.dtype == dtype
    np.testing.assert_allclose(cosines, [[1, 0.8, 0], [0.8, 1, 0], [0, 0, 0]], rtol=4 * np.finfo(dtype).eps)
    assert ops.virtual_degrees(x, [0, 0, 0], 0.7).tolist() == [1, 1, 0]


def test_strided_and_read_only_arrays_are_read_rightly():
    x = random_rows(6, 8).numpy()
    x.flags.writeable = False
    np.testing.assert_allclose(ops.pairwise_cosine(x[::-1, ::2]), 1 - cdist(*[x[::-1, ::2]] * 2, "cosine"), atol=1e-6)


def test_same_bits_at_any_thread_count(at_thread_counts):
    few, many = random_rows(5, 30_000), random_rows(150, 1100)
    at_thread_counts(lambda: ops.pairwise_cosine(few))
    at_thread_counts(lambda: ops.pairwise_cosine(many))
    at_thread_counts(lambda: ops.virtual_degrees(many, torch.zeros(150), 0))


@pytest.mark.parametrize(
    ("z", "homophily", "tau", "cause"),
    [
        ([1, 2], [0, 0], 0.5, r"shape \[K, D\]"),
        ([[1], [np.nan]], [0, 0], 0.5, "row 1 of z"),
        (np.float32([[np.inf], [1]]), [0, 0], 0.5, "row 0 of z"),
        ([[1j], [1]], [0, 0], 0.5, "must be real"),
        ([[1], [2]], [0], 0.5, r"homophily must have shape \[2\]"),
        ([[1], [2]], [0, 1.5], 0.5, "between 0 and 1"),
        ([[1], [2]], [0, 0], np.nan, "tau"),
        (np.ones((1_000_001, 1), np.float32), [0], 0.5, "limit"),
    ],
)
def test_bad_input_is_refused(z, homophily, tau, cause):
    with pytest.raises(InputError, match=cause):
        ops.virtual_degrees(z, homophily, tau)


def test_a_matrix_past_the_budget_is_refused_but_its_degrees_are_not():
    z = torch.ones(1000, 2)
    with memory.limited_to(100_000):
        assert ops.virtual_degrees(z, torch.zeros(1000), 0.5).unique().tolist() == [999]
        with pytest.raises(InputError, match="memory_budget"):
            ops.pairwise_cosine(z)
