"""The attackers' say in what the server receives. An attack is handed only what its level of knowledge allows."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.attacks.base import Attack
from fedtd_fast.attacks.knowledge import Crafted, Knowledge, Prospect, Reads, Reports, padded_like
from fedtd_fast.defenses.base import Round, Verdict
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.engine.server import Upload, finite_rows
from fedtd_fast.ops.mirror import on_host, positions, taken
from fedtd_fast.training.hooks import Method, checked_updates
from fedtd_fast.updates import DenseUpdates, Updates

if TYPE_CHECKING:
    from fedtd_fast.engine.stand_ins import StandIns

# One stand-in has no spread, and more than these add little to a mean and a deviation.
FEWEST_STAND_INS, MOST_STAND_INS = 3, 64


class Adversary:
    """`flags` marks the attackers among all clients. `attack` is None if there are none."""

    def __init__(self, attack: Attack | None, flags: Tensor) -> None:
        self.attack, self.flags, self.notes = attack, flags, list[str]()
        self._stand_ins: StandIns | None = None
        self._rule: Chain | None = None
        self._made: Upload | None = None

    def equip(self, defense: Chain, participants: int, stand_ins: Callable[[int], "StandIns"]) -> None:
        """Once the attack is prepared. `stand_ins(count)` builds that many."""
        if (attack := self.attack) is None:
            return
        reads, level, self._defense = attack.reads, attack.knowledge, defense
        bounds = (getattr(stage, "bound", None) for stage in defense.stages if level != "own")
        self._bound = next((bound for bound in bounds if isinstance(bound, int | float)), None)
        self._stand_in_for_honest = level != "updates" and bool(reads & (Reads.REFERENCES | Reads.RULE))
        self._trains_stand_ins = self._stand_in_for_honest or Reads.STAND_INS in reads
        self._fills_rounds = self._stand_in_for_honest and Reads.RULE in reads
        self._count = min(max(int(self.flags.sum()), FEWEST_STAND_INS), MOST_STAND_INS)
        if self._trains_stand_ins or Reads.RULE in reads:
            self._stand_ins = stand_ins(max(self._count, participants * self._fills_rounds))
            if Reads.RULE in reads:
                self._rule = self._stand_ins.rule(attack.craft_guess if level == "own" else None)
        if self._stand_in_for_honest:
            self.notes.append(
                f"The attackers saw no honest update (attack.knowledge={level}), and used stand-ins trained on their "
                "own clean data."
            )
        if self._rule and level == "own":
            self.notes.append(
                f"The attackers did not know the defense, and guessed that it was {attack.craft_guess} "
                "(attack.craft_guess)."
            )

    @property
    def state(self) -> dict[str, Tensor]:
        """What the stand-ins keep, and the history of the attackers' copy of the rule."""
        parts = {"stand-ins": self._stand_ins.clients.state.tensors} if self._stand_ins else {}
        parts |= {"rule": self._rule.state} if self._rule else {}
        return {f"{part}.{name}": value for part, tensors in parts.items() for name, value in tensors.items()}

    @state.setter
    def state(self, tensors: Mapping[str, Tensor]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}

        if self._stand_ins:
            self._stand_ins.clients.state.tensors = under("stand-ins.")
        if self._rule:
            self._rule.state = under("rule.")

    @property
    def methods(self) -> dict[str, Method]:
        """Those whose hooks on local training apply to the attackers."""
        return {} if self.attack is None else {"attack": self.attack, "craft": self.attack.crafter}

    def is_active(self, round: int) -> bool:
        return self.attack is not None and self.attack.is_active(round)

    def among(self, ids: Tensor) -> Tensor:
        return taken(self.flags, ids)

    @property
    def needs_whole_round(self) -> bool:
        """Otherwise `tampered` may be given a few participants at a time, and takes the place of `rewrite`."""
        return self.attack is not None and (self._crafts or bool(self.attack.hooks & {"tamper", "forge"}))

    @property
    def _crafts(self) -> bool:
        return any("crafted" in method.hooks for method in self.methods.values())

    def before_training(self, round: int, model: Tensor, mine: Tensor) -> None:
        """In a round with an active attacker. `mine` flags those among the participants."""
        assert self.attack is not None
        self._made = None
        if self._stand_ins and self._trains_stand_ins:
            count = max(FEWEST_STAND_INS, int((~on_host(mine)).sum())) if self._fills_rounds else self._count
            self._made = _usable(self._stand_ins.train(round, model, count))
        self.attack.crafter.before_training(self._made.updates if self._made else None, self._bound)

    def tampered(self, round: int, model: Tensor, ids: Tensor, updates: Updates) -> Updates:
        assert self.attack is not None
        sent = self.attack.tamper(round, model, updates, self.among(ids))
        return checked_updates(sent, updates, f"{type(self.attack).__name__}.tamper")

    def rewrite(self, round: int, model: Tensor, upload: Upload, on_clean_data: Callable[[], Reports]) -> Upload:
        """Of a round with an active attacker. `on_clean_data()` gives the attackers' reports without the poison."""
        assert self.attack is not None
        mine = self.among(upload.clients)
        places = positions(on_host(mine), mine.device)
        upload = replace(upload, reports=self._forged(round, upload.reports, mine, places, on_clean_data))
        if self._crafts:
            upload = self._crafted(round, model, upload, places)
        assert upload.updates is not None
        self._made = None
        return replace(upload, updates=self.tampered(round, model, upload.clients, upload.updates))

    def _forged(
        self, round: int, reports: Reports, mine: Tensor, places: Tensor, on_clean_data: Callable[[], Reports]
    ) -> Reports:
        """Below the level `updates`, the attack finds the stand-ins' reports in place of the honest ones."""
        assert self.attack is not None
        if self.attack.knowledge == "updates":
            return self.attack.forge(round, reports, mine, on_clean_data)
        if not reports or self.attack.report == "honest":
            return reports
        others = self._made.reports if self._made else {name: values[:0] for name, values in reports.items()}
        known = {name: torch.cat([own[places], padded_like(others[name], own)]) for name, own in reports.items()}
        first = torch.arange(len(next(iter(known.values()))), device=places.device) < len(places)
        forged = self.attack.forge(round, known, first, on_clean_data)
        return _with_rows(reports, places, {name: values[: len(places)] for name, values in forged.items()})

    def _crafted(self, round: int, model: Tensor, upload: Upload, places: Tensor) -> Upload:
        assert self.attack is not None
        own = _rows_of(upload, places)
        assert own.updates is not None
        known = Knowledge(round, len(upload.clients), own.updates, own.reports, bound=self._bound)
        if self.attack.reads & (Reads.REFERENCES | Reads.RULE):
            honest = positions(~on_host(self.among(upload.clients)), places.device)
            references = self._made if self._stand_in_for_honest else _usable(_rows_of(upload, honest))
            if (references := references or _usable(own)) is None:
                return upload
            known = replace(known, references=references.updates, reference_reports=references.reports)
        if self._rule is None:
            return _with_crafted(upload, places, self.attack.crafted(known))
        rule, mock = self._rule, _mock_round(upload, places, own, references) if self._fills_rounds else upload
        mock = _for_many_trials(mock)
        if not self._fills_rounds:
            # Attackers who see every update could work out the server's history.
            rule.state = self._defense.forked().state

        def trial(crafted: Crafted) -> Prospect:
            verdict, mine = _aggregated(rule.forked(), round, model, _with_crafted(mock, places, crafted), places)
            say = verdict.accepted if verdict.weights is None else verdict.weights > 0
            return Prospect(verdict.model - model, bool(mine.any() if say is None else say.to(mine)[mine].any()))

        crafted = self.attack.crafted(replace(known, trial=trial))
        if self._fills_rounds:
            _aggregated(rule, round, model, _with_crafted(mock, places, crafted), places)
        return _with_crafted(upload, places, crafted)


def _mock_round(upload: Upload, places: Tensor, own: Upload, references: Upload | None) -> Upload:
    """The round with references in all honest places. Of the real round it keeps only who takes part."""
    assert references is not None and own.updates is not None
    honest = torch.ones_like(upload.clients).index_fill(0, places, 0)
    mock = _rows_of(references, (honest.cumsum(0) - 1) % len(references.clients))
    reports = {name: padded_like(mock.reports[name], values) for name, values in own.reports.items()}
    mock = replace(mock, clients=upload.clients, sizes=mock.sizes.index_copy(0, places, own.sizes), reports=reports)
    theirs = own.updates
    return _with_crafted(
        mock, places, Crafted(lambda some: theirs.run(some).columns(0, theirs.shape[1]), None, own.reports)
    )


def _for_many_trials(upload: Upload) -> Upload:
    """Updates that are small and mostly dense are rewritten faster as a matrix."""
    assert upload.updates is not None
    count, width = upload.updates.shape
    if 4 * count * width > min(4 * int(upload.updates.row_bytes().sum()), memory.LARGEST_BLOCK, memory.budget() // 8):
        return upload
    return replace(upload, updates=DenseUpdates(upload.updates.columns(0, width)))


def _aggregated(rule: Chain, round: int, model: Tensor, upload: Upload, places: Tensor) -> tuple[Verdict, Tensor]:
    """The verdict on the finite rows, and which of those are the attackers'."""
    assert upload.updates is not None
    finite = finite_rows(upload).to(places.device)
    mine = torch.zeros_like(finite).index_fill_(0, places, True)[finite]
    if not len(mine):
        return Verdict(model), mine
    whole = Round(round, model, upload.updates, upload.clients, upload.sizes, upload.reports)
    return rule.aggregate(whole if len(mine) == len(finite) else whole.select(finite.nonzero().flatten())), mine


def _with_crafted(upload: Upload, places: Tensor, crafted: Crafted) -> Upload:
    assert upload.updates is not None
    reports = _with_rows(upload.reports, places, crafted.reports) if crafted.reports else upload.reports
    return replace(upload, updates=crafted.applied_to(upload.updates, places), reports=reports)


def _with_rows(reports: Reports, places: Tensor, rows: Reports) -> Reports:
    return {name: true.index_copy(0, places, padded_like(rows[name], true)) for name, true in reports.items()}


def _rows_of(upload: Upload, rows: Tensor) -> Upload:
    assert upload.updates is not None
    reports = {name: values[rows] for name, values in upload.reports.items()}
    return Upload(upload.clients[rows], upload.sizes[rows], upload.updates.select(rows), reports)


def _usable(upload: Upload) -> Upload | None:
    """The finite rows, if there are any."""
    if not (finite := finite_rows(upload)).any():
        return None
    return upload if finite.all() else _rows_of(upload, positions(finite, upload.clients.device))
