"""What all figures share. Colours are Okabe and Ito's, and a second cue, a shape or a dash, goes with each."""

import gc
import math
import statistics
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.report.estimates import Estimate
from fedtd_fast.report.grid import Grid, SeedGroup, grouped
from fedtd_fast.report.sheets import Canvas as Canvas
from fedtd_fast.report.sheets import Painter as Painter
from fedtd_fast.report.sheets import longest_line, row_label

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
    # No panel has ticks on top, and looking for them is slow.
    "axes.titley": 1,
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
    "svg.hashsalt": "report",
    "savefig.dpi": 200,
}
FAILED = {"color": GREY, "marker": "x"}
SEEDS_MEANING = "Where an interval would run past 0 or 100, small dots show the seeds instead."


@contextmanager
def style() -> Iterator[None]:
    """Also sets aside the user's matplotlibrc, which might hand labels to TeX."""
    import matplotlib.style

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(), _without_collections():
        # The page is unaffected: there the browser sets the text.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


@contextmanager
def _without_collections() -> Iterator[None]:
    """Figures make so many small objects that searching them for garbage would take a sixth of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
    return 0.3 + 0.068 * longest_line(map(row_label, rows))


def height_for(rows: Sequence[str]) -> float:
    return len(rows) * (0.3 if any("\n" in row_label(row) for row in rows) else 0.18)


def label_rows(panel: Any, rows: Sequence[str]) -> None:
    panel.set_yticks(range(len(rows)), map(row_label, rows))


def dots(
    panel: Any,
    rows: Sequence[str],
    values: Mapping[str, Estimate | None],
    controls: Mapping[str, str],
    failed: Collection[str] = (),
    *,
    percent: bool = True,
) -> None:
    """A dot and its interval on each row. `controls` maps the rows that are controls to their defense."""
    found = [(place, row, value) for place, row in enumerate(rows) if (value := values.get(row))]
    styles = ({"color": BLUE, "marker": "o"}, {"color": INK, "marker": "D", "mfc": "w"}, FAILED)
    for place, row, value in found:
        style = styles[2 if row in failed else int(row in controls)]
        panel.plot([value.mean], [place], linestyle="", zorder=3, **style)
        spread(panel, value, place, style["color"], percent=percent, across=True)
    label_rows(panel, rows)
    panel.set_ylim(len(rows) - 0.4, -0.6)
    panel.tick_params(axis="y", length=0)
    panel.locator_params(axis="x", nbins=4)
    panel.grid()


def spread(panel: Any, value: Estimate, at: float, colour: str, *, percent: bool = True, across: bool = False) -> None:
    """The interval around a mean or, if that is of a percentage and runs past 0 or 100, the seeds themselves."""
    if value.margin is None:
        return
    if percent and value.overruns:
        along, looks = value.seeds, {"linestyle": "", "marker": "o", "ms": 2.6, "mew": 0, "alpha": 0.6, "gid": "seeds"}
    else:
        along, looks = (value.mean - value.margin, value.mean + value.margin), {"linewidth": 1, "alpha": 0.8}
    level = [at] * len(along)
    panel.plot(*((along, level) if across else (level, along)), color=colour, **looks)


def seeds_meaning(values: Iterable[Estimate | None]) -> str:
    return SEEDS_MEANING * any(value and value.overruns for value in values)


def failed_meaning(groups: Iterable[SeedGroup]) -> str:
    return "× marks a group whose model or attack failed." * any(group.findings.failed for group in groups)


def percent_limits(low: float, high: float) -> tuple[float, float]:
    """Wide enough that a point's difference does not fill the panel, and never far past 0 or 100."""
    spare = max(0.0, MIN_SPAN - (high - low)) / 2
    return max(low - spare, -3), min(high + spare, 103)


def _method(group: SeedGroup) -> str:
    return group.method


def control_rows(groups: Sequence[SeedGroup], name: Callable[[SeedGroup], str] = _method) -> dict[str, str]:
    """The rows that are controls, with their defense. Where all rows have one defense, they are something else."""
    defenses = {name(group): group.defense for group in groups}
    mixed = len(set(defenses.values())) > 1
    return {method: defense for method, defense in defenses.items() if mixed and defense in CONTROL_LINES}


def line_styles(grid: Grid, name: Callable[[SeedGroup], str] = _method) -> dict[str, dict[str, Any]]:
    """For the controls, and for as many of the other lines as there are colours: those that score best."""
    controls, lead = control_rows(grid.groups, name), grid.lead
    rows = grouped((group for group in grid.groups if name(group) not in controls), name)

    def merit(method: str) -> tuple[bool, float]:
        scores = [lead.sign * value for group in rows[method] for value in group.values(lead).values()]
        return not any(group.findings.failed for group in rows[method]), statistics.fmean(scores or [-math.inf])

    best = sorted(rows, key=merit, reverse=True)[: len(COLOURS)]
    coloured = zip((method for method in rows if method in best), COLOURS, MARKERS, strict=False)
    styles: dict[str, dict[str, Any]] = {method: {"color": colour, "marker": mark} for method, colour, mark in coloured}
    dashed = {defense: method for method, defense in reversed(controls.items())}
    return styles | {method: dict(CONTROL_LINES[defense]) for defense, method in dashed.items()}


def first(items: Sequence[Item], limit: int, plural: str) -> tuple[list[Item], str]:
    """As many as a figure has room for, and what its caption must then say."""
    said = f"Only the first {limit} of {len(items):,} {plural} are drawn: choose others with --where."
    return list(items[:limit]), said if len(items) > limit else ""
