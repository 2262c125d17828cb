"""Arranges a figure's panels on sheets: as many as fit a page of A4, and the same again for a phone."""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedtd_fast.report import labels
from fedtd_fast.report.document import Figure, Sheet

# In inches. Figures are drawn at the size at which they are read, so that their letters keep theirs.
PAGE_WIDTH, PAGE_HEIGHT, PHONE_WIDTH = 7.0, 8.8, 3.7
LINE, COLOUR_BAR = 0.14, 0.1
LETTERS_PER_INCH = 14
# In points.
NOTE_LINE, TITLE_GAP = 9.7, 5
DOUBT = "#9A3F00"
_UNDATED = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@dataclass
class Canvas:
    """Panels to draw on, and what goes around them. Sizes are in inches, and `margin` is the width of the labels."""

    figure: Any
    panels: list[Any]
    titles: Sequence[str]
    height: float
    margin: float
    widths: tuple[float, float]
    together: int
    labels_once: bool
    _handles: dict[str, Any] = field(default_factory=dict)
    _labels: tuple[str, str] = ("", "")
    _bar: Any = None
    _notes: dict[Any, list[str]] = field(default_factory=dict)

    def legend(self, handles: Mapping[str, Any]) -> None:
        self._handles = dict(handles)

    def label(self, x: str = "", y: str = "") -> None:
        self._labels = x, y

    def colour_bar(self, image: Any, label: str, **options: Any) -> None:
        self._bar = self.figure.add_subplot()
        self.figure.colorbar(image, cax=self._bar, label=label, orientation="horizontal", **options)

    def note(self, panel: Any, lines: Sequence[str]) -> None:
        """Verdicts, to stand between the panel and its own title. A line that all panels have is written once."""
        self._notes[panel] = list(lines)

    def sheets(self) -> list[list[Any]]:
        across = self._across(PAGE_WIDTH, len(self.panels))
        letters = self._letters(PAGE_WIDTH, across)
        notes = max(self._own_notes(panel, letters).count("\n") + 1 for panel in self.panels)
        rows = max(1, int((PAGE_HEIGHT - 1.5) / (self.height + LINE * notes)))
        size = across * math.ceil(len(self.panels) / across / math.ceil(len(self.panels) / across / rows))
        return [self.panels[start : start + size] for start in range(0, len(self.panels), size)]

    def arrange(self, shown: list[Any], limit: float) -> None:
        """Lays out these panels, and no others, within the width `limit`."""
        figure, across = self.figure, self._across(limit, len(self.panels))
        width = min(limit, max(PHONE_WIDTH, self.margin + self.widths[1] * across))
        rows, letters = math.ceil(len(shown) / across), self._letters(width, across)
        ratios = [self.height - 0.4] * rows + [COLOUR_BAR] * (self._bar is not None)
        places = figure.add_gridspec(len(ratios), across, height_ratios=ratios)
        heights = [len(self._own_notes(panel, letters).splitlines()) for panel in shown]
        lines = [max(heights[row * across : (row + 1) * across]) for row in range(rows)]
        for panel, title in zip(self.panels, self.titles, strict=True):
            row, column = divmod(shown.index(panel) if panel in shown else 0, across)
            panel.set_subplotspec(places[row, column])
            panel.set(visible=panel in shown, in_layout=panel in shown)
            panel.set_title(labels.wrapped(title, letters, 4), pad=TITLE_GAP + NOTE_LINE * lines[row])
            panel.yaxis.set_tick_params(labelleft=column == 0 or not self.labels_once)
            self._write_notes(panel, letters, NOTE_LINE * lines[row])
            # Otherwise every drawing measures all ticks again, to place a label that is empty.
            for axis in (axis for axis in (panel.xaxis, panel.yaxis) if not axis.get_label_text()):
                axis.set_label_coords(0, 0)
        if self._bar is not None:
            self._bar.set_subplotspec(places[-1, :])
        around = self._write_legend(width) + self._write_labels(width) + 4 * (self._bar is not None)
        figure.set_size_inches(width, 0.25 + rows * self.height + LINE * (sum(lines) + around))
        figure.set_layout_engine("constrained", hspace=0.06 * (rows > 1))
        figure.get_layout_engine().execute(figure)
        # With any engine, even the one named "none", saving would draw the figure twice.
        figure.set_layout_engine(None)

    def _across(self, width: float, count: int) -> int:
        """Rows of even length, that keep runs of `together` panels whole."""
        room = max(1, int((width - self.margin) / self.widths[0]))
        step = self.together if self.together <= room else 1
        runs = math.ceil(count / step)
        return step * math.ceil(runs / math.ceil(runs / (room // step)))

    def _letters(self, width: float, across: int) -> int:
        return max(16, int(LETTERS_PER_INCH * (min(self.widths[1], (width - self.margin) / across) - 0.1)))

    def _shared_notes(self) -> list[str]:
        first, *others = (self._notes.get(panel, []) for panel in self.panels)
        return [line for line in first if all(line in lines for lines in others)]

    def _own_notes(self, panel: Any, letters: int) -> str:
        shared = self._shared_notes()
        return "\n".join(labels.wrapped(line, letters) for line in self._notes.get(panel, []) if line not in shared)

    def _write_notes(self, panel: Any, letters: int, room: float) -> None:
        """`room` is the points that the title leaves above the panel."""
        for earlier in [text for text in panel.texts if text.get_gid() == "verdict"]:
            earlier.remove()
        if text := self._own_notes(panel, letters):
            looks = {"ha": "center", "va": "top", "color": DOUBT, "size": 8, "gid": "verdict"}
            panel.annotate(text, (0.5, 1), (0, room + 2), xycoords="axes fraction", textcoords="offset points", **looks)

    def _write_legend(self, width: float) -> int:
        self.figure.legends.clear()
        if not self._handles:
            return 0
        names = [row_label(name) for name in self._handles]
        columns = max(1, int(width / (0.6 + longest_line(names) / LETTERS_PER_INCH)))
        self.figure.legend(self._handles.values(), names, loc="outside upper center", ncols=columns)
        return 1 + math.ceil(1.3 * sum(name.count("\n") + 1 for name in names) / columns)

    def _write_labels(self, width: float) -> int:
        x, y = self._labels
        below = [
            part
            for line in (x, *self._shared_notes())
            if line
            for part in labels.lines(line, int(LETTERS_PER_INCH * width))
        ]
        for write, text in ((self.figure.supxlabel, "\n".join(below)), (self.figure.supylabel, y)):
            if text:
                write(text, fontsize=8.5)
        return len(below)


@dataclass(frozen=True)
class Painter:
    formats: Sequence[str] = ("svg", "pdf")

    def finish(self, canvas: Canvas, name: str, title: str, caption: str) -> Figure:
        sheets = []
        for number, panels in enumerate(canvas.sheets(), 1):
            canvas.arrange(panels, PAGE_WIDTH)
            files = {suffix: _saved(canvas, suffix) for suffix in self.formats}
            narrow = b""
            if canvas.figure.get_figwidth() > PHONE_WIDTH:
                canvas.arrange(panels, PHONE_WIDTH)
                narrow = _saved(canvas, "svg")
            sheets.append(Sheet(f"{name}-part-{number}" if number > 1 else name, files, narrow))
        return Figure(name, title, " ".join(caption.split()), sheets)


def row_label(name: str) -> str:
    return labels.wrapped(name, 32, 2)


def longest_line(names: Iterable[str]) -> int:
    return max(len(line) for name in names for line in name.split("\n"))


def _saved(canvas: Canvas, suffix: str) -> bytes:
    canvas.figure.savefig(buffer := io.BytesIO(), format=suffix, metadata=_UNDATED.get(suffix))
    return buffer.getvalue()
