"""Published values beside ours."""

import dataclasses
from collections.abc import Iterator

from fedtd_fast.defenses import NO_DEFENSE
from fedtd_fast.report import doubts, labels, plotting, tables
from fedtd_fast.report.document import Box, Figure, Notes, Section
from fedtd_fast.report.estimates import ACCURACY, ATTACK_SUCCESS, BALANCED, FAILURE_RATE, TNR, TPR, Estimate, Metric
from fedtd_fast.report.grid import Grid, SeedGroup, grouped
from fedtd_fast.report.published import KEY, AsPublished, Value, published
from fedtd_fast.studies.places import attackers

Pairs = dict[tuple[SeedGroup, Metric], tuple[Estimate, Value]]
# Options that change no score, or that the match has already compared.
UNREMARKABLE = {*KEY, "keep_features", "eval_every", "device", "threads", "engine", "memory_budget", "data_root"}
ALWAYS_STATED = ("protocol", "clients", "rounds", "local_epochs")


def beside_published(grid: Grid, painter: plotting.Painter) -> Section:
    text = (
        "For comparison, not as targets. A published value is shown only where dataset, partition, attack, share of "
        "attackers, model and defense all agree, and the attack's settings are the paper's."
    )
    section = Section("published", "Beside the published values", text)
    shown = (ACCURACY, *([FAILURE_RATE, BALANCED] if grid.on_graphs else [ATTACK_SUCCESS]), TPR, TNR)
    pairs: Pairs = {
        (group, metric): (ours, theirs[metric.name])
        for group in grid.groups
        if (theirs := published(group))
        for metric in (AsPublished(*dataclasses.astuple(plain)) for plain in shown)
        if metric.name in theirs and (ours := group.mean(metric))
    }
    if not pairs:
        return section

    def entry(group: SeedGroup, metric: Metric) -> Box:
        if (group, metric) not in pairs:
            return Box()
        ours, theirs = pairs[group, metric]
        return dataclasses.replace(Box.of(ours), aside=f"({theirs.value:.2f}{'†' if theirs.doubt else ''})")

    metrics = list(dict.fromkeys(metric for _, metric in pairs))
    caption = "In percent: ours, and in brackets the published value. † marks one that is in doubt."
    caption += "".join(f" {said}" for said in dict.fromkeys(theirs.paper.reading for _, theirs in pairs.values()))
    section.blocks += [Notes("Sources and caveats", list(_caveats(pairs))), _figure(painter, pairs, metrics)]
    section.blocks += tables.pivot(
        grid, metrics, entry, name="published", title="Ours and published", caption=caption, reading_said=True
    )
    section.data["published"] = [
        grid.row(
            group,
            {"metric": metric.name}
            | ours.columns()
            | {"published": theirs.value, "paper": theirs.paper.name, "table": theirs.table, "doubt": theirs.doubt},
            ["published", "paper", "table", "doubt"],
        )
        for (group, metric), (ours, theirs) in pairs.items()
    ]
    return section


def _caveats(pairs: Pairs) -> Iterator[str]:
    values = [theirs for _, theirs in pairs.values()]
    for paper, quoted in grouped(values, lambda value: value.paper).items():
        numbers = list(dict.fromkeys(value.table for value in quoted))
        yield f"Table{'s' * (len(numbers) > 1)} {', '.join(numbers)} of {paper.credit} {paper.caveat} {paper.reading}"
    yield from (f"† {doubt}" for doubt in dict.fromkeys(value.doubt for value in values) if doubt)
    groups = list(dict.fromkeys(group for group, _ in pairs))
    stated: dict[str, dict[str, None]] = {}
    for group in groups:
        config = group.config
        for name in (*ALWAYS_STATED, *(name for name in group.options if name not in UNREMARKABLE)):
            stated.setdefault(name, {})[labels.written(config.get(name))] = None
    used = ", ".join(labels.setting(name, " or ".join(found)) for name, found in stated.items())
    yield f"Our runs have {attackers({group.counts['attackers'] for group in groups})}, and {used}."
    if any(group.result["notes"] for group in groups):
        yield "The summary's notes on the data apply here too."


def _figure(painter: plotting.Painter, pairs: Pairs, metrics: list[Metric]) -> Figure:
    canvas = plotting.canvas([f"{metric.title} (%)" for metric in metrics], 2.9, margin=0.3, widths=(2.1, 3.2))
    defenses = [group.defense for group, _ in pairs]
    proposed = {theirs.paper.method: {"color": plotting.BLUE, "marker": "o"} for _, theirs in pairs.values()}
    singled_out = proposed | {NO_DEFENSE: {"color": plotting.VERMILION, "marker": "s"}}
    looks = {name: look for name, look in singled_out.items() if name and name in defenses}
    looks |= {_kind(group): plotting.FAILED for group, _ in pairs if group.findings.failed}
    handles = {}
    for panel, metric in zip(canvas.panels, metrics, strict=True):
        panel.axline((0, 0), slope=1, color=plotting.GREY, linewidth=0.7)
        found = [(_kind(group), *pair) for (group, measured), pair in pairs.items() if measured == metric]
        for name, points in grouped(found, lambda point: point[0] if point[0] in looks else "").items():
            style = looks.get(name, {"color": "#9AA5AE", "marker": ".", "zorder": 1.8})
            x, y = [theirs.value for *_, theirs in points], [ours.mean for _, ours, _ in points]
            title = labels.level("defense", name) or ("other defenses" if looks else "defenses")
            (handles[title],) = panel.plot(x, y, linestyle="", **style)
        panel.set(xlim=(-3, 103), ylim=(-3, 103), xlabel="published", ylabel="ours")
        canvas.note(panel, doubts.over_scenarios(list(dict.fromkeys(group for group, _ in pairs)), "groups"))
    canvas.legend(handles)
    caption = "A point for each pair in the tables below. On the line, our mean equals the published value."
    return painter.finish(canvas, "published", "Ours against published", caption)


def _kind(group: SeedGroup) -> str:
    return "model or attack failed" if group.findings.failed else group.defense
