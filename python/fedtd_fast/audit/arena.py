"""Plays candidates beside the oracle: briefly or in full, on the search's seeds or on fresh ones."""

import math
from collections.abc import Iterable, Sequence

from fedtd_fast.audit.candidates import Candidate
from fedtd_fast.audit.runs import Cells, Pair, Runs
from fedtd_fast.config import Config, Kind
from fedtd_fast.defenses import ORACLE
from fedtd_fast.studies.cells import Cell
from fedtd_fast.studies.definition import Options

# A short run has this share of the rounds. On nodes a backdoor takes within a few rounds, and elsewhere more slowly.
SHORT_ON_NODES, SHORT_ELSEWHERE, FEWEST_ROUNDS = 0.15, 0.3, 5
# The search's seeds begin this far after the first fresh one.
SEARCH_SEEDS_FROM = 1_000_000
TIMING = ("attack.first_round", "attack.last_round")


class Arena:
    """`plainest` is the backdoor whose oracle also serves the attacks on accuracy, which have no trigger to score."""

    def __init__(self, cells: Cells, runs: Runs, config: Config, kind: Kind, seeds: int, plainest: Candidate) -> None:
        self.cells, self.runs, self.config, self.plainest = cells, runs, config, plainest
        share = SHORT_ON_NODES if kind == "graph" else SHORT_ELSEWHERE
        self.short_rounds = min(config.rounds, max(FEWEST_ROUNDS, round(share * config.rounds)))
        first = config.seed + SEARCH_SEEDS_FROM
        self.short_seeds, self.final_seeds = [first, first + 1], [first + 2, first + 3]
        self.fresh_seeds = list(range(config.seed, config.seed + seeds))

    def planned(
        self, candidate: Candidate, seeds: Iterable[int], *, short: bool = False, **changed: object
    ) -> list[tuple[Cell, Cell]]:
        """For each seed, the run under the defense and under the oracle."""
        trigger = (candidate if candidate.has_target else self.plainest).trigger
        own, oracles = ((self.shortened(at) if short else at) | changed for at in (candidate.options, trigger))
        return [
            (self.cells.defended(own | {"seed": seed}), self.cells.control(ORACLE, oracles | {"seed": seed}))
            for seed in seeds
        ]

    def play(self, plans: Sequence[list[tuple[Cell, Cell]]]) -> list[list[Pair] | None]:
        """All at once, so that the workers are kept busy."""
        self.runs.play(cell for plan in plans for pair in plan for cell in pair)
        return [self.runs.pairs(plan) for plan in plans]

    def shortened(self, options: Options) -> Options:
        """Attackers join and leave at the same point of a short run as of a whole one."""
        timing = {
            name: math.ceil(int(options[name]) * self.short_rounds / self.config.rounds)
            for name in TIMING
            if name in options
        }
        return options | timing | {"rounds": self.short_rounds}


def affordable(candidate: Candidate, seeds: Sequence[int]) -> Sequence[int]:
    """A slow attack gets half of the seeds, but keeps the two that an interval needs."""
    return seeds[: max(math.ceil(len(seeds) / 2), min(2, len(seeds)))] if candidate.is_slow else seeds
