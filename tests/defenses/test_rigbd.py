"""RIGBD's suspects, by hand and on a planted trigger."""

import pytest
import torch

import fedtd_fast
from fedtd_fast import memory
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.defenses.parts.edge_sensitivity import sensitivity
from fedtd_fast.defenses.rigbd import suspected_targets

SMALL = {"clients": 3, "malicious": 0.34, "partition": "louvain", "rounds": 2, "device": "cpu", "data.nodes": 300}
SMALL |= {"attack": "renyi", "attack.features": "fixed", "defense": "rigbd", "defense.steps": 40, "defense.draws": 10}


def test_suspects_end_at_two_other_labels_in_a_row():
    scores = torch.tensor([5.0, 9, 8, 7, 6, 4, 0, 0, 3, 2, 0])
    labels = torch.tensor([3, 1, 2, 1, 0, 1, 1, 0, 4, 0, 4])
    owners = torch.tensor([0, 0, 0, 0, 0, 0, 0, 1, 2, 2, 2])
    assert suspected_targets(scores, labels, owners).tolist() == [-1, 1, 1, 1, -1, -1, -1, -1, 4, -1, -1]
    assert (suspected_targets(0 * scores, labels, owners) == -1).all()


@pytest.fixture(scope="module")
def federation():
    federation = fedtd_fast.Federation(**SMALL)
    federation.step()
    return federation


def test_a_clients_scores_do_not_depend_on_the_others_or_on_the_budget(federation):
    def scores(budget):
        with memory.limited_to(budget):
            return sensitivity(federation.task.clients, federation.task.layout.classes, 0, steps=3, draws=2, drop=0.5)

    torch.testing.assert_close(scores(2**10), scores(10**9), rtol=1e-3, atol=1e-5)


def test_suspects_leave_the_cross_entropy_and_lose_their_label(federation):
    poisoned = federation.attack.poison(1, federation.model)
    kept = federation.defense.training_graphs(poisoned)
    suspects = poisoned.has_role(Role.TRAIN) & ~kept.has_role(Role.TRAIN)
    assert poisoned.owners()[suspects].unique().tolist() == [0, 1, 2]

    def confidence(model):
        logits = federation.task.trainer.run(poisoned, torch.arange(3), model).logits
        return logits.softmax(1).gather(1, poisoned.labels.long().clamp(min=0)[:, None])[suspects].mean()

    plain = fedtd_fast.Federation(**{name: at for name, at in SMALL.items() if "defense" not in name}, defense="fedavg")
    start = plain.model
    plain.step()
    assert confidence(start + federation.updates.columns(0, len(start))) < confidence(
        start + plain.updates.columns(0, len(start))
    )
