"""How `fedtd-guard` finds attackers and calibrates its votes, and the attackers who hide from it."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.nn import GCN, GraphSAGE

import fedtd_fast
from fedtd_fast import threads
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.defenses.base import Local, Round
from fedtd_fast.defenses.parts import evidence, survey
from fedtd_fast.defenses.parts.claims import Claims, Wiring
from fedtd_fast.engine.federation import Federation
from fedtd_fast.models.graph_net import Gcn, GraphNet, Sage
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops import ragged
from fedtd_fast.updates import DenseUpdates

TEN = {"defense": "fedtd-guard", "attack": "own-features", "rounds": 8, "eval_every": 0, "device": "cpu"}
TEN |= {"data.nodes": 2000, "data.classes": 5, "data.features": 400, "data.words": 20}
IDS, NO_EDGES = torch.arange(10), torch.zeros(2, 0, dtype=torch.long)


def federation_of(**options):
    return Federation(Config.from_options(TEN | options))


@pytest.mark.parametrize(
    "options",
    [{}, {"partition": "louvain"}, {"model": "sage", "partition": "louvain"}, {"attack.first_round": 4}],
    ids=str,
)
def test_a_trigger_in_own_features_fails_because_its_authors_are_left_out(options):
    result, blind = (fedtd_fast.run(**TEN | options | {"defense.detect": detect}) for detect in (True, False))
    assert result.history[-1]["rejected"] == result.attackers and result.tnr == 100
    assert result.failure_rate > blind.failure_rate + 30


@pytest.mark.parametrize("partition", ["louvain", "dirichlet", "classes", "quantity"])
def test_skewed_honest_clients_stay(partition):
    assert fedtd_fast.run(**TEN | {"attack": "none", "partition": partition}).tnr == 100


@pytest.mark.parametrize(
    ("dataset", "partition", "seed", "rounds"),
    [("cora", "iid", 1, 60), ("pubmed", "classes", 10, 10), ("photo", "dirichlet", 20, 5)],
)
def test_honest_clients_who_resemble_each_other_on_real_graphs_stay(data_root, dataset, partition, seed, rounds):
    options = {"attack": "none", "defense": "fedtd-guard", "eval_every": 0, "device": "cpu", "data_root": data_root}
    assert fedtd_fast.run(dataset=dataset, partition=partition, seed=seed, rounds=rounds, **options).tnr == 100


def left_out_after(rounds, strengths, *, width=16, before=0.0, lately=None, unlearning=False):
    """Over noise, client k claims the same `width` features for class 0 with `strengths[k]`, in every round."""
    rng, shares = torch.Generator().manual_seed(0), torch.full((10, 4), 0.25)
    noise, model = torch.randn(10, 4, 1000, generator=rng), torch.randn(4, 1000, generator=rng)
    now, earlier = noise.clone(), noise.clone()
    for claims, values in ((now, strengths), (earlier, lately or strengths)):
        claims[: len(values), 0, :width] = torch.tensor(values, dtype=torch.float)[:, None]
    if unlearning:
        model[0], shares[:2, 0] = -now[0, 0] - now[1, 0], 0
    total = before * (IDS < 2)
    for _ in range(rounds):
        found = evidence.of_patterns(Claims(now, earlier, model), shares, IDS * 0 + 100, total)
        total = evidence.added(total, found[:, None])
    return IDS[evidence.convicted(total)].tolist()


def test_a_chance_likeness_that_returns_in_every_round_never_adds_up():
    assert left_out_after(30, [6, 6], width=5) == []
    assert left_out_after(1, [6, 6]) == [0, 1]


def test_a_faded_pattern_keeps_its_convicted_authors_out_and_nobody_else():
    assert left_out_after(30, [6, 6, 2.5], width=5, before=1.0) == [0, 1]


def test_a_fainter_accomplice_is_left_out_with_the_pair():
    assert left_out_after(1, [6, 6, 2.5]) == [0, 1, 2]


def test_features_over_which_the_others_differ_are_no_trigger():
    assert left_out_after(30, [6, 6, -6, -6, -3, -3, 0, 0, 1, 2], width=6) == []
    assert left_out_after(2, [6, 6, 0, 0, 0, 0, 0, 0, 0, 0], width=6) == [0, 1]


def test_a_pattern_that_all_holders_claimed_earlier_is_the_classes_own():
    assert left_out_after(30, [6, 6], lately=[6] * 10) == []


def test_clients_that_lack_a_class_may_unlearn_it_alike():
    assert left_out_after(30, [6, 6], unlearning=True) == []


def test_attackers_who_pause_stay_out_and_those_who_stop_are_pardoned():
    pausing = {"attack": "covert-features", "attack.patterns": "shared", "attack.every": 3, "attack.last_round": 7}
    result = fedtd_fast.run(**TEN | pausing | {"rounds": 40, "train.optimizer": "adamw"})
    assert [record["attacker_share"] is not None for record in result.history[:5]] == [True, False, False, True, False]
    assert all(record["rejected"] == result.attackers for record in result.history[3:10])
    assert result.history[-1]["rejected"] == []


def test_a_conviction_takes_back_what_the_client_added_to_the_first_layer():
    federation = federation_of()
    defense, model, first = federation.defense, federation.model, federation.task.layout.entries[0]
    reports = federation.clients.train(1, model, IDS).reports
    rows = nn.functional.normalize(torch.randn(10, len(model), generator=torch.Generator().manual_seed(0)))
    assert defense.aggregate(Round(1, model, DenseUpdates(rows), IDS, IDS * 0 + 9, reports)).accepted.all()
    loud = rows * torch.where(IDS == 0, 7, 1)[:, None]
    expected = rows[1:].mean(0)
    for taken_back in (rows[0, : first.stop] / 10, 0):
        verdict = defense.aggregate(Round(2, model, DenseUpdates(loud), IDS, IDS * 0 + 9, reports))
        assert verdict.accepted.tolist() == [False] + [True] * 9
        step = verdict.model - model
        torch.testing.assert_close(step[: first.stop], expected[: first.stop] - taken_back)
        torch.testing.assert_close(step[first.stop :], expected[first.stop :])


def test_a_large_client_may_send_more_and_fewer_than_half_are_ever_left_out():
    found = evidence.of_length(torch.tensor([1.0, 1, 1, 6, 6]), torch.tensor(1.0), torch.tensor([9, 9, 9, 9, 900]))
    assert found[3] == 1 and (found[[0, 1, 2, 4]] < 0).all()
    for count in range(1, 9):
        assert evidence.convicted(1.0 + torch.arange(count)).sum() == (count - 1) // 2
        assert not evidence.convicted(torch.full((count,), 6.0)).any()


@pytest.mark.parametrize(
    "module",
    [
        *(
            GraphNet(kind(8, layers=layers).network(40, 3), torch.Generator())
            for kind in (Gcn, Sage)
            for layers in (1, 2, 3)
        ),
        GCN(40, 8, 3, 3),
        GraphSAGE(40, 8, 2, 3),
    ],
    ids=lambda module: type(module).__name__,
)
def test_claims_are_the_change_in_a_linear_models_logits(module):
    """With positive weights and inputs, no ReLU cuts."""
    layout, rng = Layout.of(module, 3), torch.Generator().manual_seed(0)
    wiring, model = Wiring.of(layout), torch.rand(layout.size, generator=rng)
    change = torch.zeros(layout.size)
    change[wiring.first.start : wiring.first.stop].uniform_(generator=rng)
    if isinstance(module, GraphNet) and module.network.parts == 2:
        # With no edges, the half that reads neighbours learns nothing.
        layout.split(change)["weight1"].chunk(2, 1)[0].zero_()
    logits = []
    for weights in (model, model + change):
        layout.load(module, weights)
        logits.append(module.eval()(torch.eye(40), NO_EDGES).detach().T)
    moved = logits[1] - logits[0]
    claims = wiring.claims(model, change[None, wiring.first.start : wiring.first.stop])[0]
    assert (torch.cosine_similarity(claims, moved - moved.mean(0)) > 0.999).all()


@pytest.mark.parametrize(
    ("options", "lacking"),
    [({"clients": 4}, "5 clients"), ({"clients": 101}, "100"), ({"data.features": 31}, "32 features")],
)
def test_a_result_says_when_patterns_were_not_looked_for(options, lacking):
    notes = fedtd_fast.run(**TEN | options | {"rounds": 1, "attack": "none"}).notes
    assert any("did not look" in note and lacking in note for note in notes)


def test_degenerate_updates_and_threads_do_not_upset_the_detectors():
    federation = federation_of()
    upload, model = federation.clients.train(1, federation.model, IDS), federation.model
    real = upload.updates.rows(IDS)
    for rows in (real, 0 * real, real[:1].repeat(10, 1), real * torch.where(IDS == 0, 1e25, 1)[:, None]):
        verdicts = []
        for count in (1, 2):
            federation.defense.state = {}
            with threads.limited_to(count):
                verdicts.append(
                    federation.defense.aggregate(Round(1, model, DenseUpdates(rows), IDS, upload.sizes, upload.reports))
                )
        assert verdicts[0].features.isfinite().all() and torch.equal(verdicts[0].features, verdicts[1].features)
        assert verdicts[0].model.isfinite().all() and torch.equal(verdicts[0].model, verdicts[1].model)


def test_margins_and_surpluses_match_a_loop():
    rng, ptr = np.random.default_rng(0), ragged.ptr_of(torch.tensor([60, 0, 1, 3, 90]))
    logits, unseen, shares = (
        rng.normal(size=(154, 3)) + 2 * np.eye(3)[0],
        rng.random(154) < 0.6,
        rng.dirichlet([1] * 3, 5),
    )
    tensors = (
        torch.tensor(logits).float(),
        ptr,
        torch.tensor(unseen),
        torch.tensor(shares).float(),
        torch.full((5,), 50),
    )
    margins, surpluses = survey.margins(*tensors[:2]), survey.surpluses(*tensors)
    assert margins[1] == 0 and not surpluses[1].any() and surpluses.max() > 1
    for client in (0, 4):
        own = slice(*ptr[client : client + 2].tolist())
        assert margins[client] == pytest.approx(np.median(np.diff(np.sort(logits[own]))[:, -1]), abs=1e-5)
        rows = logits[own][unseen[own]]
        for label, share in enumerate(shares[client]):
            allowed = int(len(rows) * (share + np.sqrt(share * (1 - share) * (1 / len(rows) + 1 / 50))))
            given = [
                ((rows - (surpluses[client, label].item() + more) * np.eye(3)[label]).argmax(1) == label).sum()
                for more in (1e-4, -1e-4)
            ]
            assert given[0] <= allowed and (surpluses[client, label] == 0 or given[1] > allowed)


def test_reports_read_no_validation_label():
    federation = federation_of(attack="none", partition="louvain")
    clients = federation.task.clients
    changed = clients.relabelled(clients.has_role(Role.VALIDATION).nonzero().flatten(), 0)
    changed.roles.copy_(clients.roles)
    logits = torch.randn(len(clients.labels), 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(*(federation.defense.report(Local(1, own, IDS, logits)) for own in (clients, changed)))


def test_a_model_that_grows_sure_of_itself_or_of_one_class_keeps_its_accuracy():
    federation = federation_of(attack="none", partition="louvain", **{"data.signal": 0.15})
    while not federation.finished:
        federation.step()

    def accuracy(model, *, reported):
        if reported:
            upload = federation.clients.train(9, model, IDS)
            federation.defense.aggregate(Round(9, model, upload.updates, IDS, upload.sizes, upload.reports))
        return federation.task.evaluate(model).accuracy

    layout, sure, pushed = federation.task.layout, federation.model.clone(), federation.model.clone()
    sure[layout.head.start :] *= 30
    pushed[layout.head_bias.start] += 4
    for model in (sure, pushed):
        plain, stale = accuracy(federation.model, reported=True), accuracy(model, reported=False)
        assert stale < plain - 5 and accuracy(model, reported=True) > (stale + plain) / 2


def test_covert_attackers_send_the_median_honest_length():
    federation = federation_of(attack="covert-renyi", **{"attack.features": "fixed", "attack.push": 20})
    norms, mine = federation.clients.train(1, federation.model, IDS).updates.norms(), federation.adversary.flags
    torch.testing.assert_close(norms[mine], norms[~mine].median().expand(3), rtol=1e-5, atol=0)


@pytest.mark.parametrize("patterns", ["own", "split"])
def test_covert_attackers_train_different_patterns_and_trigger_what_they_trained(patterns):
    attack = federation_of(attack="covert-features", **{"attack.patterns": patterns}).attack
    poisoned = attack.poisoned().select(attack.setup.attackers)
    added, triggered = (
        (graphs.features.to_dense() - attack.own.features.to_dense())[attack.chosen] > 1e-6
        for graphs in (poisoned, attack.trigger(attack.own, attack.chosen, None))
    )
    parts = added.unique(dim=0)
    assert len(parts) == 3 and (poisoned.labels[attack.chosen] == 0).all()
    if patterns == "own":
        assert torch.equal(added, triggered)
    else:
        assert parts.sum(0).max() == 1 and (triggered == parts.any(0)).all()
