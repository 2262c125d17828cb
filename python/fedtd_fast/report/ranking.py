"""Defenses ranked by their worst case: the attack under which each has its lowest mean score."""

from dataclasses import dataclass, field

from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.evaluation.controls import UNDEFENDED
from fedtd_fast.evaluation.verdicts import aims_at_accuracy
from fedtd_fast.report import doubts, estimates, labels, order
from fedtd_fast.report.estimates import ACCURACY, ATTACK_SUCCESS, BALANCED, Estimate, Metric, paired
from fedtd_fast.report.grid import Grid, SeedGroup, grouped
from fedtd_fast.studies.store import Record

CONTROLS = (NO_DEFENSE, ORACLE)
EXPORTED = (BALANCED, ACCURACY, ATTACK_SUCCESS, estimates.FOOLED, estimates.BALANCED_ACCURACY, estimates.AUC)


@dataclass(frozen=True)
class Standing:
    """`worst` holds a method's runs under its worst attack, `undefended` that attack's runs with no defense, and
    `clean` the method's runs with no attack. A control has no rank, and nor has a method whose `worst` failed.

    `least_accurate` holds its runs under the attack, or none, that leaves it the least accuracy, and `accuracy_change`
    their difference from no defense. With `is_worse`, its worst case is worse than that of no defense.
    Accuracy stands for `main_score` in all these names.
    """

    worst: SeedGroup
    clean: SeedGroup | None
    rank: int | None = None
    undefended: SeedGroup | None = None
    metric: Metric = BALANCED
    least_accurate: SeedGroup | None = None
    accuracy_change: Estimate | None = None
    is_worse: bool = False
    main_score: Metric = ACCURACY

    @property
    def method(self) -> str:
        return self.worst.method

    @property
    def clean_accuracy(self) -> Estimate | None:
        return self.clean.mean(self.main_score) if self.clean else None

    @property
    def worst_accuracy(self) -> Estimate | None:
        return self.least_accurate.mean(self.main_score) if self.least_accurate else None

    @property
    def accuracy_loss(self) -> str:
        """In words, if it is notable."""
        lost = -self.accuracy_change.mean if self.accuracy_change else 0.0
        return f"{lost:.1f} below no defense" * (lost >= order.NOTABLE_LOSS)

    def change(self, metric: Metric) -> Estimate | None:
        return paired(self.worst.values(metric), self.undefended.values(metric)) if self.undefended else None

    def row(self) -> Record:
        names = {"rank": self.rank, "defense": self.worst.defense, "worst_attack": self.worst.axes.get("attack")}
        figures = {metric.name: self.worst.mean(metric) for metric in EXPORTED}
        figures |= {"score": self.worst.mean(self.metric), "clean_accuracy": self.clean_accuracy}
        figures["attack_success_difference"] = self.change(ATTACK_SUCCESS)
        figures |= {"worst_accuracy": self.worst_accuracy, "worst_accuracy_difference": self.accuracy_change}
        row = names | {name: found and found.mean for name, found in figures.items()}
        for name in ("score", "balanced", "attack_success", "attack_success_difference"):
            row[f"{name}_ci95"] = found.margin if (found := figures[name]) else None
        described = {"seeds": len(self.worst.runs), "label": self.method, "verdict": str(self.worst.findings)}
        row["worst_accuracy_attack"] = self.least_accurate and self.least_accurate.axes.get("attack")
        row["worse_than_no_defense"] = self.is_worse
        return row | {"ranked_by": self.metric.name, "main_score": self.main_score.name} | self.worst.counts | described


@dataclass(frozen=True)
class Ranking:
    """Empty unless the study's runs differ in nothing but the attack, the defense and the seed.

    `ranked` ends with those that failed. The first metric of `shown` decides, and `main` is a shorter list.
    """

    ranked: list[Standing]
    controls: list[Standing]
    attacks: list[str]
    notes: list[str]
    shown: list[Metric] = field(default_factory=lambda: [BALANCED])
    main: list[Metric] = field(default_factory=lambda: [BALANCED])
    certainty: str = ""
    main_score: Metric = ACCURACY

    @property
    def attack_metric(self) -> Metric:
        return estimates.FOOLED if estimates.FOOLED in self.main else ATTACK_SUCCESS

    @property
    def remarks(self) -> list[str]:
        return doubts.lines([at.worst for at in self.ranked + self.controls])


def rank(grid: Grid) -> Ranking:
    """A defense that lacks a run is left out, since that run could be its worst."""
    metric = grid.lead if grid.lead in grid.chosen else grid.combined
    attacked = [group for group in grid.groups if group.attacked and group.values(metric)]
    if grid.scenario_axes != ["attack"] or grid.method_axes[:1] != ["defense"] or not attacked:
        return Ranking([], [], [], [])

    def score(group: SeedGroup) -> float:
        return round(metric.sign * found.mean, 9) if (found := group.mean(metric)) else 0.0

    def standing(group: SeedGroup, rank: int | None = None) -> Standing:
        learning = grid.main_score
        scored = {at: found.mean for at in grid.groups if at.method == group.method and (found := at.mean(learning))}
        least = min(scored, key=scored.__getitem__, default=None)
        change = paired(least.values(learning), partners[least].values(learning)) if least in partners else None
        bars = [round(score(at), 1) for at in sound if at.defense == NO_DEFENSE and group.defense not in CONTROLS]
        is_worse = bool(bars) and round(score(group), 1) < min(bars)
        return Standing(
            group, clean.get(group.method), rank, partners.get(group), metric, least, change, is_worse, learning
        )

    rows, needed = grouped(attacked, lambda group: group.method), _runs(attacked, metric)
    clean = {group.method: group for group in grid.groups if group.options.get("attack") == "none"}
    partners = grid.partners(UNDEFENDED)
    # An attack that wrecks the model is the worst, and one that never took is no test.
    worst = [
        min(found, key=lambda group: (not group.findings.model_failed, group.findings.attack_failed, score(group)))
        for found in rows.values()
        if _runs(found, metric) == needed
    ]
    sound = sorted((group for group in worst if not group.findings.failed), key=score, reverse=True)
    ordered = sound + [group for group in worst if group.findings.failed]
    # Where every attack failed with no defense, the only sound groups are those of defenses that let one in.
    tested = not any(group.findings.attack_failed and not group.findings.model_failed for group in worst)
    ordered = ordered if tested else worst
    rivals = [group for group in sound if tested and group.defense not in CONTROLS]
    ranks = {group: 1 + sum(score(other) > score(group) for other in rivals) for group in rivals}
    ranked = [standing(group, ranks.get(group)) for group in ordered if group.defense not in CONTROLS]
    controls = [standing(group) for group in ordered if group.defense in CONTROLS]
    attacks = list(dict.fromkeys(group.level("attack") for group in attacked))
    notes = _cautions(ranked) + _idle(attacked) + _gaps(grid, worst, attacks)
    shown, main = (list(dict.fromkeys([metric, *others])) for others in (grid.scores, grid.drawn))
    placed = {at.method: at.values(metric) for at in sound if at in ranks or (ranks and at.defense == NO_DEFENSE)}
    return Ranking(ranked, controls, attacks, notes, shown, main, order.certainty(placed, metric), grid.main_score)


def _cautions(ranked: list[Standing]) -> list[str]:
    if ranked and not any(at.rank for at in ranked):
        return ["No defense is ranked, since the models failed, or every attack did with no defense."]
    notes = []
    if worse := [at.method for at in ranked if at.is_worse]:
        notes.append(f"At its worst, each of these is {order.WORSE} at its worst: {labels.joined(worse)}.")
    costly = ((at, at.least_accurate) for at in ranked if at.accuracy_loss)
    if losses := [f"{at.method} is {at.accuracy_loss} under {least.level('attack')}" for at, least in costly if least]:
        notes.append(f"In {ranked[0].main_score.in_text}, {'; '.join(losses)}.")
    if broken := [at.method for at in ranked if at.worst.findings.model_failed]:
        notes.append(f"Not ranked, since a model that failed can resist every backdoor too: {labels.joined(broken)}.")
    return notes


def _idle(attacked: list[SeedGroup]) -> list[str]:
    idle = dict.fromkeys(group.level("attack") for group in attacked if group.findings.attack_failed)
    return [f"Counted only where it works, since the attack failed with no defense: {labels.joined(idle)}."] * bool(
        idle
    )


def _gaps(grid: Grid, worst: list[SeedGroup], attacks: list[str]) -> list[str]:
    planned = (labels.level("attack", cell.axes["attack"]) for cell in grid.study.cells if "attack" in cell.axes)
    scored = {*attacks, *(group.level("attack") for group in grid.groups if not group.attacked)}
    of_accuracy = [*dict.fromkeys(at.level("attack") for at in grid.groups if aims_at_accuracy(at.result))]
    scored |= {*of_accuracy}
    gaps = {
        "Counted only in the worst accuracy, since they plant no backdoor": [
            at for at in of_accuracy if at not in attacks
        ],
        "Not ranked, for lack of some runs": [at for at in grid.methods if at not in {one.method for one in worst}],
        "Not counted, for lack of any result": [attack for attack in dict.fromkeys(planned) if attack not in scored],
    }
    return [f"{text}: {labels.joined(names)}." for text, names in gaps.items() if names]


def _runs(groups: list[SeedGroup], metric: Metric) -> set[tuple[tuple[str, ...], int]]:
    return {(group.scenario, seed) for group in groups for seed in group.values(metric)}
