"""Arrays as readers hand them over."""

import numpy as np
import pytest
import scipy.sparse

from fedtd_fast.data.sources import sparse_rows


@pytest.mark.parametrize("density", [0, 0.1, 0.6, 1])
@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (9, 7)])
@pytest.mark.parametrize("order", "CF")
def test_sparse_rows_are_scipys(shape, density, order):
    rng = np.random.default_rng(0)
    values = rng.choice([-2, 0.5, np.nan], shape).astype(np.float32)
    dense = np.where(rng.random(shape) < density, values, np.float32(0)).copy(order)
    ours, theirs = sparse_rows(dense), scipy.sparse.csr_array(dense)
    for part in ("data", "indices", "indptr"):
        np.testing.assert_array_equal(getattr(ours, part), getattr(theirs, part), strict=True)
