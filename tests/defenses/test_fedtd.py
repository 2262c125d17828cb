"""FedTD's report against NetworkX and NumPy, and its server against cases worked by hand."""

from collections import Counter

import networkx as nx
import numpy as np
import pytest
import torch
from scipy import stats
from torch_geometric.data import Data

import fedtd_fast
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses.base import Local, Round, Setup
from fedtd_fast.defenses.fedtd import UNKNOWN, FedTD, label_homophily
from fedtd_fast.defenses.parts import summaries
from fedtd_fast.errors import InputError
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops import Graphs
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused.batch import Batch
from fedtd_fast.ops.objectives import EnergyShift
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


def with_triggers(graph, count):
    """Each is a clique of four new nodes, joined to one of the graph's."""
    for victim in range(count):
        first = len(graph)
        graph = nx.disjoint_union(graph, nx.complete_graph(4))
        graph.add_edge(victim, first)
    return graph


def clients_from(*graphs):
    whole = nx.disjoint_union_all(graphs)
    return clients_of(list(whole.edges), [0, *np.cumsum([len(graph) for graph in graphs])], [0] * len(whole))


def test_crowding_finds_where_values_coincide_whatever_their_shift_and_scale():
    values = np.random.default_rng(0).normal(size=200)
    values[:50] = -5
    widths = np.diff(np.quantile(values, np.linspace(0, 1, 17)))
    expected = 1 / (1 + (5 * widths / np.median(widths)) ** 2)
    both = torch.tensor(np.r_[values, 7 * values + 3]).float()
    found = summaries.crowding(both, torch.tensor([0, 200, 200, 400]))
    np.testing.assert_allclose(found, [expected, np.ones(16), expected], atol=1e-4)
    assert (found[0, :3] == 1).all() and (found[0, 4:] < 0.3).all()


def test_skewness_matches_scipy():
    rows = np.c_[np.random.default_rng(0).exponential(size=(40, 2)), np.full(40, 0.1)]
    found = summaries.skewness(torch.tensor(rows).float(), torch.tensor([0, 0, 1, 40]))
    np.testing.assert_allclose(found, [[0] * 3, [0] * 3, [*np.arcsinh(stats.skew(rows[1:, :2])), 0]], atol=1e-5)


def test_repeats_match_a_count_by_networkx():
    graphs = [with_triggers(nx.gnm_random_graph(30, 45, seed=1), 5), nx.empty_graph(0), nx.path_graph(9)]
    found = summaries.repeats(clients_from(*graphs).graph, torch.eye(1021))
    for graph, shares in zip(graphs, found, strict=True):
        spread = {v: round(np.std([graph.degree[u] for u in graph[v]] or [0]), 3) for v in graph}
        counts = Counter((graph.degree[v], nx.clustering(graph, v), spread[v]) for v in graph)
        expected = [(count - 1) * min(1, degree / 3) ** 2 / len(graph) for (degree, *_), count in counts.items()]
        assert sorted(shares[shares > 0].tolist()) == pytest.approx(sorted(filter(None, expected)))


@pytest.mark.parametrize("ablation", [{}, {"topology": False}, {"energies": False}])
def test_each_half_of_the_estimate_finds_attackers_among_clients_of_any_size(ablation):
    """The attackers, who come first, are of middling size, and their triggers share an ordinary energy."""
    sizes = [300, 300, 300, 150, 200, 300, 400, 500, 600, 700]
    graphs = [nx.gnm_random_graph(size, 3 * size, seed=seed) for seed, size in enumerate(sizes)]
    clients = clients_from(*(with_triggers(graph, 25 * (k < 3)) for k, graph in enumerate(graphs)))
    logits = torch.randn(len(clients.labels), 3, generator=torch.Generator().manual_seed(0))
    logits[:1200].view(3, 400, 3)[:, 300:] = 0
    report = prepared(**ablation).report(Local(1, clients, torch.arange(10), logits))
    links = prepared().links(torch.cat([report["estimate"], report["homophily"][:, None]], 1))
    assert not links[:3, 3:].any() and links[3:, 3:].sum(1).min() >= 4


@pytest.mark.parametrize("part", ["topology", "energies"])
def test_an_ablated_part_does_not_reach_the_estimate(part):
    def estimates(graph, seed, **settings):
        logits = torch.randn(12, 3, generator=torch.Generator().manual_seed(seed))
        return prepared(**settings).report(Local(1, clients_from(graph), torch.tensor([0]), logits))["estimate"]

    pair = (nx.path_graph(12), 0), (nx.wheel_graph(12), 0) if part == "topology" else (nx.path_graph(12), 1)
    assert not torch.equal(*(estimates(*case) for case in pair))
    assert torch.equal(*(estimates(*case, **{part: False}) for case in pair))


def test_the_drawn_links_are_those_that_gave_the_weights():
    rng = np.random.default_rng(0)
    estimates, homophily = rng.normal(size=(4, 3)) + 2, [0.9, 0.7, 0.2, UNKNOWN]
    degrees = FedTD().links(torch.tensor(np.c_[estimates, homophily]).float()).sum(1).numpy()
    assert len(set(degrees)) > 1
    np.testing.assert_allclose(weights_for(estimates, homophily, bias=2), softmax(*degrees / degrees.max()))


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


def test_energy_shift_has_fedtds_defaults():
    assert FedTD().objective() == EnergyShift() == EnergyShift(softening=25, features="client", units="rms")


@pytest.mark.parametrize(
    ("settings", "normed"), [({}, True), ({"model.layer_norm": False}, False), ({"model.layers": 1}, False)]
)
def test_the_network_has_a_norm_unless_the_user_chooses_otherwise(settings, normed):
    result = fedtd_fast.run(defense="fedtd", attack="none", rounds=1, **{"data.nodes": 200} | settings)
    assert any("norm" in name for name in result.model) == normed


def test_accuracy_does_not_depend_on_the_scale_of_the_features():
    """Some nodes have no feature and no edge. The norm gives those a slope that grows with the others' scale."""
    rng = torch.Generator().manual_seed(0)
    labels = torch.arange(800) % 4
    x = (torch.rand(800, 40, generator=rng) < 0.02 + 0.3 * (torch.arange(40) % 4 == labels[:, None])).float()
    edges = torch.stack([torch.arange(400), torch.arange(400) + 4])
    options = {"attack": "none", "defense": "fedtd", "clients": 4, "rounds": 20, "eval_every": 0}
    usual, large = (fedtd_fast.run(dataset=Data(scale * x, edges, y=labels), **options).accuracy for scale in (1, 1e4))
    assert usual > 85 and abs(large - usual) < 3
