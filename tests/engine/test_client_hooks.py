"""A client's own parameters, phases and hooks, on every task and trainer, against plain torch."""

import copy
import runpy
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedtd_fast import Federation, InputError
from fedtd_fast.attacks.own_features import OwnFeatures
from fedtd_fast.defenses.base import Defense, Needs, Phase
from tests.toy_samples import Table, played, toy

EXAMPLES = Path(__file__).parents[2] / "examples"
PLAIN = {"train.optimizer": "sgd", "train.learning_rate": 0.1, "train.weight_decay": 0.01, "model.dropout": 0}
RUN = {"attack": "none", "clients": 3, "rounds": 2, "local_epochs": 2, "device": "cpu", "eval_every": 0}
JOBS = ["nodes", "nodes in the loop", "table", "table in the loop"]


def federation(job, defense, **options):
    options = RUN | PLAIN | {"defense": defense} | ({"engine": "torch"} if "loop" in job else {}) | options
    if job.startswith("table"):
        return toy(Table, {"train.batch_size": 1000, "model.hidden": "8"}, **options)
    if job.startswith("graphs"):
        return Federation(dataset=molecules(), **options | {"train.batch_size": 4, "model.hidden": 8})
    return Federation(**{"data.nodes": 120, "data.features": 20, "model.hidden": 8} | options)


def molecules():
    from torch_geometric.data import Data

    rng, ring = torch.Generator().manual_seed(0), torch.stack([torch.arange(5), torch.arange(5).roll(1)])
    return [Data(torch.rand(5, 3, generator=rng), ring, y=torch.tensor([number % 2])) for number in range(50)]


def client_pass(task, client):
    """A function from a module to the client's logits, with its labels and its training rows."""
    own = task.clients.select(torch.tensor([client]))
    if hasattr(own, "inputs"):
        return (lambda net: net(own.inputs)), own.labels, torch.ones_like(own.labels, dtype=torch.bool)
    return (lambda net: net(own.features.to_dense(), own.graph.edge_index())), own.labels.long(), own.roles == 1


@dataclass
class Everything(Defense):
    def local_parameters(self):
        return {"shift": torch.ones(self.setup.layout.classes)}

    def local_loss(self, step):
        return step.mean_by_client((step.logits - step.own["shift"][step.owner]).square().mean(1))

    def local_phases(self):
        return [Phase(self.spread, 2, [self.setup.layout.head.name], rate=0.5), Phase()]

    def spread(self, step):
        return step.mean_by_client(step.logits.square().mean(1))

    def after_local_step(self, step):
        step.weights.lerp_(step.received, 0.1)

    def before_upload(self, round, clients, updates):
        return updates.scaled(1.0 + clients)


@pytest.mark.parametrize("job", JOBS)
def test_all_hooks_together_are_plain_torch(job):
    ours = federation(job, Everything)
    task, shifts = ours.task, [torch.ones(ours.task.layout.classes, requires_grad=True) for _ in range(3)]
    for _ in range(2):
        start, expected = ours.model, []
        for client, shift in enumerate(shifts):
            net, (logits_of, labels, train) = copy.deepcopy(task.module), client_pass(task, client)
            task.layout.load(net, start)
            head = net.get_parameter(task.layout.head.name)
            for phase, trained, rate, steps in (
                (0, [*net.parameters(), shift], 0.1, 2),
                (1, [head], 0.05, 2),
                (2, [*net.parameters()], 0.1, 1),
            ):
                optimizer = torch.optim.SGD(trained, rate, 0.9, weight_decay=0.01)
                for _ in range(steps):
                    logits = logits_of(net)
                    usual = cross_entropy(logits[train], labels[train])
                    optimizer.zero_grad()
                    (usual + (logits - shift).square().mean(), logits.square().mean(), usual)[phase].backward()
                    optimizer.step()
                    task.layout.load(net, task.layout.flatten(net).lerp(start, 0.1))
            expected.append((1 + client) * (task.layout.flatten(net) - start))
        ours.step()
        torch.testing.assert_close(ours.updates.rows(torch.arange(3)), torch.stack(expected), atol=1e-5, rtol=0)
        torch.testing.assert_close(ours.state()["task.defense everything/shift"], torch.stack(shifts).detach())


def test_on_whole_graphs_a_batch_of_clients_trains_as_in_the_loop():
    batched, loop = (played(federation(job, Everything)) for job in ("graphs", "graphs in the loop"))
    assert (batched.result().engine, loop.result().engine) == ("batched", "torch")
    torch.testing.assert_close(batched.state(), loop.state(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("job", ["nodes", "graphs", "table"])
@pytest.mark.parametrize("name", ["moon.py:Moon", "fedper.py:FedPer", "second_phase.py:SoftHead"])
def test_the_examples_are_short_change_the_training_and_stay_out_of_the_loop(job, name):
    assert len((EXAMPLES / name.partition(":")[0]).read_text().splitlines()) <= 30
    ours, plain = (played(federation(job, defense)) for defense in (f"{EXAMPLES}/{name}", "fedavg"))
    assert ours.result().engine != "torch" and (ours.model - plain.model).abs().max() > 1e-4
    if "moon" in name:
        assert not torch.equal(ours.state()["task.defense moon/head"][0], torch.eye(8, 32))


@pytest.mark.parametrize("job", ["nodes", "graphs", "table"])
def test_private_parameters_are_fedpers(job):
    asked = played(federation(job, f"{EXAMPLES}/fedper.py:FedPer"))
    built_in = played(federation(job, "fedavg", **{"train.personalize": "fedper"}))
    assert torch.equal(asked.model, built_in.model) and asked.evaluate() == built_in.evaluate()
    head = asked.task.layout.head
    assert not asked.updates.columns(head.start, head.stop).any() and asked.state()["task.own"].std(0).sum() > 0


@pytest.mark.parametrize("job", ["nodes", "nodes in the loop"])
def test_ditto_on_nodes_descends_its_papers_objective(job):
    ours = federation(job, "fedavg", **{"train.personalize": "ditto", "train.ditto_lambda": 3})
    net, (logits_of, labels, train) = copy.deepcopy(ours.task.module), client_pass(ours.task, 1)
    for _ in range(2):
        optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9, weight_decay=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            distance = (nn.utils.parameters_to_vector(net.parameters()) - ours.model).square().sum()
            (cross_entropy(logits_of(net)[train], labels[train]) + 1.5 * distance).backward()
            optimizer.step()
        ours.step()
    torch.testing.assert_close(ours.state()["task.ditto"][1], ours.task.layout.flatten(net))


@pytest.mark.parametrize("job", ["nodes", "graphs"])
def test_a_warm_up_on_graphs_is_fedavg_and_fine_tuning_is_one_more_training(job):
    whole = {"train.batch_size": 100} if job == "graphs" else {}
    warmed, plain = (federation(job, "fedavg", **{"train.warmup_rounds": rounds}) for rounds in (2, 0))
    if not whole:
        torch.testing.assert_close(warmed.model, played(plain).model)
    assert not torch.equal(warmed.model, warmed.task.untrained)
    tuned = federation(job, "fedavg", **{"train.personalize": "fine-tune"})
    ids = torch.arange(3)
    expected = tuned.model + tuned.clients.train(0, tuned.model, ids).updates.rows(ids)
    torch.testing.assert_close(tuned.clients.models.for_scoring(tuned.model)(ids), expected)
    assert tuned.evaluate()["accuracy"] is not None


@pytest.mark.parametrize("received", [False, True])
def test_clients_report_on_tables_too(received):
    class Reporting(Defense):
        needs = Needs.REPORTS | Needs.HIDDEN_UNITS | (Needs.RECEIVED_OUTPUTS if received else Needs.NOTHING)

        def broadcast(self):
            return {"scale": torch.tensor(2.0)}

        def report(self, local):
            assert local.hidden.shape == (len(local.logits), self.setup.hidden_units)
            sums = torch.zeros(len(local.ids)).index_add(0, local.reporting().owners(), local.logits[:, 0])
            return {"sums": local.sent["scale"] * sums}

        def aggregate(self, round):
            self.state = dict(round.reports)
            return super().aggregate(round)

    ours = federation("table", Reporting)
    start, _, net = ours.model, ours.step(), copy.deepcopy(ours.task.module)
    ours.task.layout.load(net, start if received else start + ours.updates.rows(torch.tensor([1]))[0])
    torch.testing.assert_close(
        ours.defense.state["sums"][1], 2 * client_pass(ours.task, 1)[0](net)[:, 0].sum().detach()
    )


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("made", ["once", "in each step"])
def test_a_trainable_tensor_that_nobody_trains_is_an_error(job, made):
    head = nn.Linear(8, 4)

    class Forgotten(Defense):
        def local_loss(self, step):
            return step.mean_by_client((head if made == "once" else nn.Linear(8, 4))(step.hidden).square().mean(1))

    with pytest.raises(InputError, match=r"Forgotten.local_loss uses a trainable tensor .* local_parameters"):
        federation(job, Forgotten).step()


def test_a_loss_may_differentiate_in_a_tensor_of_its_own():
    class Adversarial(Defense):
        def local_loss(self, step):
            shift = torch.zeros_like(step.logits, requires_grad=True)
            (slopes,) = torch.autograd.grad((step.logits + shift).logsumexp(1).sum(), shift, create_graph=True)
            return step.mean_by_client(slopes.square().sum(1))

    assert played(federation("nodes", Adversarial)).result().non_finite == 0


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"local_phases": lambda self: [Phase(parameters=["wieght2"])]}, "Did you mean 'weight2'"),
        ({"local_phases": lambda self: Phase()}, "must return a list of Phase"),
        ({"local_phases": lambda self: [Phase(epochs=-1)]}, "Phase.epochs"),
        ({"local_parameters": lambda self: nn.Linear(2, 2)}, "must return a dict of tensors"),
        ({"after_local_step": lambda self, step: step.weights * 2}, "in place"),
        ({"before_upload": lambda self, round, clients, updates: updates.norms()}, "must return updates"),
        ({"private_parameters": lambda self, layout: ["head"]}, "unknown parameter 'head'"),
    ],
)
def test_a_hook_that_is_misused_is_named(hooks, message):
    with pytest.raises(InputError, match=message):
        federation("nodes", type("Mine", (Defense,), hooks)).step()


@pytest.mark.parametrize("model", ["gcn", "sage"])
def test_attackers_with_a_hook_keep_the_fused_trainers_moments(model):
    @dataclass
    class Idle(OwnFeatures):
        def local_loss(self, step):
            return 0 * step.mean_by_client(step.logits[:, 0])

    options = {"train.optimizer": "adam-kept", "train.learning_rate": 0.01, "rounds": 4, "model": model}
    options |= {"attack.first_round": 2, "attack.last_round": 3}
    apart, fused = (played(federation("nodes", "fedavg", attack=attack, **options)) for attack in (Idle, OwnFeatures))
    assert (apart.result().engine, fused.result().engine) == ("batched", "native")
    torch.testing.assert_close(apart.model, fused.model, atol=2e-5, rtol=0)


def test_the_example_that_watches_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = runpy.run_path(str(EXAMPLES / "watch.py"))["result"]
    assert result.cut_short and len(Path("rounds.csv").read_text().splitlines()) == 1 + len(result.history) < 100


@pytest.mark.parametrize("job", ["nodes", "graphs", "table"])
def test_a_product_by_client_is_an_einsum(job):
    @dataclass
    class Projected(Defense):
        plain: bool = False

        def local_parameters(self):
            return {"head": torch.eye(self.setup.hidden_units, 5)}

        def local_loss(self, step):
            if self.plain:
                return step.mean_by_client(torch.einsum("nh,nhp->np", step.hidden, step.own["head"][step.owner])[:, 1])
            return step.mean_by_client(step.matmul_by_client(step.hidden, step.own["head"])[:, 1])

    torch.testing.assert_close(*(played(federation(job, Projected(plain))).state() for plain in (False, True)))


def test_a_hook_for_graphs_is_not_dropped_in_silence_on_a_table():
    class Mine(Defense):
        def predict(self, clients, run):
            return run(clients)[0]

    assert "Mine.predict works only on graphs, and was not used." in federation("table", Mine).result().notes
