import numpy as np
import pytest
import scipy.sparse
import scipy.stats
import torch

from fedtd_fast import ops
from fedtd_fast.errors import InputError
from fedtd_fast.ops import random
from fedtd_fast.ops.energy_reference import perturbed_copies
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.objectives import Perturbation


def make(sizes, features=9, hidden=5, classes=3, density=0.3):
    rng, ptr = np.random.default_rng(0), np.cumsum([0, *sizes])
    pairs = [first + rng.integers(max(size, 1), size=(2, 2 * size)) for first, size in zip(ptr, sizes, strict=False)]
    hub = np.stack([np.full(sizes[-1], ptr[-2]), np.arange(ptr[-2], ptr[-1])])
    graphs = ops.Graphs.from_edge_index(torch.tensor(np.hstack([*pairs, hub])), ptr[-1], ptr)
    x = torch.tensor(rng.normal(size=(ptr[-1], features)) * (rng.random((ptr[-1], features)) < density)).float()
    shapes = (features, hidden), (hidden,), (hidden, classes), (classes,)
    return graphs, x, [torch.tensor(rng.normal(size=shape)).float() for shape in shapes]


@pytest.mark.parametrize("density", [0.3, 1.0])
@pytest.mark.parametrize(("sizes", "hidden", "classes"), [([0], 1, 1), ([1, 0, 31], 16, 17), ([33, 2, 140], 49, 3)])
def test_matches_dense_algebra(device, sizes, hidden, classes, density):
    graphs, x, weights = make(sizes, hidden=hidden, classes=classes, density=density)
    found = ops.perturbation_energies(graphs.to(device), x.to(device), [w.to(device) for w in weights], 2, seed=4)
    expected = ops.reference.perturbation_energies(graphs, x, weights, 2, seed=4)
    torch.testing.assert_close(found.cpu().double(), expected, atol=1e-4, rtol=1e-5)


def test_a_case_worked_by_hand():
    # Both nodes mix to 2 and keep it, so the logits are 2 and 0. Without edges or features, they are 0 and 0.
    pair = ops.Graphs.from_edge_index([[0], [1]], 2)
    weights = [[1.0]], [0.0], [[1.0, 0.0]], [0.0, 0.0]
    found = ops.perturbation_energies(pair, [[1.0], [3.0]], weights, edge_drop=1, edge_add=0, feature_drop=1)
    np.testing.assert_allclose(found, [[-np.log(np.e**2 + 1), -np.log(2)]] * 2, rtol=1e-6)


def test_takes_scipy_and_numpy_and_returns_numpy():
    graphs, x, weights = make([20])
    found = ops.perturbation_energies(graphs, scipy.sparse.coo_array(x.numpy()), [w.numpy() for w in weights])
    np.testing.assert_array_equal(found, ops.perturbation_energies(graphs, x, weights).numpy(), strict=True)


def test_copies_are_perturbed_at_the_stated_rates():
    graphs, x, _ = make([3000])
    [(features, edges)] = perturbed_copies(graphs, Features.from_matrix(x), Perturbation(1, 0.3, 0.1, 0.4), key=1)
    before, after = ({*map(tuple, index.T.tolist())} for index in (graphs.edge_index(), edges))
    assert len(before - after) / len(before) == pytest.approx(0.3, abs=0.02)
    assert len(after - before) / len(before) == pytest.approx(0.1, abs=0.002)
    assert 1 - features.count_nonzero() / x.count_nonzero() == pytest.approx(0.4, abs=0.02)


def test_draws_are_uniform_and_neighbouring_streams_unrelated():
    first, second = (random.bits(random.derive(7, stream), np.arange(50_000)) / 2**32 for stream in (0, 1))
    assert scipy.stats.kstest(first, "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef([first[1:], first[:-1], second[1:]]) - np.eye(3)).max() < 0.02


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, w: {"x": x[1:]}, "feature rows"),
        (lambda x, w: {"x": x[:, 1:]}, "takes 9 features"),
        (lambda x, w: {"x": x / 0}, "NaN"),
        (lambda x, w: {"weights": w[:3]}, "shapes"),
        (lambda x, w: {"weights": [w[0], w[1], w[2].T, w[3]]}, "shapes"),
        (lambda x, w: {"copies": -1}, "copies"),
        (lambda x, w: {"edge_add": float("nan")}, "edge_add"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    graphs, x, weights = make([6])
    with pytest.raises(InputError, match=message):
        ops.perturbation_energies(**{"g": graphs, "x": x, "weights": weights} | change(x, weights))
