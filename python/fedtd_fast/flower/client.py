"""A graph client's side of a round: the defense's loss and its report, for the user's own module and graph."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from torch import Tensor, nn

from fedtd_fast import settings
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.defenses import DEFENSES, NO_DEFENSE
from fedtd_fast.defenses.base import Defense, Needs, Reports, Setup
from fedtd_fast.errors import InputError
from fedtd_fast.flower import graphs, kept, protocol
from fedtd_fast.flower.graph_model import GraphModel
from fedtd_fast.flower.weights import Weights
from fedtd_fast.models import guards
from fedtd_fast.ops.objectives import NormCalibration, Schedule, terms_of
from fedtd_fast.tasks.graphs.choices import choose_schedule
from fedtd_fast.training.graphs.torch_trainer import local_loss
from fedtd_fast.training.step import LocalLoss
from fedtd_fast.training.trainer import Lesson


class GraphClient:
    """Loads the model that `message` carries into `module`, which is called as `module(x, edge_index)`.

    `graph` is a PyG `Data`, or anything with its attributes. The server names the defense and its settings; give
    `defense` only if it is a class of your own, since a message never makes a client import a file.
    `state` is Flower's `context.state`, for whatever the optimiser or the defense's loss keeps between rounds.
    """

    def __init__(
        self,
        message: Message,
        module: nn.Module,
        graph: Any,
        *,
        defense: type[Defense] | None = None,
        state: RecordDict | None = None,
    ) -> None:
        self._message, self._graph, self._briefing = message, graph, protocol.Briefing.of(message)
        self._blank = graphs.unlabelled(graph)
        self._model = GraphModel(module, self._blank.features.width, self._briefing.classes)
        self._weights = Weights(module, self._briefing.classes)
        self._weights.load(message.content.array_records.get(protocol.ARRAYS))
        self._received = self._weights.vector()
        self._device = self._received.device
        self._kept = kept.Kept(state, self._device)
        self._defense = self._prepared(defense)

    def train(self, local_epochs: int = 5, **train_settings: Any) -> None:
        """Trains as the simulator does. The keywords are its `train.*` settings, such as `learning_rate`.

        With no `state` to keep moments in, the optimiser defaults to `adamw`.
        """
        if stray := [name for name in train_settings if name.startswith("server_")]:
            raise InputError(f"{stray[0]} is the server's to set: give it to DefenseStrategy.")
        defaults = {"optimizer": "adamw"} if self._kept.state is None else {}
        options = Config.from_options({"local_epochs": local_epochs, "train": defaults | train_settings})
        schedule, chosen = choose_schedule(options)
        moments = self._kept.moments(self._defense.setup.layout.size) if schedule.keeps_moments else None
        lesson = replace(self._lesson, schedule=schedule, objective=chosen.objective(self._defense), moments=moments)
        self._model.train(self._data, self._briefing.number, lesson)
        if moments is not None:
            self._kept.store(kept.MOMENTS, {"values": moments.values, "steps": moments.steps})

    def loss(self) -> Tensor:
        """For a training loop of your own: cross-entropy on the training nodes, plus the defense's loss.

        It puts the module in training mode.
        """
        self._model.net.train()
        return self._loss()

    def report(self) -> Reports:
        """What the defense asks of this client, from the module as it now stands."""
        if Needs.REPORTS not in self._defense.needs:
            return {}
        trained = self._weights.vector()
        try:
            if Needs.RECEIVED_OUTPUTS in self._defense.needs:
                self._weights.layout.load(self._weights.module, self._received)
            return self._model.report(self._defense, self._labelled, self._briefing.round)
        finally:
            self._weights.layout.load(self._weights.module, trained)

    def reply(self, metrics: Mapping[str, float] | None = None) -> Message:
        """The answer to a training message: the module, the report, the number of training nodes, and `metrics`."""
        size = int(self._labelled.has_role(Role.TRAIN).sum())
        content = RecordDict()
        content[protocol.ARRAYS] = self._weights.record()
        content[protocol.METRICS] = MetricRecord({**(metrics or {}), protocol.SIZE: size})
        if report := self.report():
            content[protocol.REPORT] = ArrayRecord.from_torch_state_dict(report)
        if self._defense.keeps_previous_model and self._kept.state is not None:
            self._kept.store(kept.PREVIOUS, {"model": self._weights.vector()})
        return Message(content, reply_to=self._message)

    def predict(self) -> Tensor:
        """Logits for every node, behind the guard that the defense had when the message was sent."""
        if self._briefing.own_rule:
            raise InputError("the server's defense predicts by code of its own, so only the strategy can predict.")
        data, run = self._blank.to(self._device), self._model.run
        return run(data)[0] if self._briefing.guard is None else guards.restore(self._briefing.guard).predict(data, run)

    @functools.cached_property
    def _labelled(self) -> ClientGraphs:
        return graphs.for_training(self._blank, self._graph, self._briefing.classes).to(self._device)

    @functools.cached_property
    def _data(self) -> ClientGraphs:
        return self._defense.training_graphs(self._labelled)

    @functools.cached_property
    def _loss(self) -> Callable[[], Tensor]:
        lesson = self._lesson
        if any(isinstance(term, NormCalibration) for term in terms_of(lesson.objective)):
            raise InputError(f"{self._briefing.defense} adds a phase of training, not a loss: call train() instead.")
        return local_loss(self._model.net, self._data, self._briefing.number, lesson)

    @functools.cached_property
    def _lesson(self) -> Lesson:
        """All but how the client descends, which `train` chooses."""
        told, defense, loss = self._briefing, self._defense, LocalLoss.of(self._defense)
        record = self._message.content.array_records.get(protocol.SENT)
        return Lesson(
            told.seed,
            told.round,
            Schedule(),
            defense.objective(),
            losses=() if loss is None else (loss,),
            sent={name: own.to(self._device) for name, own in record.to_torch_state_dict().items()} if record else {},
            previous=self._kept.previous(self._received) if defense.keeps_previous_model else None,
        )

    def _prepared(self, own: type[Defense] | None) -> Defense:
        told = self._briefing
        name = told.defense or NO_DEFENSE
        if name in DEFENSES:
            chosen: type[Defense] = DEFENSES.load(name)
        elif own is not None and own.__name__ == name:
            chosen = own
        else:
            raise InputError(f"the server uses its own defense, {name!r}: pass that class as GraphClient(defense=...).")
        defense = settings.build(chosen, told.settings, "defense")
        layout = self._weights.layout.without_statistics()
        defense.prepare(
            Setup(
                "graph", told.clients, told.participants, told.rounds, layout, told.seed, self._device, told.attackers
            )
        )
        return defense
