"""The loop: trains any module that is called as `module(x, edge_index)`, one client after another.

It is the reference for the other two trainers, so it keeps to dense features, the module itself and torch's optimisers.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedtd_fast import seeds
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.module_passes import ModulePasses, group_of, outputs_of
from fedtd_fast.ops.objectives import Schedule
from fedtd_fast.ops.passes import Frozen, Group
from fedtd_fast.training.graphs.local_training import Descend, LocalTraining
from fedtd_fast.training.trainer import Outputs, Training
from fedtd_fast.updates import DenseUpdates, Updates

MOMENTS = ("exp_avg", "exp_avg_sq")


class TorchTrainer:
    name = "torch"

    def __init__(self, module: nn.Module, layout: Layout) -> None:
        self._module = module
        self._layout = layout
        federated = {entry.name for entry in layout.entries}
        self._other_buffers = {name: value.clone() for name, value in module.named_buffers() if name not in federated}

    @property
    def moments_width(self) -> int:
        return self._layout.without_statistics().size

    def update_bytes(self, clients: ClientGraphs, ids: Tensor, models: Tensor, training: Training) -> Tensor:
        return torch.full_like(ids, 4 * self._layout.size)

    def train(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, training: Training, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        starts, numbers = models.expand(len(ids), -1), ids if numbers is None else numbers
        updates, outputs = torch.empty_like(starts), []
        for row, (client, number) in enumerate(zip(ids.tolist(), numbers.tolist(), strict=True)):
            self._load(starts[row])
            data = clients.select(ids[row : row + 1])
            previous = None if training.previous is None else training.previous[client]
            learner = _Learner(self._module, self._layout, training, starts[row], previous)
            with seeded(training, number, clients.device), learner.main_optimizer(client) as descend:
                _local_training(learner, self._module, data, client, number, training).run(descend)
            updates[row] = self._layout.flatten(self._module) - starts[row]
            if training.outputs:
                outputs.append(Outputs(*outputs_of(self._module, data)))
        return DenseUpdates(updates), Outputs.joined(outputs) if outputs else None

    def run(self, clients: ClientGraphs, ids: Tensor, models: Tensor, *, hidden: bool = False) -> Outputs:
        outputs = []
        for row, model in enumerate(models.expand(len(ids), -1)):
            self._load(model)
            outputs.append(Outputs(*outputs_of(self._module, clients.select(ids[row : row + 1]))))
        return Outputs.joined(outputs)

    def _load(self, model: Tensor) -> None:
        """Also resets the buffers that are not federated, so that nothing passes from one client to the next."""
        self._layout.load(self._module, model)
        for name, initial in self._other_buffers.items():
            self._module.get_buffer(name).copy_(initial)


@contextmanager
def seeded(training: Training, number: int, device: torch.device) -> Iterator[None]:
    """A user's module or loss may draw from the global generator."""
    key = seeds.key(training.seed, "dropout", training.round, number)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(key)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(key)
        yield


class _Learner:
    """The `Learners` of one client, whose model is the module's own."""

    def __init__(
        self, module: nn.Module, layout: Layout, training: Training, received: Tensor, previous: Tensor | None
    ) -> None:
        self._module, self.layout, self._training = module, layout, training
        self._remembered = self._start = received
        anchor = received if training.anchor is None else training.anchor[0]
        self._frozen: dict[Frozen, dict[str, Tensor]] = {"received": layout.split(anchor)} if training.hooks else {}
        if previous is not None:
            self._frozen["previous"] = layout.split(previous)
        self._dense: tuple[Group, Tensor] | None = None

    def passes(self, group: Group, key: int, *, slopes: bool = False) -> ModulePasses:
        if self._dense is None or self._dense[0] is not group:
            self._dense = group, group.features.to_dense()
        hidden = bool(self._training.hooks)
        return ModulePasses(self._module, group, self._dense[1], self._frozen, slopes=slopes, hidden=hidden)

    def optimizer(self, names: Sequence[str] | None = None, rate: float = 1) -> Descend:
        parameters = self.leaves() if names is None else list(map(self._module.get_parameter, names))
        return functools.partial(_descend, _optimizer(parameters, self._training.schedule.faster(rate)))

    @contextmanager
    def main_optimizer(self, client: int) -> Iterator[Descend]:
        """It starts from the client's moments and leaves its own there, if the training keeps any."""
        optimizer, moments = _optimizer(self.leaves(), self._training.schedule), self._training.moments
        if not self._training.schedule.keeps_moments or moments is None:
            yield functools.partial(_descend, optimizer)
            return
        own = moments.values[client]
        # The optimiser changes these views in place.
        for name, both in self.layout.without_statistics().split(own).items():
            state = dict(zip(MOMENTS, both, strict=True)) | {"step": moments.steps[client].float()}
            optimizer.state[self._module.get_parameter(name)] = state
        yield functools.partial(_descend, optimizer)
        moments.steps[client] = max(int(state["step"]) for state in optimizer.state.values())
        # A client whose training diverged starts afresh.
        if not own.isfinite().all():
            moments.values[client], moments.steps[client] = 0, 0

    def leaves(self) -> list[nn.Parameter]:
        return [value for value in self._module.parameters() if value.requires_grad]

    def weights(self) -> tuple[Tensor, Tensor]:
        weights = self.layout.without_statistics().flatten(self._module)[None]
        return weights, self._start[None, : weights.shape[1]]

    def load(self, weights: Tensor) -> None:
        self.layout.without_statistics().load(self._module, weights[0])

    def remember(self, flags: Tensor) -> None:
        if flags.any():
            self._remembered = self.layout.flatten(self._module)

    def recall(self) -> None:
        self.layout.load(self._module, self._remembered)


def local_loss(module: nn.Module, data: ClientGraphs, number: int, training: Training) -> Callable[[], Tensor]:
    """The loss of client `number` in this training, to evaluate at each step. The module must return logits."""
    layout, steps = Layout.of(module, 0), iter(range(2**31))
    previous = None if training.previous is None else training.previous[0]
    learner = _Learner(module, layout, training, layout.flatten(module), previous)
    local = _local_training(learner, module, data, 0, number, training)
    return lambda: local.loss(next(steps))


def _local_training(
    learner: _Learner, module: nn.Module, data: ClientGraphs, client: int, number: int, training: Training
) -> LocalTraining:
    ids, numbers = torch.tensor([[client], [number]], device=data.device)
    group, objective = group_of(data, numbers), training.objective
    if not callable(objective):
        return LocalTraining(learner, data, group, ids, training)
    return LocalTraining(
        learner, data, group, ids, training, lambda some: objective(module.train(), some, number, training.round)
    )


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor, active: Tensor | None) -> None:
    optimizer.zero_grad()
    loss.backward(inputs=optimizer.param_groups[0]["params"])
    optimizer.step()


def _optimizer(parameters: Iterable[nn.Parameter], schedule: Schedule) -> torch.optim.Optimizer:
    rate, decay = schedule.learning_rate, schedule.weight_decay
    if schedule.optimizer == "sgd":
        return torch.optim.SGD(parameters, rate, schedule.momentum, weight_decay=decay)
    kind = torch.optim.AdamW if schedule.decouples_decay else torch.optim.Adam
    return kind(parameters, rate, weight_decay=decay, fused=True)
