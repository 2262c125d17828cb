"""Generator training against the published formulas, written plainly with dense matrices and torch's own Adam."""

import itertools
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import GCNConv

from fedtd_fast import seeds
from fedtd_fast.attacks.generators import fused, training, unnoticeable
from fedtd_fast.attacks.generators.bounds import Bounds
from fedtd_fast.attacks.generators.constant import ConstantFeatures
from fedtd_fast.attacks.generators.generator import Generated, cut, initial_weights
from fedtd_fast.attacks.generators.surrogate import WIDTH, surrogate_for
from fedtd_fast.attacks.generators.triggered_graph import TriggeredGraph
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.models.graph_net import Gat, Gcn, Gin, GraphNet, Sage

SIZE, HIDDEN, TARGET = 3, 8, 1
PAIRS = list(itertools.combinations(range(SIZE), 2))
SPEC = training.GeneratorSpec(classes=3, target=TARGET, size=SIZE, hidden=HIDDEN, bounded=False, steps=4, seed=5)


def start(graph):
    weights = initial_weights(graph.features.width, HIDDEN, SIZE, True, seeds.torch_rng(SPEC.seed, "generator"))
    net = surrogate_for(graph, SPEC.classes, SPEC.seed)
    return {name: weight.requires_grad_() for name, weight in weights.items()}, net


def plain_triggers(x, weights):
    hidden = (x @ weights["encoder"] + weights["encoder_bias"]).relu()
    rows = torch.einsum("mh,hsf->msf", hidden, weights["decoder"][:-1]) + weights["decoder"][-1]
    scores = hidden @ weights["wiring"][:-1] + weights["wiring"][-1]
    return rows, scores + ((scores > 0.5).float() - scores).detach()


def plain_loss(graph, victims, net, rows, links):
    count = graph.graph.num_nodes
    adjacency = torch.eye(count + len(victims) * SIZE)
    adjacency[tuple(graph.graph.edge_index())] = 1
    first = count + SIZE * torch.arange(len(victims))
    adjacency[victims, first] = adjacency[first, victims] = 1
    for pair, (a, b) in enumerate(PAIRS):
        adjacency[first + a, first + b] = adjacency[first + b, first + a] = links[:, pair]
    scale = adjacency.sum(1).rsqrt()
    mix = scale[:, None] * adjacency * scale
    x = torch.cat([graph.features.to_dense(), rows.flatten(0, 1)])
    logits = mix @ (mix @ x @ net.weight1 + net.bias1).relu() @ net.weight2.T + net.bias2
    scored = graph.has_role(Role.TRAIN).index_fill(0, victims, True)
    return functional.cross_entropy(logits[:count][scored], graph.labels.long().index_fill(0, victims, TARGET)[scored])


def plain_cosines(x, rows):
    ends = [(x, rows[:, 0])] + [(rows[:, a], rows[:, b]) for a, b in PAIRS]
    return torch.stack([functional.cosine_similarity(*pair) for pair in ends], 1)


def assert_same_with_gradients(ours, plain, weights):
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=1e-4)
    gradients = (torch.autograd.grad(value.sum(), weights, materialize_grads=True) for value in (ours, plain))
    torch.testing.assert_close(*gradients, atol=2e-5, rtol=1e-3)


# Few victims have their triggers formed, and many do not.
@pytest.mark.parametrize("count", [3, 40])
@pytest.mark.parametrize("dense", [False, True])
def test_loss_cosines_and_gradients_match_the_plain_formulas(client_graphs, count, dense):
    graph = client_graphs((200,), dense=dense).without_test()
    victims = graph.has_role(Role.VALIDATION).nonzero().flatten()[:count]
    x, (weights, net) = graph.features.to_dense()[victims], start(graph)
    weights["wiring"].data[-1] += torch.tensor([0.9, 0.5, -0.9])
    triggered = TriggeredGraph(graph, victims, TARGET, SIZE)

    made = Generated.of(triggered.inputs, weights, None)
    ours = triggered.loss(net, made, cut(made.edge_scores))
    assert ("rows" in vars(made)) == (count == 3) and 0 < cut(made.edge_scores).mean() < 1
    plain = plain_loss(graph, victims, net, *plain_triggers(x, weights))
    assert_same_with_gradients(ours, plain, [*weights.values(), *net.parameters()])

    ours = unnoticeable.cosines(x, Generated.of(triggered.inputs, weights, None).rows)
    assert_same_with_gradients(ours, plain_cosines(x, plain_triggers(x, weights)[0]), list(weights.values()))


def test_leaving_out_distant_nodes_keeps_the_loss(client_graphs):
    graph = client_graphs((300,))
    graph.roles[1:] = Role.UNUSED
    victims, (weights, net) = torch.tensor([7]), start(graph)
    triggered, links = TriggeredGraph(graph, victims, TARGET, SIZE), torch.ones(1, 3)
    made = Generated.of(triggered.inputs, weights, None)
    torch.testing.assert_close(triggered.loss(net, made, links), plain_loss(graph, victims, net, made.rows, links))


@pytest.mark.parametrize("model", [Gcn, Sage, Gat, Gin])
@pytest.mark.parametrize("layers", [1, 4])
def test_a_triggered_graph_holds_all_that_a_network_of_any_depth_reads(client_graphs, model, layers):
    graph = client_graphs((60,))
    graph = replace(graph, roles=torch.zeros_like(graph.roles)).with_edges(torch.arange(60).unfold(0, 2, 1).T)
    network = model(layers=layers).network(graph.features.width, SPEC.classes)
    net = GraphNet(network, torch.Generator().manual_seed(0)).eval()
    near, whole = (TriggeredGraph(graph, torch.tensor([30]), TARGET, SIZE, depth) for depth in (layers, None))
    made = Generated.of(near.inputs, start(graph)[0], None)
    assert near.features.features.num_nodes == 2 * layers + 3
    torch.testing.assert_close(
        *(triggered.loss(net, made, torch.ones(1, 3)) for triggered in (near, whole)), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("norms", [False, True])
def test_the_surrogates_outputs_match_pyg_with_torchs_layer_norms(client_graphs, dense, norms):
    graph, rng = client_graphs((40,), dense=dense), torch.Generator().manual_seed(0)
    net, width = surrogate_for(graph, SPEC.classes, SPEC.seed, norms=norms), graph.features.width
    for weight in net.parameters():
        weight.data += 0.1 * torch.randn(weight.shape, generator=rng)
    first, second = GCNConv(width, WIDTH), GCNConv(WIDTH, SPEC.classes)
    first.load_state_dict({"lin.weight": net.weight1.T, "bias": net.bias1})
    second.load_state_dict({"lin.weight": net.weight2, "bias": net.bias2})
    before, between = (nn.LayerNorm(size) if norms else nn.Identity() for size in (width, WIDTH))
    if norms:
        before.load_state_dict({"weight": net.input_gain, "bias": net.input_shift})
        between.load_state_dict({"weight": net.norm_weight, "bias": net.norm_bias})

    triggered = TriggeredGraph(graph, torch.tensor([2, 7]), TARGET, SIZE, layers=None)
    triggered.attach_to(torch.tensor([[2, 9], [7, 7]]))
    made = Generated.of(triggered.inputs, start(graph)[0], None)
    added = torch.tensor([[2, 40], [9, 41], [7, 43], [7, 44], [40, 41], [41, 42], [43, 45]]).T
    edges = torch.cat([graph.graph.edge_index(), added, added.flip(0)], 1)
    hidden = between(first(before(torch.cat([graph.features.to_dense(), made.rows.flatten(0, 1)])), edges).relu())
    ours = triggered.outputs(net, made, torch.tensor([[1.0, 0, 1], [0, 1, 0]]))
    torch.testing.assert_close(ours, (second(hidden, edges), hidden), atol=1e-4, rtol=1e-4)


def adam(weights):
    return torch.optim.Adam(weights, lr=0.01, weight_decay=5e-4)


def step(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


# The native kernel trains here over two calls.
@pytest.mark.parametrize("native", [False, True])
@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("wired", [False, True])
def test_joint_training_follows_the_plain_loop(client_graphs, monkeypatch, native, dense, wired):
    graph = client_graphs((200,), dense=dense).without_test()
    victims, (weights, net) = graph.has_role(Role.VALIDATION).nonzero().flatten(), start(graph)
    weights["wiring"].data[-1] += torch.tensor([0.9, 0.5, -0.9])
    begin = {name: weight.detach().clone() for name, weight in weights.items() if wired or name != "wiring"}
    monkeypatch.setattr(training, "initial_weights", lambda *_: begin)
    monkeypatch.setattr(fused, "STEPS_PER_CALL", 3)
    shapes = None if wired else (torch.arange(3 * len(victims)) % 5 > 1).view(-1, 3).float()
    optimiser = adam([*weights.values(), *net.parameters()])
    for _ in range(SPEC.steps):
        rows, links = plain_triggers(graph.features.to_dense()[victims], weights)
        step(optimiser, plain_loss(graph, victims, net, rows, links if wired else shapes))
    assert fused.fits(graph.features)
    monkeypatch.setattr(fused, "fits", lambda features: native)
    ours = training.train_jointly(graph, victims, shapes, SPEC)
    torch.testing.assert_close(ours, {name: weights[name] for name in begin}, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [1, 4])
def test_shedding_erased_weights_keeps_the_triggers(client_graphs, monkeypatch, size):
    graph = client_graphs((200,)).without_test()
    # Many features that no node has, which take several blocks of the kernel.
    graph = replace(graph, features=replace(graph.features, dense=torch.empty(0, 500)))
    victims, spec = graph.has_role(Role.VALIDATION).nonzero().flatten(), replace(SPEC, size=size, steps=130)
    links, inputs = torch.ones(len(victims), size * (size - 1) // 2), ConstantFeatures(graph.features)
    shed = training.train_jointly(graph, victims, links, spec)
    monkeypatch.setattr(fused, "fits", lambda features: False)
    whole = training.train_jointly(graph, victims, links, spec)
    ours, plain = (Generated.of(inputs, weights, None).rows for weights in (shed, whole))
    assert shed["decoder"].count_nonzero() < 0.9 * whole["decoder"].count_nonzero()
    assert (ours - plain).norm() < 0.05 * plain.norm()


def test_ugba_training_follows_the_plain_loop_and_keeps_the_best(client_graphs):
    graph = client_graphs((200,)).without_test()
    pool, (weights, net) = graph.has_role(Role.VALIDATION).nonzero().flatten(), start(graph)
    victims, x = pool[:5], graph.features.to_dense()
    inner, outer, seen = adam(net.parameters()), adam(weights.values()), []
    for _ in range(SPEC.steps):
        step(inner, plain_loss(graph, victims, net, *(part.detach() for part in plain_triggers(x[victims], weights))))
        rows, links = plain_triggers(x[pool], weights)
        live = torch.cat([torch.ones(len(pool), 1), links], 1) > 0.5
        loss = (
            plain_loss(graph, pool, net, rows, links) + 100 * (0.8 - plain_cosines(x[pool], rows))[live].relu().mean()
        )
        seen.append((loss.item(), {name: weight.detach().clone() for name, weight in weights.items()}))
        step(outer, loss)
    ours = unnoticeable.train_unnoticeably(graph, victims, SPEC, similarity=0.8, similarity_weight=100, length=0)
    torch.testing.assert_close(ours, min(seen, key=lambda entry: entry[0])[1], atol=1e-4, rtol=0)


def test_ugba_starts_from_the_projection_on_the_principal_directions(client_graphs):
    graph = client_graphs((200,)).without_test()
    pool = graph.has_role(Role.VALIDATION).nonzero().flatten()
    # The generator that is kept is the one that was scored, so after one step it is the first.
    weights = unnoticeable.train_unnoticeably(graph, pool[:5], replace(SPEC, steps=1), 0.8, 100, length=8)
    x = graph.features.to_dense()[pool]
    directions = torch.linalg.svd(x).Vh[:HIDDEN]
    expected = (8 * x @ directions.T @ directions)[:, None].expand(-1, SIZE, -1)
    torch.testing.assert_close(plain_triggers(x, weights)[0], expected, atol=1e-3, rtol=0)


def test_batches_trigger_each_node_of_the_pool_once_and_weigh_it_for_the_others(client_graphs, monkeypatch):
    monkeypatch.setattr(training, "BATCH_SIZE", 10)
    graph = client_graphs((200,), dense=True).without_test()
    pool = graph.has_role(Role.VALIDATION).nonzero().flatten()
    turns = training.Alternation(graph, pool[:5], SPEC)
    rows = torch.cat([batch.inputs.dense for batch in turns.batches])
    assert len(rows) == 40 and torch.equal(rows.unique(dim=0), graph.features.to_dense()[pool].unique(dim=0))
    batch = turns.batches[0]
    logits = torch.randn(batch.nodes, SPEC.classes, generator=torch.Generator().manual_seed(0))
    repeated = torch.cat([batch.scored, batch.victims.repeat(3)])
    expected = functional.cross_entropy(logits[repeated], functional.pad(batch.labels, (0, 30), value=TARGET))
    torch.testing.assert_close(batch.cross_entropy(logits, turns.victim_weight), expected)


@pytest.mark.parametrize("dense", [False, True])
def test_bounds_hold_for_any_rows(client_graphs, dense):
    features = client_graphs(dense=dense).features
    x, bounds = features.to_dense(), Bounds.of(features)
    torch.testing.assert_close((bounds.low, bounds.high, bounds.radius), (x.amin(0), x.amax(0), x.norm(dim=1).max()))
    rows = bounds(10 * torch.randn(50, 4, features.width, generator=torch.Generator().manual_seed(0)))
    assert (rows >= x.amin(0)).all() and (rows <= x.amax(0)).all()
    assert rows.norm(dim=-1).max() <= x.norm(dim=1).max() * (1 + 1e-6)
    if not dense:
        torch.testing.assert_close(bounds(x), x)
