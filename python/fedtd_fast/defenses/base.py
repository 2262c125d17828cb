"""What a defense may see and do. Nothing here says who attacks, and nothing holds a test label."""

from abc import ABC
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Flag, auto
from typing import Any, ClassVar, Protocol, get_args

import torch
from torch import Tensor

from fedtd_fast.config import Kind
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.guards import Guard, Run
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.schedule import Phase as Phase
from fedtd_fast.training.hooks import TRAINING_HOOKS, Method
from fedtd_fast.training.step import Step as Step
from fedtd_fast.training.step import Stepped as Stepped
from fedtd_fast.training.trainer import CustomLoss as CustomLoss
from fedtd_fast.training.trainer import Objective as Objective
from fedtd_fast.updates import Updates

Reports = dict[str, Tensor]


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
    LAYER_NORM_BY_DEFAULT = auto()


class Acts(Flag):
    """A defense's parts. `ON_SERVER` is its rule, and `ON_CLIENT_MODELS` one that keeps no global model."""

    NOWHERE = 0
    ON_CLIENTS = auto()
    ON_SERVER = auto()
    ON_CLIENT_MODELS = auto()
    IN_PREDICTION = auto()
    AS_FILTER = auto()


PARTS = {
    Acts.ON_CLIENTS: (*TRAINING_HOOKS, "training_graphs", "objective", "private_parameters", "report", "before_upload"),
    Acts.AS_FILTER: ("filter_round",),
    Acts.ON_SERVER: ("aggregate", "after_aggregate"),
    Acts.ON_CLIENT_MODELS: ("client_models",),
    Acts.IN_PREDICTION: ("guard", "predict"),
}


class ReferenceData(Protocol):
    """Clean labelled samples, or nodes, on which the server may have models run. `models` is M x P."""

    @property
    def labels(self) -> Tensor:
        """The n labels, as int64. A validator may have none."""

    def logits(self, models: Tensor) -> Tensor:
        """M x n x classes, without dropout."""

    def activations(self, models: Tensor, samples: slice) -> list[Tensor]:
        """The output of each layer for a run of the samples, M x n x width, ending with the logits."""

    def update(self, model: Tensor, round: int, kept: dict[str, Tensor]) -> Tensor:
        """The update that an honest client holding these data would send. It keeps any moments in `kept`."""


@dataclass(frozen=True)
class Setup:
    """What the server knows before the first round. `private` lists any columns that never leave a client.

    The five fields before it are None unless `needs` asks for them.
    `attacker_count` is how many attackers the threat model puts in a round. `root(size)` samples the clients' clean
    training data, `validator(client, per_class)` is at most that many of one client's per class (None: all), and
    `noise(count, draw)` is uniform random inputs. Only the oracle has `true_attackers`, a flag per client.
    With a `chance`, each client joins each round independently, and `participants` is only the usual number. If it is
    `deployed`, others may know `seed`.
    `hidden_units` is the width of `step.hidden`, for a defense that has `local_parameters` or needs hidden units.
    `features` is the number of a node's features, on graphs.
    """

    kind: Kind
    clients: int
    participants: int
    rounds: int
    layout: Layout
    seed: int
    device: torch.device
    attacker_count: int | None = None
    root: Callable[[int], ReferenceData] | None = None
    validator: Callable[[int, int | None], ReferenceData] | None = None
    noise: Callable[[int, int], ReferenceData] | None = None
    true_attackers: Tensor | None = None
    private: Tensor | None = None
    hidden_units: int | None = None
    features: int | None = None
    chance: float | None = None
    deployed: bool = False

    @property
    def head_is_private(self) -> bool:
        """Whether clients keep their output layers to themselves, so that every update is zero there."""
        return self.private is not None and self.layout.head.start in self.private


@dataclass(frozen=True)
class Local:
    """What clients know after training. `ids` picks the reporting ones from `clients`, which holds everyone.

    `logits` and `hidden` (with `Needs.HIDDEN_UNITS`) are their own models' outputs without dropout, for their rows end
    to end. `clients` is a `ClientSamples`, or a `ClientGraphs` from before `training_graphs`. It stays the same object
    while it is unchanged, so it can key a cache.
    With `Needs.RECEIVED_OUTPUTS`, the outputs are those of the model that the clients were sent.
    """

    round: int
    clients: Any
    ids: Tensor
    logits: Tensor
    hidden: Tensor | None = None
    sent: Mapping[str, Tensor] = field(default_factory=dict)

    def reporting(self) -> Any:
        """The clients `ids` (ascending) alone, so that their rows line up with `logits`."""
        return self.clients if len(self.ids) == len(self.clients) else self.clients.select(self.ids)


@dataclass(frozen=True)
class Round:
    """What reaches the server. Row k of `updates`, `sizes` and each report comes from client `clients[k]`.

    There is at least one row and all values are finite. `sizes` counts training samples.
    """

    number: int
    model: Tensor
    updates: Updates
    clients: Tensor
    sizes: Tensor
    reports: Reports = field(default_factory=dict)

    def select(self, rows: Tensor) -> "Round":
        reports = {name: values[rows] for name, values in self.reports.items()}
        updates = self.updates.select(rows)
        return replace(self, updates=updates, clients=self.clients[rows], sizes=self.sizes[rows], reports=reports)


@dataclass(frozen=True)
class Filtered:
    """What a filter passes on. `round` is None if nothing is left.

    `sources` turns a coefficient for each row passed on into one for each row received, so that the attackers' weight
    can be told. `accepted` flags the rows received, if the filter has such a notion, and `features` are those that it
    judged them by. `added`, such as noise, goes into the new model whatever the later stages decide.
    """

    round: Round | None
    sources: Callable[[Tensor], Tensor] = lambda coefficients: coefficients
    accepted: Tensor | None = None
    features: Tensor | None = None
    added: Tensor | None = None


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


@dataclass(frozen=True)
class Mechanism:
    """Updates are clipped, and Gaussian noise of `noise` times that bound is added to their sum, or if `local` to each.

    `altered` names any steps of it that a subclass does in its own way.
    """

    noise: float
    delta: float
    local: bool
    altered: tuple[str, ...] = ()


@dataclass
class Defense(Method, ABC):
    """The fields are the `defense.*` settings. What changes between rounds goes in `state`, which is checkpointed.

    It has up to four parts: on the client, a filter of the round, the rule, and a predictor. A class that does not
    declare `acts` has its parents' parts, and each part of which it has overridden a hook.
    """

    HOOKS = (*(hook for hooks in PARTS.values() for hook in hooks), "mean_shares")

    kinds: ClassVar[tuple[Kind, ...]] = get_args(Kind)
    # Completes "It does not work on such data: …".
    limited_because: ClassVar[str] = ""
    needs: ClassVar[Needs] = Needs.NOTHING
    acts: ClassVar[Acts] = Acts.NOWHERE
    # Of the first columns of a verdict's `features`, for the axes of a report's plots.
    feature_names: ClassVar[tuple[str, ...]] = ()

    setup: Setup = field(init=False, repr=False)
    state: dict[str, Tensor] = field(init=False, repr=False, default_factory=dict)
    result_notes: tuple[str, ...] = field(init=False, repr=False, default=())
    result_warnings: tuple[str, ...] = field(init=False, repr=False, default=())

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "acts" not in vars(cls):
            for part, hooks in PARTS.items():
                if cls.hooks.intersection(hooks):
                    cls.acts |= part

    @property
    def needs_only_the_sum(self) -> bool:
        """Whether the server may be given the sum of the updates, weighted by `mean_shares`, and nothing else."""
        return not (self.hooks & {"aggregate", "filter_round"} or Needs.REPORTS in self.needs)

    def under_secure_aggregation(self) -> str | None:
        """Called before `prepare` if the server is to get only the sum. Gives the reason, if it cannot work so."""
        if Needs.REPORTS in self.needs:
            return "it needs each client's report"
        return None if self.needs_only_the_sum else "it needs to see single updates"

    def mechanism(self) -> Mechanism | None:
        """If it gives differential privacy. The engine then samples clients as that needs, and states ε."""
        return None

    def prepare(self, setup: Setup) -> None:
        """Raises `InputError` if a precondition fails, before any training."""
        self.setup = setup

    def training_graphs(self, clients: ClientGraphs) -> ClientGraphs:
        """The edges and features that graph clients train on. Return the same object while `clients` is."""
        return clients

    def objective(self) -> Objective | None:
        """Built-in terms that the fused trainer adds to cross-entropy, or on graphs a `CustomLoss`."""
        return None

    def private_parameters(self, layout: Layout) -> Iterable[str]:
        """The names of those that each client trains for itself and never sends. It is called before `prepare`."""
        return ()

    def broadcast(self) -> dict[str, Tensor]:
        """What the server sends to every client beside the model. It arrives as `step.sent` and `local.sent`."""
        return {}

    def report(self, local: Local) -> Reports:
        """With `Needs.REPORTS`: what clients send beside their updates, one row per client in `local.ids`."""
        return {}

    def report_shapes(self) -> Mapping[str, tuple[int | None, ...]] | None:
        """The shape of one client's float32 reports, with None for an axis of its nodes. A deployment checks replies
        against these."""
        return None

    def before_upload(self, round: int, clients: Tensor, updates: Updates) -> Updates:
        """What these clients send in place of their updates. Each row must depend on that client's alone."""
        return updates

    def filter_round(self, round: Round) -> Filtered:
        """What reaches the rule, which is this defense's own or that of a later one in a chain."""
        return Filtered(round)

    def for_later_stage(self, setup: Setup, later: "Defense") -> Setup:
        """What a later stage of a chain is told, or an `InputError` if it cannot work behind this one."""
        return setup

    def mean_shares(self, sizes: Tensor) -> Tensor:
        """Each update's coefficient in the default rule, from the clients' numbers of training samples."""
        return torch.full((len(sizes),), 1 / len(sizes), device=sizes.device)

    def aggregate(self, round: Round) -> Verdict:
        """FedAvg's mean."""
        weights = self.mean_shares(round.sizes)
        return Verdict(round.model + round.updates.weighted_sum(weights), weights)

    def after_aggregate(self, round: int, before: Tensor, after: Tensor) -> Tensor:
        """The new model, from the old one and the rule's. It applies wherever the defense stands in a chain."""
        return after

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
