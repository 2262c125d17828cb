"""What defenses judged clients by. A study records it when it sets keep_features."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedtd_fast.config import Config
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.errors import InputError
from fedtd_fast.report import labels, plotting
from fedtd_fast.report.document import Section
from fedtd_fast.report.examples import Example, examples, spread_over
from fedtd_fast.report.grid import Grid, SeedGroup
from fedtd_fast.studies.store import Record

MAX_NODES = 40
MAX_POINTS = 1000
SIDES = {False: ("honest", plotting.BLUE, "o"), True: ("attacker", plotting.VERMILION, "^")}
# A feature's name that ends so stands for all the columns that have no name of their own.
MANY = "…"


@dataclass(frozen=True)
class Judged:
    """The clients that had features in the last round that recorded any."""

    clients: np.ndarray
    features: np.ndarray
    attacks: np.ndarray
    rejected: np.ndarray
    shares: np.ndarray

    @classmethod
    def last_of(cls, run: Example, limit: int) -> "Judged":
        record = _last_with_features(run.details)
        assert record is not None
        rows = np.flatnonzero([row is not None for row in record["features"]])
        rows = rows[spread_over(len(rows), limit)]
        clients, count = run.participants(record)[rows], len(record["features"])
        shares = np.array(record["weights"] or [100 / count] * count)[rows] * count / 100
        features = np.array([record["features"][row] for row in rows])
        return cls(clients, features, run.attacks(clients), np.isin(rows, record["rejected"] or []), shares)


def built_in(group: SeedGroup) -> Any:
    """The group's defense with its settings, or None if it is the user's, whose code a report never runs."""
    if group.defense not in DEFENSES:
        return None
    with contextlib.suppress(InputError):
        return Config.from_options(group.result["config"]).build(DEFENSES.load(group.defense), "defense")
    return None


def links(group: SeedGroup, features: np.ndarray) -> np.ndarray:
    import torch

    linked = built_in(group).links(torch.from_numpy(features).float()).numpy()
    return linked & ~np.eye(len(features), dtype=bool)


def virtual_graphs(grid: Grid, painter: plotting.Painter) -> Section:
    from matplotlib.collections import LineCollection

    text = (
        "The defense links two clients whose reports are alike, and weighs each by its number of links. When all pairs "
        "are linked, or none, the weights are equal. Clients write their own reports, and an attacker may lie in them."
    )
    section = Section("virtual-graph", "Virtual graph", text)
    shown = examples(grid, (at for at in _keeping(grid) if hasattr(built_in(at), "links")), _last_with_features)
    if not shown.runs:
        return section
    canvas, handles = plotting.canvas(shown.titles, 2.2, margin=0.6, widths=(1.9, 2.6)), {}
    for panel, run in zip(canvas.panels, shown.runs, strict=True):
        judged = Judged.last_of(run, MAX_NODES)
        linked = links(run.group, judged.features)
        count = len(linked)
        angles = 2 * np.pi * np.argsort(np.argsort(~judged.attacks, kind="stable")) / count
        points = np.column_stack([np.sin(angles), np.cos(angles)])
        ends = np.argwhere(np.triu(linked))
        panel.add_collection(LineCollection([*points[ends]], colors=plotting.GREY, lw=0.5, alpha=0.5, zorder=1))
        for attacks, (name, colour, marker) in SIDES.items():
            if (side := judged.attacks == attacks).any():
                sizes = min(60, 900 / count) * judged.shares[side]
                handles[name] = panel.scatter(*points[side].T, s=sizes, color=colour, marker=marker)
        panel.set(xlim=(-1.15, 1.15), ylim=(-1.15, 1.15), aspect="equal", xticks=[], yticks=[])
        panel.set_xlabel(f"{len(ends)} of {count * (count - 1) // 2} links")
        panel.spines[:].set_visible(False)
        canvas.note(panel, run.failure)
    canvas.legend(handles)
    caption = f"""
        The last round. A mark's area is the client's weight. {_sampled(shown.runs, MAX_NODES)}
        Single cells: {shown.said}"""
    section.blocks.append(painter.finish(canvas, "virtual-graph", "Links between clients", caption))
    return section


def detectors(grid: Grid, painter: plotting.Painter) -> Section:
    section = Section("features", "Detectors' features")
    shown = examples(grid, _keeping(grid), _last_with_features)
    if not shown.runs:
        return section
    canvas = plotting.canvas(shown.titles, 2.2, together=shown.methods, margin=0.4, widths=(2.1, 3.2))
    handles: dict[str, Any] = {}
    for panel, run in zip(canvas.panels, shown.runs, strict=True):
        judged = Judged.last_of(run, MAX_POINTS)
        points, names = _plane(run.group, judged)
        for attacks, (name, colour, marker) in SIDES.items():
            for rejected, face in ((False, colour), (True, "none")):
                if (chosen := (judged.attacks == attacks) & (judged.rejected == rejected)).any():
                    (line,) = panel.plot(*points[chosen].T, linestyle="", marker=marker, color=colour, mfc=face)
                    handles[f"{name}, rejected" if rejected else name] = line
        panel.set(xlabel=names[0], ylabel=names[1])
        panel.locator_params(nbins=3)
        panel.locator_params(axis="x", integer=names[0] == "client")
        canvas.note(panel, run.failure)
    canvas.legend(dict(sorted(handles.items())))
    caption = f"""
        Each defense's own view of the last round that it judged: two of its features, or its one score by client.
        {_sampled(shown.runs, MAX_POINTS)} Single cells: {shown.said}"""
    section.blocks.append(painter.finish(canvas, "features", "Clients as each defense sees them", caption))
    return section


def _plane(group: SeedGroup, judged: Judged) -> tuple[np.ndarray, list[str]]:
    """Two columns to draw, and their names."""
    # Earlier releases did not store the names.
    names = group.result.get("feature_names") or getattr(built_in(group), "feature_names", ())
    columns: dict[str, np.ndarray] = {}
    rest = judged.features
    for name in names:
        width = max(1, judged.features.shape[1] - len(names) + 1) if name.endswith(MANY) else 1
        block, rest = rest[:, :width], rest[:, width:]
        if block.shape[1] > 1:
            left, singular, _ = np.linalg.svd(block - block.mean(0), full_matrices=False)
            components = (left * singular).T[: 1 + (len(names) == 1)]
            columns |= {f"{name.removesuffix(MANY)}, component {at}": own for at, own in enumerate(components, 1)}
        elif block.size:
            columns[name.removesuffix(MANY)] = block[:, 0]
    columns |= {f"feature {at}": column for at, column in enumerate(rest.T[:2], len(columns) + 1)}
    drawn = [*columns.items()][:2] if len(columns) > 1 else [("client", judged.clients), *columns.items()]
    return np.column_stack([column for _, column in drawn]), [labels.plain(name) for name, _ in drawn]


def _keeping(grid: Grid) -> list[SeedGroup]:
    return [group for group in grid.groups if group.config["keep_features"]]


def _last_with_features(details: Record) -> Record | None:
    return next((record for record in reversed(details["history"]) if any(record.get("features", ()))), None)


def _sampled(runs: list[Example], limit: int) -> str:
    crowded = any(len(run.participants(run.details["history"][-1])) > limit for run in runs)
    return f"Of more than {limit:,} participants, {limit:,} evenly spaced ones are drawn." if crowded else ""
