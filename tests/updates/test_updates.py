"""Every way of storing updates, against NumPy and SciPy on the plain matrix."""

import dataclasses
import math
import shutil
import tempfile

import numpy as np
import pytest
import scipy.fft
import torch

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.ops import similarity
from fedtd_fast.updates import DenseUpdates, RowSparseUpdates, SpilledUpdates, collect, low_dct


def sparse_updates(clients, features, width, tail, density, device="cpu", seed=0):
    """With the matrix that they stand for. Every seventh client has a scale of its own, and the second no rows."""
    rng = np.random.default_rng(seed)
    held = rng.random((clients, features)) < density
    held[1:2] = False
    own = np.float32(rng.normal(size=(clients, features, width)) * held[..., None])
    own[::3, ::4] = 0  # stored all the same
    shared, rest = np.float32(rng.normal(size=(features, width)) / 4), np.float32(rng.normal(size=(clients, tail)))
    scale = np.float32(np.where(np.arange(clients) % 7 == 3, np.arange(clients) % 3 - 1, 1))
    ptr = np.concatenate([[0], held.sum(1).cumsum()])
    parts = shared, scale, ptr, np.int32(held.nonzero()[1]), own[held], rest
    matrix = np.hstack([(scale[:, None, None] * shared + own).reshape(clients, features * width), rest])
    return RowSparseUpdates(*(torch.from_numpy(part).to(device) for part in parts)), np.float64(matrix)


def stored_as(storage, sparse, matrix):
    dense = DenseUpdates(torch.from_numpy(matrix).float().to(sparse.device))
    if storage in ("sparse", "dense"):
        return sparse if storage == "sparse" else dense
    sources = {"spilled sparse": [sparse] * 3, "spilled dense": [dense] * 3, "spilled mixed": [sparse, dense, sparse]}
    runs = [slice(0, 1), slice(1, len(matrix) // 2 + 1), slice(len(matrix) // 2 + 1, None)]
    return SpilledUpdates(source.run(rows) for source, rows in zip(sources[storage], runs, strict=True))


STORAGES = ["dense", "sparse", "spilled dense", "spilled sparse", "spilled mixed"]


@pytest.fixture(params=STORAGES)
def case(request, device):
    sparse, matrix = sparse_updates(35, 14, 17, 33, 0.3, device)
    with memory.limited_to(80_000):
        yield stored_as(request.param, sparse, matrix), matrix


def close(actual, expected, tolerance=1e-6):
    assert tuple(actual.shape) == np.shape(expected)
    np.testing.assert_allclose(actual.cpu(), expected, rtol=0, atol=tolerance * np.abs(expected).max(initial=0))


def whole(updates):
    return updates.rows(torch.arange(len(updates), device=updates.device))


def scipy_low_dct(matrix, keep=None):
    side = math.ceil(math.sqrt(matrix.shape[1]))
    keep = keep or max(1, side // 2)
    squares = np.pad(matrix, ((0, 0), (0, side * side - matrix.shape[1]))).reshape(-1, side, side)
    r, c = np.indices((side, side))
    return scipy.fft.dctn(squares, norm="ortho", axes=(1, 2))[:, (r < keep) & (c < keep) & (r + c <= keep)]


def check_arithmetic(updates, matrix):
    count, rng = len(matrix), np.random.default_rng(1)
    weights, vector = rng.normal(size=(2, count)) * (rng.random((2, count)) < 0.8), rng.normal(size=matrix.shape[1])
    close(updates.weighted_sum(torch.tensor(weights, device=updates.device)), weights @ matrix)
    close(updates.weighted_sum(torch.tensor(weights[0], device=updates.device).float()), weights[0] @ matrix)
    close(updates.dot(torch.tensor(vector, device=updates.device)), matrix @ vector)
    close(updates.norms(), np.linalg.norm(matrix, axis=1))
    gram = updates.gram()
    close(gram, matrix @ matrix.T)
    assert gram.dtype == torch.float64 and torch.equal(gram, gram.T)
    close(updates.gram(slice(count // 3, count - 1)), matrix[count // 3 : count - 1] @ matrix.T)
    close(updates.trimmed_mean((count - 1) // 2), np.median(matrix, axis=0))
    for trim in (0, count // 4):
        close(updates.trimmed_mean(trim), np.sort(matrix, axis=0)[trim : count - trim].mean(0))
    close(updates.sign_votes(), np.sign(matrix).sum(0))
    close(whole(low_dct(updates)), scipy_low_dct(matrix))


def test_arithmetic(case):
    check_arithmetic(*case)


@pytest.mark.parametrize("storage", ["dense", "sparse"])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1, 1),
        (2, 9, 32, 0, 0.5),
        (3, 0, 4, 300, 0),
        (31, 3, 33, 5, 0),
        (33, 8, 31, 15, 0.95),
        (258, 2, 3, 2, 0.4),
    ],
)
def test_arithmetic_at_awkward_sizes(sizes, storage, device):
    sparse, matrix = sparse_updates(*sizes, device)
    check_arithmetic(stored_as(storage, sparse, matrix), matrix)


@pytest.mark.parametrize("sizes", [(1, 1, 1, 1, 1), (9, 150, 33, 5, 0.6), (20, 40, 3, 0, 0.2)])
def test_the_sparse_product_of_rows(sizes, device, monkeypatch):
    monkeypatch.setattr(similarity, "_stays_sparse", lambda updates: True)
    sparse, matrix = sparse_updates(*sizes, device)
    gram = sparse.gram()
    close(gram, matrix @ matrix.T)
    assert torch.equal(gram, gram.T)
    close(sparse.gram(slice(2, 7)), matrix[2:7] @ matrix.T)


@pytest.mark.parametrize("sizes", [(600, 70, 2, 3, 0.1), (5, 33, 65, 1030, 0.9)])
def test_sums_over_many_clients_features_and_columns(sizes, device):
    sparse, matrix = sparse_updates(*sizes, device)
    weights = np.random.default_rng(0).normal(size=(2, len(matrix))).clip(0)
    close(sparse.weighted_sum(torch.tensor(weights, device=device)), weights @ matrix)


def test_order_statistics_of_values_that_differ_in_their_last_bits(device):
    rng = np.random.default_rng(0)
    values = np.float32((1 + rng.integers(200, size=(150, 33)) * 2.0**-23) * rng.choice([-1, 1], 33))
    updates = DenseUpdates(torch.from_numpy(values).to(device))
    for trim in (0, 31, 74):
        expected = np.sort(values, axis=0)[trim : 150 - trim].mean(0, dtype=np.float64)
        assert updates.trimmed_mean(trim).tolist() == np.float32(expected).tolist()


@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_every_instruction_set(storage, instruction_set):
    sparse, matrix = sparse_updates(140, 70, 33, 50, 0.35)
    check_arithmetic(stored_as(storage, sparse, matrix), matrix)


@pytest.mark.native
@pytest.mark.parametrize("keep", [None, 3, 530])
@pytest.mark.parametrize("storage", ["dense", "sparse"])
def test_low_frequencies_of_a_wide_model(storage, keep):
    sparse, matrix = sparse_updates(3, 8750, 32, 99, 0.05)
    close(whole(low_dct(stored_as(storage, sparse, matrix), keep)), scipy_low_dct(matrix, keep), 2e-6)


def test_rows_and_columns(case):
    updates, matrix = case
    assert updates.shape == matrix.shape
    for positions in ([], [34, 0, 20, 0], list(range(34, 1, -1))):
        chosen = torch.tensor(positions, dtype=torch.int64, device=updates.device)
        close(updates.rows(chosen), matrix[positions])
        close(whole(updates.select(chosen)), matrix[positions])
    for start, stop in [(0, 271), (5, 5), (16, 35), (230, 240), (250, 999)]:
        close(updates.columns(start, stop), matrix[:, start:stop])
    picks = [270, 3, 237, 238, 3, 17, -1]
    close(updates.take_columns(torch.tensor(picks, device=updates.device)), matrix[:, picks])
    close(torch.cat([block for _, block in updates.row_blocks()]), matrix)
    close(torch.cat([block for _, block in updates.column_blocks()], 1), matrix)


def test_scaling_and_replacing_leave_the_original_alone(case):
    updates, matrix = case
    factors, positions = torch.linspace(-2, 2, 35, device=updates.device), torch.tensor([30, 2], device=updates.device)
    changed = updates.scaled(factors).replaced(positions, torch.ones(2, 271, device=updates.device))
    expected = matrix * factors.cpu().numpy()[:, None]
    expected[[30, 2]] = 1
    close(whole(changed), expected)
    close(changed.trimmed_mean(17), np.median(expected, axis=0))
    close(changed.gram(), expected @ expected.T)
    close(whole(updates), matrix)


@pytest.mark.parametrize("bad", [math.nan, -math.inf])
def test_a_bad_row_has_a_bad_norm_and_is_harmless_at_weight_zero(case, bad):
    updates, matrix = case
    rows = torch.zeros(2, 271, device=updates.device)
    rows[0, 5] = rows[1, 270] = bad
    broken = updates.replaced(torch.tensor([4, 20], device=updates.device), rows)
    finite = broken.norms().isfinite()
    assert (~finite).nonzero().flatten().tolist() == [4, 20]
    close(broken.weighted_sum(finite.float()), np.delete(matrix, [4, 20], axis=0).sum(0))


def test_huge_tiny_and_zero_rows_keep_their_inner_products(case):
    updates, matrix = case
    factors = torch.ones(35)
    factors[:3] = torch.tensor([2.0**100, 2.0**-100, 0])
    gram = updates.scaled(factors.to(updates.device)).gram().cpu()
    assert not gram[2].any()
    matrix[2], factors[2] = 0, 1
    close(gram / factors / factors[:, None], matrix @ matrix.T)


def test_ties_and_outliers_do_not_disturb_the_middle(device):
    columns = [
        [1, 1, 1, 2, 2, 2],
        [-0.0, 0, 0, -0.0, 0, 0],
        [-3e38, 1e-3, 2e-3, 3e-3, 6e-3, math.inf],
        [5, 5, 5, 5, 5, 9],
    ]
    updates = DenseUpdates(torch.tensor(columns, device=device).T)
    assert updates.trimmed_mean(1).tolist() == pytest.approx([1.5, 0, 3e-3, 5])
    assert updates.trimmed_mean(2).tolist() == pytest.approx([1.5, 0, 2.5e-3, 5])


def test_no_clients_sum_to_zero(case):
    updates, _ = case
    nobody = updates.select(torch.empty(0, dtype=torch.int64, device=updates.device))
    close(nobody.weighted_sum(torch.empty(0, device=updates.device)), np.zeros(271))
    assert nobody.gram().shape == (0, 0) and nobody.norms().shape == (0,) and not nobody.sign_votes().any()


@pytest.mark.parametrize("storage", ["dense", "sparse", "spilled sparse"])
def test_same_bits_at_any_thread_count(storage, at_thread_counts):
    sparse, matrix = sparse_updates(200, 90, 32, 101, 0.2)
    weights, vector = torch.linspace(0, 1, 200), torch.linspace(-1, 1, matrix.shape[1])

    def everything():
        updates = stored_as(storage, dataclasses.replace(sparse), matrix)
        results = updates.weighted_sum(weights), updates.dot(vector), updates.norms(), updates.gram()
        return torch.cat([part.flatten() for part in (*results, updates.trimmed_mean(60), whole(low_dct(updates)))])

    at_thread_counts(everything)


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda updates: updates.weighted_sum(torch.ones(3)), "as many weights"),
        (lambda updates: updates.dot(torch.ones(3)), "vector of 11 values"),
        (lambda updates: updates.trimmed_mean(2), "cannot trim 2"),
        (lambda updates: updates.take_columns(torch.tensor([11])), "out of range"),
        (lambda updates: updates.gram(slice(0, 4, 2)), "consecutive"),
        (lambda updates: low_dct(updates, 5), "between 1 and 4"),
        (lambda updates: dataclasses.replace(updates, row_ids=updates.row_ids + 1).norms(), "within 0 to 2"),
        (lambda updates: dataclasses.replace(updates, row_ids=updates.row_ids.flip(0)).norms(), "ascend"),
        (lambda updates: dataclasses.replace(updates, ptr=updates.ptr * 2).norms(), "ptr must rise"),
        (lambda updates: dataclasses.replace(updates, values=updates.values[1:]).norms(), "differ in size"),
    ],
)
def test_bad_input_is_refused(use, cause):
    with pytest.raises(InputError, match=cause):
        use(sparse_updates(4, 3, 3, 2, 1)[0])


def test_collect_spills_only_past_the_budget_and_trains_each_client_once():
    sparse, matrix = sparse_updates(40, 10, 8, 4, 0.5)
    sizes, runs = 36 * sparse.ptr.diff() + 16, []

    def train(rows):
        runs.append(rows)
        return sparse.run(rows)

    assert isinstance(collect(train, sizes), RowSparseUpdates) and runs.pop() == slice(0, 40)
    with memory.limited_to(8000):
        spilled = collect(train, sizes)
        assert isinstance(spilled, SpilledUpdates)
        check_arithmetic(spilled, matrix)
    assert [k for rows in runs for k in range(40)[rows]] == list(range(40))
    assert max(sizes[rows].sum() for rows in runs) <= 1000


def test_updates_past_the_disk_are_refused_before_training():
    sizes = torch.full((4,), shutil.disk_usage(tempfile.gettempdir()).total)
    with memory.limited_to(1000), pytest.raises(InputError, match="TMPDIR"):
        collect(pytest.fail, sizes)


def test_a_disk_that_fills_is_a_clear_error():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    parts = [DenseUpdates(torch.ones(10, 1000))] * 3
    with pytest.raises(InputError, match="temporary file"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            SpilledUpdates(parts)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_order_statistics_of_more_clients_than_sixteen_bits_count(instruction_set):
    values = np.float32(1 + np.random.default_rng(0).normal(size=(140_001, 2)) * [1, 1e-4])
    assert DenseUpdates(torch.from_numpy(values)).trimmed_mean(70_000).tolist() == np.median(values, axis=0).tolist()


@pytest.mark.native
def test_inner_products_of_more_sparse_rows_than_are_packed_at_once():
    sparse, matrix = sparse_updates(21, 900, 500, 3, 0.3)
    close(sparse.gram(), matrix @ matrix.T)
