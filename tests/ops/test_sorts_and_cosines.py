"""Shortcuts in sorting and in cosines give torch's answers."""

import pytest
import torch

from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features


@pytest.mark.parametrize(("count", "scale"), [(0, 1), (1, 1), (256, 1), (1000, 2**50), (1000, 2**60)])
def test_the_stable_sort_is_torchs(count, scale):
    keys = scale * torch.randint(8, (count,), generator=torch.Generator().manual_seed(count))
    assert all(map(torch.equal, ragged.stable_sort(keys.clone()), keys.sort(stable=True)))


@pytest.mark.parametrize("density", [0.01, 0.3, 1])
def test_cosines_are_torchs_at_any_density(density):
    rng = torch.Generator().manual_seed(0)
    rows = torch.randn(40, 300, generator=rng) * (torch.rand(40, 300, generator=rng) < density)
    first, second = torch.randint(40, (2, 200), generator=rng)
    expected = torch.cosine_similarity(rows[first], rows[second])
    torch.testing.assert_close(Features.from_matrix(rows).cosines(first, second), expected)
