"""What all figures share. Colours are Okabe and Ito's, and a second cue, a shape or a dash, goes with each."""

import math
import statistics
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.report.estimates import Estimate
from fedtd_fast.report.grid import Grid, Group, grouped
from fedtd_fast.report.sheets import Canvas as Canvas
from fedtd_fast.report.sheets import Painter as Painter
from fedtd_fast.report.sheets import shortened as shortened

Item = TypeVar("Item")
BLUE, VERMILION, INK, GREY, PALE = "#0072B2", "#D55E00", "#222222", "#777777", "#D4D4D4"
COLOURS = (BLUE, "#E69F00", "#009E73", "#CC79A7", "#56B4E9", VERMILION)
MARKERS = "os^DvP"
CONTROL_LINES = {NO_DEFENSE: {"color": GREY, "linestyle": "--"}, ORACLE: {"color": INK, "linestyle": ":"}}
MAX_PANELS = 20
MAX_ROWS = 36
MIN_SPAN = 10
_STYLE = {
    # Labels come from users, and "$" must not start a formula.
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.titlesize": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "grid.color": "#EBEBEB",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4.5,
    "image.interpolation": "none",
    "image.aspect": "auto",
    # Journals refuse Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedtd",
    "savefig.dpi": 200,
}
FAILED = {"color": GREY, "marker": "x"}


@contextmanager
def style() -> Iterator[None]:
    """Also sets aside the user's matplotlibrc, which might hand labels to TeX."""
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The page is unaffected: there the browser sets the text.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def canvas(
    titles: Sequence[str],
    height: float,
    *,
    together: int = 1,
    margin: float = 0.8,
    widths: tuple[float, float] = (1.9, 3.6),
    **shared: Any,
) -> Canvas:
    """A panel for each title. Sizes are in inches: `margin` is for labels, and `widths` a panel's least and most."""
    from matplotlib.figure import Figure

    figure = Figure()
    panels = list(figure.subplots(1, len(titles), squeeze=False, **shared).flat)
    return Canvas(figure, panels, titles, height, margin, widths, together, bool(shared.get("sharey")))


def margin_for(rows: Sequence[str]) -> float:
    return 0.3 + 0.068 * max(len(shortened(row)) for row in rows)


def dots(
    panel: Any,
    rows: Sequence[str],
    values: Mapping[str, Estimate | None],
    controls: Mapping[str, str],
    failed: Collection[str] = (),
) -> None:
    """A dot and its interval on each row. `controls` maps the rows that are controls to their defense."""
    found = [(place, row, value) for place, row in enumerate(rows) if (value := values.get(row))]
    styles = ({"color": BLUE, "marker": "o"}, {"color": INK, "marker": "D", "mfc": "w"}, FAILED)
    for style, points in grouped(found, lambda point: 2 if point[1] in failed else int(point[1] in controls)).items():
        means, places, margins = zip(*((value.mean, at, value.margin or 0) for at, _, value in points), strict=True)
        panel.errorbar(means, places, xerr=margins, linestyle="", elinewidth=1, **styles[style])
    panel.set_yticks(range(len(rows)), map(shortened, rows))
    panel.set_ylim(len(rows) - 0.4, -0.6)
    panel.tick_params(axis="y", length=0)
    panel.locator_params(axis="x", nbins=4)
    panel.grid()


def failed_meaning(groups: Iterable[Group]) -> str:
    return "× marks a cell whose model or attack failed." * any(group.findings.failed for group in groups)


def percent_limits(low: float, high: float) -> tuple[float, float]:
    """Wide enough that a point's difference does not fill the panel, and never far past 0 or 100."""
    spare = max(0.0, MIN_SPAN - (high - low)) / 2
    return max(low - spare, -3), min(high + spare, 103)


def control_rows(groups: Sequence[Group]) -> dict[str, str]:
    """The rows that are controls, with their defense. Where all rows have one defense, they are something else."""
    defenses = {group.method: group.defense for group in groups}
    mixed = len(set(defenses.values())) > 1
    return {method: defense for method, defense in defenses.items() if mixed and defense in CONTROL_LINES}


def line_styles(grid: Grid) -> dict[str, dict[str, Any]]:
    """For the controls, and as many other methods as there are colours: FedTD, then those that score best."""
    controls, lead = control_rows(grid.groups), grid.lead
    rows = grouped((group for group in grid.groups if group.method not in controls), lambda group: group.method)

    def merit(method: str) -> tuple[bool, bool, float]:
        scores = [lead.sign * value for group in rows[method] for value in group.values(lead).values()]
        sound = not any(group.findings.failed for group in rows[method])
        return rows[method][0].defense == "fedtd", sound, statistics.fmean(scores or [-math.inf])

    best = sorted(rows, key=merit, reverse=True)[: len(COLOURS)]
    others = sorted(
        (method for method in rows if method in best), key=lambda method: rows[method][0].defense != "fedtd"
    )
    coloured = zip(others, COLOURS, MARKERS, strict=False)
    styles: dict[str, dict[str, Any]] = {method: {"color": colour, "marker": mark} for method, colour, mark in coloured}
    dashed = {defense: method for method, defense in reversed(controls.items())}
    return styles | {method: dict(CONTROL_LINES[defense]) for defense, method in dashed.items()}


def first(items: Sequence[Item], limit: int, plural: str) -> tuple[list[Item], str]:
    """As many as a figure has room for, and what its caption must then say."""
    said = f"Only the first {limit} of {len(items):,} {plural} are drawn: choose others with --where."
    return list(items[:limit]), said if len(items) > limit else ""
