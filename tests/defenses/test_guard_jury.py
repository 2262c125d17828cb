"""`fedtd-guard` against triggers in a node's own features: its jury, and the cap on a node's own say."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

import fedtd_fast
from fedtd_fast import Federation, InputError
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.defenses.parts import jurors
from fedtd_fast.models import guards, jury
from fedtd_fast.models.guards import NeighbourVotes
from fedtd_fast.ops.features import Features
from tests.defenses.test_fedtd_guard import features_as_logits, graph_of

TEN = {"defense": "fedtd-guard", "attack": "own-features", "rounds": 12, "eval_every": 0, "device": "cpu"}
TEN |= {"data.nodes": 3000, "data.classes": 4, "data.features": 200, "data.words": 20, "data.signal": 0.5}
NO_EDGES = torch.zeros(2, 0, dtype=torch.long)


@pytest.mark.parametrize("dense", [False, True])
def test_jurors_are_scikit_learns_ridge_regressions(dense):
    clients = Federation(**TEN | {"data.nodes": 300, "clients": 3, "partition": "louvain"}).task.clients
    if dense:
        clients = replace(clients, features=Features.from_dense(clients.features.to_dense() - 0.1))
    for number, ours in enumerate(jurors.fitted(clients, 4)):
        own = clients.has_role(Role.TRAIN) & (clients.owners() == number)
        x, y = normalize(clients.features.to_dense()[own]), clients.labels[own].numpy()
        weights = 1 / (np.bincount(y)[y] + 5)
        targets = np.eye(4)[y] - np.average(np.eye(4)[y], 0, weights)
        theirs = Ridge(1, fit_intercept=False).fit(x, targets, weights / weights.mean())
        np.testing.assert_allclose(ours, theirs.coef_, atol=2e-3)


def test_whatever_a_minority_of_jurors_says_the_score_lies_among_the_honest_ones():
    rng = torch.Generator().manual_seed(0)
    panel, x = torch.zeros(10, 2, 20), torch.rand(50, 20, generator=rng)
    panel[:, 1] = torch.randn(10, 20, generator=rng)
    panel[:4, 1] *= 1e4
    unit = torch.nn.functional.normalize(x)
    honest, found = unit @ panel[4:, 1].T * unit.sum(1, keepdim=True), jury.shortfalls(panel, Features.from_dense(x))
    assert (honest.amin(1) <= found[:, 0]).all() and (found[:, 0] <= honest.amax(1)).all()
    torch.testing.assert_close(found[:, 1], -found[:, 0])


def test_a_veto_holds_whatever_the_model_says_and_however_common_the_class():
    rows, text = torch.tensor([[1.0, 0], [1, 0.9], [0, 1]]), jury.packed(torch.eye(2).expand(3, 2, 2))
    guard = NeighbourVotes(0, 1, 0, (-5, 0), jury=text, tolerance=(None, 0.5))
    for certain, labels in ((torch.tensor([0, 1e6]), [0, 1, 1]), (torch.tensor([1e6, 0]), [0, 0, 0])):
        scores = guard.predict(graph_of(rows, NO_EDGES), lambda _, logits=certain: (logits.expand(3, 2), None))
        assert scores.argmax(1).tolist() == labels


@pytest.mark.parametrize(("neighbours", "label"), [(0, 1), (4, 1), (7, 0)])
def test_enough_neighbours_outvote_any_features(neighbours, label):
    rows = torch.tensor([[0, 1e4]] + [[1e4, 0.0]] * 8)
    # The neighbours are joined to each other too, so that the node cannot turn them.
    edges = [(0, other + 1) for other in range(neighbours)] + list(itertools.combinations(range(1, 9), 2))
    scores = NeighbourVotes(6, 8, 0, own_votes=5).predict(graph_of(rows, torch.tensor(edges).T), features_as_logits)
    assert scores[0].argmax() == label


@pytest.mark.parametrize("seed", range(4))
def test_the_certificate_holds_under_the_cap_and_the_jury(seed):
    rng, count = torch.Generator().manual_seed(seed), 60
    rows, edges = 6 * torch.randn(count, 3, generator=rng), torch.randint(count, (2, 90), generator=rng)
    text = jury.packed(torch.eye(3) + torch.randn(5, 3, 3, generator=rng))
    guard = NeighbourVotes(5, 3, 0, (0, -1, -2), certify_edges=2, own_votes=3, jury=text, tolerance=(0.3, 0.3, None))
    proof, nodes = guard.certify(graph_of(rows, edges), features_as_logits), torch.arange(count)
    for _ in range(40):
        # Each new node has one edge, and stays sure of its class.
        victims = nodes.repeat(2)[torch.rand(2 * count, generator=rng) < 0.9]
        new = 1e3 * torch.eye(3)[torch.randint(3, (1,), generator=rng)].expand(len(victims), 3)
        joined = torch.cat([edges, torch.stack([victims, count + torch.arange(len(victims))])], 1)
        labels = guard.predict(graph_of(torch.cat([rows, new]), joined), features_as_logits).argmax(1)
        assert proof.possible[nodes, labels[:count]].all()
    assert proof.certified.any()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attack": "covert-features", "attack.patterns": "own", "attack.report": "inflate"},
        {"attack": "covert-features", "attack.patterns": "split", "attack.report": "clean"},
        {"clients": 45},
        {"participation": 0.5},
    ],
    ids=str,
)
def test_the_jury_stops_a_pattern_that_the_model_has_learned(options):
    federation = Federation(**TEN | options)
    for _ in federation:
        pass
    guarded = federation.evaluate()
    del federation.defense.state["jurors"]
    bare = federation.evaluate()
    assert guarded["attack_success"] < bare["attack_success"] / 2 and bare["attack_success"] > 30
    assert guarded["accuracy"] > bare["accuracy"] - 3


def test_liars_cannot_move_a_tolerance_past_the_honest_ones():
    honest = torch.tensor([[10.0, -10, 10 + 10 * deviation**2] for deviation in (2, 3, 4)])[:, None]
    for lie, expected in (([0.0, 0, 0], 3), ([1e30, -1e30, 1e30], 1), ([-1.0, 1e30, -1e30], 3)):
        moments = torch.cat([honest, torch.tensor(lie).expand(2, 1, 3)])
        assert jurors.tolerances(moments, torch.arange(5), 1.0).item() == pytest.approx(expected)


def test_a_liar_in_every_shared_seat_cannot_have_a_class_vetoed_on_its_own_nodes():
    # The jury falls short by 4 ± 1 on class 0, and each seat's first client claims otherwise for countless nodes.
    moments = torch.tensor([[10.0, 40, 170], [10, -90, 820]]).repeat(150, 1, 1)
    moments[:15] = torch.tensor([1e9, -1e9, 1e9])
    assert jurors.tolerances(moments, torch.arange(150) % 15, 1.0)[0] == pytest.approx(5)


def test_clients_who_share_a_pattern_sit_together_though_common_features_vary_more():
    drafts = torch.randn(300, 2, 100, generator=torch.Generator().manual_seed(0))
    drafts[:, :, :3] *= 10
    drafts[:90, 0, 50:] += 2
    assert len(jurors.seated(drafts)[0][:90].unique()) == 5


def test_a_jury_that_is_mostly_wrong_does_not_sit():
    federation = Federation(**TEN | {"attack": "none", "rounds": 2})
    federation.step()
    federation.defense.state["jurors"] = -federation.defense.state["jurors"]
    federation.step()
    assert federation.defense.guard().jury == ""


def test_a_run_resumes_while_jurors_are_still_arriving_and_its_model_is_saved_whole(tmp_path):
    first, second = (Federation(**TEN | {"participation": 0.3, "rounds": 6}) for _ in range(2))
    first.step()
    second.restore(first.state(), first.history)
    for _ in zip(first, second, strict=True):
        pass
    first.result().save(tmp_path)
    assert fedtd_fast.load_model(tmp_path).guard == second.defense.guard() and second.defense.guard().jury


@pytest.mark.parametrize("text", ["?", "AAAA", jury.packed(torch.ones(2, 2)), jury.packed(torch.ones(3, 2, 5))])
def test_a_damaged_jury_is_refused(text):
    guard = guards.restore({"name": "votes", "trust": 1, "hops": 1, "length": 0, "jury": text, "tolerance": [1, 1]})
    with pytest.raises(InputError, match="jury"):
        guard.predict(graph_of(torch.eye(2), NO_EDGES), features_as_logits)


def test_the_result_says_when_there_is_no_jury():
    notes = fedtd_fast.run(**TEN | {"clients": 2, "rounds": 1, "attack": "none", "data.nodes": 100}).notes
    assert any("no jury" in note and "3 clients" in note for note in notes)


@pytest.mark.parametrize("clients", [15, 16])
def test_the_result_says_when_clients_share_seats(clients):
    notes = fedtd_fast.run(**TEN | {"clients": clients, "rounds": 1, "attack": "none", "data.nodes": 200}).notes
    assert any("switch the jury off" in note for note in notes) == (clients > 15)
