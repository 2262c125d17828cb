"""How `fedtd-guard` calibrates its votes, and the attackers who aim at it."""

import numpy as np
import pytest
import torch

from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.defenses.base import Local, Round
from fedtd_fast.defenses.parts import survey
from fedtd_fast.engine.federation import Federation
from fedtd_fast.ops import ragged

TEN = {"defense": "fedtd-guard", "attack": "own-features", "rounds": 8, "eval_every": 0, "device": "cpu"}
TEN |= {"data.nodes": 2000, "data.classes": 5, "data.features": 400, "data.words": 20}
IDS = torch.arange(10)


def federation_of(**options):
    return Federation(Config.from_options(TEN | options))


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
