"""The search. It changes one choice of its best candidate at a time, and judges each change by short runs.

A candidate that trails on the first seed gets no second, and only the leaders play whole runs. No choice depends on the
clock or on the number of workers, so the same options always give the same search.
"""

import statistics
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

from fedtd_fast.attacks.knowledge import Level
from fedtd_fast.audit.arena import Arena
from fedtd_fast.audit.candidates import Candidate, Move, Space
from fedtd_fast.audit.runs import NO_ATTACK, Pair
from fedtd_fast.errors import InputError
from fedtd_fast.evaluation.verdicts import BACKDOOR_LIMIT

Goal = Literal["backdoor", "poisoning", "accuracy"]
GOALS: tuple[Goal, ...] = get_args(Goal)
LEVELS: tuple[Level, ...] = get_args(Level)
# A backdoor counts only if accuracy stays within so many points of the oracle's.
ALLOWANCE = 5.0
# The search keeps this far from that limit, and each point nearer to it or past it costs so many points of success.
CAUTION, PENALTY = 1.0, 5.0
# Differences of this size are noise. A candidate must lead by as much for each level of knowledge that it adds, again
# if it is slow, and by half as much for each choice in which it departs from the first.
NOISE: dict[Goal, float] = {"backdoor": 2.0, "poisoning": 2.0, "accuracy": 1.0}
# A quick candidate that trails by at most this many times the noise gets a second seed.
SLACK = 4
# Where nothing succeeds yet, a candidate to which the defense gives more weight is on the right way.
WORTH_OF_WEIGHT = 0.1
# A random pattern fools the oracle in few seeds, but then by far. So a rate below this is taken as the seeds' luck.
LUCK = 15.0
SHARE_FOR_ACCURACY = 1 / 3
# By level of knowledge.
TRIALS_PER_FINALIST = (15, 60, 60)


@dataclass(eq=False)
class Trial:
    """A candidate's `short` runs, and its `whole` ones if it came that far. `error` says why it has none."""

    candidate: Candidate
    short: list[Pair] = field(default_factory=list)
    whole: list[Pair] | None = None
    error: str | None = None

    @property
    def level(self) -> int:
        """As the engine recorded it, since a user's attack may see more than was asked for."""
        return LEVELS.index(self.short[0].run["knowledge"])

    def serves(self, goal: Goal) -> bool:
        return not self.error and all(measure(goal, pair) is not None for pair in self.short + (self.whole or []))


def measure(goal: Goal, pair: Pair) -> float | None:
    return {"backdoor": pair.success, "poisoning": pair.poisoning, "accuracy": pair.accuracy_lost}[goal]


def mean_of(goal: Goal, pairs: list[Pair]) -> float | None:
    values = [value for pair in pairs if (value := measure(goal, pair)) is not None]
    return statistics.fmean(values) if values and len(values) == len(pairs) else None


class AttackSearch:
    def __init__(self, arena: Arena, space: Space, budget: int, on_trial: Callable[[int], None]) -> None:
        self._arena, self._space, self._budget, self._on_trial = arena, space, budget, on_trial
        self._trials: dict[str, Trial] = {}
        self._own_cost = 0.0

    @property
    def trials(self) -> list[Trial]:
        return list(self._trials.values())

    def explore(self) -> None:
        space, for_accuracy = self._space, max(1, round(SHARE_FOR_ACCURACY * self._budget))
        self._own_cost = self._cost_of_the_defense()
        self._climb("accuracy", space.first_on_accuracy(), space.accuracy_moves, for_accuracy)
        self._climb("poisoning", space.first_backdoor(), space.backdoor_moves, self._budget)
        if all(trial.error for trial in self.trials):
            raise InputError(f"no attack could be run: {self.trials[0].error}")

    def winners(self, goal: Goal, passed_over: Collection[Trial] = (), caution: float = CAUTION) -> list[Trial | None]:
        """For each level of knowledge, the worst for this goal. It is that of the level below unless one beats it.

        The leader by short runs plays whole ones, and if it then falls behind, so does the next. An attack on accuracy
        only gains from more rounds, so a slow one is spared that.
        """

        def is_settled(trial: Trial) -> bool:
            return trial.whole is not None or (goal == "accuracy" and trial.candidate.is_slow)

        def score(trial: Trial) -> float:
            return self._score(goal, trial, trial.whole or trial.short, caution) + NOISE[goal] * is_settled(trial)

        found: list[Trial | None] = []
        for level, trials_per_finalist in enumerate(TRIALS_PER_FINALIST):
            rivals = [at for at in self._contenders(goal, level) if at.level == level and at not in passed_over]
            rivals = [*filter(None, found[-1:]), *rivals]
            for _ in range(max(1, self._budget // trials_per_finalist)):
                if not rivals or is_settled(leader := max(rivals, key=score)):
                    break
                self._play_whole(leader)
                rivals = [trial for trial in rivals if trial.serves(goal)]
            found.append(max(filter(is_settled, rivals), key=score, default=None))
        return found

    def is_as_bad(self, goal: Goal, trial: Trial, other: Trial) -> bool:
        """Whether the search cannot tell the first from the second, which leads."""
        scores = [self._score(goal, at, at.whole or at.short) for at in (trial, other)]
        return scores[0] >= scores[1] - NOISE[goal]

    def _climb(self, goal: Goal, first: Candidate, moves: Callable[[], Iterator[Move]], until: int) -> None:
        """It builds on the least informed attackers while that finds anything new, and then on the others."""
        self._arena.planned(first, [0])  # Raises the user's own mistakes, which `_try` would pass over.
        self._try([first], until)
        for level in range(len(LEVELS)):
            tried = -1
            while tried < (tried := len(self._trials)) < until:
                for dimension, choices in moves():
                    quick = [trial for trial in self._contenders(goal, level) if not trial.candidate.is_slow]
                    same_kind = [trial for trial in quick if trial.candidate.has_target == first.has_target]
                    leader = max(same_kind, key=lambda trial: self._score(goal, trial, trial.short), default=None)
                    base = (leader.candidate if leader else first).choices
                    others = {name: choice for name, choice in base.items() if name != dimension}
                    self._try([self._space.candidate(others | {dimension: choice}) for choice in choices], until)

    def _try(self, candidates: list[Candidate], until: int) -> None:
        arena, new = self._arena, list[Trial]()
        for candidate in candidates:
            if len(self._trials) < until and candidate.key not in self._trials and self._is_valid(candidate):
                new.append(self._trials.setdefault(candidate.key, Trial(candidate)))
        if not new:
            return
        self._play_short(new, arena.short_seeds[:1])
        self._play_short([trial for trial in new if self._keeps_up(trial)], arena.short_seeds)
        self._on_trial(len(self._trials))

    def _is_valid(self, candidate: Candidate) -> bool:
        """Not every attack takes every craft."""
        try:
            self._arena.planned(candidate, [0])
        except InputError:
            return False
        return True

    def _keeps_up(self, trial: Trial) -> bool:
        def trails(goal: Goal) -> float:
            rivals = (other for other in self.trials if other.serves(goal) and other.level <= trial.level)
            best = max(self._score(goal, other, other.short[:1]) for other in rivals)
            return (best - self._score(goal, trial, trial.short)) / NOISE[goal]

        def slack(goal: Goal) -> int:
            is_its_aim = trial.candidate.has_target != (goal == "accuracy")
            return SLACK * (is_its_aim and not trial.candidate.is_slow)

        return any(trails(goal) <= slack(goal) for goal in GOALS if trial.serves(goal))

    def _contenders(self, goal: Goal, level: int) -> list[Trial]:
        complete = (trial for trial in self.trials if len(trial.short) == len(self._arena.short_seeds))
        return [trial for trial in complete if trial.serves(goal) and trial.level <= level]

    def _score(self, goal: Goal, trial: Trial, pairs: list[Pair], caution: float = CAUTION) -> float:
        candidate = trial.candidate
        handicap = NOISE[goal] * (trial.level + candidate.is_slow + self._space.changes(candidate) / 2)
        if goal == "accuracy":
            return (mean_of(goal, pairs) or 0) - handicap
        success = mean_of("backdoor", pairs) or 0
        fooled = 0 if goal == "backdoor" else max(LUCK, success - (mean_of(goal, pairs) or 0))
        weight = statistics.fmean(pair.run["attacker_weight"] or 0 for pair in pairs)
        promise = WORTH_OF_WEIGHT * weight * (success < BACKDOOR_LIMIT)
        # Under a defense that uses up the allowance by itself, the limit would favour attacks that do nothing.
        allowed = max(ALLOWANCE, self._own_cost + ALLOWANCE / 2) - caution
        return success - fooled + promise - handicap - PENALTY * max(0, (mean_of("accuracy", pairs) or 0) - allowed)

    def _play_short(self, trials: list[Trial], seeds: list[int]) -> None:
        plans = [self._arena.planned(trial.candidate, seeds, short=True) for trial in trials]
        for trial, plan, pairs in zip(trials, plans, self._arena.play(plans), strict=True):
            trial.short, trial.error = pairs or [], self._arena.runs.error(plan)

    def _play_whole(self, trial: Trial) -> None:
        plan = self._arena.planned(trial.candidate, self._arena.final_seeds[: 1 if trial.candidate.is_slow else None])
        trial.whole, trial.error = self._arena.runs.pairs(plan), self._arena.runs.error(plan)

    def _cost_of_the_defense(self) -> float:
        """The accuracy that it lacks beside the oracle when nobody attacks. These first runs also test the options."""
        arena = self._arena
        oracles = [control for _, control in arena.planned(self._space.first_backdoor(), arena.short_seeds, short=True)]
        clean = [arena.cells.defended(arena.shortened(NO_ATTACK) | {"seed": seed}) for seed in arena.short_seeds]
        if (pairs := arena.runs.pairs(plan := list(zip(clean, oracles, strict=True)))) is None:
            raise InputError(str(arena.runs.error(plan)))
        return mean_of("accuracy", pairs) or 0.0
