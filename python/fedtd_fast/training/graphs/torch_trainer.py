"""The loop: trains any module that is called as `module(x, edge_index)`, one client after another.

It is the reference for the other two trainers, so it keeps to dense features, the module itself and torch's optimisers.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fedtd_fast import seeds
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.module_passes import ModulePasses, group_of, outputs_of
from fedtd_fast.models.norms import calibrated_parameters
from fedtd_fast.ops.objectives import Schedule
from fedtd_fast.ops.passes import Frozen, Group
from fedtd_fast.training.graphs.local_training import Descend, LocalTraining
from fedtd_fast.training.trainer import Lesson, Outputs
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

    def update_bytes(self, clients: ClientGraphs, ids: Tensor, models: Tensor, lesson: Lesson) -> Tensor:
        return torch.full_like(ids, 4 * self._layout.size)

    def train(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, lesson: Lesson, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        starts, numbers = models.expand(len(ids), -1), ids if numbers is None else numbers
        updates, outputs = torch.empty_like(starts), []
        for row, (client, number) in enumerate(zip(ids.tolist(), numbers.tolist(), strict=True)):
            self._load(starts[row])
            data = clients.select(ids[row : row + 1])
            previous = None if lesson.previous is None else lesson.previous[client]
            learner = _Learner(self._module, self._layout, lesson, starts[row], previous)
            with seeded(lesson, number, clients.device), learner.main_optimizer(client) as descend:
                _training(learner, self._module, data, number, lesson).run(descend)
            updates[row] = self._layout.flatten(self._module) - starts[row]
            if lesson.outputs:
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
def seeded(lesson: Lesson, number: int, device: torch.device) -> Iterator[None]:
    """A user's module or loss may draw from the global generator."""
    key = seeds.key(lesson.seed, "dropout", lesson.round, number)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(key)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(key)
        yield


class _Learner:
    """The `Learners` of one client, whose model is the module's own."""

    def __init__(
        self, module: nn.Module, layout: Layout, lesson: Lesson, received: Tensor, previous: Tensor | None
    ) -> None:
        self._module, self._layout, self._lesson, self._remembered = module, layout, lesson, received
        self._frozen: dict[Frozen, dict[str, Tensor]] = {"received": layout.split(received)} if lesson.losses else {}
        if previous is not None:
            self._frozen["previous"] = layout.split(previous)
        self._dense: tuple[Group, Tensor] | None = None

    def passes(self, group: Group, key: int, *, slopes: bool = False) -> ModulePasses:
        if self._dense is None or self._dense[0] is not group:
            self._dense = group, group.features.to_dense()
        hidden = bool(self._lesson.losses)
        return ModulePasses(self._module, group, self._dense[1], self._frozen, slopes=slopes, hidden=hidden)

    def optimizer(self, *, norms_only: bool = False, stride: float = 1) -> Descend:
        parameters = calibrated_parameters(self._module) if norms_only else self.leaves()
        return functools.partial(_descend, _optimizer(parameters, self._lesson.schedule.faster(stride)))

    @contextmanager
    def main_optimizer(self, client: int) -> Iterator[Descend]:
        """It starts from the client's moments and leaves its own there, if the lesson keeps any."""
        optimizer, moments = _optimizer(self.leaves(), self._lesson.schedule), self._lesson.moments
        if not self._lesson.schedule.keeps_moments or moments is None:
            yield functools.partial(_descend, optimizer)
            return
        own = moments.values[client]
        # The optimiser changes these views in place.
        for name, both in self._layout.without_statistics().split(own).items():
            state = dict(zip(MOMENTS, both, strict=True)) | {"step": moments.steps[client].float()}
            optimizer.state[self._module.get_parameter(name)] = state
        yield functools.partial(_descend, optimizer)
        moments.steps[client] = max(int(state["step"]) for state in optimizer.state.values())
        # A client whose training diverged starts afresh.
        if not own.isfinite().all():
            moments.values[client], moments.steps[client] = 0, 0

    def leaves(self) -> list[nn.Parameter]:
        return [value for value in self._module.parameters() if value.requires_grad]

    def remember(self, flags: Tensor) -> None:
        if flags.any():
            self._remembered = self._layout.flatten(self._module)

    def recall(self) -> None:
        self._layout.load(self._module, self._remembered)


def local_loss(module: nn.Module, data: ClientGraphs, number: int, lesson: Lesson) -> Callable[[], Tensor]:
    """The loss of client `number` in this lesson, to evaluate at each step. The module must return logits."""
    layout, steps = Layout.of(module, 0), iter(range(2**31))
    previous = None if lesson.previous is None else lesson.previous[0]
    learner = _Learner(module, layout, lesson, layout.flatten(module), previous)
    training = _training(learner, module, data, number, lesson)
    return lambda: training.loss(next(steps))


def _training(learner: _Learner, module: nn.Module, data: ClientGraphs, number: int, lesson: Lesson) -> LocalTraining:
    group, objective = group_of(data, torch.tensor([number], device=data.device)), lesson.objective
    if not callable(objective):
        return LocalTraining(learner, data, group, lesson, set())
    return LocalTraining(
        learner, data, group, lesson, set(), lambda some: objective(module.train(), some, number, lesson.round)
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
