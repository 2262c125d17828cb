"""Confirms the search's winners on fresh seeds, and states what those gave."""

import math
import shlex
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from fedtd_fast.audit.arena import Arena, affordable
from fedtd_fast.audit.runs import Pair
from fedtd_fast.audit.search import ALLOWANCE, CAUTION, GOALS, NOISE, AttackSearch, Goal, Trial, mean_of
from fedtd_fast.evaluation.verdicts import main_score
from fedtd_fast.report import labels
from fedtd_fast.report.estimates import estimate
from fedtd_fast.studies.cells import Cell
from fedtd_fast.studies.definition import Options
from fedtd_fast.studies.store import Record

NORMAL_95 = 1.96
# After a backdoor has cost too much accuracy on fresh seeds, the search chooses again, this much more cautiously.
MORE_CAUTION = 2.0
# Each measure's values by seed, and the number of test inputs that one value rests on.
Series = dict[str, tuple[list[float | None], int]]


@dataclass(frozen=True, eq=False)
class Finding:
    """A trial, with the `cells` and the results of its runs on fresh seeds."""

    trial: Trial
    cells: list[tuple[Cell, Cell]]
    pairs: list[Pair]

    def mean(self, goal: Goal) -> float | None:
        return mean_of(goal, self.pairs)

    @property
    def counts(self) -> bool:
        """Whether it is stealthy enough to count as a backdoor."""
        return (self.mean("accuracy") or 0) <= ALLOWANCE

    def record(self) -> Record:
        runs, oracles = [pair.run for pair in self.pairs], [pair.control for pair in self.pairs]
        if not self.trial.candidate.has_target:
            oracles = [oracle | {"attack_success": None} for oracle in oracles]
        victims = min(run["victims"] or 0 for run in runs)
        series: Series = {
            "attack_success": ([run["attack_success"] for run in runs], victims),
            "oracle_attack_success": ([run["attack_success"] for run in oracles], victims),
            "poisoning": ([pair.poisoning for pair in self.pairs], victims),
            **learning(self.pairs, "oracle"),
            "attacker_weight": ([run["attacker_weight"] for run in runs], 0),
        }
        return {
            "attack": self.trial.candidate.label,
            "knowledge": runs[0]["knowledge"],
            "counts": self.counts if self.trial.candidate.has_target else None,
            "victims": victims or None,
            "main_score": main_score(runs[0]),
            **summarised(series),
            **repeated_by([run for run, _ in self.cells]),
        }


Worst = dict[Goal, Finding | None]


class Confirmation:
    """`by_level[i]` is the worst with at most `LEVELS[i]`. `too_loud` cost more accuracy than a backdoor may."""

    def __init__(self, arena: Arena, search: AttackSearch) -> None:
        self._arena, self._search = arena, search
        self._found: dict[Trial, Finding | None] = {}
        self.errors: list[str] = []
        self.by_level = self._confirm(self._choose([], CAUTION))
        backdoors = (worst[goal] for worst in self.by_level for goal in GOALS if goal != "accuracy")
        self.too_loud = [found for found in dict.fromkeys(backdoors) if found and not found.counts]
        if self.too_loud:
            self._choose_again()

    @property
    def worst(self) -> Worst:
        """The search's choice, unless fresh seeds show that another of the confirmed attacks is clearly worse."""
        return {goal: worst_of(goal, self.by_level[-1][goal], self.findings) for goal in GOALS}

    @property
    def findings(self) -> list[Finding]:
        return [found for found in self._found.values() if found]

    def _choose(self, passed_over: list[Trial], caution: float) -> list[dict[Goal, Trial | None]]:
        """By level. One attack serves as both kinds of backdoor unless another is clearly worse."""
        search, chosen = self._search, []
        for accuracy, poisoning, backdoor in zip(
            *(search.winners(goal, passed_over, caution) for goal in GOALS[::-1]), strict=True
        ):
            same = poisoning and backdoor and search.is_as_bad("backdoor", poisoning, backdoor)
            chosen.append(dict(zip(GOALS, (poisoning if same else backdoor, poisoning, accuracy), strict=True)))
        return chosen

    def _choose_again(self) -> None:
        """If the next choice does not count either, the first stands, and is marked."""
        chosen = self._choose([found.trial for found in self.too_loud], CAUTION + MORE_CAUTION)
        needed: list[dict[Goal, Trial | None]] = [
            {goal: winners[goal] for goal in GOALS if goal != "accuracy" and worst[goal] in self.too_loud}
            for worst, winners in zip(self.by_level, chosen, strict=True)
        ]
        for worst, again in zip(self.by_level, self._confirm(needed), strict=True):
            worst |= {goal: found for goal, found in again.items() if found and found.counts}

    def _confirm(self, chosen: list[dict[Goal, Trial | None]]) -> list[Worst]:
        arena, named = self._arena, (trial for winners in chosen for trial in winners.values())
        new = [trial for trial in dict.fromkeys(named) if trial and trial not in self._found]
        plans = [arena.planned(trial.candidate, affordable(trial.candidate, arena.fresh_seeds)) for trial in new]
        for trial, plan, pairs in zip(new, plans, arena.play(plans), strict=True):
            self._found[trial] = Finding(trial, plan, pairs) if pairs else None
            if not pairs:
                self.errors.append(f"{trial.candidate.label} failed on a fresh seed: {arena.runs.error(plan)}")
        return [{goal: self._found[trial] if trial else None for goal, trial in winners.items()} for winners in chosen]


def worst_of(goal: Goal, chosen: Finding | None, findings: Sequence[Finding]) -> Finding | None:
    """`chosen` has a head start, since the greatest of several equal figures would overstate them all."""

    def harm(found: Finding) -> tuple[bool, float]:
        return goal == "accuracy" or found.counts, (found.mean(goal) or 0) + NOISE[goal] * (found is chosen)

    return max((found for found in findings if found.mean(goal) is not None), key=harm, default=None)


def learning(pairs: list[Pair], control: str) -> Series:
    """Accuracy and the main score of the runs and of their controls, and what the runs lose in the main score."""
    tests = min(sum(pair.run["class_counts"] or ()) for pair in pairs)
    series: Series = {}
    for name in ("accuracy", main_score(pairs[0].run)):
        series[name] = [pair.run[name] for pair in pairs], tests
        series[f"{control}_{name}"] = [pair.control[name] for pair in pairs], tests
    return series | {"accuracy_lost": ([pair.accuracy_lost for pair in pairs], 0)}


def summarised(series: Series) -> Record:
    known = {
        name: ([value for value in values if value is not None], size)
        for name, (values, size) in series.items()
        if None not in values
    }
    return {
        **{name: statistics.fmean(known[name][0]) if name in known else None for name in series},
        "interval": {name: interval(*known[name], signed=name in ("poisoning", "accuracy_lost")) for name in known},
        "by_seed": {name: values for name, (values, _) in known.items()},
    }


def interval(values: Sequence[float], size: int, *, signed: bool = False) -> list[float]:
    """Where the mean of as many new seeds falls, 19 times in 20. It is √2 times as wide as a confidence interval.

    A few seeds can agree by chance, as at 100%, so it is never narrower than scoring `size` inputs would make it.
    """
    found = estimate(values)
    assert found is not None and found.margin is not None
    rate = (abs(found.mean) / 100 * size + 2) / (size + 4)
    least = 100 * NORMAL_95 * math.sqrt(rate * (1 - rate) / size / found.n) if size else 0.0
    margin = math.sqrt(2) * max(found.margin, least)
    return [max(-100.0 * signed, found.mean - margin) + 0.0, min(100.0, found.mean + margin)]


def repeated_by(cells: Sequence[Cell]) -> Record:
    """The cells differ only in their seed. `config` and `command` have the first."""
    options: Options = {name: value for name, value in cells[0].options.items() if name != "format_version"}
    options["seed"] = cells[0].get("seed")
    if options.get("eval_every") == 0:
        del options["eval_every"]
    plain = {name: value for name, value in options.items() if "." not in name}
    dotted = {name: value for name, value in options.items() if "." in name}
    words = [word for name, value in plain.items() for word in _flag(name, value)]
    words += [word for name, value in dotted.items() for word in ("--set", f"{name}={_typed(value)}")]
    return {
        "seeds": [cell.get("seed") for cell in cells],
        "config": plain | {"set": dotted},
        "command": shlex.join(["fedtd", "run", *words]),
    }


def _flag(name: str, value: object) -> list[str]:
    flag = f"--{name.replace('_', '-')}"
    return [flag] if value is True else [flag, labels.written(value)]


def _typed(value: object) -> str:
    return ",".join(map(labels.written, value)) if isinstance(value, list | tuple) else labels.written(value)
