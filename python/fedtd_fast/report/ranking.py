"""Defenses ranked by their worst case: the attack under which each has its lowest mean balanced score."""

from dataclasses import dataclass

from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.report import labels
from fedtd_fast.report.estimates import ACCURACY, ATTACK_SUCCESS, BALANCED, FOOLED, Estimate, Metric, paired
from fedtd_fast.report.grid import Grid, Group, grouped
from fedtd_fast.report.sections.summary import WEAK_ATTACK
from fedtd_fast.studies.store import Record

MAJORITY = Metric("majority_accuracy", "Accuracy of guessing", "")
CONTROLS = (NO_DEFENSE, ORACLE)


@dataclass(frozen=True)
class Standing:
    """`worst` holds a method's runs under its worst attack, and `clean` those with none. A control has no rank."""

    worst: Group
    clean: Group | None
    rank: int | None = None

    @property
    def method(self) -> str:
        return self.worst.method

    @property
    def figures(self) -> dict[str, Estimate | None]:
        found = {metric.name: self.worst.mean(metric) for metric in (BALANCED, ACCURACY, ATTACK_SUCCESS)}
        return found | {"clean_accuracy": self.clean.mean(ACCURACY) if self.clean else None}

    def row(self) -> Record:
        names = {"rank": self.rank, "defense": self.worst.defense, "worst_attack": self.worst.options.get("attack")}
        figures = {name: found and found.mean for name, found in self.figures.items()}
        score = self.figures[BALANCED.name]
        assert score is not None
        return names | figures | {"balanced_ci95": score.margin, "seeds": score.n, "label": self.method}


@dataclass(frozen=True)
class Ranking:
    """Empty unless the study's runs differ in nothing but the attack, the defense and the seed."""

    ranked: list[Standing]
    controls: list[Standing]
    attacks: list[str]
    notes: list[str]


def rank(grid: Grid) -> Ranking:
    """A defense that lacks a run is left out, since that run could be its worst."""
    attacked = [group for group in grid.groups if group.attacked and group.values(BALANCED)]
    if grid.scenario_axes != ["attack"] or grid.method_axes[:1] != ["defense"] or not attacked:
        return Ranking([], [], [], [])
    rows = grouped(attacked, lambda group: group.method)
    clean = {group.method: group for group in grid.groups if group.options.get("attack") == "none"}
    needed = _runs(attacked)
    worst = [min(found, key=_score) for found in rows.values() if _runs(found) == needed]
    worst.sort(key=lambda group: -_score(group))
    rivals = [group for group in worst if group.defense not in CONTROLS]
    ranked = [Standing(at, clean.get(at.method), 1 + sum(_score(by) > _score(at) for by in rivals)) for at in rivals]
    controls = [Standing(group, clean.get(group.method)) for group in worst if group.defense in CONTROLS]
    attacks = list(dict.fromkeys(group.level("attack") for group in attacked))
    return Ranking(ranked, controls, attacks, _cautions(ranked, controls) + _gaps(grid, worst, attacks))


def _cautions(ranked: list[Standing], controls: list[Standing]) -> list[str]:
    notes = []
    if ranked:
        first, others = ranked[0], ranked[1:] + [at for at in controls if at.worst.defense == NO_DEFENSE]
        leads = {at.method: paired(first.worst.values(BALANCED), at.worst.values(BALANCED)) for at in others}
        if len(first.worst.runs) < 2:
            notes.append("One seed gives no interval, so the order may be chance.")
        elif close := [method for method, lead in leads.items() if lead and lead.direction <= 0]:
            notes.append(
                f"By the 95% interval of the paired difference, {first.method} is not shown to be better than "
                f"{labels.joined(close)}."
            )
    undefended = [at.worst for at in controls if at.worst.defense == NO_DEFENSE]
    if undefended and (fooled := undefended[0].mean(FOOLED)) and fooled.mean < WEAK_ATTACK:
        notes.append(
            f"With no defense the worst attack has only {fooled.mean:.1f}% success on inputs from other classes, so "
            "the order says little."
        )
    # Such a model also resists every backdoor, which is half of its score.
    if idle := [at.method for at in ranked + controls if _mean(at.worst, ACCURACY) <= _mean(at.worst, MAJORITY)]:
        notes.append(
            f"Accuracy is no better than guessing the commonest class under {labels.joined(idle)}, so a low attack "
            "success is no credit there."
        )
    return notes


def _gaps(grid: Grid, worst: list[Group], attacks: list[str]) -> list[str]:
    planned = (labels.level("attack", cell.axes["attack"]) for cell in grid.study.cells if "attack" in cell.axes)
    scored = {*attacks, *(group.level("attack") for group in grid.groups if not group.attacked)}
    gaps = {
        "Not ranked, for lack of some runs": [at for at in grid.methods if at not in {one.method for one in worst}],
        "Not counted, for lack of any result": [attack for attack in dict.fromkeys(planned) if attack not in scored],
    }
    return [f"{text}: {labels.joined(names)}." for text, names in gaps.items() if names]


def _runs(groups: list[Group]) -> set[tuple[tuple[str, ...], int]]:
    return {(group.scenario, seed) for group in groups for seed in group.values(BALANCED)}


def _score(group: Group) -> float:
    return round(_mean(group, BALANCED), 9)


def _mean(group: Group, metric: Metric) -> float:
    return found.mean if (found := group.mean(metric)) else 0.0
