"""The clients' side of a round, for every task: poison, start, train, report and upload."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.defenses.base import Local, Needs, Reports
from fedtd_fast.engine import summing
from fedtd_fast.engine.adversary import Adversary
from fedtd_fast.engine.client_models import ClientModels
from fedtd_fast.engine.server import Upload
from fedtd_fast.ops.mirror import mirrored, on_host, positions, taken
from fedtd_fast.tasks.task import Task
from fedtd_fast.training.client_state import ClientState
from fedtd_fast.training.phases import Hooks
from fedtd_fast.training.trainer import Outputs, Trainer, Training, rows_of
from fedtd_fast.updates import DenseUpdates, Updates, collect


@dataclass(eq=False)
class _Round:
    """`data` is every client's, and `seen` the same as they train on it. `mine` flags the active attackers of `ids`.

    `outputs` and `statistics` grow as runs of the participants are trained.
    """

    training: Training
    model: Tensor
    ids: Tensor
    mine: Tensor | None
    data: Any
    seen: Any
    outputs: list[Outputs] = field(default_factory=list)
    statistics: list[Tensor] = field(default_factory=list)


class Clients:
    """All clients of a federation, with what they keep between rounds. `arm` must precede the first round."""

    def __init__(self, task: Task) -> None:
        self._task, self._defense = task, task.defense
        self.state = ClientState(len(task.clients), task.model.device)
        self.models = ClientModels(task, self.state)
        self.engine: tuple[str, str] | None = None
        self._latest: tuple[Tensor, Any, Tensor] | None = None

    def arm(self, adversary: Adversary) -> None:
        task, attack, self._adversary = self._task, adversary.attack, adversary
        task.arm(attack, adversary.flags.nonzero().flatten())
        self.sizes = mirrored(task.sizes(task.clients).cpu(), task.model.device)
        self._all_have_data = bool(on_host(self.sizes).all())
        # An attacker would not give itself away by counting its victims, or by owning up to having nothing else.
        self._claimed_sizes = mirrored(on_host(self.sizes).clamp(min=1), task.model.device)
        stages = self._defense.by_key.items()
        self._hooks = {f"defense {key}": Hooks(stage) for key, stage in stages if Hooks.names_of(stage)}
        self._attackers_hooks, self._attackers_trainer = {}, task.attackers_trainer() if attack else None
        if names := [name for method in adversary.methods.values() for name in Hooks.names_of(method)]:
            self._attackers_hooks = {key: Hooks(own) for key, own in adversary.methods.items() if Hooks.names_of(own)}
            if self._attackers_trainer is None:
                self._attackers_trainer, reason = task.trainer_with(names)
                if self._attackers_trainer.name != task.trainer.name:
                    self.engine = self._attackers_trainer.name, f"{reason}; honest clients are {task.trainer.name}"
        if attack and not attack.obeys:
            self._attackers_trainer = self._attackers_trainer or task.trainer
        if self._defense.keeps_previous_model or (attack and attack.keeps_previous_model):
            self.state.make_room("previous", len(task.model), "keeps_previous_model, with a model for every client,")

    def train(self, number: int, model: Tensor, drawn: Tensor, *, keep_updates: bool = False) -> Upload:
        """A round of the clients `drawn` (ascending), less those that have nothing to train on.

        Where the server needs only their sum, many updates are not kept, unless `keep_updates` is set.
        """
        task, adversary, active = self._task, self._adversary, self._adversary.is_active(number)
        task.model = model
        data = task.poisoned(number, taken(drawn, on_host(adversary.among(drawn)).nonzero()[:, 0]) if active else None)
        if not len(ids := self._with_data(drawn, data)):
            return Upload(ids, ids, DenseUpdates(model.new_empty(0, task.judged.size)))
        mine = adversary.among(ids) if active else None
        round = _Round(self._training(number), model, ids, mine, data, task.as_trained(data))
        attacked, sizes = mine is not None and bool(on_host(mine).any()), taken(self._claimed_sizes, ids)
        if mine is not None and attacked:
            adversary.before_training(number, model, mine)
        needed, train = self._update_bytes(round), functools.partial(self._train_run, round)
        only_sum = self._defense.needs_only_the_sum
        if only_sum and not (
            keep_updates or summing.fits(needed, model.device) or (attacked and adversary.needs_whole_round)
        ):

            def sent(run: slice) -> Updates:
                return (
                    adversary.tampered(number, model[: task.judged.size], ids[run], train(run))
                    if attacked
                    else train(run)
                )

            total = summing.summed(map(sent, memory.uneven_blocks(needed)), sizes, self._defense.mean_shares)
            upload = Upload(ids, sizes, None, statistics=_joined(round.statistics), total=total)
        else:
            updates = collect(train, needed)
            upload = Upload(ids, sizes, updates, self._reports(round), _joined(round.statistics))
            if attacked:
                on_clean_data = functools.partial(self._reports_on_clean_data, round, updates)
                upload = adversary.rewrite(number, model[: task.judged.size], upload, on_clean_data)
            if only_sum and upload.updates is not None:
                upload = replace(upload, total=summing.summed([upload.updates], sizes, self._defense.mean_shares))
        self.models.train_own(number, model, taken(ids, (~on_host(adversary.among(ids))).nonzero()[:, 0]))
        return upload

    def _with_data(self, drawn: Tensor, data: Any) -> Tensor:
        """The same tensor while nothing changes, so that a trainer keeps its plan."""
        if self._all_have_data and data is self._task.clients:
            return drawn
        if self._latest is None or self._latest[1] is not data:
            self._has_data = on_host(self._task.sizes(data)) > 0
        elif self._latest[0] is drawn:
            return self._latest[2]
        usable = self._has_data[on_host(drawn)]
        self._latest = drawn, data, drawn if usable.all() else taken(drawn, usable.nonzero()[:, 0])
        return self._latest[2]

    def _training(self, number: int) -> Training:
        task, defense, everyone = self._task, self._defense, self._hooks | self._attackers_hooks
        self._sent = defense.broadcast() if everyone or Needs.REPORTS in defense.needs else {}
        sent = dict(zip(map(id, defense.stages), defense.by_stage(self._sent), strict=True))
        for key, hooks in everyone.items():
            hooks.own = self.state.local_parameters(key, hooks.method)
            hooks.sent = sent.get(id(hooks.method), self._sent)
        training = replace(
            task.plain,
            round=number,
            objective=task.objective(),
            hooks=tuple(self._hooks.values()),
            outputs=defense.wants_outputs(received=False),
            hidden=Needs.HIDDEN_UNITS in defense.needs and defense.wants_outputs(received=False),
            previous=self.state.tensors.get("previous"),
        )
        return self.state.with_moments(training, task.trainer)

    def _starts(self, round: _Round, ids: Tensor, mine: Tensor | None) -> Tensor:
        received = self.models.received(round.model, ids)
        return received if mine is None else self._task.attackers_starts(received, mine)

    def _update_bytes(self, round: _Round) -> Tensor:
        """It depends on the models only through whether the clients share one."""
        ids, first = round.ids, self._starts(round, round.ids[:2], None if round.mine is None else round.mine[:2])
        models = first[:1].expand(len(ids), -1) if len(first) > 1 else first
        needed = self._task.trainer.update_bytes(round.seen, ids, models, round.training)
        if any("before_upload" in stage.hooks for stage in self._defense.stages):
            # Noise would make sparse updates dense.
            needed = needed.clamp(min=4 * len(round.model))
        if round.mine is None or self._attackers_trainer is None:
            return needed
        return on_host(needed).masked_fill(on_host(round.mine), 4 * len(round.model))

    def _train_run(self, round: _Round, run: slice) -> Updates:
        """What a run of the participants would send, were none to tamper with it."""
        task, everyone = self._task, run == slice(0, len(round.ids))
        ids, mine = round.ids if everyone else round.ids[run], None if round.mine is None else round.mine[run]
        starts = self._starts(round, ids, mine)
        if round.training.previous is not None:
            self.state.begin_with("previous", ids, starts)
        if mine is None or self._attackers_trainer is None or not on_host(mine).any():
            updates, outputs = task.trainer.train(round.seen, ids, starts, round.training)
        else:
            updates, outputs = self._train_apart(round, ids, starts, on_host(mine), self._attackers_trainer)
        round.outputs += [outputs] if outputs else []
        for block in memory.blocks(len(ids), 8 * len(round.model)) if round.training.previous is not None else ():
            trained = updates.run(block).columns(0, len(round.model)) + rows_of(starts, block)
            self.state.keep("previous", ids[block], trained)
        updates, trainable = self.models.withheld(ids, starts, updates), task.layout.without_statistics().size
        if trainable < len(round.model):
            round.statistics.append(round.model[trainable:] + updates.columns(trainable, len(round.model)))
        if task.judged.size < len(round.model):
            updates = DenseUpdates(updates.columns(0, task.judged.size).contiguous())
        sent, attack = self._defense.before_upload(round.training.round, ids, updates), self._adversary.attack
        if sent is updates or mine is None or attack is None or attack.obeys:
            return sent
        places = positions(on_host(mine), ids.device)
        return sent.replaced(places, updates.rows(places))

    def _train_apart(
        self, round: _Round, ids: Tensor, starts: Tensor, mine: Tensor, attackers_trainer: Trainer
    ) -> tuple[Updates, Outputs | None]:
        """So that an attack's hooks cost the honest clients nothing."""
        theirs, data, attack = round.training, round.seen, self._adversary.attack
        if attack and not attack.obeys:
            theirs, data = replace(theirs, hooks=(), objective=self._task.plain.objective), round.data
        theirs = replace(theirs, hooks=(*theirs.hooks, *self._attackers_hooks.values()))
        if mine.all():
            return attackers_trainer.train(data, ids, starts, theirs)
        honest, attackers = positions(~mine, ids.device), positions(mine, ids.device)
        ours = self._task.trainer.train(round.seen, taken(ids, honest), rows_of(starts, honest), round.training)
        rows, outputs = attackers_trainer.train(data, taken(ids, attackers), rows_of(starts, attackers), theirs)
        if ours[1] and outputs:
            outputs = Outputs.in_order([(honest, ours[1]), (attackers, outputs)], round.seen.ptr.diff()[ids])
        return ours[0].interleaved(attackers, rows.columns(0, rows.shape[1])), outputs

    def _reports(self, round: _Round) -> Reports:
        def outputs(received: bool) -> Outputs:
            if not received:
                return Outputs.joined(round.outputs)
            return self._outputs(round.seen, round.ids, self.models.received(round.model, round.ids))

        return self._report(round, round.data, round.ids, outputs)

    def _reports_on_clean_data(self, round: _Round, updates: Updates) -> Reports:
        assert round.mine is not None
        task, liars = self._task, positions(on_host(round.mine), round.mine.device)
        ids = taken(round.ids, liars)

        def outputs(received: bool) -> Outputs:
            models = self.models.received(round.model, ids)
            models = models if received else task.complete(models[:, : task.judged.size] + updates.rows(liars))
            return self._outputs(task.as_trained(task.clients), ids, models)

        return self._report(round, task.clients, ids, outputs)

    def _outputs(self, data: Any, ids: Tensor, models: Tensor) -> Outputs:
        return self._task.trainer.run(data, ids, models, hidden=Needs.HIDDEN_UNITS in self._defense.needs)

    def _report(self, round: _Round, data: Any, ids: Tensor, outputs: Callable[[bool], Outputs]) -> Reports:
        @functools.cache
        def local(received: bool) -> Local:
            found = outputs(received)
            return Local(round.training.round, data, ids, found.logits, found.hidden)

        return self._defense.report(local, self._sent)


def _joined(parts: list[Tensor]) -> Tensor | None:
    return torch.cat(parts) if parts else None
