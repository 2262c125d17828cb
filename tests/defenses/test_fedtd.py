"""FedTD's report against NetworkX and NumPy, and its server against cases worked by hand."""

import math

import networkx as nx
import numpy as np
import pytest
import torch

import fedtd_fast
from fedtd_fast import seeds
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses.base import Local, Round, Setup
from fedtd_fast.defenses.fedtd import UNKNOWN, FedTD, label_homophily
from fedtd_fast.errors import InputError
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops import Graphs
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused.batch import Batch
from fedtd_fast.ops.terms.base import KernelCall
from fedtd_fast.updates import DenseUpdates


def prepared(**settings):
    defense = FedTD(**settings)
    defense.prepare(Setup("graph", 4, 4, 1, Layout.of(torch.nn.Linear(1, 2), 2), 0, torch.device("cpu")))
    return defense


def clients_of(edges, ptr, labels):
    graph, features = Graphs.from_edge_index(torch.tensor(edges).T, ptr[-1], ptr), torch.ones(ptr[-1], 1)
    return ClientGraphs(graph, Features.from_matrix(features), torch.tensor(labels).int(), torch.ones(ptr[-1]).byte())


def weights_for(estimates, homophily, /, **settings):
    reports = {"estimate": torch.tensor(estimates).float(), "homophily": torch.tensor(homophily).float()}
    verdict = prepared(**{"bias": 0} | settings).aggregate(
        Round(1, torch.zeros(4), DenseUpdates(torch.eye(4)), torch.arange(4), torch.ones(4), reports)
    )
    torch.testing.assert_close(verdict.model, verdict.weights.float())
    return verdict.weights.numpy()


def softmax(*scores):
    return np.exp(scores) / np.exp(scores).sum()


@pytest.mark.parametrize(
    ("ablation", "norm"), [(None, "each"), (None, "joint"), ("topology", "each"), ("energies", "each")]
)
def test_the_estimate_matches_networkx_and_numpy(ablation, norm):
    graph = nx.gnm_random_graph(30, 45, seed=1)
    clients = clients_of([(0, 1), *((u + 2, v + 2) for u, v in graph.edges)], [0, 2, 32], [0] * 32)
    logits = torch.randn(30, 3, generator=torch.Generator().manual_seed(0))
    defense = prepared(topology_norm=norm, **{ablation: False} if ablation else {})
    report = defense.report(Local(1, clients, torch.tensor([1]), logits))

    spread = {v: np.std([graph.degree[u] for u in graph[v]] or [0]) for v in graph}
    features = (
        dict(graph.degree),
        nx.clustering(graph),
        nx.degree_centrality(graph),
        nx.pagerank(graph, tol=1e-12, max_iter=500),
        spread,
    )
    levels = np.linspace(0, 1, 16)
    topology = [np.quantile(list(feature.values()), levels) for feature in features]
    parts = [("energies", np.quantile(-np.log(np.exp(logits.numpy()).sum(1)), levels))]
    parts += [("topology", values) for values in (topology if norm == "each" else [np.concatenate(topology)])]
    summary = np.concatenate([(x - x.mean()) / np.sqrt(x.var() + 1e-5) * (n != ablation) for n, x in parts])
    projection = torch.randn(96, 32, generator=seeds.torch_rng(0, "estimate")).numpy() / math.sqrt(96)
    np.testing.assert_allclose(report["estimate"][0], summary @ projection, atol=2e-4)


def test_homophily_is_equation_1_and_the_guard_counts_only_known_edges():
    clients = clients_of([(0, 1), (1, 2), (2, 3), (0, 2), (4, 5)], [0, 4, 6, 7], [1, 1, 0, -1, 2, -1, 0])
    assert label_homophily(clients).tolist() == pytest.approx([1 / 3, UNKNOWN, UNKNOWN])
    report = prepared().report(Local(1, clients, torch.arange(3), torch.zeros(7, 2)))
    assert report["homophily"].tolist() == pytest.approx([1 / 4, 0, UNKNOWN])


def test_weights_follow_degrees_in_the_virtual_graph():
    # Cosines: 0.71 for clients 0-1 and 1-2, and at most 0 elsewhere. So the degrees are 1, 2, 1 and 0.
    estimates = [[1, 0], [1, 1], [0, 1], [-1, -1]]
    np.testing.assert_allclose(weights_for(estimates, [0.8] * 4), softmax(0.5, 1, 0.5, 0))
    np.testing.assert_allclose(weights_for(estimates, [0.8] * 4, gamma=4), softmax(2, 4, 2, 0))
    np.testing.assert_allclose(weights_for(estimates, [0.8] * 4, self_links=True), softmax(2 / 3, 1, 2 / 3, 1 / 3))
    np.testing.assert_allclose(weights_for(estimates, [0.8] * 4, tau=0.9), [0.25] * 4)


def test_unlike_homophily_breaks_a_link_unless_it_is_unknown_or_ablated():
    alike, homophily = [[1, 0]] * 4, [0.9, 0.9, 0.1, UNKNOWN]
    np.testing.assert_allclose(weights_for(alike, homophily), softmax(2 / 3, 2 / 3, 1 / 3, 1))
    np.testing.assert_allclose(weights_for(alike, homophily, homophily=False), [0.25] * 4)


def test_the_bias_cuts_off_an_estimate_that_points_nearly_as_the_others_do():
    # The median is (10, 0) and the median distance 1, so these become (3, 0), (2, 0), (1, 0) and (2, 5): cosine 0.37.
    estimates = [[11, 0], [10, 0], [9, 0], [10, 5]]
    np.testing.assert_allclose(weights_for(estimates, [0.8] * 4), [0.25] * 4)
    np.testing.assert_allclose(weights_for(estimates, [0.8] * 4, bias=2), softmax(1, 1, 1, 0))


@pytest.mark.parametrize("outlier", [[10, 5], [-3e38, 3e38]])
def test_equal_estimates_stay_linked_under_the_bias(outlier):
    np.testing.assert_allclose(weights_for([[10, 0]] * 3 + [outlier], [0.8] * 4, bias=2), softmax(1, 1, 1, 0))


@pytest.mark.parametrize("dense", [False, True])
def test_the_slope_weighs_less_on_clients_with_few_nodes(dense):
    x = torch.tensor([[2.0, 0, 0], [2, 2, 0], [3, 0, 0], [0, 0, 0], [3, 3, 3], [0, 3, 0]])
    graph = Graphs.from_edge_index(torch.zeros(2, 0).long(), 6, [0, 2, 6])
    batch = Batch(graph, Features.from_dense(x) if dense else Features.from_matrix(x))
    call = KernelCall(batch, torch.arange(2), torch.zeros(6), torch.zeros(6), 2, 0, 1)
    fields = prepared(esc_step=0.5, esc_ramp=3).objective().kernel_fields(call)["energy_shift"]
    assert fields["slope_weights"].tolist() == pytest.approx([(0.5 * 2 / 3 * 2) ** 2, (0.5 * 3) ** 2])


@pytest.mark.parametrize("partition", ["iid", "louvain"])
def test_small_clients_learn_as_under_fedavg(partition):
    options = {"data.nodes": 1000, "attack": "none", "partition": partition, "rounds": 30, "eval_every": 0}
    defended, plain = (fedtd_fast.run(defense=name, **options).accuracy for name in ("fedtd", "fedavg"))
    assert defended > plain - 4 > 50


def test_the_local_loss_follows_the_settings():
    assert prepared(esc=False).objective() is None
    assert prepared(perturbations=4).objective().perturbation.copies == 4
    with pytest.raises(InputError, match="no estimate"):
        prepared(topology=False, energies=False)
