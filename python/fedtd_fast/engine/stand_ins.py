"""What attackers can make for themselves in place of what they do not know: honest updates, and the server."""

import dataclasses
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.defenses.base import Needs, Setup
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.engine import methods
from fedtd_fast.engine.adversary import Adversary
from fedtd_fast.engine.client_round import Clients
from fedtd_fast.engine.server import Upload
from fedtd_fast.errors import InputError
from fedtd_fast.tasks.task import Task


class StandIns:
    """A mock federation of `count` honest clients, made of the attackers' clean data and run with a seed of its own.

    The first ones hold an attacker's data each, and the others a random sample of it. `offers` is what the server's
    defense was offered, and `unprepared` a copy of that defense from before.
    """

    def __init__(self, task: Task, attackers: Tensor, offers: Setup, unprepared: Chain, count: int) -> None:
        sizes = task.sizes(task.clients)
        usable = attackers[sizes[attackers] > 0] if sizes[attackers].any() else attackers
        sources = usable[torch.arange(count, device=usable.device) % len(usable)]
        defense, seed = _AsOnClients(unprepared, task.defense, sources), seeds.key(offers.seed, "stand-ins")
        self._task = task = task.stand_in(sources, len(usable), defense, seed)
        self._offers = replace(
            offers,
            seed=seed,
            root=task.root,
            validator=lambda client, per_class: task.validator(client % count, per_class),
            noise=task.noise,
        )
        defense.prepare(self._offers)
        self._unprepared, self._sizes, self._ids = unprepared, sizes[sources], sources[:0]
        self.clients = Clients(task)
        self.clients.arm(Adversary(None, torch.zeros(count, dtype=torch.bool, device=sources.device)))

    def train(self, round: int, model: Tensor, count: int) -> Upload:
        """What the first `count` would send. Each claims as much data as the attacker that it was made from."""
        if len(self._ids) != (count := min(count, len(self._sizes))):
            self._ids = torch.arange(count, device=model.device)
        upload = self.clients.train(round, model, self._ids, keep_updates=True)
        return replace(upload, sizes=self._sizes[upload.clients])

    def rule(self, guess: str | None) -> Chain:
        """A copy of the defense, or else the guessed one. Its root data and its validators are the stand-ins'."""
        if guess is None:
            rule = self._unprepared.forked()
            rule.prepare(self._offers)
            return rule
        try:
            config = dataclasses.replace(self._task.config, defense=guess, secure_aggregation=False, set={})
            rule = methods.build_defense(config, self._offers.kind)
            if Needs.REPORTS in rule.needs:
                raise InputError("it needs reports, for which the real defense may not ask.")
            rule.prepare(self._offers)
        except InputError as error:
            raise InputError(f"attack.craft_guess={guess} cannot be used: {error}") from error
        return rule


class _AsOnClients(Chain):
    """Every client is given the defense's code for clients, and what the real server sends to it."""

    def __init__(self, unprepared: Chain, real: Chain, sources: Tensor) -> None:
        super().__init__(unprepared.forked().stages, unprepared.names)
        self._real, self._sources = real, sources

    def broadcast(self) -> dict[str, Any]:
        return self._real.broadcast()

    def client_models(self) -> Tensor | None:
        models = self._real.client_models()
        return None if models is None else models[self._sources]
