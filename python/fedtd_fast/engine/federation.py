"""A federation that can be stepped: the round loop that every task shares."""

import contextlib
import dataclasses
import functools
import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import __version__, cache, memory, settings, threads
from fedtd_fast.attacks.base import NoAttack
from fedtd_fast.config import Config, share_of
from fedtd_fast.data.classes import class_setting
from fedtd_fast.data.client_graphs import GraphFederation
from fedtd_fast.defenses.base import Defense, Setup
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.engine import methods, preflight, selection
from fedtd_fast.engine.adversary import Adversary
from fedtd_fast.engine.client_round import Clients
from fedtd_fast.engine.describe import Describer
from fedtd_fast.engine.server import Server, Upload
from fedtd_fast.engine.stand_ins import StandIns
from fedtd_fast.engine.trial import choose_trusted_device
from fedtd_fast.engine.warmup import warmed_up
from fedtd_fast.errors import InputError
from fedtd_fast.evaluation import history, privacy, verdicts
from fedtd_fast.evaluation.cautions import cautions
from fedtd_fast.evaluation.feature_scale import scale_warnings
from fedtd_fast.evaluation.lifespan import lifespan
from fedtd_fast.evaluation.result import Result
from fedtd_fast.evaluation.scores import Undefined
from fedtd_fast.importers.federate import federate
from fedtd_fast.ops.devices import is_small_graph_job, repeatable
from fedtd_fast.ops.mirror import on_host
from fedtd_fast.tasks import TASKS
from fedtd_fast.tasks.task import Task
from fedtd_fast.training.hooks import logs_of
from fedtd_fast.updates import Updates


class Federation:
    """One run, with the options of `run`. Building it does the set-up, and iterating over it plays the rounds.

        federation = Federation(dataset="cora", defense="norm-clip+flame")
        for record in federation:
            print(record["round"], federation.updates.norms())
        result = federation.result()

    `model` is the global model as a flat vector, and `history` has a record of each round so far. `attack` and
    `defense` are the instances in use. With `keep_updates`, `updates` is there however large the round.
    """

    def __init__(self, config: Config | None = None, /, *, keep_updates: bool = False, **options: Any) -> None:
        started = time.perf_counter()
        if config is not None and (options or not isinstance(config, Config)):
            raise InputError("a Federation takes the options of `run` by keyword, as in Federation(dataset='cora').")
        self.config = config = config or preflight.checked_config(options)
        self.history: list[history.Record] = []
        self._keep_updates, self._threads = keep_updates, config.threads or torch.get_num_threads()
        self._upload: Upload | None = None
        self.device, self._budget = torch.device("cpu"), config.memory_budget or memory.budget()
        with self._limits():
            data = federate(config)
        self._participants = share_of(len(data.clients), config.participation)
        graphs = data.clients if isinstance(data, GraphFederation) else None
        small = graphs is not None and is_small_graph_job(graphs.graph, graphs.features, self._participants)
        self.device, self.device_reason = choose_trusted_device(config.device, is_small=small)
        self._budget = config.memory_budget or memory.default_budget(self.device)
        with self._limits():
            self._set_up(data)
        self._setup_seconds = time.perf_counter() - started

    def _set_up(self, data: Any) -> None:
        config, self._kind = self.config, data.kind
        self._data_settings, self._notes, self.fingerprint = data.settings, list(data.notes), data.fingerprint
        self._describer, self._class_names = Describer(data), list(data.class_names)
        self._features = data.clients.features.width if isinstance(data, GraphFederation) else None
        self._edges_kept = data.edges_kept if isinstance(data, GraphFederation) else None
        self.attack, self._attack_name = methods.build_attack(config, data.kind, self._class_names)
        self.chain = methods.build_defense(config, data.kind)
        self.task: Task = TASKS.load(data.kind)(config, data, self.chain, self.device)
        self.clients, task = Clients(self.task), self.task

        # The draw stands even when nobody attacks, so that a control has the same participants.
        self._drawn = selection.draw_attackers(len(data.clients), config.malicious, config.seed).to(self.device)
        # Only independent draws hide from the sum who took part. A fixed number of attackers rules them out.
        independent = self.chain.adds_noise_to_the_sum and task.train.attacker_draw == "random"
        self._chance = config.participation if independent else None
        attacks = self._drawn & (not isinstance(self.attack, NoAttack))
        self.adversary = Adversary(self.attack if attacks.any() else None, attacks)
        unprepared, offers = self.chain.forked(), self._offers()
        self.chain.prepare(offers)
        self.clients.arm(self.adversary)
        stand_ins = functools.partial(StandIns, task, attacks.nonzero().flatten(), offers, unprepared)
        self.adversary.equip(self.chain, self._participants, stand_ins)
        self.model = task.model = warmed_up(task, self.fingerprint)
        self.server = Server(self.chain, task.train, task.judged, self.model, self.clients.models.private)

    def _offers(self) -> Setup:
        """All that a defense may ask for."""
        clients, task, config = len(self._drawn), self.task, self.config
        attackers, draw = int(self._drawn.sum()), task.train.attacker_draw
        return Setup(
            *(self._kind, clients, self._participants, config.rounds, task.judged, config.seed, self.device),
            attacker_count=selection.attackers_per_round(clients, self._participants, attackers, draw),
            root=task.root,
            validator=task.validator,
            noise=task.noise,
            true_attackers=self.adversary.flags,
            private=self.clients.models.private,
            chance=self._chance,
            features=self._features,
            hidden_units=task.hidden_units() if self.chain.reads_hidden_units else None,
        )

    @property
    def defense(self) -> Defense | Chain:
        """Of a chain, `defense[i]` is stage i."""
        return self.chain.public

    @property
    def updates(self) -> Updates:
        """What the latest round's clients sent, a row each, in the order of `participants`."""
        if self._upload is None:
            raise InputError("there are no updates yet: play a round first.")
        if self._upload.updates is None:
            raise InputError("so many updates are added up as they are made. Pass keep_updates=True to see them.")
        return self._upload.updates

    @property
    def participants(self) -> Tensor:
        """The numbers of the latest round's clients."""
        return self._drawn.new_zeros(0, dtype=torch.long) if self._upload is None else self._upload.clients

    @property
    def finished(self) -> bool:
        return len(self.history) >= self.config.rounds

    def __iter__(self) -> Iterator[history.Record]:
        while not self.finished:
            yield self.step()

    def step(self) -> history.Record:
        """Plays the next round and returns its record, which has scores if the round is one to evaluate."""
        number, config, self._upload = len(self.history) + 1, self.config, None
        with self._limits():
            started = time.perf_counter()
            upload = self.clients.train(number, self.model, self._draw(number), keep_updates=self._keep_updates)
            decision, ids = self.server.step(number, self.model, upload), on_host(upload.clients)
            attacking = on_host(self.adversary.flags)[ids] & self.adversary.is_active(number)
            scored = number == config.rounds or (config.eval_every > 0 and number % config.eval_every == 0)
            listed = len(ids) <= history.MOST_LISTED or config.keep_features
            named = listed and len(ids) < len(self._drawn)
            record: history.Record = {"round": number, "clients": ids.tolist() if named else None}
            features = config.keep_features and scored
            record |= history.verdict_record(decision.verdict, decision.judged, attacking, features, listed)
            record["seconds"], self.task.model = time.perf_counter() - started, decision.model
            if scored:
                record |= history.score_record(self.task.evaluate(*self._scored(decision.model)))
        record["logged"] = logs_of({"attack": self.attack} | self.chain.by_key)
        self.model, self._upload = decision.model, upload
        self.history.append(record)
        return record

    def evaluate(self) -> history.Record:
        """The present model's scores on the test data."""
        with self._limits():
            return history.score_record(self.task.evaluate(*self._scored(self.model)))

    def validate(self) -> history.Record:
        """The present model's scores on validation data, for choosing settings."""
        with self._limits():
            return history.score_record(self.task.validate(*self._scored(self.model)))

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of the global model, by the names of its parameters."""
        return self.task.export(self.model)

    def result(self) -> Result:
        """Scores the rounds that have been played. More may be played afterwards."""
        played, task, stages = self.history, self.task, self.chain.stages
        latest = played[-1] if played and played[-1].keys() >= {*history.SCORES} else self.evaluate()
        with self._limits():
            on_honest = lambda: task.attack_success_on_honest(*self._scored(self.model))  # noqa: E731
            scores = history.final_record(latest, task.evaluate_untrained(), on_honest, self.attack.has_target)
            config = self.resolved_config()
            description = self._describer.describe(config, self.chain, self.clients.models.private is not None)
        attacked = any(record["attacker_share"] is not None for record in played)
        non_finite = sum(record["non_finite"] for record in played)
        engine, engine_reason = self.clients.engine or (task.trainer.name, task.engine_reason)
        warnings = [f"{non_finite} uploads were not finite and were left out."] * bool(non_finite)
        warnings += [f"The run was cut short after {len(played)} of {self.config.rounds} rounds."] * (not self.finished)
        if (beyond := len(played) - self.config.rounds) > 0:
            warnings.append(f"The run was stepped {beyond} rounds past its last, so its config does not repeat it.")
        result = Result(
            **scores,
            class_names=self._class_names,
            feature_names=list(self.chain.feature_names),
            **history.mean_rates(played),
            **lifespan([*played[:-1], latest | {"round": len(played)}], self.attack.last_round if attacked else None),
            non_finite=non_finite,
            knowledge=self.attack.knowledge if self.adversary.attack else None,
            cut_short=not self.finished,
            attackers=self.adversary.flags.nonzero().flatten().tolist(),
            setup_seconds=self._setup_seconds,
            seconds_per_round=sum(record["seconds"] for record in played) / max(1, len(played)),
            kind=self._kind,
            edges_kept=self._edges_kept,
            engine=engine,
            engine_reason=engine_reason,
            device=str(self.device),
            device_reason=self.device_reason,
            notes=[
                *(*self._notes, *self._idle_clients(), *task.notes, *self.server.notes, *self.attack.result_notes),
                *self.adversary.notes,
                *(note for stage in stages for note in stage.result_notes),
            ],
            warnings=[
                *(*warnings, *scale_warnings(task.clients), *self.config.upgrade_warnings(config["set"])),
                *(warning for stage in stages for warning in stage.result_warnings),
            ],
            history=list(played),
            config=config,
            versions={
                "fedtd_fast": __version__,
                "source": cache.source_digest(),
                "torch": str(torch.__version__),
                "data": self.fingerprint,
            },
            model=self.state_dict(),
            model_description=description,
        )
        self._state_privacy(result)
        result.verdict = str(verdicts.judge([result]))
        result.warnings += cautions(result)
        return result

    def resolved_config(self) -> dict[str, Any]:
        """Every option and setting with its default filled in, as JSON values."""
        chosen = dataclasses.replace(
            self.config,
            dataset=methods.name_of(self.config.dataset),
            model=self.task.model_name,
            attack=self._attack_name,
            defense=self.chain.name,
            set=self._data_settings
            | self.task.settings
            | settings.values_of(self.attack, "attack")
            | {"attack.target": class_setting(self.attack.target, self._class_names)}
            | {f"defense.{name}": value for name, value in self.chain.settings.items()},
        )
        return dict(json.loads(json.dumps(settings.values_of(chosen), default=str)))

    def state(self) -> dict[str, Tensor]:
        """With `history`, all that `restore` needs to go on as if the run had never stopped."""
        parts = {"attack": self.attack.state, "defense": self.chain.state, "server": self.server.state}
        parts |= {"task": self.clients.state.tensors, "adversary": self.adversary.state}
        owned = {f"{name}.{key}": value for name, tensors in parts.items() for key, value in tensors.items()}
        return {
            key: value.detach().cpu().contiguous().clone() for key, value in (owned | {"model": self.model}).items()
        }

    def restore(self, state: Mapping[str, Tensor], records: list[history.Record]) -> None:
        def own(name: str) -> dict[str, Tensor]:
            found = {key.partition(".")[2]: value for key, value in state.items() if key.startswith(f"{name}.")}
            return {key: value.to(self.device, copy=True) for key, value in found.items()}

        self.model, self.history = state["model"].to(self.device), list(records)
        self.attack.state, self.chain.state, self.server.state = own("attack"), own("defense"), own("server")
        self.clients.state.tensors, self.task.model = own("task"), self.model
        self.adversary.state = own("adversary")

    def _draw(self, number: int) -> Tensor:
        seed, draw = self.config.seed, self.task.train.attacker_draw
        if self._chance is not None:
            return selection.draw_independently(self._drawn, self._chance, seed, number)
        return selection.draw_participants(self._drawn, self._participants, seed, number, draw)

    def _state_privacy(self, result: Result) -> None:
        result.notes += [privacy.SECURE_AGGREGATION] * self.config.secure_aggregation
        if (mechanism := self.chain.mechanism) is None:
            return
        exposure, task = privacy.Exposure(len(self.history), self._chance), self.task
        # Attackers who are told of the round's other clients learn something of who took part.
        if self._chance is None or self.adversary.needs_whole_round:
            joined = torch.zeros(len(self._drawn), dtype=torch.long)
            for number in range(1, len(self.history) + 1):
                joined[on_host(self._draw(number))] += 1
            exposure = privacy.Exposure(int(joined.max()))
        found = self.chain, task.layout, self.clients.models.private, task.train.warmup_rounds, result.knowledge
        try:
            if leaks := [*privacy.leaks(*found)]:
                raise Undefined("; ".join(leaks))
            result.epsilon = privacy.epsilon(mechanism, exposure)
            result.notes.append(privacy.statement(result.epsilon, mechanism, exposure))
            shared = any(self._data_settings.get(f"partition.{name}") for name in ("overlap", "one_hop"))
            result.warnings += [privacy.SHARED_DATA] * shared
        except Undefined as why:
            result.undefined["epsilon"] = str(why)
            result.warnings.append(f"No ε can be stated, since {why}.")

    def _scored(self, model: Tensor) -> tuple[Tensor, Any]:
        self.task.model = model
        return model, self.clients.models.for_scoring(model)

    def _idle_clients(self) -> list[str]:
        idle = self.clients.sizes == 0
        attackers = int((idle & self.adversary.flags).sum())
        among = f" That includes {attackers:,} attackers, unless their poison gave them some." * bool(attackers)
        note = f"{int(idle.sum()):,} of {len(idle):,} clients have no training data, and were left out of the rounds."
        return [note + among] * bool(idle.any())

    @contextlib.contextmanager
    def _limits(self) -> Iterator[None]:
        with (
            threads.limited_to(self._threads),
            memory.limited_to(self._budget),
            memory.refusing_failed_allocations(),
            repeatable(self.device),
        ):
            yield
