"""What a defense may see and do. Nothing here says who attacks, and nothing holds a test label."""

from abc import ABC
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import ClassVar, Protocol

import torch
from torch import Tensor, nn

from fedtd_fast.config import Kind
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.guards import Guard, Run
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.objectives import FusedObjective
from fedtd_fast.training.step import AddsLoss
from fedtd_fast.training.step import Step as Step
from fedtd_fast.updates import Updates

Reports = dict[str, Tensor]
# (module, one client's graph, its number, the round) -> a loss that replaces cross-entropy. It needs the torch trainer.
CustomLoss = Callable[[nn.Module, ClientGraphs, int, int], Tensor]
Objective = FusedObjective | CustomLoss


class Needs(Flag):
    """What a defense asks for beyond the round's updates. The engine hands over nothing else."""

    NOTHING = 0
    REPORTS = auto()
    HIDDEN_UNITS = auto()
    HISTORY = auto()
    ATTACKER_COUNT = auto()
    ROOT_DATA = auto()
    VALIDATORS = auto()
    NOISE_INPUTS = auto()
    LAYER_NORM = auto()
    TRUE_ATTACKERS = auto()
    RECEIVED_OUTPUTS = auto()


class Acts(Flag):
    """Where a defense has work. `ON_CLIENT_MODELS` is for one that keeps a model per client, and no global one."""

    NOWHERE = 0
    ON_CLIENTS = auto()
    ON_SERVER = auto()
    ON_CLIENT_MODELS = auto()
    IN_PREDICTION = auto()


HOOKS = {
    Acts.ON_CLIENTS: ("training_graphs", "objective", "local_loss", "report"),
    Acts.ON_SERVER: ("aggregate",),
    Acts.ON_CLIENT_MODELS: ("client_models",),
    Acts.IN_PREDICTION: ("guard", "predict"),
}


class Site(Protocol):
    """Clean labelled samples, or nodes, on which the server may have models run. `models` is M x P."""

    @property
    def labels(self) -> Tensor:
        """The n labels, as int64. A validator may have none."""

    def logits(self, models: Tensor) -> Tensor:
        """M x n x classes, without dropout."""

    def activations(self, models: Tensor, samples: slice) -> list[Tensor]:
        """The output of each layer for a run of the samples, M x n x width, ending with the logits."""

    def train(self, model: Tensor, round: int) -> Tensor:
        """The update that an honest client holding these data would send."""


@dataclass(frozen=True)
class Setup:
    """What the server knows before the first round. `private` lists any columns that never leave a client.

    The five fields before it are None unless `needs` asks for them.
    `attacker_count` is how many attackers the threat model puts in a round. `root(size)` samples the clients' clean
    training data, `validator(client, per_class)` is at most that many of one client's per class (None: all), and
    `noise(count, draw)` is uniform random inputs. Only the oracle has `true_attackers`, a flag per client.
    """

    kind: Kind
    clients: int
    participants: int
    rounds: int
    layout: Layout
    seed: int
    device: torch.device
    attacker_count: int | None = None
    root: Callable[[int], Site] | None = None
    validator: Callable[[int, int | None], Site] | None = None
    noise: Callable[[int, int], Site] | None = None
    true_attackers: Tensor | None = None
    private: Tensor | None = None

    @property
    def head_is_private(self) -> bool:
        """Whether clients keep their output layers to themselves, so that every update is zero there."""
        return self.private is not None and self.layout.head.start in self.private


@dataclass(frozen=True)
class Local:
    """What graph clients know after training. `ids` picks the reporting ones from `clients`, which holds everyone.

    `logits` and `hidden` (with `Needs.HIDDEN_UNITS`) are their own models' outputs without dropout, for their nodes end
    to end. `clients` is the graphs before `training_graphs`, and stays the same object while they are unchanged, so it
    can key a cache. With `Needs.RECEIVED_OUTPUTS`, the outputs are those of the model that the clients were sent.
    """

    round: int
    clients: ClientGraphs
    ids: Tensor
    logits: Tensor
    hidden: Tensor | None = None

    def reporting(self) -> ClientGraphs:
        """The clients `ids` (ascending) alone, so that their nodes line up with `logits`."""
        return self.clients if len(self.ids) == len(self.clients) else self.clients.select(self.ids)


@dataclass(frozen=True)
class Round:
    """What reaches the server. Row k of `updates`, `sizes` and each report comes from client `clients[k]`.

    There is at least one row and all values are finite. `sizes` counts training samples, and may be 0.
    """

    number: int
    model: Tensor
    updates: Updates
    clients: Tensor
    sizes: Tensor
    reports: Reports = field(default_factory=dict)


@dataclass(frozen=True)
class Verdict:
    """The new model, and per participant, where the defense has such a notion: its share of the aggregate (any
    non-negative scale), whether it was accepted, and the features that it was judged by (K x few).

    With `restart`, training begins anew from `model`: the running statistics and the server's optimiser are reset.
    """

    model: Tensor
    weights: Tensor | None = None
    accepted: Tensor | None = None
    features: Tensor | None = None
    restart: bool = False


@dataclass
class Defense(AddsLoss, ABC):
    """The fields are the `defense.*` settings. What changes between rounds goes in `state`, which is checkpointed.

    A class that does not declare `acts` acts wherever its parents do, and wherever it has overridden one of `HOOKS`.
    """

    kinds: ClassVar[tuple[Kind, ...]] = ("graph", "whole-graph", "image", "table")
    # Completes "It does not work on such data: …".
    limited_because: ClassVar[str] = ""
    needs: ClassVar[Needs] = Needs.NOTHING
    acts: ClassVar[Acts] = Acts.NOWHERE

    setup: Setup = field(init=False, repr=False)
    state: dict[str, Tensor] = field(init=False, repr=False, default_factory=dict)
    result_notes: tuple[str, ...] = field(init=False, repr=False, default=())
    result_warnings: tuple[str, ...] = field(init=False, repr=False, default=())

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "acts" not in vars(cls):
            for place, hooks in HOOKS.items():
                if any(getattr(cls, hook) is not getattr(Defense, hook) for hook in hooks):
                    cls.acts |= place

    def prepare(self, setup: Setup) -> None:
        """Raises `InputError` if a precondition fails, before any training."""
        self.setup = setup

    def training_graphs(self, clients: ClientGraphs) -> ClientGraphs:
        """The edges and features that graph clients train on. Return the same object while `clients` is."""
        return clients

    def objective(self) -> Objective | None:
        """For graph clients: built-in terms that the fused trainer adds to cross-entropy, or a `CustomLoss`."""
        return None

    def broadcast(self) -> dict[str, Tensor]:
        """What the server sends to every client beside the model. `local_loss` finds it in `step.sent`."""
        return {}

    def report(self, local: Local) -> Reports:
        """With `Needs.REPORTS`: what clients send beside their updates, one row per client in `local.ids`."""
        return {}

    def report_shapes(self) -> dict[str, tuple[int | None, ...]] | None:
        """The shape of one client's float32 reports, with None for an axis of its nodes. A deployment checks replies
        against these. If the class that defines `report` gives none, it learns them from made-up graphs."""
        return None

    def aggregate(self, round: Round) -> Verdict:
        """FedAvg's plain mean."""
        weights = torch.full((len(round.updates),), 1 / len(round.updates), device=round.model.device)
        return Verdict(round.model + round.updates.weighted_sum(weights), weights)

    def client_models(self) -> Tensor | None:
        """For a method with no global model: each client's own (clients x P), to train from and be scored by."""
        return None

    def guard(self) -> Guard | None:
        """What stands around the present graph model when it predicts. It is saved with the model."""
        return None

    def predict(self, clients: ClientGraphs, run: Run) -> Tensor:
        """Class scores for every node of unlabelled graphs. `run` gives the model's logits and hidden units."""
        guard = self.guard()
        return run(clients)[0] if guard is None else guard.predict(clients, run)
