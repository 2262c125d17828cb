"""`fedtd-guard`: its votes, the bound on them, and what a minority can do to that bound."""

import networkx as nx
import numpy as np
import pytest
import scipy.special
import torch

import fedtd_fast
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses.base import Round
from fedtd_fast.engine.federation import Federation
from fedtd_fast.models.guards import NeighbourVotes
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.updates import DenseUpdates

SMALL = {"defense": "fedtd-guard", "clients": 5, "malicious": 0.4, "partition": "louvain", "device": "cpu"}
SMALL |= {"rounds": 15, "eval_every": 0, "data.nodes": 1000, "data.classes": 4, "data.features": 64}
UNWATCHED = SMALL | {"attack": "none", "defense.jury": False, "defense.trust": 8}
FIXED = {"attack.features": "fixed"}


def graph_of(rows, edges):
    blank = torch.zeros(len(rows), dtype=torch.int32)
    return ClientGraphs(Graphs.from_edge_index(edges, len(rows)), Features.from_dense(rows), blank, blank.byte())


def features_as_logits(graphs):
    assert len(graphs.graph.neighbors) == 0
    return graphs.features.to_dense(), None


@pytest.mark.parametrize("hops", [1, 3])
def test_votes_match_a_loop_over_networkx(hops):
    graph, own = nx.gnm_random_graph(30, 35, seed=hops), np.random.default_rng(0).normal(size=(30, 4))
    scores = own
    for _ in range(hops):
        votes = scipy.special.softmax(2 * scores, axis=1)
        scores = np.array([own[v] + 5 * votes[list(graph[v])].sum(0) / (graph.degree[v] + 2) for v in graph])
    clients = graph_of(torch.tensor(own), torch.tensor(list(graph.edges)).T)
    ours = NeighbourVotes(5, hops, 0, (0, -1, -2, -3)).predict(clients, features_as_logits)
    np.testing.assert_allclose(ours, scores - np.arange(4), atol=1e-5)


@pytest.mark.parametrize("seed", range(5))
def test_no_neighbours_move_a_class_past_another_by_the_trust(seed):
    rng = torch.Generator().manual_seed(seed)
    rows = torch.randn(200, 3, generator=rng) * 10 ** (38 * torch.rand(200, 1, generator=rng) - 1)
    rows[:10] = torch.randn(10, 3, generator=rng)
    edges = torch.stack([torch.randint(10, (600,), generator=rng), torch.randint(200, (600,), generator=rng)])
    moved = (NeighbourVotes(3, 8, 0).predict(graph_of(rows, edges), features_as_logits) - rows)[:10]
    assert moved.min() >= 0 and 0 < moved.max() < 3


def test_the_model_sees_rows_of_one_length_unless_they_are_narrow():
    sparse = Features.from_matrix(torch.eye(3, 16) * torch.tensor([[0.0], [1e-3], [-50]]))
    features, blank = sparse.followed_by(Features.from_dense(torch.ones(1, 16))), torch.zeros(4, dtype=torch.int32)
    clients = ClientGraphs(Graphs.from_edge_index(torch.tensor([[0], [1]]), 4), features, blank, blank.byte())
    seen = NeighbourVotes(1, 1, 10).alone(clients).features.to_dense()
    torch.testing.assert_close(seen, 10 * torch.nn.functional.normalize(features.to_dense()))
    narrow = graph_of(torch.ones(2, 3), torch.tensor([[0], [1]]))
    assert torch.equal(NeighbourVotes(1, 1, 10).alone(narrow).features.dense, narrow.features.dense)


def trust_after(*rounds):
    """Each round maps its participants to their reports."""
    defense = Federation(Config.from_options(UNWATCHED)).defense
    for reports in rounds:
        ids, homophily = torch.tensor(list(reports)), torch.tensor(list(reports.values()))
        updates = DenseUpdates(torch.ones(len(ids), 2))
        defense.aggregate(Round(1, torch.zeros(2), updates, ids, torch.ones_like(ids), {"homophily": homophily}))
    return defense.guard().trust


def test_trust_rises_from_chance_with_the_median_homophily():
    assert trust_after() == trust_after({0: 0.25}) == trust_after({0: 0.1}) == 0
    assert trust_after({0: 0.625}) == 4 and trust_after({0: 1.0}) == 8


def test_a_minority_cannot_raise_the_trust_past_an_honest_report():
    honest, liars = {0: 0.4, 1: 0.5, 2: 0.625}, {3: 1e30, 4: 1e30}
    assert trust_after(honest | liars) == trust_after(honest, liars) == 4
    assert trust_after(dict.fromkeys(honest, -1.0) | liars) == 0


@pytest.mark.parametrize(
    ("shares", "prior"),
    [
        ([[0.7, 0.1, 0.1, 0.1]] * 3 + [[0, 1e30, -5, 0]] * 2, [0.7, 0.1, 0.1, 0.1]),
        ([[0.9, 0.1, 0, 0], [0.2, 0, 0.8, 0], [0.1, 0, 0, 0.9]], [0.4, 0.2, 0.2, 0.2]),
    ],
    ids=["liars", "skew"],
)
def test_the_prior_is_the_median_share_with_the_rest_spread_evenly(shares, prior):
    defense, ids = Federation(Config.from_options(UNWATCHED)).defense, torch.arange(len(shares))
    reports = {"homophily": torch.ones(len(ids)), "shares": torch.tensor(shares)}
    defense.aggregate(Round(1, torch.zeros(2), DenseUpdates(torch.ones(len(ids), 2)), ids, ids, reports))
    assert np.exp(defense.guard().log_prior) == pytest.approx(prior, abs=1e-5)


def test_it_keeps_the_accuracy_that_knowing_the_commonest_class_gives():
    from torch_geometric.data import Data

    rng = torch.Generator().manual_seed(0)
    y, edges = (torch.rand(2000, generator=rng) < 0.1).long(), torch.randint(2000, (2, 4000), generator=rng)
    graph = Data(x=torch.randn(2000, 4, generator=rng) + 0.3 * y[:, None], edge_index=edges, y=y)
    result = fedtd_fast.run(dataset=graph, defense="fedtd-guard", attack="none", rounds=10, device="cpu")
    assert result.accuracy > result.majority_accuracy - 2


def test_a_scaled_update_counts_as_one_of_median_length():
    defense = Federation(Config.from_options(UNWATCHED)).defense
    updates, ids = DenseUpdates(torch.tensor([[3.0, 0], [0, 1], [0, -300]])), torch.arange(3)
    verdict = defense.aggregate(Round(1, torch.zeros(2), updates, ids, ids + 1, {"homophily": torch.ones(3)}))
    torch.testing.assert_close(verdict.model, torch.tensor([1, -2 / 3]))


def test_clients_with_nothing_to_train_on_do_not_set_the_bound():
    defense = Federation(Config.from_options(UNWATCHED)).defense
    updates, sizes = DenseUpdates(torch.tensor([[3.0], [0], [0]])), torch.tensor([5, 0, 0])
    verdict = defense.aggregate(Round(1, torch.zeros(1), updates, torch.arange(3), sizes, {"homophily": torch.ones(3)}))
    assert verdict.model.item() == pytest.approx(1)


def test_median_head_takes_the_median_of_the_clipped_output_layer_only():
    federation = Federation(Config.from_options(UNWATCHED | {"defense.median_head": True}))
    model, head, ids = federation.model, federation.task.layout.head.start, torch.arange(4)
    rows = torch.randn(4, len(model), generator=torch.Generator().manual_seed(0)) * torch.tensor([[1.0], [2], [3], [9]])
    round = Round(1, model, DenseUpdates(rows), ids, ids + 1, {"homophily": torch.ones(4)})
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    clipped = rows.numpy() * np.minimum(1, np.median(norms) / norms)
    expected = np.append(clipped[:, :head].mean(0), np.median(clipped[:, head:], 0))
    np.testing.assert_allclose(federation.defense.aggregate(round).model - model, expected, atol=1e-5)


def test_the_features_of_an_attached_trigger_never_reach_the_model():
    fixed = fedtd_fast.run(**SMALL | FIXED | {"rounds": 3})
    learned = fedtd_fast.run(**SMALL | {"rounds": 3, "attack.generator_steps": 5})
    torch.testing.assert_close(fixed.model, learned.model, atol=1e-5, rtol=0)


def test_it_withstands_a_trigger_that_beats_fedavg_and_still_uses_the_graph():
    guarded, plain, blind = (
        fedtd_fast.run(
            defense=name, partition="louvain", rounds=15, eval_every=0, set=FIXED | {"attack.adaptive": True}
        )
        for name in ("fedtd-guard", "fedavg", "no-edges")
    )
    assert guarded.failure_rate > plain.failure_rate + 30 and guarded.accuracy > blind.accuracy + 5
    assert guarded.attacker_weight > 25 and not guarded.warnings


@pytest.mark.parametrize("attachments", [1, 4])
def test_the_adaptive_trigger_does_as_well_as_nodes_that_vote_for_the_target_outright(attachments):
    options = SMALL | FIXED | {"attack.adaptive": True, "attack.attachments": attachments, "attack.target": 2}
    federation = Federation(Config.from_options(options))
    while not federation.finished:
        reached = federation.step().get("attack_success")
    guard = federation.defense.guard()

    def rigged(clients, run):
        logits = run(guard.alone(clients))[0]
        logits[clients.features.dense_nodes] = 1000.0 * (torch.arange(4) == 2)
        return guard.predict(clients, lambda _: (logits, None))

    federation.defense.predict = rigged
    assert 0 < reached == federation.task.evaluate(federation.model).attack_success


def test_the_guard_is_saved_with_the_model(tmp_path):
    result = fedtd_fast.run(**SMALL | {"attack": "none", "rounds": 3})
    result.save(tmp_path)
    model, rng = fedtd_fast.load_model(tmp_path), torch.Generator().manual_seed(0)
    x, star = torch.rand(9, 64, generator=rng), torch.stack([torch.zeros(8, dtype=torch.long), torch.arange(1, 9)])
    x[1:] *= 1e6
    moved = (model(x, star) - model(x, star[:, :0]))[0]
    assert model.guard.trust > 0 and moved.sum().item() == pytest.approx(model.guard.trust * 8 / 10, rel=1e-4)
