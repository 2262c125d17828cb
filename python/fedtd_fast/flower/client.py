"""A graph client's side of a round: the defense's training and its report, for the user's own module and graph."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from torch import Tensor, nn

from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.defenses import DEFENSES, NO_DEFENSE, stages
from fedtd_fast.defenses.base import Local, Reports, Setup
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.errors import InputError
from fedtd_fast.flower import choices, graphs, protocol
from fedtd_fast.flower.graph_model import GraphModel
from fedtd_fast.flower.weights import Weights
from fedtd_fast.models import guards
from fedtd_fast.ops.objectives import Schedule, terms_of
from fedtd_fast.tasks.graphs.nodes import NodeTask
from fedtd_fast.training.client_state import ClientState
from fedtd_fast.training.graphs.torch_trainer import local_loss
from fedtd_fast.training.phases import Hooks
from fedtd_fast.training.trainer import Training
from fedtd_fast.updates import DenseUpdates

# The `train.*` settings that are a client's own to choose.
LOCAL_SETTINGS = ("optimizer", "learning_rate", "weight_decay", "momentum", "upload", "label_prior", "class_weights")


class GraphClient:
    """Loads the model that `message` carries into `module`, which is called as `module(x, edge_index)`.

    `graph` is a PyG `Data`, or anything with its attributes. The server names the defense and its settings; give
    `defense` only if it is a class of your own, or a list of such, since a message never makes a client import a file.
    `state` is Flower's `context.state`, for whatever the optimiser or the defense keeps between rounds.
    """

    def __init__(
        self, message: Message, module: nn.Module, graph: Any, *, defense: Any = None, state: RecordDict | None = None
    ) -> None:
        if not isinstance(state, RecordDict | None):
            raise InputError(f"state must be the RecordDict `context.state`, but got a {type(state).__name__}.")
        self._message, self._graph, self._briefing = message, graph, protocol.Briefing.of(message)
        self._blank = graphs.unlabelled(graph)
        self._model = GraphModel(module, self._blank.features.width, self._briefing.classes)
        self._weights = Weights(module, self._briefing.classes)
        self._weights.load(message.content.array_records.get(protocol.ARRAYS))
        self._sent = self._weights.vector()
        self._device, self._store = self._sent.device, state
        kept = self._tensors(None if state is None else state.array_records.get(protocol.KEPT))
        self._kept, self._only = ClientState(1, self._device, kept), torch.tensor([0], device=self._device)
        self._broadcast = self._tensors(message.content.array_records.get(protocol.SENT))
        self._defense = self._chosen(defense)
        self._private = self._weights.layout.columns(
            self._defense.private_parameters(self._weights.layout), self._device
        )
        self._defense.prepare(self._setup())
        self._prepared = {name: value.clone() for name, value in self._defense.state.items()}
        self._defense.state |= self._tensors(None if state is None else state.array_records.get(protocol.REMEMBERED))
        self._received = self._sent
        if self._private.any():
            self._state("the defense keeps some parameters").make_room("own", len(self._sent), "A client's model")
            self._received = self._kept.recall("own", self._only, self._sent)[0].where(self._private, self._sent)
            self._weights.layout.load(module, self._received)

    def train(self, local_epochs: int = 5, **train_settings: Any) -> None:
        """Trains as the simulator does. The keywords are its `train.*` settings, such as `learning_rate`.

        With no `state` to keep moments in, the default optimiser is `adamw`, which keeps none.
        """
        usual = {"optimizer": "adamw"} if self._store is None else {}
        chosen = NodeTask.train_settings(
            Config.from_options({"local_epochs": local_epochs, "train": usual | train_settings})
        )
        if stray := [name for name in train_settings if name not in LOCAL_SETTINGS]:
            whose = (
                "the server's to set: give it to DefenseStrategy"
                if stray[0].startswith("server_")
                else "simulated only"
            )
            raise InputError(f"{stray[0]} is {whose}.")
        schedule, objective = chosen.schedule(local_epochs), self._defense.objective(chosen.terms())
        training = replace(self._training, schedule=schedule, objective=objective)
        if schedule.keeps_moments:
            training = self._state("this optimiser keeps its moments").with_moments(training, self._model.trainer)
        self._model.train(self._data, self._briefing.number, training)
        self._save()

    def loss(self) -> Tensor:
        """For a training loop of your own: cross-entropy on the training nodes, plus the defense's loss.

        It puts the module in training mode.
        """
        self._model.net.train()
        return self._loss()

    def report(self) -> Reports:
        """What the defense asks of this client, from the module as it now stands."""
        trained = self._weights.vector()

        def local(received: bool) -> Local:
            self._weights.layout.load(self._weights.module, self._received if received else trained)
            return Local(self._briefing.round, self._labelled, self._only, *self._model.run(self._data))

        try:
            return {name: rows[0] for name, rows in self._defense.report(local, self._broadcast).items()}
        finally:
            self._weights.layout.load(self._weights.module, trained)

    def reply(self, metrics: Mapping[str, float] | None = None) -> Message:
        """The answer to a training message: the module, the report, the number of training nodes, and `metrics`."""
        size, trained = int(self._labelled.has_role(Role.TRAIN).sum()), self._weights.vector()
        content = RecordDict()
        content[protocol.METRICS] = MetricRecord({**(metrics or {}), protocol.SIZE: size})
        if report := self.report():
            content[protocol.REPORT] = ArrayRecord.from_torch_state_dict(report)
        content[protocol.ARRAYS] = self._weights.record(self._as_uploaded(trained))
        self._weights.layout.load(self._weights.module, trained)
        for name in {"own", "previous"} & self._kept.tensors.keys():
            self._kept.keep(name, self._only, trained[None])
        self._save()
        return Message(content, reply_to=self._message)

    def predict(self) -> Tensor:
        """Logits for every node, behind the guard that the defense had when the message was sent."""
        if self._briefing.own_rule:
            raise InputError("the server's defense predicts by code of its own, so only the strategy can predict.")
        data, run = self._blank.to(self._device), self._model.run
        return run(data)[0] if self._briefing.guard is None else guards.restore(self._briefing.guard).predict(data, run)

    def _as_uploaded(self, trained: Tensor) -> Tensor:
        model, judged = self._sent.where(self._private, trained), self._weights.layout.without_statistics().size
        if any("before_upload" in stage.hooks for stage in self._defense.stages):
            update = DenseUpdates((model - self._sent)[None, :judged])
            sent = self._defense.before_upload(self._briefing.round, self._only + self._briefing.number, update)
            model[:judged] = self._sent[:judged] + sent.rows(self._only)[0]
        return model

    @functools.cached_property
    def _labelled(self) -> ClientGraphs:
        return graphs.for_training(self._blank, self._graph, self._briefing.classes).to(self._device)

    @functools.cached_property
    def _data(self) -> ClientGraphs:
        if not any("training_graphs" in stage.hooks for stage in self._defense.stages):
            return self._labelled
        number = self._briefing.number
        return self._defense.training_graphs(graphs.at_place(self._labelled, number)).select(self._only + number)

    @functools.cached_property
    def _loss(self) -> Callable[[], Tensor]:
        training = self._training
        more = any(
            hooks.method.hooks & {"local_phases", "local_parameters", "after_local_step"} for hooks in training.hooks
        )
        if more or any(term.phases() for term in terms_of(training.objective)):
            raise InputError(f"{self._briefing.defense} adds a phase of training, not a loss: call train() instead.")
        return local_loss(self._model.net, self._data, self._briefing.number, training)

    @functools.cached_property
    def _training(self) -> Training:
        """All but how the client descends, which `train` chooses."""
        told, defense, previous, hooks = self._briefing, self._defense, None, []
        for key, stage, own in zip(defense.keys, defense.stages, defense.by_stage(self._broadcast), strict=True):
            if "local_parameters" in stage.hooks:
                self._state("the defense keeps parameters of its own")
            hooks += [Hooks(stage, own, self._kept.local_parameters(key, stage))] * bool(Hooks.names_of(stage))
        if defense.keeps_previous_model:
            self._state("the defense's loss keeps the client's model").make_room("previous", len(self._sent), "A model")
            previous = self._kept.recall("previous", self._only, self._received)
        return Training(told.seed, told.round, Schedule(), defense.objective(), hooks=tuple(hooks), previous=previous)

    def _chosen(self, own: Any) -> Chain:
        given = [] if own is None else stages.split(own)
        classes = {cls.__name__: cls for cls in (at if isinstance(at, type) else type(at) for at in given)}
        names = (self._briefing.defense or NO_DEFENSE).split("+")
        if unknown := [name for name in names if name not in DEFENSES and name not in classes]:
            raise InputError(
                f"the server uses its own defense, {unknown[0]!r}: pass that class as GraphClient(defense=...)."
            )
        return choices.choose_defense(
            [name if name in DEFENSES else classes[name] for name in names], self._briefing.settings
        )

    def _setup(self) -> Setup:
        told, layout = self._briefing, self._weights.layout.without_statistics()
        sizes = told.clients, told.participants, told.rounds
        private = self._private.nonzero().flatten() if self._private.any() else None
        setup = Setup("graph", *sizes, layout, told.seed, self._device, told.attackers, private=private, deployed=True)
        setup = replace(setup, features=self._blank.features.width)
        return replace(setup, hidden_units=self._model.hidden_units) if self._defense.reads_hidden_units else setup

    def _state(self, why: str) -> ClientState:
        if self._store is None:
            raise InputError(f"{why} between rounds: give GraphClient(..., state=context.state).")
        return self._kept

    def _save(self) -> None:
        """Of the defense's state, only what its code for clients has changed."""
        first, now = self._prepared, self._defense.state
        changed = {name: value for name, value in now.items() if name not in first or not value.equal(first[name])}
        for record, tensors in ((protocol.KEPT, self._kept.tensors), (protocol.REMEMBERED, changed)):
            if self._store is not None and tensors:
                self._store[record] = ArrayRecord.from_torch_state_dict(tensors)

    def _tensors(self, record: ArrayRecord | None) -> dict[str, Tensor]:
        return {name: own.to(self._device) for name, own in record.to_torch_state_dict().items()} if record else {}
