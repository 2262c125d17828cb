"""Attackers who know fedtd-guard and aim at its medians. They are ours, from no paper."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.attacks.base import INFLATION, GraphAttack, Reports
from fedtd_fast.attacks.crafts.constraints import factors_to
from fedtd_fast.attacks.crafts.formulas import median_length
from fedtd_fast.attacks.knowledge import Crafted, Knowledge, Level, Reads
from fedtd_fast.attacks.own_features import OwnFeatures, written
from fedtd_fast.attacks.relabelling import remembered
from fedtd_fast.attacks.renyi import Renyi
from fedtd_fast.attacks.subgraphs.random_shape import fixed_pattern
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.settings import Count

# More attackers take the same patterns in turn.
MAX_PATTERNS = 16
CLAIMED_NODES = 1e6


@dataclass
class Covert(GraphAttack):
    """Sends updates as long as the median of the references, and attacks only in `every` so many rounds."""

    every: Count = 1
    """Attackers act in one round of so many, from `first_round`, and are honest in the others."""

    def is_active(self, round: int) -> bool:
        return super().is_active(round) and (round - self.first_round) % self.every == 0

    def usual_knowledge(self) -> Level:
        return "updates"

    @property
    def reads(self) -> Reads:
        return super().reads | Reads.REFERENCES

    def crafted(self, known: Knowledge) -> Crafted:
        crafted = replace(super().crafted(known), factors=None)
        sent = crafted.applied_to(known.own, torch.arange(len(known.own), device=known.own.device))
        return replace(crafted, factors=factors_to(median_length(known.honest), sent))


@dataclass
class CovertRenyi(Covert, Renyi):
    pass


@dataclass
class CovertFeatures(Covert, OwnFeatures):
    """Each attacker trains its `own` pattern, or a part of one that is `split`, or all of one that is `shared`."""

    patterns: Literal["own", "split", "shared"] = "own"
    """Each attacker trains its `own` pattern, or its part of one that is `split`, or all of one that is `shared`. A
    split pattern is whole at test time."""

    def fit(self) -> None:
        super().fit()
        count = 1 if self.patterns == "shared" else min(len(self.own), MAX_PATTERNS)
        self._parts = [self._pattern]
        if self.patterns == "own":
            rngs = (seeds.torch_rng(self.setup.seed, "pattern", number) for number in range(count))
            self._parts = [fixed_pattern(self.own, rng).to_dense() for rng in rngs]
        elif self.patterns == "split":
            turns = (self._pattern != 0).cumsum(1) % count
            self._parts = [self._pattern * (turns == number) for number in range(count)]

    def inflated(self, reports: Reports) -> Reports:
        """They deny that neighbours say anything, and that the guard's jury is of any use.

        Their jurors are sure of the target on a row with the pattern, and against it on all others. The jury then seems
        to miss the target's own nodes, which widens its tolerance for that class.
        """
        forged = super().inflated(reports)
        for name in forged.keys() & {"homophily", "reach", "doubt"}:
            forged[name] = torch.zeros_like(forged[name])
        if "shortfalls" in forged:
            # So many nodes that they also outweigh any honest clients who share their seat.
            forged["shortfalls"] = torch.full_like(forged["shortfalls"], CLAIMED_NODES)
        if "juror" in forged:
            columns = torch.cat(self._parts).any(0).float()
            # Halfway between the share of a row's entries that lie in these columns without the pattern, and with it.
            threshold = 0.25 + 0.75 * columns.mean()
            signs = 2.0 * (torch.arange(self.setup.classes, device=columns.device) == self.target) - 1
            juror = INFLATION * signs[:, None] * (columns - threshold)
            forged["juror"] = juror.expand_as(forged["juror"])
        return forged

    def planted(self, clients: ClientGraphs) -> ClientGraphs:
        return self._each_written(clients, self.own_nodes[self.chosen], self.own.owners()[self.chosen], 1)

    @remembered
    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        if self.patterns != "own":
            return super().trigger(clients, victims, model)
        return self._each_written(clients, victims, clients.owners()[victims], self.volume)

    def _each_written(self, clients: ClientGraphs, victims: Tensor, owners: Tensor, volume: float) -> ClientGraphs:
        for number, part in enumerate(self._parts):
            clients = written(clients, victims[owners % len(self._parts) == number], volume * part)
        return clients
