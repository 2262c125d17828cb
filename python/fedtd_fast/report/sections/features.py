"""What defenses judged clients by. A study records it when it sets keep_features."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedtd_fast.report import plotting
from fedtd_fast.report.document import Section
from fedtd_fast.report.examples import Example, examples, spread_over
from fedtd_fast.report.grid import Grid, Group
from fedtd_fast.studies.store import Record

MAX_NODES = 40
MAX_POINTS = 1000
SIDES = {False: ("honest", plotting.BLUE, "o"), True: ("attacker", plotting.VERMILION, "^")}
_COMPONENTS = ("component 1", "component 2")
# The first columns of each defense's features. One with a single name has a single score.
AXES = {
    "flame": _COMPONENTS,
    "freqfed": _COMPONENTS,
    "fl-defender": _COMPONENTS,
    "g2uard": ("embedding 1", "embedding 2"),
    "crowdguard": ("HLBIM, cosine", "HLBIM, Euclidean"),
    "flshield": ("LIPC, lowest class", "LIPC, mean of classes"),
    "fltrust": ("cosine to the root's update", "length"),
    "multi-metrics": ("cosine distances", "L1 distances"),
    "alignins": ("cosine to the model", "sign agreement"),
    "sageflow": ("entropy", "loss"),
    "fedtge": ("mean energy", "degree"),
    "fedgta": ("confidence", "group size"),
    "deepsight": ("threshold exceedings", "cluster"),
    "fedtd": ("estimate, component 1", "homophily"),
    "foolsgold": ("likeness",),
    "fedcpa": ("normality",),
    "rfa": ("distance",),
    "norm-clip": ("length",),
    "weak-dp": ("length",),
}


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


def links(features: np.ndarray, tau: float, use_homophily: bool) -> np.ndarray:
    """FedTD's virtual graph from its features: each client's estimate, then its homophily, negative if unknown."""
    estimates, homophily = features[:, :-1], features[:, -1]
    units = estimates / np.maximum(np.linalg.norm(estimates, axis=1, keepdims=True), np.finfo(float).tiny)
    known = (homophily >= 0) & use_homophily
    gaps = np.abs(homophily[:, None] - homophily) * np.outer(known, known)
    return (units @ units.T * (1 - gaps) >= tau) & ~np.eye(len(features), dtype=bool)


def virtual_graphs(grid: Grid, painter: plotting.Painter) -> Section:
    from matplotlib.collections import LineCollection

    text = (
        "FedTD links two clients whose reports are alike, and weighs each by its number of links. When all pairs "
        "are linked, or none, the weights are FedAvg's. At γ = 1 no client weighs less than 1/e of another. "
        "Clients write their own reports, and an attacker may lie in them."
    )
    section = Section("virtual-graph", "FedTD's virtual graph", text)
    shown = examples(grid, (group for group in _keeping(grid) if group.defense == "fedtd"), _last_with_features)
    if not shown.runs:
        return section
    canvas, handles = plotting.canvas(shown.titles, 2.2, margin=0.6, widths=(1.9, 2.6)), {}
    for panel, run in zip(canvas.panels, shown.runs, strict=True):
        judged, config = Judged.last_of(run, MAX_NODES), run.group.config
        linked = links(judged.features, config["defense.tau"], config["defense.homophily"])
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
        panel.set_xlabel(f"{len(ends)} of {count * (count - 1) // 2} links, τ = {config['defense.tau']:g}")
        panel.spines[:].set_visible(False)
        canvas.note(panel, run.failure)
    canvas.legend(handles)
    caption = f"""
        The last round. A mark's area is the client's weight. {_sampled(shown.runs, MAX_NODES)}
        Single runs: {shown.said}"""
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
        points, names = _plane(run.group.defense, judged)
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
        {_sampled(shown.runs, MAX_POINTS)} Single runs: {shown.said}"""
    section.blocks.append(painter.finish(canvas, "features", "Clients as each defense sees them", caption))
    return section


def _plane(defense: str, judged: Judged) -> tuple[np.ndarray, tuple[str, ...]]:
    features = judged.features
    if features.shape[1] == 1:
        return np.column_stack([judged.clients, features]), ("client", AXES.get(defense, ("score",))[0])
    if defense == "flshield":
        features = np.column_stack([features.min(1), features.mean(1)])
    elif defense == "fedtd":
        left, singular, _ = np.linalg.svd(features[:, :-1] - features[:, :-1].mean(0), full_matrices=False)
        features = np.column_stack([left[:, 0] * singular[0], np.where(features[:, -1] < 0, np.nan, features[:, -1])])
    return features[:, :2], AXES.get(defense, ("feature 1", "feature 2"))


def _keeping(grid: Grid) -> list[Group]:
    return [group for group in grid.groups if group.config["keep_features"]]


def _last_with_features(details: Record) -> Record | None:
    return next((record for record in reversed(details["history"]) if any(record.get("features", ()))), None)


def _sampled(runs: list[Example], limit: int) -> str:
    crowded = any(len(run.participants(run.details["history"][-1])) > limit for run in runs)
    return f"Of more than {limit:,} participants, {limit:,} evenly spaced ones are drawn." if crowded else ""
