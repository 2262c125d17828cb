"""The two attacks whose triggers imitate real data."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from fedtd_fast.attacks.generators.in_distribution import embedding_loss, typical_rows
from fedtd_fast.attacks.generators.triggered_graph import TriggeredGraph
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import Features


def triggered(attack, clients, model):
    own = clients.select(attack.setup.attackers)
    return own, attack.trigger(own, own.has_role(Role.ATTACK_TEST).nonzero().flatten(), model)


def with_features(clients, x):
    return replace(clients, features=Features.from_matrix(x))


def test_an_outlier_is_not_typical():
    rows = 0.2 * torch.rand(60, 12, generator=torch.Generator().manual_seed(0))
    rows[17] = 1
    assert typical_rows(rows, 3.0, torch.Generator().manual_seed(0)).tolist() == [row != 17 for row in range(60)]


def test_dpgbas_rows_are_no_longer_than_real_ones_that_are_not_outliers(client_graphs, graph_attack):
    clients = client_graphs()
    x = clients.features.to_dense()
    usual = x.norm(dim=1).max()
    clients = with_features(clients, x.index_fill(0, torch.tensor([0]), 5))
    attack, model = graph_attack("dpgba", clients, generator_steps=30)
    for graphs in (attack.poison(1, model), triggered(attack, clients, model)[1]):
        lengths = graphs.features.dense.norm(dim=1)
        assert 0.5 * usual < lengths.max() <= usual * (1 + 1e-6)


def test_dpgbas_embedding_loss_is_the_papers_sum(client_graphs):
    graph, rng = client_graphs((15,)), torch.Generator().manual_seed(0)
    victims, target = [2, 7, 12], int(graph.labels[0])
    batch = TriggeredGraph(graph, torch.tensor(victims), target, 0, layers=None)
    logits, hidden = torch.randn(15, 3, generator=rng), torch.randn(15, 5, generator=rng)
    training = graph.has_role(Role.TRAIN).nonzero().flatten().tolist()

    def cosine(first, second):
        return float(functional.cosine_similarity(hidden[first], hidden[second], dim=0))

    terms = []
    for victim, exemplar in itertools.product(victims, (node for node in training if graph.labels[node] == target)):
        near = math.exp(cosine(victim, exemplar))
        far = sum(math.exp(cosine(victim, node)) for node in training if graph.labels[node] != target)
        terms.append(-math.log(near / (near + far)))
    alike = sum(cosine(*pair) for pair in itertools.product(victims, victims)) / 9
    assert float(embedding_loss(batch, logits, hidden, target)) == pytest.approx(sum(terms) / len(terms) - alike, 1e-5)


@pytest.mark.parametrize("dense", [False, True])
def test_spear_changes_the_same_few_features_of_the_victims_alone(client_graphs, graph_attack, dense):
    clients = client_graphs(dense=dense)
    attack, model = graph_attack("spear", clients, altered_features=4, target=1)
    clean, poisoned = attack.setup.clients, attack.poison(1, model)
    own, tested = triggered(attack, clients, model)
    relabelled = poisoned.has_role(Role.TRAIN) & ~clean.has_role(Role.TRAIN)
    assert relabelled.sum() == 9 and (poisoned.labels[relabelled] == 1).all()
    for before, after, victims in ((clean, poisoned, relabelled), (own, tested, own.has_role(Role.ATTACK_TEST))):
        changed = before.features.to_dense() != after.features.to_dense()
        assert torch.equal(changed, victims[:, None] & torch.isin(torch.arange(24), attack.columns))
        assert len(attack.columns) == 4 and torch.equal(before.graph.edge_index(), after.graph.edge_index())


def test_spear_picks_the_features_that_tell_the_classes_apart(client_graphs, graph_attack):
    clients = client_graphs()
    x = 0.3 * torch.rand(len(clients.labels), 24, generator=torch.Generator().manual_seed(0))
    x[:, [4, 11, 20]] = torch.eye(3)[clients.labels.long()]
    assert graph_attack("spear", with_features(clients, x), altered_features=3)[0].columns.tolist() == [4, 11, 20]
    with pytest.raises(InputError, match="altered_features is 25, but there are only 24"):
        graph_attack("spear", clients, altered_features=25)


@pytest.mark.parametrize("attackers", [range(6), (4,), (3,)])
def test_spear_takes_tiny_and_empty_attackers(client_graphs, graph_attack, attackers):
    clients = client_graphs((1, 2, 1, 1, 0, 5), dense=True)
    attack, model = graph_attack("spear", clients, attackers=attackers)
    for graphs in (attack.poison(1, model), triggered(attack, clients, model)[1]):
        assert graphs.features.to_dense().isfinite().all()
