import networkx as nx
import pytest
import torch

from fedtd_fast.attacks.rewiring.generator import Victims
from fedtd_fast.attacks.rewiring.gta import _two_hops_away
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.engine.federation import Federation
from fedtd_fast.errors import InputError
from tests.toy_graphs import toy_graphs

QUICK = {"gta": {"alternations": 1, "generator_steps": 2}}
ATTACKS = ["renyi", "ws", "ba", "gta", "opt-gdba"]


def armed(attack, model="gin", malicious=0.5, **settings):
    options = {"dataset": toy_graphs(), "clients": 4, "malicious": malicious, "defense": "fedavg", "model": model}
    assigned = {f"attack.{name}": value for name, value in (QUICK.get(attack, {}) | settings).items()}
    return Federation(Config.from_options(options | assigned | {"attack": attack, "engine": "torch"}))


def members(clients):
    """Each graph's adjacency matrix and features."""
    adjacency = torch.zeros(clients.graph.num_nodes, clients.graph.num_nodes)
    adjacency[*clients.graph.edge_index()] = 1
    runs = (slice(*ends) for ends in clients.member_ptr.unfold(0, 2, 1).tolist())
    return [(adjacency[run, run], clients.features.to_dense()[run]) for run in runs]


def touched(before, after):
    return [
        ((old != new).any(1) | (old_x != new_x).any(1)).nonzero().flatten()
        for (old, old_x), (new, new_x) in zip(members(before), members(after), strict=True)
    ]


@pytest.mark.parametrize("name", ATTACKS)
def test_poison_keeps_to_its_budget(name):
    federation = armed(name, trigger_size=4, poison_rate=0.2)
    attack, clean = federation.attack, federation.attack.setup.clients
    poisoned = attack.poison(1, federation.model)
    victims = poisoned.labels != clean.labels
    assert torch.equal(poisoned.member_ptr, clean.member_ptr) and torch.equal(poisoned.roles, clean.roles)
    assert (poisoned.labels[victims] == 0).all() and clean.has_role(Role.TRAIN)[victims].all()
    training = clean.owners()[clean.has_role(Role.TRAIN)].bincount()
    assert clean.owners()[victims].bincount(minlength=4).tolist() == [
        training[client] // 5 * (client in attack.setup.attackers) for client in range(4)
    ]
    changed = torch.tensor([len(nodes) for nodes in touched(clean, poisoned)])
    assert changed[victims].min() >= 2 and changed.max() == 4 and not changed[~victims].any()
    assert torch.equal(poisoned.features.to_dense(), clean.features.to_dense()) == (name in ("renyi", "ws", "ba"))


@pytest.mark.parametrize(
    ("name", "settings", "shape"),
    [
        ("renyi", {"density": 1}, nx.complete_graph(4)),
        ("ws", {"rewiring": 0}, nx.cycle_graph(4)),
        ("ba", {}, nx.star_graph(3)),
    ],
)
def test_the_shape_replaces_the_edges_among_the_nodes_of_highest_degree(name, settings, shape):
    attack = armed(name, trigger_size=4, placement="degree", **settings).attack
    after = attack.poisoned().select(attack.setup.attackers)
    whole, degrees = nx.Graph(after.graph.edge_index().T.tolist()), attack.own.graph.degrees()
    for victim, nodes in zip(attack.chosen, attack.places, strict=True):
        assert nx.is_isomorphic(whole.subgraph(nodes.tolist()), shape)
        assert torch.equal(degrees[nodes], degrees[attack.own.batch() == victim].topk(4).values)


@pytest.mark.parametrize("name", ATTACKS)
def test_graphs_too_small_for_the_trigger_are_not_scored(name):
    federation = armed(name, trigger_size=6)
    own = federation.attack.own
    tested = type(own)(own.graph, own.features, own.labels, torch.full_like(own.roles, 12), member_ptr=own.member_ptr)
    triggered = federation.attack.trigger(tested, torch.arange(len(own.labels)), federation.model)
    assert torch.equal(triggered.has_role(Role.ATTACK_TEST), own.sizes() >= 6)
    assert [len(nodes) > 0 for nodes in touched(own, triggered)] == (own.sizes() >= 6).tolist()
    assert torch.equal(triggered.labels, own.labels)


def test_the_size_follows_the_typical_graph():
    assert [armed("renyi", trigger_share=share).attack.trigger_size for share in (0.1, 0.55)] == [3, 4]
    with pytest.raises(InputError, match="largest training graph has 14 nodes"):
        armed("renyi", trigger_size=15)
    assert "2 of the 2 attackers have nothing to poison" in armed("renyi", trigger_size=14).attack.result_notes[0]


def test_an_attackers_poison_does_not_depend_on_the_others():
    few, many = (armed("renyi", malicious=share).attack for share in (0.25, 1))
    mine = few.setup.attackers
    assert torch.equal(few.poisoned().select(mine).graph.neighbors, many.poisoned().select(mine).graph.neighbors)


def test_gta_reads_the_squared_adjacency_matrix():
    attack = armed("renyi").attack
    victims = Victims(attack.own, attack.chosen, 14)
    nodes = attack.places - victims.shift
    for (adjacency, x), own, reached, summed in zip(
        members(victims.graphs), victims.slot[nodes], *_two_hops_away(victims, nodes), strict=True
    ):
        adjacency[own[:, None], own], x[own] = 0, 0
        squared = (adjacency @ adjacency > 0).float().fill_diagonal_(0)
        assert torch.equal(reached[:, : len(x)], squared[own]) and torch.equal(summed, (squared @ x)[own])


@pytest.mark.parametrize("model", ["gin", "gcn", "sage", "gat"])
def test_opt_gdba_learns_against_the_global_model(model):
    federation = armed("opt-gdba", model, generator_steps=10)
    attack, net = federation.attack, federation.attack.setup.module

    def confidence(clients):
        victims = clients.select(attack.setup.attackers).subgraph(attack.chosen)
        return (
            net(victims.features.to_dense(), victims.graph.edge_index(), batch=victims.batch()).softmax(1)[:, 0].mean()
        )

    assert confidence(attack.poisoned()) < confidence(attack.poison(1, federation.model))
