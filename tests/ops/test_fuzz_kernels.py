"""Any arrays give a result of the stated shape or an InputError. FEDTD_FUZZ=100 runs 100 times as many."""

import itertools
import os
import random

import numpy as np
import pytest
import scipy.sparse
import torch

from fedtd_fast import ops
from fedtd_fast.errors import InputError

pytestmark = pytest.mark.native

CASES = 150 * int(os.environ.get("FEDTD_FUZZ", "1"))
SIZES = (0, 1, 2, 3, 7, 15, 16, 17, 33, 65)
KINDS = ("bool", "int8", "uint8", "int32", "uint32", "uint64", "float16", "float64", ">f4", "complex64", "U2", "object")
ODD_VALUES = (np.nan, np.inf, -np.inf, 3e38, 1e-44, -1, 0, 2**31, -(2**31), 2**40)
ODD_SCALARS = (np.nan, np.inf, -1, 0, 1, 2, 0.5, 2**40, 2**70, None, "1")


class Draw(random.Random):
    """Arguments that are mostly sound, so that most cases reach a kernel."""

    def size(self):
        return self.choice(SIZES)

    def numbers(self, *shape):
        return np.random.default_rng(self.getrandbits(32)).normal(size=shape).astype(np.float32)

    def scalar(self, sound):
        return self.choice(ODD_SCALARS) if self.random() < 0.1 else sound

    def spoilt(self, array, chance=0.3):
        if self.random() < chance:
            with np.errstate(all="ignore"):
                array = self.choice([self._with_odd_value, self._with_odd_value, self._recast, self._reshaped])(array)
        if array.dtype.kind in "bif" and array.dtype.isnative and min(array.strides, default=0) >= 0:
            return self.choice([np.asarray, np.asarray, torch.tensor, np.ndarray.tolist])(array)
        return array

    def _with_odd_value(self, array):
        array = array.copy()
        if array.size:
            array.flat[self.randrange(array.size)] = np.array(self.choice(ODD_VALUES)).astype(array.dtype)
        return array

    def _recast(self, array):
        return array.astype(self.choice(KINDS))

    def _reshaped(self, array):
        views = array.T, array[::-1], array[..., ::2], array[1:], array[None], array.ravel(), array[:0], np.array(1)
        return self.choice([*views, np.broadcast_to(array[:1], array.shape)])

    def graphs(self):
        ptr = np.cumsum([0, *(self.size() for _ in range(self.randrange(1, 4)))])
        blocks = [(start, stop) for start, stop in itertools.pairwise(ptr) if stop > start]
        pairs = [[self.randrange(*block), self.randrange(*block)] for block in blocks for _ in range(3 * self.size())]
        edges = np.array(pairs, np.int64).reshape(-1, 2).T
        graphs = ops.Graphs.from_edge_index(self.spoilt(edges, 0.15), self.scalar(ptr[-1]), self.spoilt(ptr, 0.1))
        if self.random() < 0.8:
            return graphs
        parts = [part.numpy() for part in (graphs.offsets, graphs.neighbors, graphs.ptr)]
        with np.errstate(all="ignore"):
            return ops.Graphs(*(torch.tensor(self._with_odd_value(p) if self.random() < 0.4 else p) for p in parts))


def topology(draw):
    graphs = draw.graphs()
    for kernel in (ops.clustering, ops.neighbor_degree_std, lambda g: ops.pagerank(g, draw.scalar(0.85))):
        values = np.asarray(kernel(graphs))
        assert values.shape == (graphs.num_nodes,) and np.isfinite(values).all() and (values >= 0).all()
    assert ops.node_features(graphs).shape == (graphs.num_nodes, 5)


def pairwise_cosine(draw):
    rows = draw.spoilt(draw.numbers(draw.size(), draw.size()))
    cosines = np.asarray(ops.pairwise_cosine(rows))
    assert cosines.shape == (len(rows),) * 2 and (abs(cosines) <= 1.001).all()


def virtual_degrees(draw):
    rows = draw.numbers(draw.size(), draw.size())
    shares = draw.spoilt(draw.numbers(len(rows)) % 1, 0.15)
    degrees = np.asarray(ops.virtual_degrees(draw.spoilt(rows), shares, draw.scalar(0.1)))
    assert degrees.shape == (len(shares),) and ((degrees >= 0) & (degrees < len(shares))).all()


def dct2(draw):
    values = draw.spoilt(draw.numbers(*[draw.randrange(3)] * draw.randrange(2), draw.size(), draw.size()))
    keep = draw.scalar(draw.choice([None, 1, 5, 16]))
    result, shape = ops.dct2(values, keep), np.shape(values)
    assert tuple(result.shape) == (*shape[:-2], *(min(keep or side, side) for side in shape[-2:]))


def perturbation_energies(draw):
    graphs, width, hidden, classes = draw.graphs(), draw.size(), draw.size(), draw.size()
    x = draw.numbers(graphs.num_nodes, width)
    x = scipy.sparse.csr_array(x * (x > 1)) if draw.random() < 0.3 else draw.spoilt(x, 0.15)
    shapes = (width, hidden), (hidden,), (hidden, classes), (classes,)
    weights, copies = [draw.spoilt(draw.numbers(*shape), 0.05) for shape in shapes], draw.scalar(draw.randrange(3))
    rates = {name: draw.scalar(0.2) for name in ("edge_drop", "edge_add", "feature_drop")}
    energies = ops.perturbation_energies(graphs, x, weights, copies, **rates, seed=draw.scalar(5))
    assert tuple(energies.shape) == (graphs.num_nodes, 1 + copies)


@pytest.mark.parametrize("call", [topology, pairwise_cosine, virtual_degrees, dct2, perturbation_energies])
def test_any_arguments_are_computed_or_refused(call):
    refused, crashes = 0, {}
    for case in range(CASES):
        try:
            call(Draw(f"{call.__name__} {case}"))
        except InputError:
            refused += 1
        except Exception as error:
            crashes.setdefault(repr(error)[:200], case)
    assert not crashes
    assert 0 < refused < 0.9 * CASES
