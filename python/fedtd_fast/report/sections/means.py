"""Means over seeds, and paired differences from the controls."""

import dataclasses
import functools

from fedtd_fast.defenses import ORACLE
from fedtd_fast.report import estimates, labels, plotting, tables
from fedtd_fast.report.controls import CONTROLS, Control
from fedtd_fast.report.document import Entry, Figure, Section
from fedtd_fast.report.estimates import DETECTION, Estimate, Metric
from fedtd_fast.report.grid import Grid, Group

EXPORTED = (
    *("accuracy", "failure_rate", "balanced", "attack_success", "attack_success_with_target"),
    *("attack_success_without_target", "attacker_weight", "attacker_share", "tpr", "tnr"),
    *("setup_seconds", "seconds_per_round"),
)
GRAPH_TERMS = (
    "Accuracy (A) is on clean test data. The failure rate (R) is the share of triggered inputs that do not get the "
    "attacker's label; on graphs, nodes already of that class count for the attacker. B is the mean of A and R."
)
SAMPLE_TERMS = (
    "Accuracy (MA) is on clean test data. Attack success (BA) is the share of triggered inputs from other classes that "
    "get the attacker's label."
)


def results(grid: Grid, painter: plotting.Painter) -> Section:
    scenarios = grid.scenarios(group for group in grid.groups if group.defense != ORACLE)

    @functools.cache
    def best(scenario: tuple[str, ...], metric: Metric) -> float | None:
        """To the digit shown, so that values that read the same are bold together."""
        means = {round(found.mean, 1) for group in scenarios.get(scenario, []) if (found := group.mean(metric))}
        return (max if metric.sign > 0 else min)(means) if len(means) > 1 else None

    def entry(group: Group, metric: Metric) -> Entry:
        found = group.mean(metric)
        leads = found is not None and group.defense != ORACLE and round(found.mean, 1) == best(group.scenario, metric)
        return Entry.of(found, bold=leads)

    caption = "In percent, after the last round. Bold is the best mean but for the oracle's, significant or not."
    rows = [
        grid.columns(group.axes) | {"metric": name} | found.columns()
        for group in grid.groups
        for name in EXPORTED
        if (found := group.mean(Metric(name, "", "")))
    ]
    terms = GRAPH_TERMS if grid.on_graphs else SAMPLE_TERMS
    text = f"{terms} Each value is a mean over seeds only, with Student's 95% interval."
    found_tables = tables.pivot(grid, grid.scores, entry, name="results", title="Results", caption=caption)
    return Section("results", "Results", text, [*found_tables], {"means": rows})


def detection(grid: Grid, painter: plotting.Painter) -> Section:
    found = tables.pivot(
        grid,
        grid.measured(DETECTION),
        lambda group, metric: Entry.of(group.mean(metric)),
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
        "Each run minus its control of the same seed, which has the same partition and first model. Shaded values "
        "have a 95% interval that leaves out zero: blue is better and orange worse. Nothing is corrected for the "
        "number of comparisons, so about one in twenty true zeros is shaded."
    )
    section, rows = Section("differences", "Differences from the controls", text), []
    for control in CONTROLS:
        found = {
            (group, metric.name): difference
            for group, partner in control.partners(grid).items()
            for metric in grid.scores
            if (difference := estimates.paired(group.values(metric), partner.values(metric)))
        }
        if not found:
            continue
        rows += [
            grid.columns(group.axes, ["control"]) | {"control": control.name, "metric": name} | difference.columns()
            for (group, name), difference in found.items()
        ]
        if not section.blocks:
            section.blocks.append(_figure(grid, painter, control, found))
        section.blocks += tables.pivot(
            grid,
            [dataclasses.replace(metric, short=f"Δ{metric.short}") for metric in grid.scores],
            lambda group, metric: tables.difference(found.get((group, metric.name)), metric),  # noqa: B023
            name=f"difference-{control.name.replace('_', '-')}",
            title=f"Difference from {control.title}",
            caption=f"In points, from {control.meaning}. Bold: the interval leaves out zero.",
            folded=len(section.blocks) > 1,
        )
    section.data["differences"] = rows
    return section


def _figure(
    grid: Grid, painter: plotting.Painter, control: Control, found: dict[tuple[Group, str], Estimate]
) -> Figure:
    measured = {name for _, name in found}
    metric = [metric for metric in grid.scores if metric.name in measured][-1]
    groups = [group for group, name in found if name == metric.name]
    scenarios, cut = plotting.first([*grid.scenarios(groups).items()], plotting.MAX_PANELS, "scenarios")
    rows, cut_rows = plotting.first(grid.rows_of(groups), plotting.MAX_ROWS, "rows")
    titles = [labels.joined(scenario) for scenario, _ in scenarios]
    canvas = plotting.canvas(titles, 0.4 + 0.165 * len(rows), margin=1.3, sharex=True, sharey=True)
    for panel, (_, members) in zip(canvas.panels, scenarios, strict=True):
        panel.axvline(0, color=plotting.GREY, linewidth=0.8)
        values = {group.method: found[group, metric.name] for group in members}
        plotting.dots(panel, rows, values, plotting.control_rows(grid.groups))
    canvas.label(f"{metric.title} minus that of {control.title} (points)")
    caption = f"Mean paired differences, with 95% intervals where there are several seeds. {cut} {cut_rows}"
    return painter.finish(canvas, "differences", f"{metric.title} beside {control.title}", caption)
