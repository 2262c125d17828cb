"""What all figures share. Colours are Okabe and Ito's, and a second cue, a shape or a dash, goes with each."""

import io
import math
import statistics
import textwrap
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.report.document import Figure
from fedtd_fast.report.estimates import Estimate
from fedtd_fast.report.grid import Grid, Group, grouped

Item = TypeVar("Item")
BLUE, VERMILION, INK, GREY, PALE = "#0072B2", "#D55E00", "#222222", "#777777", "#D4D4D4"
COLOURS = (BLUE, "#E69F00", "#009E73", "#CC79A7", "#56B4E9", VERMILION)
MARKERS = "os^DvP"
CONTROL_LINES = {NO_DEFENSE: {"color": GREY, "linestyle": "--"}, ORACLE: {"color": INK, "linestyle": ":"}}
WIDTH_INCHES = 10.0
MAX_PANELS = 20
MAX_ROWS = 40
MIN_SPAN = 10
_STYLE = {
    # Labels come from users, and "$" must not start a formula.
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.titlesize": 9,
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
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@dataclass(frozen=True)
class Canvas:
    figure: Any
    panels: list[Any]

    def legend(self, handles: Mapping[str, Any]) -> None:
        names = [shortened(name) for name in handles]
        columns = max(1, int(self.figure.get_figwidth() / (0.55 + 0.07 * max(map(len, names)))))
        self.figure.legend(handles.values(), names, loc="outside upper center", ncols=columns)

    def label(self, x: str = "", y: str = "") -> None:
        for write, text in ((self.figure.supxlabel, x), (self.figure.supylabel, y)):
            if text:
                write(text, fontsize=9)

    def colour_bar(self, image: Any, label: str, **options: Any) -> None:
        aspect = 7 * self.figure.get_figheight()
        self.figure.colorbar(image, ax=self.panels, label=label, pad=0.015, aspect=aspect, shrink=0.8, **options)


@dataclass(frozen=True)
class Painter:
    formats: Sequence[str] = ("svg", "pdf")

    def finish(self, canvas: Canvas, name: str, title: str, caption: str) -> Figure:
        # Laid out once, where each format would do it again.
        canvas.figure.get_layout_engine().execute(canvas.figure)
        canvas.figure.set_layout_engine(None)
        files = {}
        for suffix in self.formats:
            canvas.figure.savefig(buffer := io.BytesIO(), format=suffix, metadata=_UNDATED.get(suffix))
            files[suffix] = buffer.getvalue()
        return Figure(name, title, " ".join(caption.split()), files)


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
    columns: int = 5,
    together: int = 1,
    margin: float = 0.8,
    panel_width: float = 3.6,
    **shared: Any,
) -> Canvas:
    """A panel for each title, in rows of even length that keep runs of `together` panels whole.

    Sizes are in inches, and `margin` is the width that labels take.
    """
    from matplotlib.figure import Figure as Sheet

    step = together if together <= columns else 1
    runs = math.ceil(len(titles) / step)
    rows = math.ceil(runs / (columns // step))
    across = step * math.ceil(runs / rows)
    width = min(WIDTH_INCHES, margin + panel_width * across)
    figure = Sheet((width, 0.7 + rows * height), layout="constrained")
    panels = list(figure.subplots(rows, across, squeeze=False, **shared).flat)
    for spare in range(len(titles), len(panels)):
        panels[spare - across].xaxis.set_tick_params(labelbottom=True)
        panels[spare].remove()
    letters = int(12.5 * (width - margin) / across)
    for panel, title in zip(panels, titles, strict=False):
        panel.set_title("\n".join(textwrap.fill(line, letters, max_lines=2) for line in title.split("\n")))
    return Canvas(figure, panels[: len(titles)])


def dots(panel: Any, rows: Sequence[str], values: Mapping[str, Estimate | None], controls: Mapping[str, str]) -> None:
    """A dot and its interval on each row. `controls` maps the rows that are controls to their defense."""
    found = [(place, row, value) for place, row in enumerate(rows) if (value := values.get(row))]
    for control, looks in ((False, {"color": BLUE, "marker": "o"}), (True, {"color": INK, "marker": "D", "mfc": "w"})):
        if chosen := [
            (value.mean, place, value.margin or 0) for place, row, value in found if (row in controls) == control
        ]:
            means, places, margins = zip(*chosen, strict=True)
            panel.errorbar(means, places, xerr=margins, linestyle="", elinewidth=1, **looks)
    panel.set_yticks(range(len(rows)), map(shortened, rows))
    panel.set_ylim(len(rows) - 0.4, -0.6)
    panel.tick_params(axis="y", length=0)
    panel.locator_params(axis="x", nbins=4)
    panel.grid()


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
    controls, lead = control_rows(grid.groups), grid.scores[-1]
    rows = grouped((group for group in grid.groups if group.method not in controls), lambda group: group.method)

    def merit(method: str) -> tuple[bool, float]:
        scores = [lead.sign * value for group in rows[method] for value in group.values(lead).values()]
        return rows[method][0].defense == "fedtd", statistics.fmean(scores or [-math.inf])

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


def shortened(label: str, letters: int = 32) -> str:
    """Keeps both ends, since labels tend to differ at the last."""
    return label if len(label) <= letters else f"{label[: letters // 2]}…{label[1 - letters // 2 :]}"
