import numpy as np
import pytest
import torch

from fedtd_fast.errors import InputError
from fedtd_fast.ops import Graphs


def test_repeated_directed_and_self_edges_are_normalised():
    graphs = Graphs.from_edge_index([[2, 0, 0, 1, 1, 4], [0, 1, 1, 0, 1, 3]], 6, ptr=[0, 3, 3, 6])
    assert graphs.edge_index().tolist() == [[0, 0, 1, 2, 3, 4], [1, 2, 0, 0, 4, 3]]
    assert graphs.degrees().tolist() == [2, 1, 1, 1, 1, 0]
    assert graphs.graph_of_node().tolist() == [0, 0, 0, 2, 2, 2]
    assert (graphs.num_nodes, graphs.num_graphs) == (6, 3)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.uint32, np.int64])
def test_random_edges_give_the_symmetric_closure_and_leave_the_input_alone(dtype):
    edges = np.random.default_rng(0).integers(0, 30, (200, 2)).astype(dtype).T
    before = edges.copy()
    graphs = Graphs.from_edge_index(edges, 30)
    pairs = {(u, v) for a, b in edges.T.tolist() if a != b for u, v in ((a, b), (b, a))}
    assert list(map(tuple, graphs.edge_index().T.tolist())) == sorted(pairs)
    assert np.array_equal(edges, before)
    assert Graphs(graphs.offsets, graphs.neighbors, graphs.ptr).num_nodes == 30


@pytest.mark.parametrize(
    ("edges", "num_nodes", "ptr", "cause"),
    [
        ([[0], [3]], 3, None, "node 3, which is out of range"),
        ([[-1], [0]], 3, None, "node -1, which is out of range"),
        ([[0], [2**32 + 1]], 3, None, "out of range"),
        ([[0], [2]], 3, [0, 2, 3], "joins client 0 to client 1"),
        ([[0], [1]], 3, [0, 2], "ends at 3"),
        ([[0], [1]], 3, [0, 3, 2, 3], "must not decrease"),
        ([[0], [1]], 3, [], "starts at 0"),
        ([[0.5], [1]], 3, None, "integers"),
        ([["a"], ["b"]], 3, None, "numbers"),
        ([[0, 1, 2]], 3, None, r"shape \[2, E\]"),
        ([[0], [1]], 2.5, None, "must be an integer"),
        ([[], []], -1, None, "between 0 and"),
        ([[], []], 2**31, None, "between 0 and"),
    ],
)
def test_bad_edges_are_refused(edges, num_nodes, ptr, cause):
    with pytest.raises(InputError, match=cause):
        Graphs.from_edge_index(edges, num_nodes, ptr)


@pytest.mark.parametrize(
    ("offsets", "neighbors", "ptr", "cause"),
    [
        ([0, 1, 3], [1, 0], [0, 2], "ends at 2"),
        ([0, 5, 2], [1, 0], [0, 2], "must not decrease"),
        ([0, 1, 2], [1, 7], [0, 2], "out of range"),
        ([0, 1, 2], [1, 0], [0, 1, 2], "joins client"),
        ([0, 1, 1], [1], [0, 2], "both of its ends"),
        ([0, 1, 2], [0, 1], [0, 2], "the node itself"),
        ([0, 2, 3, 4], [2, 1, 0, 0], [0, 3], "ascending"),
    ],
)
def test_inconsistent_parts_are_refused(offsets, neighbors, ptr, cause):
    with pytest.raises(InputError, match=cause):
        Graphs(*(torch.tensor(part, dtype=torch.int32) for part in (offsets, neighbors, ptr)))
