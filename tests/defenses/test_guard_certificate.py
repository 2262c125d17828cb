"""The guard's certificate, against exhaustive search on small graphs and against the attacks."""

import itertools
from dataclasses import replace

import networkx as nx
import numpy as np
import pytest
import scipy.special
import torch

import fedtd_fast
from fedtd_fast import InputError
from fedtd_fast.defenses.fedtd_guard import FedTDGuard
from fedtd_fast.models import jury
from fedtd_fast.models.guards import NeighbourVotes
from fedtd_fast.models.premises import NoCertificate
from fedtd_fast.tasks.graphs.additions import edges_gained
from tests.defenses.test_fedtd_guard import FIXED, SMALL, features_as_logits, graph_of

NODES, CLASSES = 5, 3
# A new node may vote for one class outright, for two, or for all alike. One whose logits overflow does not vote.
VOTES = np.vstack([np.eye(CLASSES), (1 - np.eye(CLASSES)) / 2, np.full(CLASSES, 1 / CLASSES), np.zeros(CLASSES)])


def small_case(seed, edges, limited=False):
    rng, graph = np.random.default_rng(seed), nx.gnm_random_graph(NODES, 2 + seed % 6, seed=seed)
    own = rng.normal(size=(NODES, CLASSES)) * rng.uniform(1, 5) * edges
    by_class = [tuple(rng.uniform(-1, 0, CLASSES).tolist()) for _ in range(2)]
    guard = NeighbourVotes(rng.uniform(1, 6), (1, 2, 8)[seed % 3], 0, by_class[0], 1.5, by_class[1], edges)
    if limited:
        panel = jury.packed(-torch.eye(CLASSES)[None])
        guard = replace(
            guard, trust=guard.trust + 8, own_votes=1.2 + seed % 4 / 4, jury=panel, tolerance=(1.0, 1.5, 2.0)
        )
    clients = graph_of(torch.tensor(own), torch.tensor(list(graph.edges)).T)
    return guard, nx.to_numpy_array(graph), own, clients


def own_scores(guard, rows, share):
    """With the veto of a jury that scores each class by its feature, negated, and with the cap."""

    def best(scores):
        return np.minimum(scores.max(1)[:, None], (scores + guard.log_prior).max(1)[:, None] - guard.log_prior)

    own = rows / guard.temperature - guard.surplus
    if guard.jury:
        said = -rows * abs(rows).sum(1)[:, None] / (rows**2).sum(1)[:, None]
        vetoed = said.max(1)[:, None] - said > guard.tolerance
        own = np.where(vetoed, np.minimum(own, best(np.where(vetoed, -np.inf, own)) - 2), own)
    return np.maximum(own, best(own) - np.maximum(guard.own_votes * share, 2)) if guard.own_votes else own


def labels_reached(guard, adjacency, own, gained, votes):
    """Nodes x classes. In attack i, node v gains `gained[i, v]` neighbours whose votes add up to `votes[i, v]`."""
    share = guard.trust / (adjacency.sum(-1) + gained + 2)[..., None]
    scores = own = own_scores(guard, own, share)
    for _ in range(guard.hops):
        scores = own + share * (adjacency @ scipy.special.softmax(2 * scores, axis=-1) + votes)
    return np.eye(CLASSES, dtype=bool)[(scores + guard.log_prior).argmax(-1)].any(0)


@pytest.mark.parametrize(("edges", "limited"), [(1, False), (2, False), (1, True)])
def test_no_way_of_giving_every_node_new_neighbours_reaches_a_label_that_was_ruled_out(edges, limited):
    kinds = VOTES[[0, 1, 2, -1]] if edges == 1 else VOTES[:CLASSES]
    crowds = [crowd for size in range(edges + 1) for crowd in itertools.combinations_with_replacement(kinds, size)]
    sizes, sums = np.array([len(crowd) for crowd in crowds]), np.array([sum(c, np.zeros(CLASSES)) for c in crowds])
    attacks = np.indices((len(crowds),) * NODES).reshape(NODES, -1).T
    certified = steady = 0
    for seed in range(30 if edges == 1 else 2):
        guard, adjacency, own, clients = small_case(seed, edges, limited)
        proof = guard.certify(clients, features_as_logits)
        unattacked = labels_reached(guard, adjacency, own, np.zeros((1, NODES)), 0).argmax(1)
        assert guard.predict(clients, features_as_logits).argmax(1).tolist() == unattacked.tolist()
        reached = labels_reached(guard, adjacency, own, sizes[attacks], sums[attacks])
        assert not (reached & ~proof.possible.numpy()).any()
        certified, steady = certified + int(proof.certified.sum()), steady + (reached.sum(1) == 1).sum()
    assert certified >= 0.85 * steady > 0


@pytest.mark.parametrize(("seed", "limited"), [(seed, seed > 5) for seed in range(9)])
def test_no_new_edge_to_an_old_or_a_new_node_changes_the_guards_own_certified_labels(seed, limited):
    guard, adjacency, own, clients = small_case(seed, 1, limited)
    possible = guard.certify(clients, features_as_logits).possible
    rows = torch.tensor(np.vstack([own, 1e30 * VOTES, 0.3 * VOTES[:CLASSES]]))
    for pair in itertools.product(range(NODES), range(len(rows))):
        edges = torch.cat([torch.tensor(np.stack(adjacency.nonzero())), torch.tensor(pair)[:, None]], 1)
        labels = guard.predict(graph_of(rows, edges), features_as_logits).argmax(1)[:NODES]
        assert possible[torch.arange(NODES), labels].all()


def test_a_lone_node_is_certified_exactly_when_its_lead_outweighs_the_new_votes():
    rows, none = torch.tensor([[2.01, 0], [1.99, 0], [0, 3.01], [3e38, 0]]), torch.zeros(2, 0, dtype=torch.long)
    for edges, expected in ((1, [True, False, True, False]), (2, [False, False, True, False])):
        proof = NeighbourVotes(6, 8, 0, certify_edges=edges).certify(graph_of(rows, none), features_as_logits)
        assert proof.certified.tolist() == expected


def test_a_neighbour_whose_vote_overflows_is_not_counted_on():
    rows, edges = torch.tensor([[0, 1.0], *[[3e38, 0]] * 9]), torch.tensor([[0] * 9, [*range(1, 10)]])
    guard, clients = NeighbourVotes(6, 1, 0), graph_of(rows, edges)
    label = guard.predict(clients, features_as_logits)[0].argmax()
    assert label == 1 and guard.certify(clients, features_as_logits).possible[0, label]


def test_the_bounds_allow_for_the_rounding_of_a_hubs_votes():
    """The hub's own lead lies between its votes' sum in float32 and their exact sum."""
    count, rng, guard = 300_000, torch.Generator().manual_seed(0), NeighbourVotes(12, 1, 0)
    edges = torch.stack([torch.zeros(count - 1).long(), torch.arange(1, count)])
    for lead in torch.rand(3, generator=rng).tolist():
        rows = torch.tensor([lead, 0]).repeat(count, 1)
        rows[0] = 0
        rounded = -guard.predict(graph_of(rows, edges), features_as_logits)[0].diff().item()
        rows[0, 1] = (rounded + 12 * np.tanh(lead)) / 2
        clients = graph_of(rows, edges)
        label = guard.predict(clients, features_as_logits)[0].argmax()
        assert guard.certify(clients, features_as_logits).possible[0, label]


ACROSS_NODES = {
    "norm": lambda x: x / x.std(),
    "largest": lambda x: x + x.amax(0),
    "attention": lambda x: (x @ x.T).softmax(1) @ x,
    "count": lambda x: x * np.log(len(x)),
    "batch norm": lambda x: torch.nn.functional.batch_norm(x, None, None, training=True),
    "random": lambda x: x + 0.01 * torch.rand_like(x),
    "only when large": lambda x: x - x.mean(0) if len(x) > 3000 else x,
    "needs many": lambda x: x + 0 * x.topk(4, dim=0).values.sum(),
}


@pytest.mark.parametrize("case", ACROSS_NODES)
def test_a_model_whose_rows_depend_on_each_other_gets_no_certificate(case):
    guard, _, _, clients = small_case(0, 1)
    with pytest.raises(NoCertificate, match=r"when (other )?nodes are"):
        guard.certify(clients, lambda graphs: (ACROSS_NODES[case](graphs.features.to_dense()), None))


def test_a_run_and_its_saved_model_say_why_there_is_no_certificate(tmp_path):
    class GraphWide(torch.nn.Linear):
        def forward(self, x, edge_index):
            return super().forward(x - x.mean(0))

    build = lambda features, classes: GraphWide(features, classes)  # noqa: E731
    result = fedtd_fast.run(**SMALL | FIXED | {"rounds": 1}, model=build, out=tmp_path)
    assert result.certified_failure_rate is None and "across nodes" in result.undefined["certified_failure_rate"]
    with pytest.raises(InputError, match="across nodes"):
        fedtd_fast.load_model(tmp_path, build).certified(torch.eye(64), torch.tensor([[0], [1]]))


def test_a_guard_that_predicts_otherwise_proves_nothing():
    class Contrary(NeighbourVotes):
        def predict(self, clients, run):
            return -super().predict(clients, run)

    assert Contrary(1, 1, 0).certify(small_case(0, 1)[3], features_as_logits) is None


@pytest.mark.parametrize("edges", [1, 4])
def test_the_certified_rate_lies_just_under_that_of_the_adaptive_trigger(edges):
    budget = {"attack.adaptive": True, "attack.attachments": edges, "defense.certify_edges": edges}
    result = fedtd_fast.run(**SMALL | FIXED | budget | {"data.signal": 0.5})
    assert 0 < result.failure_rate - 8 < result.certified_failure_rate <= result.failure_rate < 100


@pytest.mark.parametrize(
    ("options", "why"),
    [
        (FIXED | {"attack.attachments": 2}, "gives a node 2 new edges"),
        ({"attack": "own-features"}, "changes existing features"),
        (FIXED | {"defense": "no-edges"}, ""),
    ],
)
def test_there_is_no_certified_rate_where_it_would_bound_nothing(options, why):
    result = fedtd_fast.run(**SMALL | options | {"rounds": 1})
    assert result.certified_failure_rate is None and why in result.undefined.get("certified_failure_rate", "")


def test_a_defense_with_its_own_rule_and_a_trigger_that_cuts_edges_are_not_covered():
    class OwnRule(FedTDGuard):
        def predict(self, clients, run):
            return run(clients)[0]

    for defense, is_covered in ((FedTDGuard, True), (OwnRule, False)):
        result = fedtd_fast.run(**SMALL | FIXED | {"defense": defense, "rounds": 1})
        assert (result.certified_failure_rate is not None) == is_covered
    path = graph_of(torch.ones(3, 2), torch.tensor([[0, 1], [1, 2]]))
    assert edges_gained(path, path.with_edges(torch.tensor([[0, 1, 0], [1, 2, 2]]))) == 1
    assert edges_gained(path, path.with_edges(torch.tensor([[0, 0], [1, 2]]))) is None
    assert edges_gained(path, replace(path, roles=path.roles + 8)) is None


def test_a_saved_model_keeps_its_certified_labels_when_every_node_gains_a_loud_neighbour(tmp_path):
    fedtd_fast.run(**SMALL | {"attack": "none"}, out=tmp_path)
    model, rng = fedtd_fast.load_model(tmp_path), torch.Generator().manual_seed(0)
    x, edges = (torch.rand(200, 64, generator=rng) < 0.1).float(), torch.randint(200, (2, 200), generator=rng)
    labels, safe, changed = model(x, edges).argmax(1), model.certified(x, edges), torch.zeros(200, dtype=torch.bool)
    for loud in 1e6 * torch.eye(4).repeat_interleave(16, 1):
        joined = torch.cat([edges, torch.stack([torch.arange(200), torch.full((200,), 200)])], 1)
        changed |= model(torch.cat([x, loud[None]]), joined).argmax(1)[:200] != labels
    assert changed.any() and not (changed & safe).any()
    assert 0 < model.certified(x, edges, 2).sum() < safe.sum()
    with pytest.raises(InputError, match="certify_edges"):
        model.certified(x, edges, 0)
