"""Who the clients are, and how much each counted."""

from typing import Any

import numpy as np

from fedtd_fast.defenses import NO_DEFENSE
from fedtd_fast.report import labels, plotting
from fedtd_fast.report.document import Section
from fedtd_fast.report.examples import Example, examples, seeds_of, spread_over
from fedtd_fast.report.grid import Grid, SeedGroup, grouped
from fedtd_fast.settings import canonical

MAX_CLIENTS = 200
DEALING = ("dataset", "data", "partition", "clients", "protocol")


def weights(grid: Grid, painter: plotting.Painter) -> Section:
    from matplotlib import colormaps

    section = Section("weights", "Clients' weights")
    groups = (group for group in grid.groups if group.defense != NO_DEFENSE)
    shown = examples(grid, groups, lambda details: any(record["weights"] for record in details["history"]))
    if not shown.runs:
        return section
    canvas = plotting.canvas(shown.titles, 1.9, together=shown.methods, margin=0.4, widths=(1.6, 3.6))
    colours = colormaps["RdBu"].with_extremes(bad="#BBBBBB")
    for panel, run in zip(canvas.panels, shown.runs, strict=True):
        clients = _attackers_first(run)
        matrix = relative_weights(run, clients)
        extent = (0.5, matrix.shape[1] + 0.5, len(clients) - 0.5, -0.5)
        image = panel.imshow(matrix, cmap=colours, vmin=0, vmax=2, extent=extent)
        _mark_attackers(panel, int(run.attacks(clients).sum()))
        panel.locator_params(axis="x", nbins=4, integer=True)
        panel.set_xlabel("Round")
        canvas.note(panel, run.failure)
    canvas.colour_bar(image, "Weight over an equal share", extend="max", ticks=[0, 1, 2])
    caption = f"""
        A row per client, attackers above the line. Red is less than an equal share, white an equal share and blue more;
        grey is a round that the client sat out or that gave no weights.
        {_sampled(shown.runs)} Single cells: {shown.said}"""
    section.blocks.append(painter.finish(canvas, "weights", "Weight by client and round", caption))
    return section


def relative_weights(run: Example, clients: np.ndarray) -> np.ndarray:
    """Clients x rounds: 1 is an equal share among the round's participants, and NaN no part in the round."""
    history = run.details["history"]
    matrix = np.full((len(clients), len(history)), np.nan)
    for column, record in enumerate(history):
        if record["weights"] is not None:
            everyone = np.full(run.group.config["clients"], np.nan)
            everyone[run.participants(record)] = np.array(record["weights"]) * len(record["weights"]) / 100
            matrix[:, column] = everyone[clients]
    return matrix


def label_shares(grid: Grid, painter: plotting.Painter) -> Section:
    section = Section("labels", "Labels by client")
    deals, cut = plotting.first([*grouped(grid.by_scenario(), _deal).values()], plotting.MAX_PANELS, "partitions")
    found = [(groups, details) for groups in deals if (details := grid.details(groups[0].first))]
    if not found:
        return section
    runs = [Example(groups[0], details) for groups, details in found]
    canvas = plotting.canvas([_deal_title(grid, groups) for groups, _ in found], 1.7, margin=0.4, widths=(1.6, 3.6))
    for panel, run in zip(canvas.panels, runs, strict=True):
        counts = np.array(run.details["label_counts"], dtype=float)
        counts = counts[spread_over(len(counts), MAX_CLIENTS)]
        shares = 100 * counts / np.maximum(counts.sum(1, keepdims=True), 1)
        extent = (-0.5, len(run.details["label_counts"]) - 0.5, counts.shape[1] - 0.5, -0.5)
        image = panel.imshow(shares.T, cmap="Blues", vmin=0, vmax=100, extent=extent)
        panel.locator_params(nbins=4, integer=True)
        panel.set_xlabel("Client")
    canvas.colour_bar(image, "Share of labels (%)")
    canvas.label(y="Class")
    caption = (
        f"Each column is one client's training labels, before any poisoning; {seeds_of(runs)}. {_sampled(runs)} {cut}"
    )
    section.blocks.append(painter.finish(canvas, "labels", "Label shares", caption))
    return section


def _deal(group: SeedGroup) -> str:
    return canonical({name: value for name, value in group.options.items() if name.split(".")[0] in DEALING})


def _deal_title(grid: Grid, groups: list[SeedGroup]) -> str:
    """The levels that all the groups of one partition share."""
    levels = ({group.level(axis) for group in groups} for axis in (*grid.scenario_axes, *grid.method_axes))
    config = groups[0].config
    named = (labels.level(option, config[option]) for option in ("dataset", "partition"))
    return labels.joined(found.pop() for found in levels if len(found) == 1) or labels.joined(named)


def _attackers_first(run: Example) -> np.ndarray:
    clients = np.arange(run.group.config["clients"])
    return clients[np.argsort(~run.attacks(clients), kind="stable")][spread_over(len(clients), MAX_CLIENTS)]


def _mark_attackers(panel: Any, count: int) -> None:
    panel.set_yticks([(count - 1) / 2] * bool(count), ["attackers"] * bool(count), rotation=90, va="center")
    panel.tick_params(axis="y", length=0, pad=2)
    panel.spines[:].set_visible(True)
    if count:
        panel.axhline(count - 0.5, color=plotting.INK, linewidth=1.2)


def _sampled(runs: list[Example]) -> str:
    crowded = any(run.group.config["clients"] > MAX_CLIENTS for run in runs)
    return f"Of more than {MAX_CLIENTS} clients, {MAX_CLIENTS} evenly spaced ones are drawn." if crowded else ""
