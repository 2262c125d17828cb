"""The top of the page: what was run, what a reader must know first, and the methods side by side."""

import re
import statistics
from collections.abc import Iterator

from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.report import labels, plotting, tables
from fedtd_fast.report.controls import UNDEFENDED
from fedtd_fast.report.document import Entry, Figure, Notes, Section, Table
from fedtd_fast.report.estimates import ATTACKER_WEIGHT, FOOLED, Estimate, Metric, estimate, paired
from fedtd_fast.report.grid import Grid, Group, grouped
from fedtd_fast.report.sections.records import seconds_of

MAX_NOTES = 12
WEAK_ATTACK = 20


class Pool:
    """The scenarios in which every method has a result, so that all are averaged over the same ones."""

    def __init__(self, grid: Grid) -> None:
        groups = [group for group in grid.groups if group.attacked] or grid.groups
        self.only_attacked = len(groups) < len(grid.groups)
        methods = {group.method for group in groups}
        self.scenarios = [found for found in grid.scenarios(groups).values() if len(found) == len(methods)]
        self.groups = [group for found in self.scenarios for group in found]
        self.rows = grouped(self.groups, lambda group: group.method)

    def values(self, method: str, metric: Metric) -> dict[int, float]:
        """The mean over the scenarios, for each seed that has finished in all of them."""
        found = [group.values(metric) for group in self.rows[method]]
        complete = (seed for seed in found[0] if all(seed in values for values in found))
        return {seed: statistics.fmean(values[seed] for values in found) for seed in complete}

    def mean(self, method: str, metric: Metric) -> Estimate | None:
        return estimate(self.values(method, metric).values())


def facts(grid: Grid) -> dict[str, str]:
    runs = [cell.result for cell in grid.study.cells if cell.result]
    found = {"Cells finished": f"{len(runs):,} of {len(grid.study.cells):,}"}
    if not runs:
        return found
    found["Seeds"] = f"{len({run['config']['seed'] for run in runs}):,}"
    for option in ("dataset", "attack", "defense", "clients", "rounds", "protocol"):
        values = list(dict.fromkeys(run["config"][option] for run in runs))
        if isinstance(values[0], int):
            found[option] = " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))
        elif len(values) == 1:
            found[option] = plotting.shortened(labels.level(option, values[0]))
        else:
            found[f"{option}s"] = str(len(values))
    return found | {"Wall time in cells": labels.duration(sum(map(seconds_of, runs)))}


def summary(grid: Grid, painter: plotting.Painter) -> Section:
    section, pool = Section("summary", "Summary"), Pool(grid)
    if notes := list(_notes(grid)):
        section.blocks.append(Notes("Notes and warnings", notes))
    scores = [metric for metric in grid.scores if any(pool.values(method, metric) for method in pool.rows)]
    if not scores:
        return section
    lead = scores[-1]
    means = {method: found for method in pool.rows if (found := pool.mean(method, lead))}
    ranked = sorted(means, key=lambda method: -lead.sign * means[method].mean)
    metrics = scores + [metric for metric in [ATTACKER_WEIGHT] if any(pool.values(method, metric) for method in ranked)]
    controls = plotting.control_rows(pool.groups)
    undefended = [method for method, defense in controls.items() if defense == NO_DEFENSE]
    baseline = pool.values(undefended[0], lead) if len(undefended) == 1 and len(ranked) > 1 else {}
    gains = {method: paired(pool.values(method, lead), baseline) for method in ranked if method not in undefended}
    section.text = _verdict(pool, scores, {method: means[method] for method in ranked}, gains)
    if left_out := [method for method in grid.methods if method not in ranked]:
        section.text += f" Not ranked, for lack of results: {labels.joined(left_out)}."
    if len(ranked) > 1:
        section.blocks.insert(0, _figure(grid, painter, pool, ranked, metrics))
    section.blocks.append(_table(grid, pool, ranked, metrics, gains if baseline else {}))
    return section


def _verdict(pool: Pool, scores: list[Metric], means: dict[str, Estimate], gains: dict[str, Estimate | None]) -> str:
    lead, controls, scenarios = scores[-1], plotting.control_rows(pool.groups), len(pool.scenarios)
    rivals = [method for method in means if method not in controls]
    if not rivals or len(means) < 2:
        return ""
    said = f"Averaged over {scenarios:,} scenarios, the" if scenarios > 1 else "The"
    said += f" {lead.title.lower()} is {means[rivals[0]].mean:.1f} for {rivals[0]}"
    said += f", the best of {len(rivals)}" if len(rivals) > 1 else ""
    names = {NO_DEFENSE: "with no defense", ORACLE: "for the oracle"}
    beside = " and ".join(f"{means[row].mean:.1f} {names[name]}" for row, name in controls.items() if row in means)
    said += f", against {beside}." if beside else "."
    # A model that has learned nothing also resists every backdoor.
    if len(scores) > 1 and (accuracy := pool.mean(rivals[0], scores[0])):
        said += f" The accuracy of {rivals[0]} is {accuracy.mean:.1f}."
    if tested := [gain for method in rivals if (gain := gains.get(method)) and gain.margin is not None]:
        better, worse = (sum(gain.direction * lead.sign == side for gain in tested) for side in (1, -1))
        said += (
            f" By the 95% interval of the paired difference from no defense: {better} better, {worse} worse, and "
            f"{len(tested) - better - worse} not told apart from it."
        )
    return said


def _averaging(grid: Grid, pool: Pool) -> str:
    attacked = " under attack" if pool.only_attacked else ""
    if len(pool.scenarios) == 1:
        place = labels.joined(pool.groups[0].scenario)
        return f"For {place}, the one scenario{attacked} that every row has finished." if place else ""
    levels = {axis: {group.level(axis) for group in pool.groups} for axis in grid.scenario_axes}
    axes = [axis for axis, found in levels.items() if len(found) > 1]
    fixed = labels.joined(min(found) for found in levels.values() if len(found) == 1)
    only = f" ({fixed} only)" if fixed else ""
    return (
        f"Averaged with equal weights over the {len(pool.scenarios):,} scenarios{attacked} that every row has "
        f"finished, which differ in {' and '.join(axes)}{only}. Each seed is averaged first."
    )


def _figure(grid: Grid, painter: plotting.Painter, pool: Pool, ranked: list[str], metrics: list[Metric]) -> Figure:
    rows, cut = plotting.first(ranked, plotting.MAX_ROWS, "rows")
    titles = [f"{metric.title} (%)\n{'higher' if metric.sign > 0 else 'lower'} is better" for metric in metrics]
    canvas = plotting.canvas(titles, 0.3 + 0.21 * len(rows), sharey=True)
    for panel, metric in zip(canvas.panels, metrics, strict=True):
        plotting.dots(panel, rows, {row: pool.mean(row, metric) for row in rows}, plotting.control_rows(pool.groups))
        panel.set_xlim(plotting.percent_limits(*panel.get_xlim()))
    counts = sorted({len(pool.values(row, metric)) for row in rows for metric in metrics} - {0})
    seeds = f"Bars are 95% intervals over {' or '.join(map(str, counts))} seeds." if counts[-1] > 1 else "One seed."
    hollow = "Hollow marks are controls." if plotting.control_rows(pool.groups) else ""
    caption = f"{_averaging(grid, pool)} {seeds} {hollow} {cut}"
    return painter.finish(canvas, "summary", "At a glance", caption)


def _table(
    grid: Grid, pool: Pool, ranked: list[str], metrics: list[Metric], gains: dict[str, Estimate | None]
) -> Table:
    lead = [metric for metric in metrics if metric != ATTACKER_WEIGHT][-1]
    header = [grid.method_title.capitalize(), *(metric.title for metric in metrics)]
    rows = [[Entry(method), *(Entry.of(pool.mean(method, metric)) for metric in metrics)] for method in ranked]
    caption = f"In percent, ranked by {lead.title.lower()}. {_averaging(grid, pool)}"
    if gains:
        header.append(f"Δ{lead.short} from no defense")
        for row, method in zip(rows, ranked, strict=True):
            row.append(tables.difference(gains.get(method), lead))
    if gains and not grid.on_graphs:
        # The rule lives beside the engine, whose import of torch the other reports are spared.
        from fedtd_fast.engine.controls import SUCCESS_RULE, succeeds

        partners = UNDEFENDED.partners(grid)
        header.append("Successes")
        caption += f" A success is a scenario whose means have {SUCCESS_RULE}."
        for row, method in zip(rows, ranked, strict=True):
            judged = [
                succeeds(_means(grid, at), _means(grid, partners[at])) for at in pool.rows[method] if at in partners
            ]
            row.append(Entry(f"{judged.count(True)} of {len(judged)}") if judged else Entry())
    return tables.with_counts(Table("summary", "Ranking", "", header, rows), caption)


def _means(grid: Grid, group: Group) -> dict[str, float | None]:
    return {metric.name: found.mean if (found := group.mean(metric)) else None for metric in grid.scores}


def _notes(grid: Grid) -> Iterator[str]:
    """Each kind of note or warning once: those that differ only in their numbers are one kind."""
    runs = [(group, cell.result or {}) for group in grid.groups for cell in group.runs.values()]
    if lacking := len(grid.study.cells) - len(runs):
        yield f"{lacking:,} of {labels.counted(len(grid.study.cells), 'cell')} failed or did not run: see below."
    if len(versions := {run["versions"].get("code") for _, run in runs}) > 1:
        yield f"The results come from {len(versions)} versions of the code, which results.csv gives for each cell."
    # Runs on images and tables warn of this themselves.
    undefended = [group for group in grid.groups if grid.on_graphs and group.defense == NO_DEFENSE and group.attacked]
    if weak := [group for group in undefended if (at := group.mean(FOOLED)) and at.mean < WEAK_ATTACK]:
        yield (
            f"Even with no defense, attack success on other classes is below {WEAK_ATTACK}% in {len(weak):,} of "
            f"{labels.counted(len(undefended), 'scenario')}. There the results say little about any defense."
        )
    said = [(text, group) for field in ("notes", "warnings") for group, run in runs for text in run[field]]
    kinds = list(grouped(said, lambda pair: re.sub(r"\d[\d.,]*", "", pair[0])).values())
    for found in kinds[:MAX_NOTES]:
        text, group = found[0]
        methods = list(dict.fromkeys(group.method for _, group in found))
        who = f" ({labels.joined(methods[:8])}{' and more' * (len(methods) > 8)})" * (len(methods) < len(grid.methods))
        if any(other != text for other, _ in found):
            example = labels.joined([group.method, *group.scenario])
            yield f"In {labels.counted(len(found), 'cell')}{who}, such as {example}: {text}"
        else:
            yield text if len(found) == len(runs) else f"In {labels.counted(len(found), 'cell')}{who}: {text}"
    if len(kinds) > MAX_NOTES:
        yield f"results.csv holds {len(kinds) - MAX_NOTES:,} more kinds of note."
