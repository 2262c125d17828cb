"""A defense as a strategy for Flower's `ServerApp`."""

import copy
import itertools
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy
from pydantic import Field
from torch import Tensor, nn

from fedtd_fast import memory
from fedtd_fast.config import MAX_CLIENTS, share_of
from fedtd_fast.defenses.base import Acts, Needs, Reports, Setup
from fedtd_fast.engine import describe
from fedtd_fast.engine.server import Decision, Server, Upload
from fedtd_fast.errors import InputError
from fedtd_fast.flower import arrays, choices, graphs, protocol
from fedtd_fast.flower.graph_model import GraphModel
from fedtd_fast.flower.replies import Metrics, log, mean_metrics, sort_out, stacked
from fedtd_fast.flower.roster import Roster
from fedtd_fast.flower.weights import Weights
from fedtd_fast.models.model_file import Architecture, Description, Preparation, encode
from fedtd_fast.settings import Count, Index, build
from fedtd_fast.storage.files import write_atomically
from fedtd_fast.tasks.graphs.choices import vet
from fedtd_fast.training.hooks import TRAINING_HOOKS, logs_of
from fedtd_fast.training.server_optimizer import ServerOptimizer
from fedtd_fast.updates import DenseUpdates

Clients = Annotated[int, Field(ge=1, le=MAX_CLIENTS)]


@dataclass
class Options(ServerOptimizer):
    clients: Clients
    classes: Count
    features: Count | None = None
    attackers: Index | None = None
    participation: Annotated[float, Field(gt=0, le=1)] = 1.0
    max_clients: Clients | None = None
    max_examples: Count = 100_000_000
    evaluate_every: Index = 0
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None


@dataclass(frozen=True)
class Outcome:
    """One round, by node ID: who was judged, the verdict where the defense has one, and why others were left out.

    `logged` has what the defense gave to `log` on the server.
    """

    round: int
    judged: list[int] = field(default_factory=list)
    weights: dict[int, float] | None = None
    accepted: dict[int, bool] | None = None
    left_out: dict[int, str] = field(default_factory=dict)
    logged: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class _Upload:
    update: Tensor
    statistics: Tensor
    report: Reports
    metrics: Metrics


class DefenseStrategy(Strategy):
    """Aggregates with `defense`, given as to `run`. Its `defense.*` settings go in `settings`, without that prefix.

    `module` is the initial model, and is copied. docs/flower.md lists the other options, the fields of `Options`.
    Afterwards `module` is the latest model, `defense` has its history and guard, and `outcomes` has each round.
    """

    def __init__(
        self,
        defense: Any,
        module: nn.Module,
        *,
        clients: int,
        classes: int,
        settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self._options = build(Options, {"clients": clients, "classes": classes} | options)
        self._chain = choices.choose_defense(defense, settings or {})
        self.defense, self._name = self._chain.public, self._chain.name
        if not isinstance(module, nn.Module):
            raise InputError(f"the model must be a torch.nn.Module, but got {module!r}.")
        self.module, features, classes = copy.deepcopy(module).cpu(), self._options.features, self._options.classes
        graph_model = GraphModel(self.module, features, classes) if features else None
        self._weights = Weights(self.module, classes)
        self._setup = replace(self._first_setup(), hidden_units=graph_model.hidden_units if graph_model else None)
        self._prepare(self._setup.rounds)
        self._roster = Roster(self._options.clients, self._setup.clients)
        self._asked: list[int] = []
        self._report: dict[str, arrays.Expected] = {}
        if graph_model and features:
            for note in vet(graph_model.net, self._chain):
                log.warning(note)
            self._report = choices.expected_report(self._chain, self._setup.participants, self._options.max_examples)
        # The seed also draws a defense's noise and samples, so clients learn it only if they must, or if it is given.
        shared = self._options.seed is not None or Acts.ON_CLIENTS in self._chain.acts
        self._clients_seed = self._setup.seed if shared else secrets.randbits(63)

    def _first_setup(self) -> Setup:
        given, name, needs = self._options, self._name, self._chain.needs
        capacity = given.max_clients or given.clients
        if capacity < given.clients:
            raise InputError(f"max_clients is {capacity}, which is less than clients, {given.clients}.")
        own = [getattr(stage, "attackers", None) for stage in self._chain.stages if Needs.ATTACKER_COUNT in stage.needs]
        attackers = own[0] if given.attackers is None and own and None not in own else given.attackers
        if Needs.ATTACKER_COUNT in needs and attackers is None:
            raise InputError(f"{name} needs the number of attackers to assume in a round: give attackers=.")
        possible = ("image", "table") if given.features is None else ("graph",)
        kinds = [kind for kind in self._chain.kinds if kind in possible]
        if given.features is None and (not kinds or Needs.REPORTS in needs):
            raise InputError(f"{name} works on graphs: give features=, the number of features of a node.")
        for stage in self._chain.stages if given.features is None else ():
            if hooks := sorted(stage.hooks & {*TRAINING_HOOKS, "objective", "private_parameters", "before_upload"}):
                hook = f"{type(stage).__name__}.{hooks[0]}"
                raise InputError(f"in a deployment only a GraphClient applies {hook}: give features=.")
        if not kinds:
            raise InputError(f"{name} does not work on graphs.")
        participants, layout = share_of(given.clients, given.participation), self._weights.layout.without_statistics()
        memory.require(8 * participants * layout.size, f"Holding {participants:,} clients' updates")
        seed = secrets.randbits(63) if given.seed is None else given.seed
        assumed = attackers if Needs.ATTACKER_COUNT in needs else None
        cpu, names = torch.device("cpu"), self._chain.private_parameters(self._weights.layout)
        private = self._weights.layout.columns(names, cpu).nonzero().flatten() if names else None
        known = kinds[0], capacity, participants, 1, layout, seed, cpu, assumed
        return Setup(*known, private=private, features=given.features, deployed=True)

    def _prepare(self, rounds: int) -> None:
        self._setup, self._chain.state = replace(self._setup, rounds=rounds), {}
        self.outcomes: list[Outcome] = []
        self._chain.prepare(self._setup)
        self._server = Server(
            self._chain, self._options, self._setup.layout, self._weights.vector(), self._setup.private
        )

    @property
    def client_numbers(self) -> dict[int, int]:
        """Each node ID's client number, by which the defense knows it."""
        return dict(self._roster.numbers)

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord | None = None, num_rounds: int = 3, *args: Any, **kwargs: Any
    ) -> Result:
        """Flower's `Strategy.start`, from `module` unless arrays are given. The defense starts with no history."""
        initial = self._weights.record() if initial_arrays is None else initial_arrays
        self._weights.load(initial)
        self._prepare(num_rounds)
        for note in self._server.notes:
            log.warning(note)
        return super().start(grid, initial, num_rounds, *args, **kwargs)

    def predict(self, graph: Any) -> Tensor:
        """The latest model's logits for every node of a graph, behind the defense's guard if it has one."""
        client = graphs.unlabelled(graph)
        return self._chain.predictor.predict(
            client, GraphModel(self.module, client.features.width, self._options.classes).run
        )

    def save(
        self, path: str | os.PathLike[str], *, class_names: Sequence[str] = (), feature_names: Sequence[str] = ()
    ) -> None:
        """Writes the latest graph model, with its guard, as a file for `load_model` and `fedtd predict`."""
        features, classes = self._options.features, self._options.classes
        if features is None:
            raise InputError("only a graph model, made with features=, is saved here. Save `module.state_dict()`.")
        description = Description(
            "graph",
            Architecture(f"<{type(self.module).__name__}>", {}, [features]),
            _names(class_names, classes, "class_names") or [str(number) for number in range(classes)],
            _names(feature_names, features, "feature_names"),
            Preparation(),
            describe.described_guard(self._chain.predictor),
            [*describe.caveats_of(self._chain)],
            dataset="",
            data_settings={},
        )
        # Copies, since safetensors refuses tied weights.
        state = self.module.state_dict().items()
        tensors = {name: value.clone(memory_format=torch.contiguous_format) for name, value in state}
        write_atomically(Path(path).expanduser(), encode(tensors, description))

    def summary(self) -> None:
        log.info("\t├──> Defense: %s %s", self._name, self._chain.settings)
        log.info("\t└──> Clients: %d, up to %d per round", self._options.clients, self._setup.participants)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        self._asked = self._roster.draw(grid, self._setup.participants, self._setup.seed, server_round)
        return self._messages(MessageType.TRAIN, server_round, arrays, config)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        uploads, left_out = sort_out(replies, self._asked, self._upload, server_round)
        outcome = Outcome(server_round, left_out=left_out)
        if uploads:
            decision = self._step(server_round, list(uploads.values()), list(uploads))
            self._model, judged = decision.model, list(itertools.compress(uploads, decision.judged.tolist()))
            left_out |= dict.fromkeys(uploads.keys() - set(judged), "the round's updates overflowed.")
            weights, accepted = (
                None if values is None else dict(zip(judged, values.tolist(), strict=True))
                for values in (decision.verdict.weights, decision.verdict.accepted)
            )
            outcome = Outcome(server_round, judged, weights, accepted, left_out)
        if not outcome.judged:
            log.warning(
                "Round %d: no usable %s, so the model stays.", server_round, "aggregate" if uploads else "reply"
            )
        self.outcomes.append(replace(outcome, logged=logs_of(self._chain.by_key)))
        counts = {"judged": len(outcome.judged), "left-out": len(left_out)}
        metrics = mean_metrics(upload.metrics for upload in uploads.values())
        return self._weights.record(self._model), MetricRecord(metrics | counts)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        every = self._options.evaluate_every
        due = every and server_round % every == 0
        self._asked = self._roster.draw(grid, self._setup.clients, self._setup.seed, server_round) if due else []
        return self._messages(MessageType.EVALUATE, server_round, arrays, config)

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> MetricRecord | None:
        most = self._options.max_examples
        usable, _ = sort_out(replies, self._asked, lambda _, content: Metrics.of(content, most), server_round)
        return MetricRecord(mean_metrics(usable.values())) if usable else None

    def _messages(self, kind: str, round: int, common: ArrayRecord, config: ConfigRecord) -> list[Message]:
        self._weights.load(common)
        self._model = self._weights.vector()
        briefing, personal, messages = self._briefing(round), self._chain.client_models() is not None, []
        sent = self._chain.broadcast() if kind == MessageType.TRAIN else {}
        extra = {protocol.SENT: ArrayRecord.from_torch_state_dict(sent)} if sent else {}
        for node in self._asked:
            text = replace(briefing, number=self._roster.numbers[node]).text()
            content = RecordDict(extra)
            content[protocol.CONFIG] = ConfigRecord({**config, protocol.ROUND: round, protocol.BRIEFING: text})
            content[protocol.ARRAYS] = self._weights.record(self._sent_to(node)) if personal else common
            messages.append(Message(content, dst_node_id=node, message_type=kind, group_id=str(round)))
        self._weights.layout.load(self.module, self._model)
        return messages

    def _briefing(self, round: int) -> protocol.Briefing:
        setup = self._setup
        guard, own_rule = (
            describe.described_guard(self._chain.predictor),
            describe.predicts_by_own_rule(self._chain.predictor),
        )
        sizes = setup.layout.classes, setup.clients, setup.participants, setup.rounds
        briefing = protocol.Briefing(0, round, self._clients_seed, *sizes, guard=guard, own_rule=own_rule)
        if Acts.ON_CLIENTS not in self._chain.acts:
            return briefing
        return replace(briefing, attackers=setup.attacker_count, defense=self._name, settings=self._chain.settings)

    def _sent_to(self, node: int) -> Tensor:
        own = self._chain.client_models()
        return self._model if own is None else torch.cat([own[self._roster.numbers[node]], self._model[own.shape[1] :]])

    def _upload(self, node: int, content: RecordDict) -> _Upload:
        metrics, judged = Metrics.of(content, self._options.max_examples), self._setup.layout.size
        if not metrics.size:
            raise InputError("it has no training data.")
        trained = self._weights.vector_of(content.array_records.get(protocol.ARRAYS))
        update = trained[:judged] - self._sent_to(node)[:judged]
        if not update.isfinite().all():
            raise InputError("its update overflows.")
        report = arrays.read(content.array_records.get(protocol.REPORT), self._report, "report") if self._report else {}
        arrays.require_finite(report, "report")
        return _Upload(update, trained[judged:].clone(), report, metrics)

    def _step(self, round: int, uploads: list[_Upload], nodes: list[int]) -> Decision:
        upload = Upload(
            torch.tensor([self._roster.numbers[node] for node in nodes]),
            torch.tensor([own.metrics.size for own in uploads]),
            DenseUpdates(torch.stack([own.update for own in uploads])),
            stacked([own.report for own in uploads]),
            torch.stack([own.statistics for own in uploads]),
        )
        return self._server.step(round, self._model, upload)


def _names(given: Sequence[str], count: int, what: str) -> list[str]:
    if len(given) not in (0, count):
        raise InputError(f"{what} must hold {count:,} names, but holds {len(given):,}.")
    return [str(name) for name in given]
