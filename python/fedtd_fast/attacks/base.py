"""What an attack may do: poison data, tamper with its own updates and reports, and trigger test inputs."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Annotated, Any, ClassVar, Literal, get_args

import torch
from pydantic import Field
from torch import Tensor, nn

from fedtd_fast import memory, seeds
from fedtd_fast.attacks.crafts.constraints import ConstrainedAndScaled, Masked, Projected, Scaled
from fedtd_fast.attacks.crafts.craft import Craft
from fedtd_fast.attacks.crafts.disguises import SharedMean, WithinDeviations, WithinDiameter
from fedtd_fast.attacks.crafts.tailored import Tailored
from fedtd_fast.attacks.knowledge import Crafted, Knowledge, Level, Reads, padded_like
from fedtd_fast.attacks.knowledge import Reports as Reports
from fedtd_fast.config import Kind
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.models.guards import Run
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.mirror import mirrored, on_host, positions
from fedtd_fast.settings import Count, Finite, Index, NonNegative, Positive, Share
from fedtd_fast.training.hooks import Method
from fedtd_fast.training.step import Step as Step
from fedtd_fast.updates import Updates

INFLATION = 1000
CraftName = Literal["plain", "shared", "alie", "min-max", "pgd", "constrain", "neurotoxin", "tailored"]


@dataclass(frozen=True)
class AttackSetup:
    """What attackers know before the first round. `attackers` holds their client numbers, ascending.

    `clients` is the clean training data. `module` is a copy of the model, to load with `layout.load(module, model)`.
    On graphs, `predict(graphs, run)` is the defense's way from the model to class scores, its present guard included
    unless `attack.knowledge` is `own`. `test_rows` counts the rows of each client that `clients` leaves out.
    """

    clients: Any
    attackers: Tensor
    classes: int
    module: nn.Module
    layout: Layout
    seed: int
    predict: Callable[[ClientGraphs, Run], Tensor] = field(default=lambda graphs, run: run(graphs)[0], kw_only=True)
    test_rows: Tensor | None = field(default=None, kw_only=True)


@dataclass
class Attack(Method):
    """The fields are the `attack.*` settings. Whatever changes between rounds goes in `state`, which is checkpointed.

    Rounds count from 1. Outside `first_round` to `last_round`, attackers behave as honest clients do.
    `local_loss` sees attackers only, and adds to whatever loss the defense gives them.
    """

    HOOKS = (*Method.HOOKS, "crafted", "tamper", "forge")

    kinds: ClassVar[tuple[Kind, ...]] = get_args(Kind)
    # Without one, the same inputs "with no trigger" are no baseline for the attack's success.
    has_trigger: ClassVar[bool] = True
    # An attack on accuracy has none. It poisons no data, and has no success to score.
    has_target: ClassVar[bool] = True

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
    _: KW_ONLY
    knowledge: Level | None = None
    """Attackers know their `own` data and updates, also the defense's `rule`, or also the round's honest `updates`.
    Unset, `own`, or what another setting needs: `rule` for `adaptive`, and `updates` for `report=mimic`."""
    obeys: bool = True
    """False lets attackers skip what the defense asks of clients, such as losses or noise. They still report."""
    craft: CraftName = "plain"
    """How attackers shape the updates that they send."""
    craft_z: NonNegative = 1.5
    """For `alie`: how many standard deviations a coordinate may lie from the references' mean."""
    craft_bound: Positive | None = None
    """For `pgd` and `constrain`: the longest update. Unset, the defense's `bound` if attackers know it, or else the
    references' median length."""
    craft_alpha: Annotated[float, Field(gt=0, le=1)] = 1.0
    """For `constrain`: the weight of cross-entropy. The rest is that of the distance from the global model."""
    craft_kept: Share = 0.95
    """For `neurotoxin`: the share of the coordinates that is trained."""
    craft_strength: Positive = 2.0
    """For `tailored`: the largest multiple of the poison that is tried. Much more than 2 costs accuracy."""
    craft_guess: str = "multi-krum"
    """For `tailored`: the rule that attackers assume when `knowledge` is `own`."""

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

    def settle_knowledge(self) -> None:
        """Sets `knowledge` to the level that the attack will really have. The engine calls it before `prepare`."""
        if hooks := sorted(self.hooks & {"tamper", "forge"}):
            if self.knowledge != "updates":
                self.result_notes += (
                    f"{type(self).__name__}.{hooks[-1]} sees what honest clients send, so attack.knowledge is updates.",
                )
            self.knowledge = "updates"
        self.knowledge = self.knowledge or self.usual_knowledge()

    def usual_knowledge(self) -> Level:
        return "updates" if self.report == "mimic" else "own"

    @property
    def reads(self) -> Reads:
        """What `crafted` and `forge` need beside the attackers' own updates and reports."""
        return self.crafter.reads | (Reads.REFERENCES if self.report == "mimic" else Reads.NOTHING)

    @functools.cached_property
    def crafter(self) -> Craft:
        return self.make_craft()

    def make_craft(self) -> Craft:
        match self.craft:
            case "alie":
                return WithinDeviations(self.craft_z)
            case "tailored":
                return Tailored(self.craft_strength)
            case "pgd":
                return Projected(self.craft_bound, self.scale)
            case "constrain" if self.craft_alpha < 1:
                return ConstrainedAndScaled(self.craft_bound, alpha=self.craft_alpha)
            case "constrain":
                return Scaled(self.craft_bound)
            case "neurotoxin":
                return Masked(self.craft_kept, [slice(0, self.setup.layout.without_statistics().size)])
        return {"plain": Craft, "shared": SharedMean, "min-max": WithinDiameter}[self.craft]()

    def is_active(self, round: int) -> bool:
        return self.first_round <= round <= (self.last_round or round)

    def crafted(self, known: Knowledge) -> Crafted:
        """What the attackers send, from no more than `knowledge` allows. It comes after `forge` and before `tamper`."""
        return self.crafter.crafted(known)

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
            forged = self.inflated({name: values[liars] for name, values in reports.items()})
        elif self.report == "mimic" and len(honest):
            rng = seeds.torch_rng(self.setup.seed, "mimic", round)
            picks = torch.randint(len(honest), (len(liars),), generator=rng)
            forged = {name: values[honest[mirrored(picks, honest.device)]] for name, values in reports.items()}
        else:
            forged = on_clean_data()
        return {name: true.index_copy(0, liars, padded_like(forged[name], true)) for name, true in reports.items()}

    def inflated(self, reports: Reports) -> Reports:
        """Of a report with one value per class, only the target's is kept."""
        inflated = {}
        for name, values in reports.items():
            if values.shape[1:] == (self.setup.classes,):
                values = values * (torch.arange(self.setup.classes, device=values.device) == self.target)
            inflated[name] = INFLATION * values.abs()
        return inflated


@dataclass(kw_only=True)
class WithoutCraftSettings:
    """The first parent of an attack whose craft is part of what it is, and has settings of its own."""

    craft_z: NonNegative = field(default=1.5, init=False)
    craft_bound: Positive | None = field(default=None, init=False)
    craft_alpha: float = field(default=1.0, init=False)
    craft_kept: Share = field(default=0.95, init=False)
    craft_strength: Positive = field(default=2.0, init=False)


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
