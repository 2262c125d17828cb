"""The round loop, which graphs, images and tables share."""

import contextlib
import dataclasses
import json
import pkgutil
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import __version__, cache, memory, settings, threads
from fedtd_fast.attacks import ATTACKS_BY_KIND, DEFAULT_ATTACKS
from fedtd_fast.attacks.base import Attack, NoAttack
from fedtd_fast.config import Config, Kind
from fedtd_fast.data.classes import class_setting
from fedtd_fast.data.client_graphs import GraphFederation
from fedtd_fast.defenses import DEFAULT_DEFENSES, DEFENSES
from fedtd_fast.defenses.base import Defense, Needs, Setup, Verdict
from fedtd_fast.engine import preflight, selection
from fedtd_fast.engine.describe import Describer
from fedtd_fast.engine.server import Server, Upload
from fedtd_fast.engine.trial import choose_trusted_device
from fedtd_fast.errors import InputError
from fedtd_fast.evaluation import history, verdicts
from fedtd_fast.evaluation.result import Result
from fedtd_fast.evaluation.scores import Undefined
from fedtd_fast.importers.federate import federate
from fedtd_fast.ops.devices import repeatable
from fedtd_fast.ops.mirror import on_host
from fedtd_fast.registry import Registry
from fedtd_fast.tasks.task import Task

TASKS = {
    "graph": "fedtd_fast.tasks.graphs.task:GraphTask",
    "whole-graph": "fedtd_fast.tasks.graphs.task:GraphTask",
    "image": "fedtd_fast.tasks.samples.task:SampleTask",
    "table": "fedtd_fast.tasks.samples.task:SampleTask",
}


class Federation:
    """One run. Construction does the set-up, `step` plays a round, and `result` scores what has been played."""

    def __init__(self, config: Config) -> None:
        started = time.perf_counter()
        self.config = config
        self.device, self.device_reason = choose_trusted_device(config.device)
        self._threads = config.threads or torch.get_num_threads()
        self._budget = config.memory_budget or memory.default_budget(self.device)
        self.history: list[history.Record] = []
        with self._limits():
            self._set_up()
        self._setup_seconds = time.perf_counter() - started

    def _set_up(self) -> None:
        config = self.config
        data = federate(config)
        self._kind: Kind = data.kind
        self._data_settings, self._notes, self.fingerprint = data.settings, list(data.notes), data.fingerprint
        self._describer, self._class_names = Describer(data), list(data.class_names)
        self._edges_kept = data.edges_kept if isinstance(data, GraphFederation) else None
        self._attack_choice = config.attack or DEFAULT_ATTACKS[data.kind]
        self._defense_choice = config.defense or DEFAULT_DEFENSES[data.kind]
        self.attack: Attack = self._build(ATTACKS_BY_KIND[data.kind], Attack, self._attack_choice, "attack")
        self.defense: Defense = self._build(DEFENSES, Defense, self._defense_choice, "defense")
        self.task: Task = pkgutil.resolve_name(TASKS[data.kind])(config, data, self.defense, self.device)

        # The draw stands even when nobody attacks, so that a control has the same participants.
        self._drawn = selection.draw_attackers(len(data.clients), config.malicious, config.seed).to(self.device)
        self._attacks = self._drawn & (not isinstance(self.attack, NoAttack))
        self._participants = selection.share_of(len(self._attacks), config.participation)
        self.defense.prepare(self._defense_setup())
        self.model = self.task.arm(self.attack if self._attacks.any() else None, self._attacks.nonzero().flatten())
        task = self.task
        self._server = Server(self.defense, task.server_optimizer, task.layout, self.model, task.private)

    def _build(self, registry: Registry, base: type, choice: Any, section: str) -> Any:
        cls: Any = registry.load(choice) if isinstance(choice, str) else choice
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise InputError(f"{section} must be a name or a subclass of {base.__name__}, but got {choice!r}.")
        if self._kind not in cls.kinds:  # type: ignore[attr-defined]
            why = getattr(cls, "limited_because", "")
            raise InputError(f"the {section} {_name(choice)!r} does not work on {self._kind} data{why and ': '}{why}.")
        return preflight.build_method(self.config, cls, section, self._class_names)

    def _defense_setup(self) -> Setup:
        clients, task = len(self._attacks), self.task
        assumed = selection.attackers_per_round(clients, self._participants, int(self._drawn.sum()), task.attacker_draw)
        offers: dict[Needs, dict[str, Any]] = {
            Needs.ATTACKER_COUNT: {"attacker_count": assumed},
            Needs.ROOT_DATA: {"root": task.root},
            Needs.VALIDATORS: {"validator": task.validator},
            Needs.NOISE_INPUTS: {"noise": task.noise},
            Needs.TRUE_ATTACKERS: {"true_attackers": self._attacks},
        }
        granted = {name: value for need in self.defense.needs for name, value in offers.get(need, {}).items()}
        config, granted["private"] = self.config, task.private
        return Setup(
            self._kind, clients, self._participants, config.rounds, task.judged, config.seed, self.device, **granted
        )

    @property
    def finished(self) -> bool:
        return len(self.history) >= self.config.rounds

    def step(self) -> history.Record:
        """Plays the next round and returns its record, which has scores if the round is one to evaluate."""
        number, config = len(self.history) + 1, self.config
        with self._limits():
            started = time.perf_counter()
            ids = selection.draw_participants(
                self._drawn, self._participants, config.seed, number, self.task.attacker_draw
            )
            verdict, judged = self._aggregate(number, ids, self.task.train(number, self.model, ids))
            attacking = on_host(self._attacks)[on_host(ids)] & self.attack.is_active(number)
            scored = number == config.rounds or (config.eval_every > 0 and number % config.eval_every == 0)
            listed = len(ids) <= history.MOST_LISTED or config.keep_features
            named = listed and len(ids) < len(self._attacks)
            record: history.Record = {"round": number, "clients": on_host(ids).tolist() if named else None}
            record |= history.verdict_record(verdict, judged, attacking, config.keep_features and scored, listed)
            record["seconds"] = time.perf_counter() - started
            if scored:
                record |= history.score_record(self.task.evaluate(self.model))
        self.history.append(record)
        return record

    def _aggregate(self, number: int, ids: Tensor, upload: Upload) -> tuple[Verdict, Tensor]:
        """Sets the new model. Returns the verdict, and which participants it covers: those with finite uploads."""
        decision = self._server.step(number, self.model, ids, upload)
        self.model = decision.model
        return decision.verdict, decision.judged

    def validate(self) -> history.Record:
        """The present model's scores on validation data, for choosing settings."""
        with self._limits():
            return history.score_record(self.task.validate(self.model))

    def result(self) -> Result:
        with self._limits():
            scores = _final_record(self.task, self.model, self.history)
            model, config = self.task.export(self.model), self.resolved_config()
            description = self._describer.describe(config, self.defense)
        non_finite = sum(record["non_finite"] for record in self.history)
        result = Result(
            **scores,
            class_names=self._class_names,
            **history.mean_rates(self.history),
            non_finite=non_finite,
            attackers=self._attacks.nonzero().flatten().tolist(),
            setup_seconds=self._setup_seconds,
            seconds_per_round=sum(record["seconds"] for record in self.history) / max(1, len(self.history)),
            kind=self._kind,
            edges_kept=self._edges_kept,
            engine=self.task.engine,
            engine_reason=self.task.engine_reason,
            device=str(self.device),
            device_reason=self.device_reason,
            notes=[
                *self._notes,
                *self.task.notes,
                *self._server.notes,
                *self.attack.result_notes,
                *self.defense.result_notes,
            ],
            warnings=[f"{non_finite} uploads were not finite and were left out."] * bool(non_finite)
            + [*self.config.upgrade_warnings(config["set"]), *self.defense.result_warnings],
            history=self.history,
            config=config,
            versions={
                "fedtd_fast": __version__,
                "source": cache.source_digest(),
                "torch": str(torch.__version__),
                "data": self.fingerprint,
            },
            model=model,
            model_description=description,
        )
        result.verdict = str(verdicts.judge([result]))
        return result

    def resolved_config(self) -> dict[str, Any]:
        """Every option and setting with its default filled in, as JSON values."""
        chosen = dataclasses.replace(
            self.config,
            dataset=_name(self.config.dataset),
            model=self.task.model_name,
            attack=_name(self._attack_choice),
            defense=_name(self._defense_choice),
            set=self._data_settings
            | self.task.settings
            | settings.values_of(self.attack, "attack")
            | {"attack.target": class_setting(self.attack.target, self._class_names)}
            | settings.values_of(self.defense, "defense"),
        )
        return dict(json.loads(json.dumps(settings.values_of(chosen), default=str)))

    def state(self) -> dict[str, Tensor]:
        """With `history`, all that `restore` needs to go on as if the run had never stopped."""
        owned = {
            f"{name}.{key}": value for name, owner in self._stateful().items() for key, value in owner.state.items()
        }
        return {
            key: value.detach().cpu().contiguous().clone() for key, value in (owned | {"model": self.model}).items()
        }

    def restore(self, state: Mapping[str, Tensor], records: list[history.Record]) -> None:
        self.model, self.history = state["model"].to(self.device), list(records)
        for name, owner in self._stateful().items():
            own = {key.partition(".")[2]: value for key, value in state.items() if key.startswith(f"{name}.")}
            owner.state = {key: value.to(self.device, copy=True) for key, value in own.items()}

    def _stateful(self) -> dict[str, Attack | Defense | Task | Server]:
        return {"attack": self.attack, "defense": self.defense, "task": self.task, "server": self._server}

    @contextlib.contextmanager
    def _limits(self) -> Iterator[None]:
        with threads.limited_to(self._threads), memory.limited_to(self._budget), repeatable(self.device):
            yield


def _name(choice: Any) -> str:
    if isinstance(choice, str):
        return choice
    return f"{choice.__module__}:{choice.__qualname__}" if isinstance(choice, type) else f"<{type(choice).__name__}>"


def _final_record(task: Task, model: Tensor, records: list[history.Record]) -> history.Record:
    """The last model's scores, with those that are measured only once."""
    scored = records and records[-1].keys() >= {*history.SCORES}
    last = records[-1] if scored else history.score_record(task.evaluate(model))
    record = {name: last[name] for name in history.SCORES}
    untrained = task.evaluate_untrained()
    record |= {"untrained_accuracy": untrained.accuracy, "untrained_balanced_accuracy": untrained.balanced_accuracy}
    if record["attack_success"] is None:
        unmeasured = ("attack_success", "attack_success_honest", "failure_rate", "balanced")
        reasons = dict.fromkeys(unmeasured, "no attacker has test data to trigger")
        return record | {"undefined": record["undefined"] | reasons}
    if record["attack_success_without_target"] is None:
        reason = "every triggered input already has the target class"
        record["undefined"] = record["undefined"] | {"attack_success_without_target": reason}
    elif record["target_without_trigger"] is None:
        record["undefined"] = record["undefined"] | {"target_without_trigger": verdicts.NO_TRIGGER}
    try:
        return record | {"attack_success_honest": task.attack_success_on_honest(model)}
    except Undefined as why:
        return record | {"undefined": record["undefined"] | {"attack_success_honest": str(why)}}
