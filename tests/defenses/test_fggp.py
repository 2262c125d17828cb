import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph
from torch.nn import functional

from fedtd_fast import memory
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.defenses.base import Local, Round
from fedtd_fast.defenses.fggp import FGGP
from fedtd_fast.defenses.parts import finch
from fedtd_fast.defenses.parts.augmented_graph import AugmentedGraph
from fedtd_fast.defenses.parts.prototype_loss import PrototypeLoss
from fedtd_fast.engine.federation import Federation
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.module_passes import ModulePasses, group_of
from fedtd_fast.ops import Graphs
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.network import Network
from fedtd_fast.training.graphs.step import GraphStep, LocalRound
from fedtd_fast.training.phases import Hooks
from fedtd_fast.training.trainer import Training
from fedtd_fast.updates import DenseUpdates
from tests.engine.test_batched_trainer import SGD, assert_near, network_of, node_clients, train, trainers

NODES = 14


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def network(kind="gcn", **options):
    return GraphNet(Network(kind, 6, 8, 3, dropout=0, **options), seeded(1))


@pytest.fixture
def client():
    rng = seeded(0)
    values = torch.rand(NODES, 6, generator=rng)
    sparse = Features.from_matrix(values[:-2] * (values[:-2] > 0.6))
    graph = Graphs.from_edge_index(torch.randint(NODES, (2, 12), generator=rng), NODES)
    roles = torch.tensor([Role.TRAIN, Role.VALIDATION] * (NODES // 2), dtype=torch.uint8)
    return ClientGraphs(
        graph, sparse.followed_by(Features.from_dense(values[-2:])), torch.arange(NODES).int() % 3, roles
    )


@pytest.fixture
def fggp(serve):
    layout = Layout.of(network(), 3)
    return lambda **options: serve("fggp", (4, layout.size), layout=layout, **options).defense


def symmetric(edges, values=1.0):
    half = torch.zeros(NODES, NODES).index_put(tuple(edges), torch.as_tensor(values))
    return half + half.T


def dense_loss(net, client, nearest, noise):
    """The specification, with n x n matrices."""
    every = torch.triu_indices(NODES, NODES, 1)
    both_ways = torch.cat([every, every.flip(0)], 1)

    def run(adjacency):
        weights = adjacency[tuple(both_ways)]
        edges, weights = (both_ways, weights) if net.network.kind == "gcn" else (both_ways[:, weights > 0.5], None)
        hidden = net.embed(client.features.to_dense() @ net.weight1, edges, weights)
        return hidden, net.classify(hidden, edges, weights)

    real = symmetric(client.graph.edge_index()) / 2
    plus = (real + symmetric([torch.arange(NODES).repeat_interleave(2), nearest.flatten()])).clamp(max=1)
    codes = run(plus)[1].relu()
    scores, joined = (codes @ codes.T)[tuple(every)], plus[tuple(every)]
    chances = (0.5 * scores / (codes @ codes.T).max() + 0.5 * joined).clamp(1e-6, 1 - 1e-6)
    relaxed = (chances.logit() + (1 - noise).logit()).sigmoid()
    views = [run(real), run(symmetric(every, relaxed + (relaxed.round() - relaxed).detach()))]

    known, truth = client.roles == Role.TRAIN, client.labels.long()
    loss = sum(functional.cross_entropy(logits[known], truth[known]) for _, logits in views)
    odds = (1 - joined).sum() / joined.sum()
    loss += functional.binary_cross_entropy_with_logits(scores, joined, pos_weight=odds) / (2 * (1 - joined).mean())
    confidence, labels = views[0][1].softmax(1).max(1)
    weights = functional.one_hot(torch.where(known, truth, labels)).T * torch.where(known, 1, confidence)
    first, second = (weights @ hidden / weights.sum(1, keepdim=True) for hidden, _ in views)
    for label in range(3):
        rivals = torch.cat([first, second[torch.arange(3) != label]])
        loss -= (functional.cosine_similarity(second[label], rivals) / 0.5).log_softmax(0)[label] / 3
    return loss


def step_of(net, client, number=0, round=1):
    group = group_of(client, torch.tensor([number]))
    passes = ModulePasses(net, group, client.features.to_dense(), {"received": net.state_dict()})
    return GraphStep.begin(LocalRound(0, round, group), group, None, passes, 0, key=1)


@pytest.mark.parametrize(("kind", "layer_norm"), [("gcn", False), ("gcn", True), ("sage", False), ("gat", False)])
def test_with_every_pair_the_loss_and_its_gradient_are_the_dense_ones(client, kind, layer_norm):
    net = network(kind, layer_norm=layer_norm)
    nearest = finch.nearest_by_cosine(torch.randn(NODES, 4, generator=seeded(2)), 2)
    added = torch.stack([torch.arange(NODES).repeat_interleave(2), nearest.flatten()])
    graph = AugmentedGraph(client.graph, added, torch.cartesian_prod(torch.arange(NODES), torch.arange(NODES)).T)
    step, noise = step_of(net, client), step_of(net, client).rand(counts=graph.by_client.sizes)
    ours = functional.cross_entropy(step.logits[step.train], step.labels[step.train]) + PrototypeLoss(
        step.group, graph, 0.5
    )(step)
    losses = ours[0], dense_loss(net, client, nearest, noise)
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, net.parameters()) for loss in losses), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gcn", "sage", "gin"])
def test_batched_clients_train_as_in_the_loop(fggp, kind):
    (model, loop, batched, _), clients = trainers(network_of(kind)), node_clients()
    trainings = [Training(0, 1, SGD, hooks=(Hooks(fggp()),)) for _ in range(2)]
    assert_near(train(batched, clients, model, trainings[0])[0], train(loop, clients, model, trainings[1])[0])


def test_the_pairs_grow_with_the_nodes_not_their_square(fggp):
    count, defense = 50_000, fggp()
    graph = Graphs.from_edge_index(torch.zeros(2, 0, dtype=torch.long), count)
    zeros = torch.zeros(count, dtype=torch.int32)
    step = step_of(network(), ClientGraphs(graph, Features.from_dense(torch.ones(count, 6)), zeros, zeros.byte()))
    defense.state |= {
        "stamp.0": torch.tensor([0, count]),
        "nearest.0": torch.arange(count).roll(1)[:, None].repeat(1, 3),
    }
    defense.local_loss(step)
    assert 190_000 < step.cache[FGGP].graph.pairs.shape[1] <= 200_000


def test_the_tiled_neighbours_are_scikit_learns():
    points = torch.randn(60, 5, generator=seeded(0))
    with memory.limited_to(30_000):
        nearest = finch.nearest_by_cosine(points, 3)
    assert nearest.flatten().tolist() == kneighbors_graph(points, 3, metric="cosine").indices.tolist()


def test_neighbours_come_from_the_model_of_every_twentieth_round(fggp, client):
    defense, seen = fggp(), []
    for number in (1, 20, 21):
        net = GraphNet(network().network, seeded(number))
        defense.local_loss(step_of(net, client, 2, number))
        embedding = net.embed(client.features.times(net.weight1), client.graph.edge_index()).detach()
        seen.append(torch.equal(defense.state["nearest.2"], finch.nearest_by_cosine(embedding, 3)))
    assert seen == [True, False, True]


def test_prototypes_are_weighted_means_filed_under_their_class(fggp):
    graph = Graphs.from_edge_index(torch.zeros(2, 0, dtype=torch.long), 4, [0, 3, 4])
    roles = torch.tensor([Role.TRAIN, Role.VALIDATION, Role.UNUSED, Role.TRAIN], dtype=torch.uint8)
    clients = ClientGraphs(graph, Features.from_dense(torch.ones(4, 1)), torch.tensor([2, 1, -1, 1]).int(), roles)
    logits = torch.tensor([[0.8, 0.1, 0.1], [0.25, 0.25, 0.5], [0.6, 0.2, 0.2], [0.8, 0.1, 0.1]]).log()
    reports = fggp().report(Local(1, clients, torch.arange(2), logits, torch.tensor([[1.0], [4], [5], [7]])))
    torch.testing.assert_close(reports["prototypes"][..., 0], torch.tensor([[5.0, 0, 2], [0, 7, 0]]))
    assert reports["nodes"].tolist() == [3, 1]


def test_the_server_weighs_by_nodes_and_the_last_prototypes_vote(fggp):
    defense, rng, ids = fggp(queue=4, voters=5), seeded(0), torch.arange(2)
    hidden, logits, sent = torch.randn(20, 8, generator=rng), torch.randn(20, 3, generator=rng), []
    assert defense.predict(None, lambda _: (logits, hidden)) is logits
    for number in range(1, 7):
        sent.append(torch.randn(2, 3, 8, generator=rng))
        reports = {"prototypes": sent[-1], "nodes": torch.tensor([30.0, 10])}
        verdict = defense.aggregate(Round(number, torch.zeros(2), DenseUpdates(torch.eye(2)), ids, ids, reports))
        assert verdict.model.tolist() == [0.75, 0.25]
    voters = KNeighborsClassifier(5, metric="cosine", weights=lambda distances: np.exp(-distances / 0.1))
    voters.fit(torch.cat([both.mean(0) for both in sent[-4:]]), [0, 1, 2] * 4)
    votes = defense.predict(None, lambda _: (logits, hidden))
    np.testing.assert_allclose(votes.exp(), voters.predict_proba(hidden), atol=1e-5)


def test_a_run_with_tiny_clients_resumes_bit_for_bit():
    options = {"defense": "fggp", "attack": "none", "clients": 6, "participation": 0.7, "local_epochs": 2}
    options |= {"data.nodes": 40, "partition": "quantity", "partition.min_size": 1, "rounds": 3, "device": "cpu"}
    first, second = (Federation(Config.from_options(options)) for _ in range(2))
    first.step()
    assert first.task.trainer.name == "batched"
    second.restore(first.state(), first.history)
    for federation in (first, second, first, second):
        assert federation.step()["non_finite"] == 0
    torch.testing.assert_close(first.state(), second.state(), rtol=0, atol=0)
