import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from fedtd_fast.config import Config
from fedtd_fast.importers.named.synthetic import Synthetic


def accuracy(features, labels):
    return LogisticRegression().fit(features[:1800], labels[:1800]).score(features[1800:], labels[1800:])


def test_features_tell_the_class_and_neighbours_tell_more():
    graph = Synthetic().read(Config())
    alone = accuracy(graph.features, graph.labels)
    assert 0.6 < alone < 0.85
    assert accuracy(graph.features + 0.5 * (graph.adjacency @ graph.features), graph.labels) > alone + 0.05
    assert accuracy(Synthetic(signal=0).read(Config()).features, graph.labels) < 0.25


def test_settings_shape_the_graph():
    graph = Synthetic(nodes=70_000, classes=3, features=1000, words=5, degree=6).read(Config())
    assert (graph.features.shape, graph.classes) == ((70_000, 1000), 3)
    assert set(graph.features.data) == {1}
    assert graph.features.nnz / 70_000 == pytest.approx(5, rel=0.02)
    assert graph.adjacency.nnz / 70_000 == pytest.approx(6, rel=0.08)
    assert "synthetic" in graph.notes[0]


@pytest.mark.parametrize(("mixing", "homophily"), [(0.05, 0.8), (1, 1 / 7)])
def test_mixing_sets_the_homophily(mixing, homophily):
    graph = Synthetic(mixing=mixing).read(Config())
    assert np.equal(*graph.labels[np.stack(graph.adjacency.nonzero())]).mean() == pytest.approx(homophily, abs=0.04)


def test_the_smallest_graph_has_every_class():
    assert sorted(Synthetic(nodes=7, degree=0).read(Config()).labels) == list(range(7))
