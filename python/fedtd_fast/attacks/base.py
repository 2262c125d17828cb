"""What an attack may do: poison data, tamper with its own updates and reports, and trigger test inputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from fedtd_fast import memory, seeds
from fedtd_fast.config import Kind
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.models.guards import Run
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.mirror import mirrored, on_host, positions
from fedtd_fast.settings import Count, Finite, Index
from fedtd_fast.training.hooks import Method
from fedtd_fast.training.step import Step as Step
from fedtd_fast.updates import Updates

Reports = dict[str, Tensor]
INFLATION = 1000


@dataclass(frozen=True)
class AttackSetup:
    """What attackers know before the first round. `attackers` holds their client numbers, ascending.

    `clients` is the clean training data. `module` is a copy of the model, to load with `layout.load(module, model)`.
    On graphs, `predict(graphs, run)` is the defense's way from the model to class scores, its present guard included.
    """

    clients: Any
    attackers: Tensor
    classes: int
    module: nn.Module
    layout: Layout
    seed: int
    predict: Callable[[ClientGraphs, Run], Tensor] = field(default=lambda graphs, run: run(graphs)[0], kw_only=True)


@dataclass
class Attack(Method):
    """The fields are the `attack.*` settings. Whatever changes between rounds goes in `state`, which is checkpointed.

    Rounds count from 1. Outside `first_round` to `last_round`, attackers behave as honest clients do.
    `local_loss` sees attackers only, and adds to whatever loss the defense gives them.
    """

    HOOKS = (*Method.HOOKS, "tamper", "forge")

    kinds: ClassVar[tuple[Kind, ...]] = ("graph", "whole-graph", "image", "table")
    # Without one, the same inputs "with no trigger" are no baseline for the attack's success.
    has_trigger: ClassVar[bool] = True

    target: Index = 0
    """The class that triggered inputs should get, by number or name."""
    count_target: bool = field(default=False, kw_only=True)
    """Whether `attack_success` counts inputs that truly have the target class, as the papers on nodes do."""
    first_round: Count = 1
    """Before it, attackers behave as honest clients. Success is measured in any round."""
    last_round: Count | None = None
    """After it they are honest again, though a kept optimiser's moments carry over. Unset, the run's last."""
    scale: Finite = 1.0
    """Attackers multiply their updates by this."""
    report: Literal["honest", "clean", "mimic", "collude", "inflate"] = "honest"
    """What attackers tell a defense that asks: the `honest` report, that of their `clean` graph, an honest client's
    (`mimic`), all the same one (`collude`), or a thousand times the truth (`inflate`)."""

    setup: AttackSetup = field(init=False, repr=False)
    state: dict[str, Tensor] = field(init=False, repr=False, default_factory=dict)
    result_notes: tuple[str, ...] = field(init=False, repr=False, default=())

    def prepare(self, setup: AttackSetup) -> None:
        """Checks the settings against the data and does the work that precedes the first round."""
        if self.target >= setup.classes:
            raise InputError(f"attack.target is {self.target}, but the classes are 0 to {setup.classes - 1}.")
        if self.last_round is not None and self.last_round < self.first_round:
            raise InputError(f"attack.last_round ({self.last_round}) precedes attack.first_round ({self.first_round}).")
        self.setup = setup

    def is_active(self, round: int) -> bool:
        return self.first_round <= round <= (self.last_round or round)

    def tamper(self, round: int, model: Tensor, updates: Updates, mine: Tensor) -> Updates:
        """Changes the attackers' updates, which `mine` marks among the round's participants."""
        return updates if self.scale == 1 else updates.scaled(torch.where(mine, self.scale, 1.0))

    def forge(self, round: int, reports: Reports, mine: Tensor, on_clean_data: Callable[[], Reports]) -> Reports:
        """Changes the attackers' reports. `on_clean_data()` gives those their models would earn without the poison."""
        if self.report == "honest" or not reports:
            return reports
        liars, honest = positions(on_host(mine), mine.device), positions(~on_host(mine), mine.device)
        if self.report == "collude":
            forged = {name: values[liars[:1].expand(len(liars))] for name, values in reports.items()}
        elif self.report == "inflate":
            forged = {name: self._inflated(values[liars]) for name, values in reports.items()}
        elif self.report == "mimic" and len(honest):
            rng = seeds.torch_rng(self.setup.seed, "mimic", round)
            picks = torch.randint(len(honest), (len(liars),), generator=rng)
            forged = {name: values[honest[mirrored(picks, honest.device)]] for name, values in reports.items()}
        else:
            forged = on_clean_data()
        return {name: true.index_copy(0, liars, _padded_like(forged[name], true)) for name, true in reports.items()}

    def _inflated(self, values: Tensor) -> Tensor:
        """Of a report with one value per class, only the target's is kept."""
        if values.shape[1:] == (self.setup.classes,):
            values = values * (torch.arange(self.setup.classes, device=values.device) == self.target)
        return INFLATION * values.abs()


@dataclass
class NoAttack(Attack):
    """Every client is honest, whatever `malicious` says."""


@dataclass
class GraphAttack(Attack, ABC):
    kinds: ClassVar[tuple[Kind, ...]] = ("graph",)

    push: Annotated[float, Field(ge=0, le=1000)] = 0.0
    """Attackers train with the target's logit lowered by this, so they learn to raise it everywhere, whatever the
    defense's loss. Memory then holds a model per client."""

    def prepare(self, setup: AttackSetup) -> None:
        if self.push and setup.layout.head_bias is None:
            raise InputError("attack.push shifts the bias of the model's output, but the model has none.")
        super().prepare(setup)

    def starting_models(self, models: Tensor, mine: Tensor) -> Tensor:
        """What the round's participants train from. With the target's logit `push` too low, attackers learn to raise
        it on every node, whatever loss the defense gives them."""
        if not self.push or (bias := self.setup.layout.head_bias) is None:
            return models
        memory.require(4 * len(mine) * models.shape[1], "attack.push, which gives every client a model of its own,")
        starts = models.expand(len(mine), -1).clone()
        starts[:, bias.start + self.target] -= self.push * mine
        return starts

    @abstractmethod
    def poison(self, round: int, model: Tensor) -> ClientGraphs:
        """All clients' training graphs for this round. Return the same object again while nothing has changed."""

    @abstractmethod
    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        """The attackers' test graphs, with `victims` triggered. Client i of `clients` is `setup.attackers[i]`.

        New nodes must have no role, and existing nodes must keep their order, roles and labels.
        """


def _padded_like(values: Tensor, like: Tensor) -> Tensor:
    """A report with one value per node is shorter on a graph that has no trigger nodes."""
    return values if values.dim() < 2 else nn.functional.pad(values, (0, like.shape[-1] - values.shape[-1]))
