"""Subclasses, written for the first release, that override each of its hooks and use what it is handed."""

from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from fedtd_fast.attacks.base import GraphAttack
from fedtd_fast.attacks.samples import Recipe, SampleAttack
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.defenses.base import Defense, Needs, Verdict
from fedtd_fast.defenses.fedavg import FedAvg
from fedtd_fast.defenses.parts import combiners
from fedtd_fast.models.guards import Guard, SimilarEnds
from fedtd_fast.ops.objectives import EnergyShift, LabelPrior, NormCalibration, Perturbation


@dataclass
class Reporting(Defense):
    kinds = ("graph",)
    needs = Needs.REPORTS | Needs.HIDDEN_UNITS | Needs.HISTORY | Needs.ATTACKER_COUNT

    def prepare(self, setup):
        super().prepare(setup)
        self.state["seen"] = torch.zeros(setup.clients)
        self.filter, self.filtered = SimilarEnds(0.05), None

    def training_graphs(self, clients):
        if self.filtered is None or self.filtered[0] is not clients:
            self.filtered = clients, self.filter.filtered(clients)
        return self.filtered[1]

    def objective(self):
        return LabelPrior()

    def report(self, local):
        sizes = local.reporting().ptr.diff().tolist()
        parts = zip(local.logits.split(sizes), local.hidden.split(sizes), strict=True)
        return {"spread": torch.stack([logits.std() + hidden.mean() for logits, hidden in parts])}

    def aggregate(self, round):
        self.state["seen"][round.clients] += self.setup.attacker_count
        return combiners.weighted_mean(round, round.reports["spread"].double() * round.sizes)

    def guard(self):
        return self.filter


@dataclass
class OwnLoss(FedAvg):
    """The loss replaces cross-entropy."""

    def objective(self):
        def loss(module, graph, number, round):
            logits, train = module(graph.features.to_dense(), graph.graph.edge_index()), graph.has_role(Role.TRAIN)
            return functional.cross_entropy(logits[train], graph.labels[train].long(), label_smoothing=0.5)

        return loss


@dataclass
class Shifted(FedAvg):
    def objective(self):
        return EnergyShift(Perturbation(1, 0.1, 0.1, 0.1), 0.5, 0.01, "client", "rms")


@dataclass
class Calibrated(FedAvg):
    needs = Needs.LAYER_NORM

    def objective(self):
        return NormCalibration(2, "paper", 0.01)


@dataclass(frozen=True)
class Rotated(Guard):
    name = "rotated"

    def predict(self, clients, run):
        return run(clients)[0].roll(1, 1)


@dataclass
class Personal(Defense):
    kinds = ("graph",)

    def client_models(self):
        return self.state.get("own")

    def aggregate(self, round):
        own = self.state.setdefault("own", round.model.repeat(self.setup.clients, 1))
        own[round.clients] += round.updates.rows(torch.arange(len(round.updates)))
        return Verdict(own.mean(0))

    def guard(self):
        return Rotated()

    def predict(self, clients, run):
        return super().predict(clients, run).flip(1)


@dataclass
class Validating(Defense):
    needs = Needs.ROOT_DATA | Needs.VALIDATORS | Needs.NOISE_INPUTS

    def aggregate(self, round):
        root, validator, noise = self.setup.root(20), self.setup.validator(0, 5), self.setup.noise(4, round.number)
        models = round.model + round.updates.rows(torch.arange(len(round.updates)))
        losses = torch.stack([functional.cross_entropy(own, validator.labels) for own in validator.logits(models)])
        sizes = noise.activations(models, slice(2))[0].flatten(1).abs().mean(1)
        weights = (-losses - sizes).softmax(0)
        step = round.updates.weighted_sum(weights) + root.train(round.model, round.number)
        return Verdict(round.model + step / 2, weights, weights > 0, losses[:, None])


@dataclass
class Relabelling(GraphAttack):
    def prepare(self, setup):
        super().prepare(setup)
        clients = setup.clients
        mine = torch.isin(clients.graph.graph_of_node(), setup.attackers) & clients.has_role(Role.TRAIN)
        self.graphs = clients.relabelled(mine.nonzero().flatten()[::2], self.target)

    def is_active(self, round):
        return round > 1

    def starting_models(self, models, mine):
        return models.expand(len(mine), -1) * torch.where(mine, 0.9, 1.0)[:, None]

    def poison(self, round, model):
        return self.graphs

    def trigger(self, clients, victims, model):
        return clients.with_edges(clients.ptr.new_empty(2, 0))

    def tamper(self, round, model, updates, mine):
        return updates.scaled(torch.where(mine, 2.0, 1.0))

    def forge(self, round, reports, mine, on_clean_data):
        liars = mine.nonzero().flatten()
        return {name: values.index_copy(0, liars, 3 * on_clean_data()[name]) for name, values in reports.items()}


@dataclass
class Steered(SampleAttack):
    def trigger(self, inputs):
        return inputs.index_fill(-1, torch.tensor([7]), 3.0)

    def test_cases(self, inputs, labels, *, validating):
        return super().test_cases(inputs[::2], labels[::2], validating=validating)

    def withheld(self):
        return self.setup.clients.index % 10 == 0

    def observe(self, model):
        self.state["seen"] = model.abs().mean()

    def adapt(self, round, model, clients, trainer):
        batch = next(trainer.batches(int(clients[0]), round, 0, "adapt"))
        self.state["loss"] = self.target_loss(self.module_at(model)(batch.inputs[0])).detach()

    def train(self, round, starts, clients, trainer):
        warmed = trainer.train(starts, clients, round, Recipe(None, None, None, 1, 0.02, 0.5, 0.01, (), "first"))
        return super().train(round, warmed, clients, trainer)

    def recipe(self):
        def steer(gradients, weights, starts):
            gradients.add_(weights - starts, alpha=float(self.state["loss"] + self.state["seen"]))

        return replace(
            super().recipe(), steer=steer, project=lambda weights, _: weights.clamp_(-0.3, 0.3), drops=(0.5,)
        )

    def poison(self, batch):
        return super().poison(replace(batch, inputs=1.1 * batch.inputs))

    def bait(self, batch):
        return 0.5 * super().bait(batch)

    def victims(self, batch):
        return batch.first(batch.sizes // 2)
