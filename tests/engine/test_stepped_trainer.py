"""The fused kernel under a user's loss, against the batched trainer's autograd with the same dropout."""

import pickle
from dataclasses import dataclass, replace

import pytest
import torch

from fedtd_fast import Federation, memory, threads
from fedtd_fast.defenses.base import Defense
from fedtd_fast.errors import InputError
from fedtd_fast.models.batched.graph_net import BatchedGraphNet
from fedtd_fast.ops.fused import stepped
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import ClassWeights, LabelPrior, Moments, Schedule
from fedtd_fast.training.graphs.batched_trainer import BatchedTrainer
from fedtd_fast.training.graphs.stepped_trainer import SteppedTrainer
from fedtd_fast.training.hooks import Method, take_logged
from fedtd_fast.training.phases import Hooks
from fedtd_fast.training.trainer import Training
from tests.engine.test_batched_trainer import node_clients
from tests.engine.test_fused_shortcuts import binary_clients
from tests.engine.test_native_trainer import FEATURES, make_clients, make_model

pytestmark = pytest.mark.native

GCN = Network("gcn", FEATURES, 16, 5)
SGD = Schedule(3, "sgd", learning_rate=0.05, weight_decay=0.01)
# Under L2 decay no gradient is pure rounding error, which Adam would turn into a whole step.
KEPT = Schedule(2, "adam-kept", weight_decay=0.1)


def on_logits(step):
    return step.mean_by_client(step.logits.softmax(1)[:, 0] * step.rand())


def on_hidden(step):
    return 0.1 * step.mean_by_client((step.hidden - step.received.hidden + step.previous.hidden).sin().sum(1))


def on_a_head(step):
    return step.mean_by_client(step.matmul_by_client(step.hidden, step.own["head"]).square().mean(1), where=step.train)


def proximal(step):
    return 3 * step.squared_distance


def uneven(step):
    """Its pull depends on the distance, and so on the client."""
    return 5 * (step.squared_distance + 0.1).sqrt()


def sometimes(step):
    return on_logits(step) + on_hidden(step) + proximal(step) if step.number % 2 else None


def late_second_pass(step):
    asks = step.round == 2 and step.number == 1 and 5 in step.clients
    return on_a_head(step) + (step.mean_by_client(step.run().logits[:, 0]) * (step.clients == 5) if asks else 0)


def gradient_penalty(step):
    """Part of this gradient passes through the last layer."""
    score = step.logits.logsumexp(1).sum() + step.hidden.sum()
    (slopes,) = torch.autograd.grad(score, step.hidden, retain_graph=True)
    return step.mean_by_client((slopes * step.hidden).square().sum(1))


def noisy(step):
    return step.mean_by_client((step.logits * torch.randn_like(step.logits)).sum(1))


@dataclass(eq=False)
class Adds(Method):
    loss: object

    def local_loss(self, step):
        self.log("clients", len(step.clients))
        return self.loss(step)


class Shrinks(Method):
    def after_local_step(self, step):
        step.weights.lerp_(step.received, 0.1 * (step.number + 1) + 0.01 * step.clients[:, None])


def two_rounds(make_trainer, network, loss, schedule, clients, ids=None, objective=None, own_models=False, more=()):
    """All that they leave behind."""
    _, layout, model = make_model(network)
    trainer, count = make_trainer(network, layout), len(clients)
    ids = torch.arange(count) if ids is None else ids
    head = torch.linspace(-0.3, 0.3, count * network.hidden_units * 2).view(count, -1, 2)
    hooks, moments = Hooks(Adds(loss), own={"head": head}), Moments.zeros(count, trainer.moments_width, "cpu")
    previous, found = model * torch.linspace(0.5, 1, count)[:, None], []
    for number in (1, 2):
        everyone = (hooks,) * bool(loss) + tuple(map(Hooks, more))
        training = Training(3, number, schedule, objective, bool(loss), bool(loss), moments, everyone, previous)
        updates, outputs = trainer.train(clients, ids, previous[ids] if own_models else model[None], training, ids + 1)
        found += [updates.rows(torch.arange(len(ids))), outputs and outputs.logits, outputs and outputs.hidden]
    return [*found, head, moments.values, moments.steps]


def batched(network, layout):
    return BatchedTrainer(BatchedGraphNet(network), layout)


def kernel_only(network, layout):
    trainer = pickle.loads(pickle.dumps(SteppedTrainer(network, layout)))
    trainer._batched.train = None
    return trainer


def assert_as_batched(*arguments, trainer=kernel_only, **options):
    ours, expected = (two_rounds(make, *arguments, **options) for make in (trainer, batched))
    assert expected[0].abs().max() > 1e-3
    torch.testing.assert_close(ours, expected, atol=3e-5, rtol=1e-3)


@pytest.mark.parametrize("schedule", [SGD, KEPT], ids=["fresh", "kept"])
@pytest.mark.parametrize("loss", [on_logits, on_hidden, on_a_head, proximal, sometimes])
def test_each_kind_of_loss(instruction_set, loss, schedule):
    assert_as_batched(GCN, loss, schedule, node_clients())


@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize(("layers", "residual"), [(2, False), (3, False), (4, True)])
@pytest.mark.parametrize("kind", ["gcn", "sage", "gin"])
def test_each_network(kind, layers, residual, layer_norm):
    network = Network(kind, FEATURES, 32, 5, dropout=0.3, layer_norm=layer_norm, layers=layers, residual=residual)
    assert_as_batched(network, sometimes, replace(SGD, learning_rate=0.002), make_clients([9, 4], 5))


@pytest.mark.parametrize("schedule", [SGD, KEPT], ids=["fresh", "kept"])
@pytest.mark.parametrize("own_models", [False, True])
def test_some_clients_in_runs_of_one_with_terms(schedule, own_models, monkeypatch):
    monkeypatch.setattr(stepped, "RUN_BYTES", 4)
    options = {"ids": torch.tensor([0, 3, 4, 5]), "objective": (LabelPrior(), ClassWeights()), "own_models": own_models}
    assert_as_batched(GCN, sometimes, schedule, node_clients(), **options)


@pytest.mark.parametrize("schedule", [SGD, KEPT], ids=["fresh", "kept"])
@pytest.mark.parametrize("loss", [None, sometimes])
@pytest.mark.parametrize("own_models", [False, True])
@pytest.mark.parametrize("network", [GCN, replace(GCN, kind="sage", layers=3, layer_norm=True)], ids=["gcn", "sage"])
def test_a_hook_changes_the_weights_between_steps(network, own_models, loss, schedule, monkeypatch):
    monkeypatch.setattr(stepped, "RUN_BYTES", 2**17)
    options = {"ids": torch.tensor([0, 3, 4, 5]), "own_models": own_models, "more": [Shrinks()]}
    assert_as_batched(network, loss, schedule, node_clients(), **options)


def test_a_distance_has_its_true_value_and_binary_features_their_tables():
    network = Network("gcn", 63, 16, 3)
    assert_as_batched(network, uneven, KEPT, binary_clients([64, 40], 63))


def test_the_distance_counts_the_rows_that_a_client_does_not_hold():
    def distances(make):
        seen = []
        schedule = replace(SGD, weight_decay=2)
        two_rounds(
            make,
            GCN,
            lambda step: seen.append(step.squared_distance) or proximal(step),
            schedule,
            make_clients([3, 4], 5),
        )
        return torch.stack(seen).detach()

    torch.testing.assert_close(distances(kernel_only), distances(batched), atol=0, rtol=1e-4)


@pytest.mark.parametrize(
    ("network", "loss", "schedule"),
    [
        (GCN, late_second_pass, KEPT),
        (GCN, uneven, SGD),
        (GCN, gradient_penalty, SGD),
        (GCN, noisy, SGD),
        (GCN, on_logits, replace(SGD, upload="best")),
        (replace(GCN, hidden=12), on_hidden, SGD),
        (replace(GCN, kind="gat"), on_hidden, SGD),
        (replace(GCN, layers=1), on_hidden, SGD),
    ],
    ids=["late second pass", "uneven pulls", "gradient", "torch's draws", "best epoch", "padded", "gat", "one layer"],
)
def test_autograd_takes_over_with_nothing_trained_twice(network, loss, schedule, monkeypatch):
    monkeypatch.setattr(stepped, "RUN_BYTES", 4)
    assert_as_batched(network, loss, schedule, make_clients([5, 9, 4, 7, 6], 5), trainer=SteppedTrainer)


def test_an_attempt_that_is_given_up_logs_nothing(monkeypatch):
    _, layout, model = make_model(GCN)
    method = Adds(lambda step: step.mean_by_client(step.run().logits[:, 0]))
    monkeypatch.setattr(stepped, "RUN_BYTES", 4)
    training = Training(0, 1, SGD, hooks=(Hooks(method),))
    SteppedTrainer(GCN, layout).train(make_clients([5, 9], 5), torch.arange(2), model[None], training)
    assert take_logged(method) == {"clients": 2}


def test_a_learned_triggers_dense_rows_train_as_under_autograd(monkeypatch):
    @dataclass
    class Mine(Defense):
        def local_loss(self, step):
            return on_logits(step) + 0.1 * step.mean_by_client(step.hidden.square().mean(1)) + proximal(step)

    options = {"data.nodes": 400, "clients": 3, "rounds": 2, "local_epochs": 2, "device": "cpu", "eval_every": 0}
    options |= {"attack.generator_steps": 2, "train.optimizer": "adam-kept", "train.weight_decay": 0.1}

    def trained():
        federation = Federation(attack="renyi", defense=Mine, **options)
        return [federation.updates.rows(torch.arange(3)) for _ in federation]

    with monkeypatch.context() as patch:
        patch.setattr(BatchedTrainer, "train", None)
        ours = trained()
    monkeypatch.setattr("fedtd_fast.training.graphs.stepped_trainer.can_take_steps", lambda _: False)
    torch.testing.assert_close(ours, trained(), atol=3e-4, rtol=1e-3)


def test_a_client_that_diverges_starts_afresh():
    def overflows(step):
        return step.mean_by_client(step.logits[:, 0]) * torch.tensor([1, torch.inf if step.round == 1 else 1])

    first, _, _, second, _, _, _, moments, steps = two_rounds(
        kernel_only, GCN, overflows, KEPT, make_clients([5, 9], 5)
    )
    assert first.isfinite().all(1).tolist() == [True, False] and second.isfinite().all()
    assert moments.isfinite().all() and steps.tolist() == [4, 2]


def test_threads_that_share_a_client_change_no_bit():
    found = []
    for count in (1, 2):
        with threads.limited_to(count):
            found.append(
                two_rounds(
                    kernel_only,
                    GCN,
                    lambda step: step.sum_by_client(step.hidden[:, 0]) / 999 + proximal(step),
                    SGD,
                    make_clients([2500, 9], 5),
                )
            )
    torch.testing.assert_close(*found, atol=0, rtol=0)


def test_a_client_past_the_budget_is_refused():
    with memory.limited_to(20_000), pytest.raises(InputError, match="memory_budget"):
        two_rounds(kernel_only, GCN, on_logits, SGD, make_clients([300], 5))
