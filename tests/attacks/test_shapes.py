"""The batched random graphs against NetworkX's."""

import networkx as nx
import numpy as np
import pytest
import torch

from fedtd_fast.attacks import shapes

DRAWS = 2000
FAMILIES = {
    "renyi": (shapes.erdos_renyi, 0.8, lambda size, seed: nx.gnp_random_graph(size, 0.8, seed)),
    "ws": (shapes.watts_strogatz, 0.8, lambda size, seed: nx.watts_strogatz_graph(size, 3, 0.8, seed)),
    "ba": (shapes.barabasi_albert, 3, lambda size, seed: nx.barabasi_albert_graph(size, min(3, size - 1), seed)),
}


def rng():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("size", [4, 7])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_edge_is_as_likely_and_degrees_as_uneven_as_in_networkx(family, size):
    draw, parameter, reference = FAMILIES[family]
    ours = draw(DRAWS, size, parameter, rng()).double().numpy()
    theirs = np.stack([nx.to_numpy_array(reference(size, seed), range(size)) for seed in range(DRAWS)])
    np.testing.assert_allclose(ours.mean(0), theirs.mean(0), atol=0.06)
    assert (ours.sum(2) ** 2).mean() == pytest.approx((theirs.sum(2) ** 2).mean(), rel=0.02)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 9])
@pytest.mark.parametrize("family", FAMILIES)
def test_shapes_are_simple_graphs_with_the_family_s_edge_count(family, size):
    draw, parameter, _ = FAMILIES[family]
    drawn = draw(50, size, parameter, rng())
    assert torch.equal(drawn, drawn.mT) and not drawn.diagonal(dim1=1, dim2=2).any()
    edges, arriving = drawn.sum((1, 2)) // 2, min(3, size - 1)
    if family == "ws":
        assert (edges == min(size, size * (size - 1) // 2)).all()
    elif family == "ba":
        assert (edges == arriving * (size - arriving)).all()
    else:
        assert (edges >= min(1, size - 1)).all()


def test_an_empty_draw_becomes_the_complete_graph():
    assert torch.equal(shapes.erdos_renyi(1, 4, 0.0, rng())[0], ~torch.eye(4, dtype=torch.bool))
