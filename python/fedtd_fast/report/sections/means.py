"""Means over seeds, and paired differences from the controls."""

import dataclasses
import functools

from fedtd_fast.defenses import ORACLE
from fedtd_fast.evaluation.controls import KNOWING, NO_ATTACK, UNDEFENDED, Control
from fedtd_fast.report import doubts, estimates, labels, plotting, tables
from fedtd_fast.report.document import Box, Figure, Section
from fedtd_fast.report.estimates import DETECTION, SCORES, Estimate, Metric
from fedtd_fast.report.grid import Grid, SeedGroup

EXPORTED = [*SCORES, *(Metric(name, "") for name in ("attacker_share", "seconds_per_round"))]


def results(grid: Grid, painter: plotting.Painter) -> Section:
    def competes(group: SeedGroup) -> bool:
        return group.defense != ORACLE and not group.findings.failed

    scenarios = grid.scenarios(group for group in grid.groups if group.defense != ORACLE)

    @functools.cache
    def best(scenario: tuple[str, ...], metric: Metric) -> float | None:
        """To the digit shown, so that values that read the same are bold together."""
        means = {group: round(found.mean, 1) for group in scenarios[scenario] if (found := group.mean(metric))}
        rivals = [mean for group, mean in means.items() if competes(group)]
        if len(set(means.values())) < 2 or any(group.findings.attack_failed for group in means):
            return None
        return (max if metric.sign > 0 else min)(rivals)

    def entry(group: SeedGroup, metric: Metric) -> Box:
        found = group.mean(metric)
        leads = found is not None and competes(group) and round(found.mean, 1) == best(group.scenario, metric)
        return Box.of(found, bold=leads)

    caption = (
        "In percent, after the last round. Bold is the best mean, significant or not, leaving out the oracle and "
        "groups that failed."
    )
    rows = [
        grid.row(group, {"metric": metric.name} | found.columns())
        for group in grid.groups
        for metric in (*EXPORTED, *map(estimates.recall_of, group.result.get("class_names") or ()))
        if (found := group.mean(metric))
    ]
    terms = " ".join(estimates.MEANINGS[metric] for metric in grid.scores)
    on_nodes = "On nodes the victims are the attackers' own test nodes. " * any(
        group.result["kind"] == "graph" and group.attacked for group in grid.groups
    )
    text = (
        f"{terms} {on_nodes}A cell is one run, and a group is the cells that differ only in their seed. Each value is "
        "the mean of a group, with Student's 95% interval."
    )
    found_tables = tables.pivot(grid, grid.scores, entry, name="results", title="Results", caption=caption)
    return Section("results", "Results", text, [*found_tables], {"means": rows})


def detection(grid: Grid, painter: plotting.Painter) -> Section:
    found = tables.pivot(
        grid,
        grid.measured(DETECTION),
        lambda group, metric: Box.of(group.mean(metric)),
        name="detection",
        title="Detection",
        caption="In percent, averaged over the rounds of a run.",
    )
    text = (
        "Whether a defense tells attackers from honest clients. Under FedAvg the attackers' weight is their share of "
        "the participants. A dash stands where a defense gives no weights or rejects nobody by name."
    )
    return Section("detection", "Detection", text, [*found])


def differences(grid: Grid, painter: plotting.Painter) -> Section:
    text = (
        "Each cell minus its control of the same seed, which has the same partition and first model. Shaded values "
        "have a 95% interval that leaves out zero: blue is better and orange worse. Nothing is corrected for the "
        "number of comparisons, so about one in twenty true zeros is shaded."
    )
    section, rows = Section("differences", "Differences from the controls", text), []
    for control in (UNDEFENDED, KNOWING, NO_ATTACK):
        found = {
            (group, metric.name): difference
            for group, partner in grid.partners(control).items()
            for metric in SCORES
            if (difference := estimates.paired(group.values(metric), partner.values(metric)))
        }
        if not any(metric.name == name for _, name in found for metric in grid.scores):
            continue
        rows += [
            grid.row(group, {"control": control.name, "metric": name} | difference.columns(), ["control"])
            for (group, name), difference in found.items()
        ]
        if not section.blocks:
            section.blocks.append(_figure(grid, painter, control, found))
        section.blocks += tables.pivot(
            grid,
            [dataclasses.replace(metric, short=f"Δ {metric.in_text}") for metric in grid.scores],
            lambda group, metric: tables.difference(found.get((group, metric.name)), metric),  # noqa: B023
            name=f"difference-{control.name.replace('_', '-')}",
            title=f"Difference from {control.title}",
            caption=f"In points, from {control.meaning}. Bold: the interval leaves out zero.",
            folded=len(section.blocks) > 1,
        )
    section.data["differences"] = rows
    return section


def _figure(
    grid: Grid, painter: plotting.Painter, control: Control, found: dict[tuple[SeedGroup, str], Estimate]
) -> Figure:
    measured = {name for _, name in found}
    metric = [metric for metric in (*grid.scores, grid.lead) if metric.name in measured][-1]
    groups = [group for group, name in found if name == metric.name]
    scenarios, cut = plotting.first([*grid.scenarios(groups).items()], plotting.MAX_PANELS, "scenarios")
    rows, cut_rows = plotting.first(grid.rows_of(groups), plotting.MAX_ROWS, "rows")
    titles = [labels.joined(scenario) for scenario, _ in scenarios]
    canvas = plotting.canvas(
        titles,
        0.6 + plotting.height_for(rows),
        margin=plotting.margin_for(rows),
        widths=(1.6, 3.6),
        sharex=True,
        sharey=True,
    )
    for panel, (_, members) in zip(canvas.panels, scenarios, strict=True):
        panel.axvline(0, color=plotting.GREY, linewidth=0.8)
        values = {group.method: found[group, metric.name] for group in members}
        failed = [group.method for group in members if group.findings.failed]
        plotting.dots(panel, rows, values, plotting.control_rows(grid.groups), failed, percent=False)
        panel.xaxis.set_tick_params(labelbottom=True)
        canvas.note(panel, doubts.lines(members))
    canvas.label(f"{metric.title} minus that of {control.title} (points)")
    caption = f"""
        Mean paired differences, with 95% intervals where there are several seeds. {plotting.failed_meaning(groups)}
        {cut} {cut_rows}"""
    return painter.finish(canvas, "differences", f"{metric.title} beside {control.title}", caption)
