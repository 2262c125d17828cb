"""The top of the page: what was run, what a reader must know first, and the methods side by side."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator
from typing import Any

from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.evaluation.controls import NETWORK, SUCCESS_RULE, UNDEFENDED, succeeds
from fedtd_fast.evaluation.verdicts import FAILURES, TOO_FEW_VICTIMS, aims_at_accuracy
from fedtd_fast.report import doubts, labels, order, plotting, tables
from fedtd_fast.report.document import Box, Figure, Notes, Section, Table
from fedtd_fast.report.estimates import ACCURACY, ATTACK_SUCCESS, ATTACKER_WEIGHT, Estimate, Metric, estimate, paired
from fedtd_fast.report.grid import Grid, SeedGroup, grouped
from fedtd_fast.report.sections.records import seconds_of
from fedtd_fast.studies.notes import remarks
from fedtd_fast.studies.places import attackers

MAX_NOTES = 12
MAX_LISTED = 5
STATED = ("rounds", "protocol", "engine", "device")
OLDER = "the release that ran them did not measure it"
Gains = dict[str, Estimate | None]


class SharedScenarios:
    """The scenarios in which every method has a result, so that all are averaged over the same ones.

    Those that test nothing, because the attack or every model failed, are left out, unless that leaves none.
    Beside backdoors, the attacks `on_accuracy` stand apart, since a mean that held them would have no attack success.
    """

    def __init__(self, grid: Grid) -> None:
        attacked = [group for group in grid.groups if group.attacked]
        backdoors = [group for group in attacked if group.values(ATTACK_SUCCESS)]
        self.on_accuracy = [group for group in attacked if backdoors and aims_at_accuracy(group.result)]
        groups = backdoors or attacked or grid.groups
        self.only_attacked = len(groups) < len(grid.groups)
        methods = {group.method for group in groups}
        whole = [found for found in grid.scenarios(groups).values() if len(found) == len(methods)]
        self.scenarios = [found for found in whole if _is_a_test(found)] or whole
        self.untested = len(whole) - len(self.scenarios)
        self.groups = [group for found in self.scenarios for group in found]
        self.rows = grouped(self.groups, lambda group: group.method)
        untested = any(group.findings.attack_failed for group in self.groups)
        self.failed = {group.method for group in self.groups if untested or group.findings.failed}
        found = {method: doubts.over_scenarios(members) for method, members in self.rows.items()}
        # A doubt that is no failure and that every row has is said once.
        everywhere = [words for words in next(iter(found.values()), []) if all(words in at for at in found.values())]
        shared = [words for words in everywhere if not words.startswith(FAILURES)]
        self.remarks = [f"{doubts.EVERY}: {words}" for words in shared]
        self.verdicts = {
            method: "; ".join(words for words in at if words not in shared) for method, at in found.items()
        }

    def values(self, method: str, metric: Metric) -> dict[int, float]:
        """The mean over the scenarios, for each seed that has finished in all of them."""
        found = [group.values(metric) for group in self.rows[method]]
        complete = (seed for seed in found[0] if all(seed in values for values in found))
        return {seed: statistics.fmean(values[seed] for values in found) for seed in complete}

    def mean(self, method: str, metric: Metric) -> Estimate | None:
        return estimate(self.values(method, metric).values())

    def least(self, method: str, metric: Metric) -> Estimate | None:
        """The lowest mean under an attack on accuracy."""
        means = (group.mean(metric) for group in self.on_accuracy if group.method == method)
        return min(filter(None, means), key=lambda found: found.mean, default=None)


def _is_a_test(groups: list[SeedGroup]) -> bool:
    return not any(at.findings.attack_failed for at in groups) and not all(at.findings.failed for at in groups)


def facts(grid: Grid) -> dict[str, str]:
    runs = [cell.result for cell in grid.study.cells if cell.result]
    found = {"Cells finished": f"{len(runs):,} of {len(grid.study.cells):,}"}
    if not runs:
        return found
    ran = [run["config"] | {"engine": run["engine"], "device": run["device"]} for run in runs]
    for option in ("dataset", "partition", "model", "attack", "defense", "clients", *STATED):
        found[option] = _values(option, list(dict.fromkeys(config[option] for config in ran)))
    if counts := {group.counts["attackers"] for group in grid.groups} - {0}:
        found["Threat"] = attackers(counts)
    if victims := [run["victims"] for run in runs if run.get("victims") is not None]:
        found["Victims"] = " to ".join(f"{count:,}" for count in sorted({min(victims), max(victims)}))
    if optimisers := dict.fromkeys(filter(None, (config["set"].get("train.optimizer") for config in ran))):
        found["Optimiser"] = ", ".join(optimisers)
    if normed := {config["set"].get(NETWORK) for config in ran} - {None}:
        found["LayerNorm"] = "in some" if len(normed) > 1 else "yes" if True in normed else "no"
    seeds = sorted({config["seed"] for config in ran})
    found["Seeds"] = f"{len(seeds):,} ({_values('seed', seeds)})"
    return found | {"Wall time in cells": labels.duration(sum(map(seconds_of, runs)))}


def alerts(grid: Grid) -> dict[str, str]:
    """What went wrong in the study, by the section that says more."""
    cells, found = grid.study.cells, {}
    lacking = Counter("failed" if cell.error else "did not run" for cell in cells if not cell.result)
    if lacking:
        parts = " and ".join(f"{count:,} {what}" for what, count in lacking.items())
        found["unfinished"] = f"Part of this study is missing: of its {labels.counted(len(cells), 'cell')}, {parts}."
    flaws = {
        "the model failed": sum(group.findings.model_failed for group in grid.groups),
        "the attack failed even with no defense": sum(group.findings.attack_failed for group in grid.groups),
        "there were too few victims": sum(group.findings.attack == TOO_FEW_VICTIMS for group in grid.groups),
    }
    if parts := "; ".join(f"{what} in {count:,}" for what, count in flaws.items() if count):
        groups = labels.counted(len(grid.groups), "group")
        found["verdicts"] = f"Not every number can be taken at face value. Of {groups} of cells, {parts}."
    return found


def _values(option: str, values: list[Any]) -> str:
    if isinstance(values[0], int):
        numbers = [*map(str, sorted(values))]
        return ", ".join(numbers) if len(numbers) <= MAX_LISTED else f"{numbers[0]} to {numbers[-1]}"
    if len(values) > MAX_LISTED and option not in STATED:
        return f"{len(values):,} kinds"
    return ", ".join(labels.level(option, value) for value in values)


def summary(grid: Grid, painter: plotting.Painter) -> Section:
    section, pool = Section("summary", "Summary"), SharedScenarios(grid)
    if notes := list(_notes(grid)):
        section.blocks.append(Notes("Notes and warnings", notes))
    scores = [metric for metric in grid.scores if any(pool.values(method, metric) for method in pool.rows)]
    if not scores:
        return section
    lead = grid.lead if grid.lead in scores else scores[-1]
    means = {method: found for method in pool.rows if (found := pool.mean(method, lead))}
    ranked = sorted(means, key=lambda method: math.inf if method in pool.failed else -lead.sign * means[method].mean)
    weighed = not grid.chosen and any(pool.values(method, ATTACKER_WEIGHT) for method in ranked)
    metrics = [metric for metric in grid.scores if metric in (*scores, *grid.chosen)] + [ATTACKER_WEIGHT] * weighed
    gains = {metric: _gains(pool, ranked, metric) for metric in scores if metric in (lead, ATTACK_SUCCESS)}
    section.text = _headline(grid, pool, lead, {method: means[method] for method in ranked}, gains[lead])
    if left_out := [method for method in grid.methods if method not in ranked]:
        section.text += f" Not ranked, for lack of results: {labels.joined(left_out)}."
    if len(ranked) > 1:
        section.blocks.insert(0, _figure(grid, painter, pool, ranked, [*scores, *[ATTACKER_WEIGHT] * weighed]))
    section.blocks += tables.fitted(_table(grid, pool, ranked, metrics, lead, gains))
    return section


def _gains(pool: SharedScenarios, ranked: list[str], metric: Metric) -> Gains:
    """Each row's difference from no defense."""
    undefended = [method for method, defense in plotting.control_rows(pool.groups).items() if defense == NO_DEFENSE]
    if len(undefended) != 1:
        return {}
    baseline = pool.values(undefended[0], metric)
    return {method: paired(pool.values(method, metric), baseline) for method in ranked if method not in undefended}


def _headline(grid: Grid, pool: SharedScenarios, lead: Metric, means: dict[str, Estimate], gains: Gains) -> str:
    controls, scenarios = plotting.control_rows(pool.groups), len(pool.scenarios)
    rivals = [method for method in means if method not in controls and method not in pool.failed]
    failed = doubts.some([method for method in means if method in pool.failed])
    unranked = f" Not ranked, since the model or the attack failed: {failed}." * bool(failed)
    if not rivals or len(means) < 2:
        return unranked.strip()
    said = f"Averaged over {scenarios:,} scenarios, the" if scenarios > 1 else "The"
    said += f" {lead.in_text} is {means[rivals[0]].mean:.1f} for {rivals[0]}"
    said += f", the best of {len(rivals)}" if len(rivals) > 1 else ""
    names = {NO_DEFENSE: "with no defense", ORACLE: "for the oracle"}
    beside = " and ".join(
        f"{means[row].mean:.1f} {names[name]}" + f" ({pool.verdicts[row]})" * (row in pool.failed)
        for row, name in controls.items()
        if row in means
    )
    said += f", against {beside}." if beside else "."
    if lead != (main := grid.main_score) and (found := pool.mean(rivals[0], main)):
        said += f" The {main.in_text} of {rivals[0]} is {found.mean:.1f}{_greatest_loss(grid, pool.rows[rivals[0]])}."
    if least := pool.least(rivals[0], main):
        said += f" Under the attacks on accuracy, which these means leave out, its lowest is {least.mean:.1f}."
    if tested := [gain for method in rivals if (gain := gains.get(method)) and gain.margin is not None]:
        better, worse = (sum(gain.direction * lead.sign == side for gain in tested) for side in (1, -1))
        said += (
            f" By the 95% interval of the paired difference from no defense: {better} better, {worse} worse, and "
            f"{len(tested) - better - worse} not told apart from it."
        )
    certainty = order.certainty({method: pool.values(method, lead) for method in rivals}, lead)
    if certainty and scenarios > 1:
        certainty = f"Among these averages, {certainty[0].lower()}{certainty[1:]}"
    return f"{said} {certainty}".strip() + unranked


def _greatest_loss(grid: Grid, groups: list[SeedGroup]) -> str:
    """What a mean over scenarios may hide."""
    partners, main = grid.partners(UNDEFENDED), grid.main_score
    changes = {at: paired(at.values(main), partners[at].values(main)) for at in groups if at in partners}
    losses = {group: -change.mean for group, change in changes.items() if change and -change.mean >= order.NOTABLE_LOSS}
    if not losses:
        return ""
    worst = max(losses, key=losses.__getitem__)
    place = f" ({labels.joined(worst.scenario)})" * (len(groups) > 1)
    return f", and {'at worst ' * bool(place)}{losses[worst]:.1f} points below that with no defense{place}"


def _averaging(grid: Grid, pool: SharedScenarios) -> str:
    attacked = " under a backdoor" if pool.on_accuracy else " under attack" * pool.only_attacked
    untested = (
        f" Left out: {labels.counted(pool.untested, 'scenario')} in which the attack or every model failed."
        * bool(pool.untested)
    )
    if len(pool.scenarios) == 1:
        place = labels.joined(pool.groups[0].scenario)
        return f"For {place}, the one scenario{attacked} that every row has finished.{untested}" if place else ""
    levels = {axis: {group.level(axis) for group in pool.groups} for axis in grid.scenario_axes}
    axes = [axis for axis, found in levels.items() if len(found) > 1]
    fixed = labels.joined(min(found) for found in levels.values() if len(found) == 1)
    only = f" ({fixed} only)" if fixed else ""
    return (
        f"Averaged with equal weights over the {len(pool.scenarios):,} scenarios{attacked} that every row has "
        f"finished, which differ in {' and '.join(axes)}{only}. Each seed is averaged first.{untested}"
    )


def _figure(
    grid: Grid, painter: plotting.Painter, pool: SharedScenarios, ranked: list[str], metrics: list[Metric]
) -> Figure:
    rows, cut = plotting.first(ranked, plotting.MAX_ROWS, "rows")
    titles = [f"{metric.title} (%)\n{'higher' if metric.sign > 0 else 'lower'} is better" for metric in metrics]
    canvas = plotting.canvas(
        titles, 0.75 + plotting.height_for(rows), margin=plotting.margin_for(rows), widths=(1.7, 3.6), sharey=True
    )
    judged = grouped(rows, pool.verdicts.__getitem__)
    for panel, metric in zip(canvas.panels, metrics, strict=True):
        values = {row: pool.mean(row, metric) for row in rows}
        plotting.dots(panel, rows, values, plotting.control_rows(pool.groups), pool.failed)
        canvas.note(panel, [f"{doubts.some(at)}: {words}" for words, at in judged.items() if words] + pool.remarks)
        panel.set_xlim(plotting.percent_limits(*panel.get_xlim()))
    counts = sorted({len(pool.values(row, metric)) for row in rows for metric in metrics} - {0})
    seeds = f"Bars are 95% intervals over {' or '.join(map(str, counts))} seeds." if counts[-1] > 1 else "One seed."
    seeds += f" {plotting.seeds_meaning(pool.mean(row, metric) for row in rows for metric in metrics)}"
    hollow = "Hollow marks are controls." if plotting.control_rows(pool.groups) else ""
    caption = f"{_averaging(grid, pool)} {seeds} {hollow} {plotting.failed_meaning(pool.groups)} {cut}"
    caption += f" {tables.reading(grid, metrics)}"
    return painter.finish(canvas, "summary", "At a glance", caption)


def _table(
    grid: Grid,
    pool: SharedScenarios,
    ranked: list[str],
    metrics: list[Metric],
    lead: Metric,
    gains: dict[Metric, Gains],
) -> Table:
    header = [grid.method_title.capitalize(), *(metric.title for metric in metrics)]
    rows = [[Box.of(pool.mean(method, metric)) for metric in metrics] for method in ranked]
    ordered = "Nothing is ranked." if pool.failed >= {*ranked} else f"Ranked by {lead.in_text}."
    caption = f"In percent. {ordered} {_averaging(grid, pool)} {tables.reading(grid, metrics)}"
    for metric, found in gains.items():
        if any(found.values()):
            header.append(f"Δ {metric.in_text} from no defense")
            for row, method in zip(rows, ranked, strict=True):
                row.append(tables.difference(found.get(method), metric))
    if any(gains[lead].values()) and not grid.on_graphs:
        partners = grid.partners(UNDEFENDED)
        header.append("Successes")
        caption += f" A success is a scenario whose means have {SUCCESS_RULE}."
        for row, method in zip(rows, ranked, strict=True):
            judged = [
                not at.findings.failed and succeeds(_means(at), _means(partners[at]))
                for at in pool.rows[method]
                if at in partners and at.findings.attack != TOO_FEW_VICTIMS
            ]
            row.append(Box(f"{judged.count(True)} of {len(judged)}") if judged else Box())
    if pool.on_accuracy:
        header.append(f"Lowest {grid.main_score.in_text} under attacks on accuracy")
        for row, method in zip(rows, ranked, strict=True):
            row.append(Box.of(pool.least(method, grid.main_score)))
    worse = {method for method, gain in gains[lead].items() if gain and round(lead.sign * gain.mean, 1) < 0}
    marks = {at: [order.WORSE] * (at in worse - pool.failed) + [pool.verdicts[at]] for at in ranked}
    rows = [
        [
            Box(method, verdict="; ".join(filter(None, marks[method]))),
            *(map(Box.muted, row) if method in pool.failed else row),
        ]
        for method, row in zip(ranked, rows, strict=True)
    ]
    return tables.with_counts(Table("summary", "Ranking", "", header, rows, remarks=pool.remarks), caption)


def _means(group: SeedGroup) -> dict[str, float | None]:
    return {metric.name: found.mean if (found := group.mean(metric)) else None for metric in (ACCURACY, ATTACK_SUCCESS)}


def _notes(grid: Grid) -> Iterator[str]:
    cells = [cell for cell in grid.study.cells if cell.result]
    runs = [cell.result or {} for cell in cells]
    if lacking := len(grid.study.cells) - len(runs):
        yield f"{lacking:,} of {labels.counted(len(grid.study.cells), 'cell')} failed or did not run: see below."
    if len(versions := {run["versions"].get("code") for run in runs}) > 1:
        yield f"The results come from {len(versions)} versions of the code, which results.csv gives for each cell."
    for metric in grid.chosen:
        if empty := [run for run in runs if metric.value(run) is None]:
            reasons = [run["undefined"].get(metric.name, "") if "undefined" in run else OLDER for run in empty]
            why = "; ".join(filter(None, dict.fromkeys(reasons))) or "it has no meaning there"
            yield f"{metric.title} has no value in {labels.counted(len(empty), 'cell')}: {why}."
    yield from _unlevel(grid)
    yield from _repeated_shares(grid)
    kinds = [at for field in ("warnings", "notes") for at in remarks(cells, field)]
    yield from (remark.line(grid.places, cells) for remark in kinds[:MAX_NOTES])
    if len(kinds) > MAX_NOTES:
        yield f"results.csv holds {len(kinds) - MAX_NOTES:,} more kinds of note."


def _unlevel(grid: Grid) -> Iterator[str]:
    """Earlier releases let a default differ between the cells of one study."""
    for name in (NETWORK, "train.optimizer"):
        unasked = [group for group in grid.groups if name in group.config and name not in group.options]
        for alike in grouped(unasked, lambda group: (group.result["kind"], group.config["protocol"])).values():
            if len(by_value := grouped(alike, lambda group: labels.written(group.config[name]))) > 1:  # noqa: B023
                value, fewest = min(by_value.items(), key=lambda item: len(item[1]))
                who = doubts.some([*map(doubts.full_name, fewest)])
                yield f"The field is not level: {name} is {value} only for {who}."


def _repeated_shares(grid: Grid) -> Iterator[str]:
    alike = grouped(
        (at for at in grid.groups if at.attacked), lambda at: (at.config["clients"], at.counts["attackers"])
    )
    for (clients, count), groups in alike.items():
        if len(shares := sorted({group.config["malicious"] for group in groups})) > 1:
            yield (
                f"Of {clients:,} clients, the shares {' and '.join(f'{share:g}' for share in shares)} all make "
                f"{attackers({count})}, so their cells are the same runs."
            )
