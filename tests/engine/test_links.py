"""Link prediction: the split, the loss, the scores and the backdoor."""

import itertools

import networkx as nx
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn import GCN

import fedtd_fast
from fedtd_fast.config import Config
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.defenses.base import Defense
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import federate
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.pairs import NonEdges, pairs_of
from fedtd_fast.training.graphs.batched_trainer import BatchedTrainer

SMALL = {"model.hidden": 16, "model.embedding": 8}


def unlabelled(graph, x):
    return Data(x, torch.tensor([*graph.edges]).T, num_nodes=len(graph))


def random_graph(nodes=120, density=0.2):
    """Its features name the nodes, so that a model can learn by heart whatever reaches it."""
    return unlabelled(nx.gnp_random_graph(nodes, density, seed=0), torch.eye(nodes))


def communities(groups=12, size=30):
    """A node's features are a few words, mostly of its own community's."""
    rng, nodes = torch.Generator().manual_seed(0), groups * size
    chance = 0.01 + 0.3 * torch.eye(groups).repeat_interleave(size, 0).repeat_interleave(10, 1)
    x = functional.pad((torch.rand(chance.shape, generator=rng) < chance).float(), (0, 80))
    return unlabelled(nx.planted_partition_graph(groups, size, 0.4, 1 / nodes, seed=0), x)


def options(**given):
    usual = {"dataset": communities(), "task": "links", "clients": 3, "attack": "none", "defense": "fedavg"}
    return usual | {"rounds": 2, "device": "cpu", "set": SMALL} | given


def as_set(graphs, ids=None):
    pairs = pairs_of(graphs)
    return set(map(tuple, (pairs if ids is None else ids[pairs]).T.tolist()))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 7), st.floats(0, 1), st.integers(0, 25)), min_size=1, max_size=4))
def test_drawn_pairs_are_non_edges_of_their_own_graph(shapes):
    parts = [nx.gnp_random_graph(nodes, density, seed=nodes) for nodes, density, _ in shapes]
    whole, ptr = nx.disjoint_union_all(parts), np.cumsum([0, *map(len, parts)])
    graphs = Graphs.from_edge_index(np.array([*whole.edges], int).reshape(-1, 2).T, len(whole), ptr)
    drawn = NonEdges(graphs, torch.tensor([wanted for *_, wanted in shapes])).pairs(torch.Generator().manual_seed(0))
    for part, start, (*_, wanted) in zip(parts, ptr, shapes, strict=False):
        own = [(u - start, v - start) for u, v in drawn.T.tolist() if start <= u < start + len(part)]
        absent = {tuple(sorted(pair)) for pair in nx.non_edges(part)}
        assert set(own) <= absent
        assert (len(own), len(set(own))) == (wanted * bool(absent), min(wanted, len(absent)))


@pytest.mark.parametrize("more", [{}, {"partition.overlap": 0.3}, {"data.split_seed": 1}])
def test_held_out_pairs_reach_no_clients_training(more):
    graph = random_graph()
    data = federate(Config.from_options(options(dataset=graph, set=more)))
    ids, edges = data.clients.features.to_dense().argmax(1), set(map(tuple, graph.edge_index.T.tolist()))
    train, validation, test = (as_set(part.links, ids) for part in (data.clients, data.validation, data.test))
    non_links = as_set(data.validation.non_links, ids) | as_set(data.test.non_links, ids)
    assert train | validation | test <= edges
    assert not (train & validation or train & test or validation & test or non_links & edges)
    assert len(test) / len(train) == pytest.approx(0.1 / 0.85, abs=0.04)
    assert as_set(data.clients.graph, ids) == as_set(data.validation.clients.graph, ids) == train
    assert as_set(data.test.clients.graph, ids) == train | validation
    rng = torch.Generator().manual_seed(0)
    drawn = {tuple(pair) for _ in range(50) for pair in ids[data.clients.negatives.pairs(rng)].T.tolist()}
    assert len(drawn) > len(train) and not drawn & (edges | non_links)


@pytest.mark.parametrize("features", [torch.eye(150), None])
def test_nothing_can_be_learned_of_a_random_graph(features):
    graph = unlabelled(nx.gnp_random_graph(150, 0.5, seed=0), features)
    chosen = {"train.learning_rate": 0.02, "model.dropout": 0, "data.test_share": 0.3, "data.train_share": 0.65}
    result = fedtd_fast.run(**options(dataset=graph, clients=1, rounds=30, set=chosen))
    assert 45 < result.auc < 55
    assert result.verdict.startswith("did not learn") and "its AUC" in result.warnings[0]


def test_scores_are_those_of_scikit_learn_on_the_saved_model(tmp_path):
    result = fedtd_fast.run(**options(clients=1, rounds=20), out=tmp_path)
    test = federate(Config.from_options(options(clients=1, set={}))).test
    z = fedtd_fast.load_model(tmp_path)(test.clients.features.to_dense(), test.clients.graph.edge_index()).detach()
    logits = [(z[u] * z[v]).sum(1) for u, v in map(pairs_of, (test.non_links, test.links))]
    truth = [0] * len(logits[0]) + [1] * len(logits[1])
    assert result.auc == pytest.approx(100 * roc_auc_score(truth, torch.cat(logits)), abs=0.01)
    assert result.average_precision == pytest.approx(100 * average_precision_score(truth, torch.cat(logits)), abs=0.01)
    assert (result.kind, result.main_score) == ("links", "auc") and result.auc > 90


def test_a_step_is_that_of_pyg_under_binary_cross_entropy(monkeypatch):
    drawn, draw = [], NonEdges.pattern
    chosen = {"train.optimizer": "sgd", "train.learning_rate": 1, "train.weight_decay": 0, "model.dropout": 0}
    federation = fedtd_fast.Federation(**options(clients=1, local_epochs=1, engine="torch", set=SMALL | chosen))
    monkeypatch.setattr(NonEdges, "pattern", lambda *given: drawn.append(draw(*given)) or drawn[-1])
    data, peer = federation.task.clients, GCN(200, 16, 2, 8)
    names = {name: f"convs.{int(name[4]) - 1}{name[5:]}" for name in federation.state_dict()}
    peer.load_state_dict({names[name]: value for name, value in federation.state_dict().items()})
    federation.step()
    z, links = peer(data.features.to_dense(), data.graph.edge_index()), pairs_of(data.graph)
    u, v = torch.cat([links, torch.stack([drawn[0].rows, drawn[0].columns])], 1)
    labels = (torch.arange(2 * links.shape[1]) < links.shape[1]).float()
    functional.binary_cross_entropy_with_logits((z[u] * z[v]).sum(1), labels).backward()
    for name, value in federation.state_dict().items():
        theirs = peer.get_parameter(names[name])
        torch.testing.assert_close(value, theirs - theirs.grad)


@pytest.mark.parametrize("model", ["gcn", "sage", "gat", "gin", GCN(200, 16, 2, 5)])
def test_the_batched_trainer_matches_the_loop_under_attack(model):
    chosen = {"train.optimizer": "sgd"} | (SMALL | {"model.dropout": 0} if isinstance(model, str) else {})
    runs = [
        fedtd_fast.run(**options(model=model, attack="single-node", engine=engine, rounds=1, set=chosen))
        for engine in ("batched", "torch")
    ]
    torch.testing.assert_close(runs[0].model, runs[1].model, atol=1e-5, rtol=1e-4)


def with_odd_clients():
    """One client is so nearly complete that its non-links repeat, and one has no edge."""
    parts = [nx.gnp_random_graph(*shape, seed=0) for shape in [(300, 0.03), (12, 0.8), (3, 0), (40, 0.1)]]
    rng = torch.Generator().manual_seed(0)
    rows = ((torch.rand(len(part), 30, generator=rng) < 0.1).float() for part in parts)
    edges = (torch.tensor([*part.edges], dtype=int).view(-1, 2).T for part in parts)
    return [*map(Data, rows, edges)]


@pytest.mark.parametrize("model", ["gcn", "sage", "gat", "gin"])
@pytest.mark.parametrize(
    "given", [{"attack": "single-node", "participation": 0.7}, {"dataset": with_odd_clients(), "clients": 4}]
)
def test_the_fused_kernel_matches_the_loop(device, model, given):
    chosen = {"train.optimizer": "sgd", "train.learning_rate": 0.1, "model.dropout": 0, "model.embedding": 21}
    fused, loop = (
        fedtd_fast.run(**options(model=model, set=SMALL | chosen, **given | more))
        for more in ({"device": "cpu" if device.type == "cpu" else "cuda"}, {"engine": "torch"})
    )
    assert fused.engine == "native" or "attack" in given
    torch.testing.assert_close(fused.model, loop.model, atol=1e-5, rtol=1e-4)


def test_threads_change_no_bit_of_a_client_that_they_share():
    graph = unlabelled(nx.gnp_random_graph(2000, 0.005, seed=0), None)
    alone, shared = (fedtd_fast.run(**options(dataset=graph, clients=1, threads=count)) for count in (1, 3))
    assert all(torch.equal(alone.model[name], shared.model[name]) for name in alone.model)


def test_a_loss_of_ones_own_steps_the_kernel_and_matches_the_loop(monkeypatch):
    class Short(Defense):
        def local_loss(self, step):
            return step.mean_by_client(step.logits.square().sum(1))

    chosen = SMALL | {"train.optimizer": "sgd", "train.learning_rate": 0.1, "model.dropout": 0}
    loop = fedtd_fast.run(**options(defense=Short(), engine="torch", set=chosen))
    monkeypatch.delattr(BatchedTrainer, "train")
    stepped = fedtd_fast.run(**options(defense=Short(), set=chosen))
    torch.testing.assert_close(stepped.model, loop.model, atol=1e-5, rtol=1e-4)


def test_the_backdoor_beats_the_trigger_on_a_clean_model():
    chosen = {"model.hidden": 32, "model.embedding": 32, "train.learning_rate": 0.01, "attack.feature_share": 0.1}
    chosen |= {"attack.poison_rate": 0.03, "attack.weight": 5}
    poisoned, clean = (
        fedtd_fast.run(**options(attack="single-node", defense=defense, clients=2, rounds=30, set=chosen))
        for defense in ("fedavg", "oracle")
    )
    assert poisoned.attack_success > 80 > clean.attack_success + 30
    assert poisoned.attack_success_honest > clean.attack_success_honest + 10 and poisoned.auc > 85
    assert poisoned.balanced == pytest.approx((poisoned.auc + 100 - poisoned.attack_success) / 2)


@pytest.mark.parametrize("name", DEFENSES.names())
def test_a_defense_runs_or_says_why_not(name):
    chosen = options(defense=name, attack="single-node", clients=7, malicious=0.1, rounds=1, local_epochs=1)
    if "links" in DEFENSES.load(name).kinds and name != "deepsight":
        assert fedtd_fast.run(**chosen).auc > 0
    else:
        with pytest.raises(InputError, match=r"does not work on links|output layer"):
            fedtd_fast.run(**chosen)


@pytest.mark.parametrize(
    ("attack", "chosen"),
    [
        *(("single-node", {"attack.craft": craft}) for craft in ("alie", "pgd", "neurotoxin", "tailored")),
        ("sign-flip", {}),
        ("single-node", {"train.personalize": "fedper", "train.warmup_rounds": 1}),
    ],
)
def test_crafts_and_settings_change_the_model(attack, chosen):
    plain, crafted = (
        fedtd_fast.run(**options(attack=name, clients=7, rounds=1, set=SMALL | more))
        for name, more in (("single-node", {}), (attack, chosen))
    )
    assert crafted.auc > 0 and not torch.equal(plain.model["conv1.lin.weight"], crafted.model["conv1.lin.weight"])


def test_a_client_with_too_few_edges_or_non_edges_is_left_out():
    parts = [nx.gnp_random_graph(30, 0.2, seed=0), nx.path_graph(3), nx.complete_graph(8), nx.empty_graph(2)]
    dataset = [Data(torch.ones(len(part), 2), torch.tensor([*part.edges], dtype=int).view(-1, 2).T) for part in parts]
    federation = fedtd_fast.Federation(**options(dataset=dataset, clients=4))
    federation.step()
    assert federation.participants.tolist() == [0]
    assert any(note.startswith("3 of 4 clients have too few edges") for note in federation.result().notes)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"clients": 300}, "no client has enough edges"),
        ({"dataset": "mnist", "set": {}}, "needs the nodes and edges of one graph"),
        ({"attack": "renyi"}, "does not work on links"),
        ({"task": "classes", "attack": "single-node", "dataset": "synthetic", "set": {}}, "does not work on graph"),
        ({"set": {"partition.one_hop": True}}, "gives away its held-out edge"),
        ({"set": {"data.split": "given"}}, "splits edges"),
        ({"set": {"train.label_prior": True}}, "do not apply to links"),
        ({"attack": "single-node", "set": {"attack.target": "no link"}}, "must be 'link'"),
        ({"partition": "dirichlet"}, "label"),
    ],
)
def test_what_cannot_work_is_refused(given, cause):
    with pytest.raises(InputError, match=cause):
        fedtd_fast.run(**options(**given))


def test_a_resolved_config_repeats_the_run():
    first = fedtd_fast.run(**options(dataset="synthetic", attack="single-node"))
    again = fedtd_fast.run(**first.config)
    assert all(itertools.starmap(torch.equal, zip(first.model.values(), again.model.values(), strict=True)))
