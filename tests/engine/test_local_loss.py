"""The `local_loss` hook of defenses and attacks on graphs, as a run calls it."""

from dataclasses import dataclass

import pytest
import torch

import fedtd_fast
from examples.fedprox import FedProx
from examples.moon import Moon
from fedtd_fast import InputError
from fedtd_fast.attacks.base import GraphAttack
from fedtd_fast.config import Config
from fedtd_fast.defenses.base import Defense
from fedtd_fast.engine.federation import Federation

TINY = {"clients": 4, "rounds": 2, "local_epochs": 2, "attack": "none", "device": "cpu", "model.dropout": 0}
TINY |= {"data.nodes": 80, "data.classes": 3, "data.features": 12, "data.words": 4, "train.optimizer": "sgd"}


def run(defense, **more):
    return fedtd_fast.run(**TINY | {"defense": defense} | more)


def federation(defense, **more):
    return Federation(Config.from_options(TINY | {"defense": defense} | more))


def defense_with(loss):
    return dataclass(type("Mine", (Defense,), {"local_loss": lambda self, step: loss(step)}))


def cross_entropy(step):
    losses = torch.nn.functional.cross_entropy(step.logits, step.labels.clamp(min=0), reduction="none")
    return step.mean_by_client(losses, where=step.train)


@pytest.mark.parametrize("engine", ["auto", "torch"])
def test_the_loss_is_added_to_cross_entropy(engine):
    """Under SGD, cross-entropy twice is a doubled learning rate, which the fused trainer can check."""
    plain = {"train.weight_decay": 0}
    ours = run(defense_with(cross_entropy), engine=engine, **plain)
    assert ours.engine == ("batched" if engine == "auto" else "torch")
    torch.testing.assert_close(ours.model, run("fedavg", **plain, **{"train.learning_rate": 0.02}).model)


def test_fedprox_is_its_formula():
    """From w₀, two steps of plain SGD give FedAvg's model less rate x μ x (w₁ - w₀)."""
    plain = {"rounds": 1, "train.momentum": 0, "train.learning_rate": 0.1}
    first, second = (federation("fedavg", **plain, local_epochs=steps) for steps in (1, 2))
    ours, start = federation(FedProx, **plain, **{"defense.mu": 3}), first.model
    for one in (first, second, ours):
        one.step()
    torch.testing.assert_close(ours.model, second.model - 0.3 * (first.model - start), atol=1e-6, rtol=0)


def test_a_client_gets_back_its_last_model_and_what_the_server_sent():
    seen = {}

    @dataclass
    class Watching(Defense):
        keeps_previous_model = True

        def broadcast(self):
            return {"rounds": torch.tensor(len(played.history))}

        def local_loss(self, step):
            assert step.sent["rounds"] == step.round - 1
            seen[step.round] = step.clients, step.received.logits, step.previous.logits, step.owner

    played, trained = federation(Watching, participation=0.5, rounds=6), {}
    for number in range(1, 7):
        start = played.model
        played.step()
        ids, received, previous, owner = seen[number]
        for place, client in enumerate(ids.tolist()):
            torch.testing.assert_close(previous[owner == place], trained.get(client, received[owner == place]))
        plain = federation("fedavg")
        models = start + plain.clients.train(number, start, ids).updates.rows(torch.arange(2))
        logits = plain.task.trainer.run(plain.task.clients, ids, models).logits
        trained |= {client: logits[owner == place] for place, client in enumerate(ids.tolist())}


def test_moon_and_kept_moments_resume_bit_for_bit():
    first, second = (federation(Moon, participation=0.5, **{"train.optimizer": "adamw-kept"}) for _ in range(2))
    first.step()
    second.restore(first.state(), first.history)
    for one in (first, second):
        one.step()
    assert first.state()["task.moment_steps"].sum() == 8
    torch.testing.assert_close(first.state(), second.state(), rtol=0, atol=0)


def test_an_attacks_loss_reaches_attackers_only_while_they_are_active():
    seen = []

    @dataclass
    class Lazy(GraphAttack):
        def poison(self, round, model):
            return self.setup.clients

        def trigger(self, clients, victims, model):
            return clients

        def local_loss(self, step):
            seen.append((step.round, step.clients.tolist()))
            return -cross_entropy(step)

    played = federation("fedavg", attack=Lazy, malicious=0.5, **{"attack.first_round": 2, "train.weight_decay": 0})
    attackers, everyone = played.attack.setup.attackers, torch.arange(4)
    result = played.result()
    assert result.engine == "batched" and "Lazy.local_loss; honest clients are native" in result.engine_reason
    assert (played.clients.train(1, played.model, everyone).updates.norms() > 1e-3).all() and not seen
    assert torch.equal(
        played.clients.train(2, played.model, everyone).updates.norms() < 1e-6, torch.isin(everyone, attackers)
    )
    assert seen == [(2, attackers.tolist())] * 2


def overwriting(step):
    shares = step.logits.exp()
    return step.mean_by_client(shares.add_(1).sum(1))


@pytest.mark.parametrize("engine", ["auto", "torch"])
@pytest.mark.parametrize(
    ("loss", "cause"),
    [
        (lambda step: step.logits.mean(), r"one value per client, of shape \(\d,\), but returned shape \(\)"),
        (lambda step: step.logits.sum(1), "one value per client"),
        (lambda step: 0.5, "but returned a float"),
        (lambda step: cross_entropy(step).detach(), "no gradient"),
        (lambda step: torch.ones(len(step.clients), requires_grad=True) * 2, "no gradient in the model"),
        (lambda step: step.logit, "failed in round 1: AttributeError"),
        (lambda step: step.mean_by_client(step.logits[step.train, 0]), "where=flags"),
        (lambda step: step.previous, "keeps_previous_model = True"),
        (lambda step: step.run(step.edge_index + 10**6), "names a node outside"),
        (lambda step: step.run(step.edge_index[[0, 0]]), "has a loop"),
        (lambda step: step.run(features=step.logits), "the features must be"),
        (overwriting, "failed in round 1: .*inplace"),
    ],
)
def test_a_bad_loss_is_named_in_the_first_round(loss, cause, engine):
    with pytest.raises(InputError, match=f"Mine.local_loss.*{cause}"):
        federation(defense_with(loss), engine=engine).step()


def test_a_loss_that_spans_clients_is_refused_unless_they_train_one_at_a_time():
    spanning = defense_with(lambda step: step.mean_by_client((step.hidden - step.hidden.mean(0)).square().sum(1)))
    with pytest.raises(InputError, match=r"Mine\.local_loss gives a client a value that depends on other clients"):
        run(spanning)
    assert run(spanning, engine="torch").non_finite == 0


def test_the_fused_engine_refuses_a_loss_of_ones_own():
    with pytest.raises(InputError, match=r"no fused kernel for FedProx\.local_loss"):
        run(FedProx, engine="native")


@pytest.mark.parametrize("defense", [FedProx, Moon, "fggp"])
def test_a_gpu_gives_the_same_model(gpu, defense):
    here, there = (run(defense, device=device, clients=2, **{"model.dropout": 0.5}) for device in ("cpu", "cuda"))
    torch.testing.assert_close(there.model, here.model)
