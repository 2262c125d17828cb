"""Trains any module that is called as `module(x, edge_index)`, one client after another, by autograd."""

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from fedtd_fast import seeds
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.engine.graphs.trainer import Lesson, Outputs
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.norms import calibrated_parameters
from fedtd_fast.models.own_graph_net import Net
from fedtd_fast.ops import energy_reference as energies
from fedtd_fast.ops import objectives, random
from fedtd_fast.ops.objectives import EnergyShift, LabelPrior, NormCalibration, Schedule
from fedtd_fast.updates import DenseUpdates, Updates


class TorchTrainer:
    name = "torch"

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self._module = module
        self._layout = layout
        federated = {entry.name for entry in layout.entries}
        self._other_buffers = {name: value.clone() for name, value in module.named_buffers() if name not in federated}

    def update_bytes(self, clients: ClientGraphs, ids: Tensor, models: Tensor, lesson: Lesson) -> Tensor:
        return torch.full_like(ids, 4 * self._layout.size)

    def train(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, lesson: Lesson, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        starts = models.expand(len(ids), -1)
        updates, outputs = torch.empty_like(starts), []
        for row, number in enumerate((ids if numbers is None else numbers).tolist()):
            self._load(starts[row])
            client = _Client(self._module, clients.select(ids[row : row + 1]))
            # A user's module draws its dropout from the global generator.
            with torch.random.fork_rng([clients.device] if clients.device.type == "cuda" else []):
                torch.manual_seed(seeds.key(lesson.seed, "dropout", lesson.round, number))
                self._teach(client, number, lesson)
            updates[row] = self._layout.flatten(self._module) - starts[row]
            if lesson.outputs:
                outputs.append(client.outputs())
        return DenseUpdates(updates), Outputs.joined(outputs) if outputs else None

    def run(self, clients: ClientGraphs, ids: Tensor, models: Tensor, *, hidden: bool = False) -> Outputs:
        outputs = []
        for row, model in enumerate(models.expand(len(ids), -1)):
            self._load(model)
            outputs.append(_Client(self._module, clients.select(ids[row : row + 1])).outputs())
        return Outputs.joined(outputs)

    def _load(self, model: Tensor) -> None:
        """Also resets the buffers that are not federated, so that nothing passes from one client to the next."""
        self._layout.load(self._module, model)
        for name, initial in self._other_buffers.items():
            self._module.get_buffer(name).copy_(initial)

    def _teach(self, client: "_Client", number: int, lesson: Lesson) -> None:
        schedule, objective = lesson.schedule, lesson.objective
        loss = local_loss(self._module, client.data, number, lesson)
        optimizer = _optimizer(self._module.parameters(), schedule)
        choosing = schedule.upload == "best" and bool(client.data.has_role(Role.VALIDATION).any())
        best_hits, best = -1, None
        for _ in range(schedule.steps):
            self._step(optimizer, loss)
            if choosing and (hits := client.validation_hits(isinstance(objective, LabelPrior))) > best_hits:
                best_hits, best = hits, self._layout.flatten(self._module)
        if best is not None:
            self._layout.load(self._module, best)
        if isinstance(objective, NormCalibration):
            self._calibrate(client, number, lesson, objective)

    def _calibrate(self, client: "_Client", number: int, lesson: Lesson, how: NormCalibration) -> None:
        edges = energies.calibration_edges(client.data.graph, random.derive(objectives.run_key(lesson.seed), number))
        for shuffle in how.shuffles(lesson.seed, lesson.round, client.data.features.width):
            loss = functools.partial(client.calibration_loss, how, shuffle.argsort().to(edges.device), edges)
            self._step(_optimizer(calibrated_parameters(self._module), lesson.schedule), loss)
        self._step(_optimizer(self._module.parameters(), lesson.schedule), client.cross_entropy)

    def _step(self, optimizer: torch.optim.Optimizer, loss: Callable[[], Tensor]) -> None:
        self._module.train()
        optimizer.zero_grad()
        loss().backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()


class _Client:
    """One client's data as the module takes them, and its losses."""

    def __init__(self, module: nn.Module, data: ClientGraphs) -> None:
        self.module, self.data = module, data
        self.edges = data.graph.edge_index()

    @functools.cached_property
    def x(self) -> Tensor:
        return self.data.features.to_dense()

    def cross_entropy(self, logits: Tensor | None = None) -> Tensor:
        logits = self.module(self.x, self.edges) if logits is None else logits
        train = self.data.has_role(Role.TRAIN)
        total = nn.functional.cross_entropy(logits[train], self.data.labels[train].long(), reduction="sum")
        return total / train.sum().clamp(min=1)

    def with_energy_shift(self, how: EnergyShift, copies: list[tuple[Tensor, Tensor]]) -> Tensor:
        x = self.x.detach().requires_grad_()
        logits = self.module(x, self.edges)
        stored = self.data.features
        units = self.x.any(0) | (how.features == "all" or len(stored.dense) > 0)
        if how.units == "rms":
            values = stored.values if stored.values.any() else stored.dense
            units = units * (values.square().sum() / values.count_nonzero().clamp(min=1)).sqrt()
        loss = self.cross_entropy(logits)
        for features, edges in copies:
            perturbed = self.module(x + (features - self.x), edges)
            score = energies.shift_score(energies.energy(logits), energies.energy(perturbed), how.softening)
            loss = loss + how.weight * energies.score_loss(score, x, units)
        return loss

    def calibration_loss(self, how: NormCalibration, columns: Tensor, edges: Tensor) -> Tensor:
        x = self.x.detach().requires_grad_()
        clean, shuffled = (
            energies.energy(self.module(x, self.edges)),
            energies.energy(self.module(x[:, columns], edges)),
        )
        return energies.score_loss(
            energies.shift_score(clean, shuffled, how.softening, bracketed=how.score == "paper"), x
        )

    def with_prior(self, logits: Tensor) -> Tensor:
        labels, train = self.data.labels.long(), self.data.has_role(Role.TRAIN)
        return logits + LabelPrior.offsets(labels, train, torch.zeros_like(labels), (1, logits.shape[1]))

    def validation_hits(self, with_prior: bool) -> int:
        logits = self.outputs().logits
        right = (self.with_prior(logits) if with_prior else logits).argmax(1) == self.data.labels
        return int((right & self.data.has_role(Role.VALIDATION)).sum())

    @torch.no_grad()
    def outputs(self) -> Outputs:
        """A bare module has no hidden units that we know of, so its logits stand in for them."""
        module = self.module.eval()
        if isinstance(module, Net):
            return Outputs(*module.run(self.data.features, self.edges))
        logits = module(self.x, self.edges)
        return Outputs(logits, logits)


def local_loss(module: nn.Module, data: ClientGraphs, number: int, lesson: Lesson) -> Callable[[], Tensor]:
    """The loss of client `number` in this lesson, to evaluate at each step. The module must return logits."""
    client, objective = _Client(module, data), lesson.objective
    if isinstance(objective, EnergyShift):
        key = random.derive(objectives.round_key(lesson.seed, lesson.round), number)
        copies = energies.perturbed_copies(data.graph, data.features, objective.perturbation, key)
        return functools.partial(client.with_energy_shift, objective, copies)
    if isinstance(objective, LabelPrior):
        return lambda: client.cross_entropy(client.with_prior(module(client.x, client.edges)))
    if callable(objective):
        return functools.partial(objective, module, data, number, lesson.round)
    return client.cross_entropy


def _optimizer(parameters: Iterable[nn.Parameter], schedule: Schedule) -> torch.optim.Optimizer:
    kind = torch.optim.AdamW if schedule.optimizer == "adamw" else torch.optim.Adam
    trainable = [value for value in parameters if value.requires_grad]
    return kind(trainable, schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True)
