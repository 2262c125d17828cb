"""Similarity, the DCT and aggregation against BLAS and SciPy, on dense input and on our own sparse updates."""

import math

import numpy as np
import pytest
import scipy.fft
import scipy.sparse
import torch

from bench.limits import record_share
from bench.ratios import Peer
from fedtd_fast import ops
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation
from fedtd_fast.updates import DenseUpdates, low_dct


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def agree(ours, theirs):
    theirs = np.asarray(theirs)
    assert np.abs(np.asarray(ours) - theirs).max() <= 2e-5 * np.abs(theirs).max()


def numpy_cosines(x):
    """NumPy sees that the product is symmetric, and calls syrk. The cheaper of the two sides is normalised."""
    if x.shape[1] < len(x):
        unit = x / np.sqrt(np.einsum("ij,ij->i", x, x))[:, None]
        return unit @ unit.T
    gram = x @ x.T
    inverse = 1 / np.sqrt(gram.diagonal())
    return gram * inverse * inverse[:, None]


def torch_cosines(x):
    unit = torch.nn.functional.normalize(torch.from_numpy(x), dim=1)
    return unit @ unit.T


@pytest.mark.parametrize(("rows", "depth"), [(10, 270_000), (1000, 16_000), (4000, 32)])
def test_pairwise_cosine(rows, depth, race, benchmark, capsys):
    x = normal(rows, depth)
    peers = {"NumPy's BLAS": lambda: numpy_cosines(x), "torch's BLAS": lambda: torch_cosines(x)}
    race(lambda: ops.pairwise_cosine(x), peers, check=agree, goal=1)
    record_share(benchmark, capsys, moved=x.nbytes + 4 * rows * rows, operations=rows * rows * depth)


def test_virtual_degrees(race):
    """It has no share of the peak, because bounds settle many pairs without their products."""
    z, homophily = normal(10_000, 32) + 1.5, np.random.default_rng(1).random(10_000, np.float32)

    def in_blocks():
        unit, degrees = z / np.linalg.norm(z, axis=1, keepdims=True), np.full(len(z), -1)
        for start in range(0, len(z), 32):
            rows = slice(start, start + 32)
            linked = (unit[rows] @ unit[start:].T) * (1 - np.abs(homophily[rows, None] - homophily[start:])) >= 0.5
            degrees[rows] += linked.sum(1, np.int32)
            degrees[rows.stop :] += linked[:, 32:].sum(0, np.int32)
        return degrees

    def check(ours, theirs):
        # Of 50 million pairs, a few lie within rounding of the threshold.
        assert np.abs(ours - theirs).sum() <= 1e-6 * theirs.sum()

    race(lambda: ops.virtual_degrees(z, homophily, 0.5), {"NumPy's BLAS": in_blocks}, check=check, goal=1)


def scipy_dct(squares, keep):
    across = scipy.fft.dct(squares, axis=-1, norm="ortho")[..., :keep]
    return scipy.fft.dct(across, axis=-2, norm="ortho", overwrite_x=True)[..., :keep, :]


@pytest.mark.parametrize(("count", "side", "keep"), [(200, 128, 128), (200, 128, 64), (20, 520, 260), (4, 1024, 1024)])
def test_dct2(count, side, keep, race, benchmark, capsys):
    x = normal(count, side, side)
    race(lambda: ops.dct2(x, keep), {"SciPy": lambda: scipy_dct(x, keep)}, check=agree, goal=1)
    by_fft = keep > 128
    each = 5 * side * (side + keep) * math.log2(side) / 2 if by_fft else side * keep * (side + keep)
    record_share(benchmark, capsys, moved=x.nbytes + 4 * count * keep * keep, operations=count * each)


@pytest.fixture(scope="module", params=[("pubmed", 1000), ("physics", 2000)], ids=lambda case: f"{case[0]}-{case[1]}")
def updates(request, data_root):
    """What the trainer returns in the first round of FedAvg."""
    dataset, clients = request.param
    config = Config(
        dataset=dataset, data_root=str(data_root), clients=clients, attack="none", defense="fedavg", device="cpu"
    )
    federation = Federation(config)
    return federation.clients.train(1, federation.model, torch.arange(clients)).updates


def stored_bytes(updates):
    return updates.values.nbytes + updates.row_ids.nbytes + updates.tail.nbytes


def some_rows(updates):
    """As many clients as take 256 MB when dense, which is all of PubMed's. Peers get them dense, at no charge."""
    some = updates.run(slice(0, 2**26 // updates.shape[1]))
    return some, some.columns(0, some.shape[1]).numpy()


def test_sparse_weighted_sum(updates, race, benchmark, capsys):
    weights = torch.rand(len(updates), generator=torch.Generator().manual_seed(0))
    owner = torch.repeat_interleave(updates.ptr.diff())
    by_feature = scipy.sparse.csc_array(
        (weights[owner], updates.row_ids, np.arange(len(owner) + 1)), shape=(len(updates.shared), len(owner))
    )

    def with_scipy():
        head = by_feature @ updates.values.numpy() + ((weights @ updates.shared_scale) * updates.shared).numpy()
        return np.concatenate([head.ravel(), weights @ updates.tail])

    race(lambda: updates.weighted_sum(weights), {"SciPy": with_scipy}, check=agree)
    record_share(benchmark, capsys, moved=stored_bytes(updates))


def test_sparse_gram(updates, race, benchmark, capsys):
    some, dense = some_rows(updates)
    peer = Peer(lambda: dense @ dense.T, scale=(len(updates) / len(some)) ** 2)

    def check(ours, theirs):
        agree(ours[: len(some), : len(some)], theirs)

    # A fresh view each time, so that nothing is cached between calls.
    race(lambda: updates.run(slice(None)).gram(), {"NumPy's BLAS": peer}, check=check, goal=3)
    pairs = int((torch.bincount(updates.row_ids) ** 2).sum())
    record_share(benchmark, capsys, operations=pairs * updates.values.shape[1] + len(updates) * updates.tail.numel())


def test_sparse_low_dct(updates, race):
    some, dense = some_rows(updates)
    side = math.isqrt(dense.shape[1] - 1) + 1
    squares = np.pad(dense, ((0, 0), (0, side * side - dense.shape[1]))).reshape(-1, side, side)
    kept = np.flatnonzero(np.indices((side // 2, side // 2)).sum(0) <= side // 2)

    def with_scipy():
        return np.stack([scipy_dct(square, side // 2).take(kept) for square in squares])

    race(lambda: low_dct(some).matrix, {"SciPy": with_scipy}, check=agree, goal=3)


def test_sparse_median(updates, race):
    width = min(updates.shape[1], 4096)
    columns = np.ascontiguousarray(updates.columns(0, width).numpy().T)
    middle = slice((len(updates) - 1) // 2, len(updates) // 2 + 1)
    peer = Peer(lambda: np.sort(columns)[:, middle].mean(1), scale=updates.shape[1] / width)
    race(
        lambda: updates.trimmed_mean(middle.start),
        {"NumPy's sort": peer},
        check=lambda ours, theirs: agree(ours[:width], theirs),
    )


def test_dense_weighted_sum(race, benchmark, capsys):
    matrix, weights = torch.from_numpy(normal(100, 430_000)), torch.linspace(0, 1, 100)
    peers = {"NumPy's BLAS": lambda: weights.numpy() @ matrix.numpy()}
    race(lambda: DenseUpdates(matrix).weighted_sum(weights), peers, check=agree)
    record_share(benchmark, capsys, moved=matrix.nbytes)
