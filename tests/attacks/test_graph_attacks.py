"""Properties that every graph attack has."""

import itertools

import pytest
import torch

from fedtd_fast import cache, memory, threads
from fedtd_fast.attacks.generators import in_distribution, training
from fedtd_fast.attacks.relabelling import MAX_GROUPS
from fedtd_fast.data.client_graphs import UNLABELLED, Role
from fedtd_fast.errors import InputError
from fedtd_fast.models.graph_net import Gat, GraphNet, Sage

VARIANTS = [
    ("renyi", "learned"),
    ("renyi", "fixed"),
    ("ws", "bounded"),
    ("ba", "learned"),
    ("gta", "learned"),
    ("ugba", "learned"),
    ("ugba", "bounded"),
    ("opt-gdba", "learned"),
    ("dpgba", "bounded"),
]
every_attack = pytest.mark.parametrize(("name", "features"), VARIANTS)


@pytest.fixture(autouse=True)
def _quick_encoder(monkeypatch):
    monkeypatch.setattr(training, "ENCODER_STEPS", 3)
    monkeypatch.setattr(in_distribution, "AUTOENCODER_STEPS", 3)


def fingerprint(clients):
    graph = clients.graph
    return cache.digest(graph.ptr, graph.edge_index(), clients.features.to_dense(), clients.labels, clients.roles)


def one(clients, number):
    return clients.select(torch.tensor([number]))


def triggered(attack, clients, model):
    own = clients.select(attack.setup.attackers)
    return attack.trigger(own, own.has_role(Role.ATTACK_TEST).nonzero().flatten(), model)


def attached_to(clients, real):
    """The real nodes of a one-client graph that triggers are joined to, by the triggers' node 0."""
    source, sink = clients.graph.edge_index()
    crossing = (source >= real) & (sink < real) & ((source - real) % 4 == 0)
    assert torch.equal(source[crossing], torch.arange(real, clients.graph.num_nodes, 4))
    return sink[crossing]


@every_attack
def test_poison_changes_only_the_victims_and_adds_their_triggers(client_graphs, graph_attack, name, features):
    clients = client_graphs()
    attack, model = graph_attack(name, clients, features=features, target=2, trigger_size=4)
    clean, poisoned = clients.without_test(keep_nodes=True), attack.poison(1, model)
    assert attack.poison(1, model) is poisoned
    for honest in (1, 3):
        assert fingerprint(one(poisoned, honest)) == fingerprint(one(clean, honest))

    before, after = one(clean, 2), one(poisoned, 2)
    victims = attached_to(after, 100)
    assert len(victims.unique()) == 6 and before.has_role(Role.VALIDATION)[victims].all()
    assert fingerprint(after.subgraph(torch.arange(100))) == fingerprint(before.relabelled(victims, 2))
    assert (after.labels[100:] == UNLABELLED).all() and not after.roles[100:].any()
    assert not after.graph.degrees()[:100][one(clients, 2).has_role(Role.CLEAN_TEST)].any()
    source, sink = after.graph.edge_index()
    assert ((source >= 100) & (sink < 100)).sum() == (24 if name == "opt-gdba" else 6)
    inner = (source >= 100) & (sink >= 100)
    assert torch.equal(source[inner] // 4, sink[inner] // 4)


@every_attack
def test_test_graphs_gain_triggers_before_any_active_round(client_graphs, graph_attack, name, features):
    clients = client_graphs()
    attack, model = graph_attack(name, clients, features=features, trigger_size=4)
    state = cache.digest(*attack.state.values())
    before, after = one(clients, 2), one(triggered(attack, clients, model), 1)
    assert torch.equal(attached_to(after, 100), before.has_role(Role.ATTACK_TEST).nonzero().flatten())
    assert fingerprint(after.subgraph(torch.arange(100))) == fingerprint(before)
    assert not after.roles[100:].any() and cache.digest(*attack.state.values()) == state


@every_attack
def test_same_bits_on_one_thread_on_two_and_from_the_cache(
    client_graphs, graph_attack, monkeypatch, tmp_path, name, features
):
    clients, results = client_graphs((600, 50, 600), features=300), set()
    for count, folder in ((1, "first"), (2, "second"), (2, "first")):
        monkeypatch.setenv("FEDTD_CACHE", str(tmp_path / folder))
        with threads.limited_to(count):
            attack, model = graph_attack(name, clients, features=features, generator_steps=2)
            results.add((fingerprint(attack.poison(1, model)), fingerprint(triggered(attack, clients, model))))
    assert len(results) == 1


@every_attack
@pytest.mark.parametrize("options", [{"trigger_size": 1}, {"poison_rate": 0}, {}])
def test_tiny_empty_and_dense_clients_are_ordinary(client_graphs, graph_attack, name, features, options):
    clients = client_graphs((1, 2, 1, 1, 0, 5), dense=True)
    attack, model = graph_attack(name, clients, attackers=range(6), features=features, **options)
    added = attack.poison(1, model).ptr.diff() - clients.ptr.diff()
    size = attack.trigger_size
    assert added.tolist() == [size * victims * (attack.poison_rate > 0) for victims in (1, 1, 1, 0, 0, 1)]
    assert triggered(attack, clients, model).graph.num_nodes == 10 + 2 * size


@pytest.mark.parametrize("name", ["renyi", "gta", "ugba", "opt-gdba"])
def test_bounded_features_stay_within_the_attacker_s_data(client_graphs, graph_attack, name):
    clients = client_graphs()
    attack, model = graph_attack(name, clients, features="bounded", generator_steps=20)
    for graphs in (one(attack.poison(1, model), 2), one(triggered(attack, clients, model), 1)):
        real, made = graphs.features.to_dense().tensor_split([100])
        assert made.any() and (made >= real.amin(0)).all() and (made <= real.amax(0)).all()
        assert made.norm(dim=1).max() <= real.norm(dim=1).max() * (1 + 1e-6)


def test_the_fixed_pattern_is_shared_sparse_and_as_large_as_a_real_row(client_graphs, graph_attack):
    attack, model = graph_attack("ws", client_graphs(), features="fixed")
    poisoned = attack.poison(1, model)
    made = torch.cat([one(poisoned, 0).features.to_dense()[50:], one(poisoned, 2).features.to_dense()[100:]])
    real = attack.own.features.to_dense()[attack.own.labels != UNLABELLED]
    assert len(poisoned.features.dense) == 0 and len(made.unique(dim=0)) == 1
    assert made[0].count_nonzero() == real.count_nonzero(1).float().mean().round()
    torch.testing.assert_close(made[0].square().sum(), real.square().sum(1).mean())


@pytest.mark.parametrize("name", ["renyi", "gta", "opt-gdba"])
@pytest.mark.parametrize(("report", "distinct"), [("honest", MAX_GROUPS), ("collude", 1)])
def test_attackers_share_eight_generators_or_one_when_they_collude(client_graphs, graph_attack, name, report, distinct):
    attack, _ = graph_attack(name, client_graphs((10,) * 20), attackers=range(20), report=report)
    copies = client_graphs((10,)).select(torch.zeros(20, dtype=torch.long))
    made = attack.triggers(copies, copies.ptr[:-1].long())
    assert len(attack.generators) == distinct
    kinds = len(made.features.dense.view(20, -1).round(decimals=3).unique(dim=0))
    assert kinds == (20 if (name, report) == ("opt-gdba", "honest") else distinct)
    assert (
        (len(made.links.unique(dim=0)) == 1) if report == "collude" else name != "renyi" or made.links.diff(dim=0).any()
    )


def test_the_cache_is_shared_exactly_when_the_generators_are_equal(client_graphs, graph_attack, private_cache):
    def new_files(name="renyi", data=0, **options):
        before = len(list(private_cache.glob("generators/*.safetensors")))
        graph_attack(name, client_graphs(seed=data), **({"attackers": (2,)} | options))
        return len(list(private_cache.glob("generators/*.safetensors"))) - before

    assert new_files() == 1
    assert new_files(report="mimic", scale=5, first_round=3, last_round=9) == 0
    assert new_files(attackers=(0, 2)) == 1
    changes = {"data": 1, "seed": 1, "target": 1, "trigger_size": 3, "poison_rate": 0.5, "features": "bounded"}
    changes |= {"generator_width": "full", "generator_steps": 2, "victims": "degree", "density": 0.3, "name": "gta"}
    assert [new_files(**{setting: value}) for setting, value in changes.items()] == [1] * len(changes)
    assert [new_files("ugba"), new_files("ugba", similarity=0.5), new_files("ugba", similarity_weight=1)] == [1, 1, 1]


def test_a_generator_too_large_for_the_budget_is_refused_with_an_estimate(client_graphs, graph_attack):
    with (
        memory.limited_to(100_000_000),
        pytest.raises(InputError, match=r"20,042,016 parameters needs about 561\.2 MB"),
    ):
        graph_attack("renyi", client_graphs(features=2000), generator_width="full")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("renyi", {"target": 3}, "attack.target"),
        ("renyi", {"first_round": 5, "last_round": 4}, "attack.last_round"),
        ("ws", {"trigger_size": 0}, "attack.trigger_size"),
        ("ba", {"poison_rate": 1.5}, "attack.poison_rate"),
        ("gta", {"features": "fixed"}, "attack.features"),
        ("ugba", {"generator_width": "wide"}, "attack.generator_width"),
    ],
)
def test_bad_settings_are_named(client_graphs, graph_attack, name, options, message):
    with pytest.raises(InputError, match=message):
        graph_attack(name, client_graphs(), **options)


class OwnModel(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, edge_index):
        return self.net(x, edge_index)


@pytest.mark.parametrize("backbone", ["gcn", "sage", "gat", "own"])
def test_opt_gdba_learns_to_fool_the_global_model(client_graphs, graph_attack, backbone):
    clients, module = client_graphs(), None
    if backbone != "gcn":
        module = GraphNet((Gat() if backbone == "gat" else Sage()).network(24, 3), torch.Generator().manual_seed(0))
    module = OwnModel(module) if backbone == "own" else module
    attack, model = graph_attack("opt-gdba", clients, module=module, retrain_every=1)

    def victims_loss(graphs):
        graph = one(graphs, 2)
        logits = attack.setup.module(graph.features.to_dense(), graph.graph.edge_index())
        return -logits[attached_to(graph, 100)].log_softmax(1)[:, attack.target].mean()

    untrained = victims_loss(attack.poisoned())
    for round in range(1, 9):
        poisoned = attack.poison(round, model)
    assert victims_loss(poisoned) < 0.1 * untrained


def test_opt_gdba_retrains_in_its_first_rounds_and_then_in_one_of_so_many(client_graphs, graph_attack):
    attack, model = graph_attack("opt-gdba", client_graphs(), retrain_every=3, first_round=2)
    poisons = [attack.poisoned(), *(attack.poison(round, model) for round in range(2, 11))]
    changed = [fingerprint(before) != fingerprint(after) for before, after in itertools.pairwise(poisons)]
    assert changed == [True, True, True, False, False, True, False, False, True]


def test_opt_gdba_resumes_bit_for_bit(client_graphs, graph_attack):
    clients = client_graphs()
    (whole, model), (resumed, _) = (graph_attack("opt-gdba", clients) for _ in range(2))
    whole.poison(1, model)
    resumed.state = saved = {key: value.clone() for key, value in whole.state.items()}
    untouched = cache.digest(*saved.values())
    assert fingerprint(triggered(resumed, clients, model)) == fingerprint(triggered(whole, clients, model))
    assert fingerprint(resumed.poison(1, -model)) == fingerprint(whole.poison(1, -model))
    assert fingerprint(resumed.poison(2, -model)) == fingerprint(whole.poison(2, -model))
    assert cache.digest(*saved.values()) == untouched
