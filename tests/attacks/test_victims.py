"""Budgets and the choice of victims."""

import networkx as nx
import pytest
import torch

from fedtd_fast import Federation
from fedtd_fast.attacks.generators.surrogate import surrogate_for
from fedtd_fast.attacks.generators.training import train_encoder
from fedtd_fast.attacks.subgraphs import groups as groups
from fedtd_fast.attacks.subgraphs.importance import SLOTS, Neighbourhoods
from fedtd_fast.attacks.subgraphs.typicality import cluster_scores, entropy_scores
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs


def victims_per_attacker(attack):
    return attack.own.graph.graph_of_node()[attack.chosen].bincount(minlength=len(attack.own)).tolist()


def as_networkx(clients):
    graph = nx.empty_graph(clients.graph.num_nodes)
    graph.add_edges_from(clients.graph.edge_index().T.tolist())
    return graph


@pytest.mark.parametrize(
    ("rate", "base", "counts", "from_pool"),
    [
        (0.3, "pool", [3, 6], 9),
        (0.0, "pool", [0, 0], 0),
        (0.01, "pool", [1, 1], 2),
        (1.0, "pool", [10, 20], 30),
        (0.1, "all", [5, 10], 15),
        (0.29, "all", [14, 29], 30),
        (1.0, "all", [40, 80], 30),
    ],
)
def test_budgets_use_up_the_pool_and_then_training_nodes(client_graphs, graph_attack, rate, base, counts, from_pool):
    attack, _ = graph_attack("renyi", client_graphs(), features="fixed", poison_rate=rate, poison_base=base)
    assert victims_per_attacker(attack) == counts
    assert attack.own.has_role(Role.VALIDATION)[attack.chosen].sum() == from_pool
    assert attack.own.has_role(Role.TRAIN)[attack.chosen].sum() == sum(counts) - from_pool


def test_a_tiny_attacker_poisons_one_node_unless_it_has_only_test_nodes(client_graphs, graph_attack):
    # The clients hold: two training nodes; a validation and a training node; a test node; nothing.
    attack, _ = graph_attack("renyi", client_graphs((2, 2, 1, 0)), attackers=(0, 1, 2, 3), features="fixed")
    assert victims_per_attacker(attack) == [1, 1, 0, 0]
    assert attack.own.roles[attack.chosen].tolist() == [Role.TRAIN, Role.VALIDATION]


@pytest.mark.parametrize(("choice", "measure"), [("degree", nx.degree), ("clustering", nx.clustering)])
def test_ranked_choices_take_the_top_of_the_pool(client_graphs, graph_attack, choice, measure):
    clients = client_graphs((15,) * 10)
    attack, _ = graph_attack("renyi", clients, attackers=range(10), features="fixed", victims=choice)
    values = torch.tensor([float(value) for _, value in sorted(dict(measure(as_networkx(attack.own))).items())])
    best = values.masked_fill(~attack.own.has_role(Role.VALIDATION), -1).view(10, 15).amax(1)
    assert best.max() > 0
    torch.testing.assert_close(values[attack.chosen], best)


def test_ugba_prefers_typical_nodes_of_low_degree_outside_the_target_class(graph_attack):
    # Twenty nodes of each of three classes, alike but for node 21, an outlier, and the neighbours 23 and 25.
    labels = torch.arange(60) // 20
    x = torch.eye(3)[labels].index_fill(0, torch.tensor([21]), 0.6)
    roles = torch.tensor([Role.TRAIN, Role.VALIDATION] * 30, dtype=torch.uint8)
    clients = ClientGraphs(Graphs.from_edge_index([[23], [25]], 60), Features.from_matrix(x), labels.int(), roles)
    attack, _ = graph_attack("ugba", clients, attackers=(0,), poison_rate=17 / 30)
    assert set(attack.chosen.tolist()) == set(range(27, 60, 2))
    scores = cluster_scores(attack.own, attack.groups, attack.group_of, 3)
    assert scores[21] == 1 and scores[23] >= 1 and scores[27] < 0.2


def test_an_attacker_s_victims_do_not_depend_on_the_others(client_graphs, graph_attack):
    alone, _ = graph_attack("renyi", client_graphs(), attackers=(2,), features="fixed")
    second, _ = graph_attack("renyi", client_graphs(), attackers=(0, 2), features="fixed")
    assert torch.equal(alone.chosen, second.chosen[3:] - 50)


def test_groups_train_on_a_bounded_graph_that_holds_victims(client_graphs, graph_attack, monkeypatch):
    monkeypatch.setattr(groups, "ENOUGH_NODES", 10)
    monkeypatch.setattr(groups, "MAX_NODES", 20)
    attack, _ = graph_attack("gta", client_graphs((500,) + (5,) * 39), attackers=range(40), poison_rate=0.01)
    assert [len(group.nodes) for group in attack.groups[1:]] == [12] * 7
    assert len(attack.groups[0].nodes) == 20 and len(attack.groups[0].find(attack.chosen)) == 1
    assert all((group.graph.labels != UNLABELLED).all() for group in attack.groups)


def test_a_sample_of_a_large_graph_holds_the_nodes_around_the_victims(client_graphs, monkeypatch):
    monkeypatch.setattr(groups, "MAX_NODES", 40)
    monkeypatch.setattr(groups, "SEEDS", 4)
    path = client_graphs((500,)).with_edges(torch.arange(500).unfold(0, 2, 1).T)
    first = torch.zeros(1, dtype=torch.long)
    (group,) = groups.form_groups(path, first, first, torch.tensor([100, 300]), seed=0)
    assert len(group.nodes) == 40 and set(group.nodes.tolist()) >= {*range(97, 104), *range(297, 304)}


def test_entropy_ranks_the_pool_within_each_predicted_class(client_graphs, graph_attack):
    attack, _ = graph_attack("renyi", client_graphs((200,)), attackers=(0,), features="fixed")
    own, (group,) = attack.own, attack.form_groups(attack.chosen)
    net = surrogate_for(own, 3, group.seed)
    net.load_state_dict(train_encoder(group.graph, 3, group.seed))
    logits = net(own.features.to_dense(), own.graph.edge_index())
    entropy = torch.distributions.Categorical(logits=logits).entropy()
    scores = entropy_scores(own, [group], attack.group_of, 3)
    for predicted in range(3):
        nodes = own.has_role(Role.VALIDATION) & (logits.argmax(1) == predicted)
        ranks = scores[nodes][entropy[nodes].argsort(descending=True)].tolist()
        assert len(ranks) > 1 and ranks == [*range(len(ranks))]


def test_surroundings_are_the_nearest_nodes_within_two_hops(client_graphs):
    clients = client_graphs((40, 1, 3))
    graph, victims = as_networkx(clients), torch.arange(44)
    around = Neighbourhoods(clients, victims)
    for victim, row in enumerate(around.members.tolist()):
        hops, members = nx.single_source_shortest_path_length(graph, victim, 2), [node for node in row if node >= 0]
        assert len(set(members)) == len(members)
        assert [hops[node] for node in members] == sorted(hops.values())[:SLOTS]
        expected = torch.zeros(SLOTS, SLOTS)
        expected[: len(members), : len(members)] = torch.tensor(nx.to_numpy_array(graph, members))
        assert torch.equal(around.adjacency[victim], expected)

    anchors = around.anchors(torch.arange(SLOTS).float().expand(44, -1), 3)
    for victim, (row, chosen) in enumerate(zip(around.members.tolist(), anchors.tolist(), strict=True)):
        assert chosen == [victim, *[node for node in row[:0:-1] if node >= 0], victim, victim][:3]


def test_all_of_a_clients_nodes_count_although_its_test_nodes_are_removed():
    options = {"attack": "own-features", "attack.poison_base": "all", "attack.poison_rate": 0.1, "data.nodes": 1000}
    assert victims_per_attacker(Federation(**options, defense="fedavg").attack) == [10, 10, 10]
