from dataclasses import replace

import numpy as np
import pytest
import torch

from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features


@pytest.mark.parametrize("seed", range(5))
def test_sparse_and_dense_rows_behave_as_one_matrix(seed):
    rng = torch.Generator().manual_seed(seed)
    sparse = torch.randn(7, 6, generator=rng) * (torch.rand(7, 6, generator=rng) < 0.25)
    dense, weight = torch.randn(3, 6, generator=rng), torch.randn(6, 4, generator=rng)
    rows = torch.randint(10, (12,), generator=rng)
    features = Features.from_matrix(sparse).followed_by(Features.from_matrix(dense)).take(rows)
    expected = torch.cat([sparse, dense])[rows]
    assert torch.equal(features.to_dense(), expected)
    torch.testing.assert_close(features.times(weight), expected @ weight)
    assert torch.equal(features.only_at(rows > 3).to_dense(), expected * (rows > 3)[:, None])


@pytest.mark.parametrize(
    "damage",
    [
        {"columns": torch.tensor([0, 3, 2], dtype=torch.int32)},
        {"offsets": torch.tensor([0, 2, 1, 3], dtype=torch.int32)},
        {"values": torch.tensor([1, float("inf"), 1])},
        {"dense_nodes": torch.tensor([3], dtype=torch.int32), "dense": torch.ones(1, 3)},
        {"dense_nodes": torch.tensor([0], dtype=torch.int32)},
    ],
)
def test_inconsistent_parts_are_refused(damage):
    with pytest.raises(InputError, match="features"):
        replace(Features.from_matrix(torch.eye(3)), **damage)


def test_quantiles_of_runs_match_numpy():
    ptr = ragged.ptr_of(torch.tensor([1, 0, 2, 40, 7, 0]))
    values = torch.randn(50, generator=torch.Generator().manual_seed(0))
    runs = np.split(values.numpy(), ptr[1:-1].tolist())
    expected = [np.quantile(run, np.linspace(0, 1, 16)) if len(run) else np.zeros(16) for run in runs]
    np.testing.assert_allclose(ragged.quantiles(values, ptr, 16), expected, atol=1e-6)
