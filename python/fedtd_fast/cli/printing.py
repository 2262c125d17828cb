"""Tables and lines for a terminal. Names and labels come from users, so nothing here is read as markup."""

import re
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

WIDTH_IN_A_PIPE = 120
LONGEST_UNBROKEN = 20
USUAL_GAP = 3


def printable(value: object) -> str:
    """Spells out control characters, which a terminal would obey, and what its encoding lacks."""
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], str(value))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(line: str = "", style: str | None = None) -> None:
    _console().print(printable(line), style=style, soft_wrap=True)


def print_table(
    rows: Iterable[Sequence[object]], header: Sequence[str] = (), *, numbers_from: int | None = None
) -> None:
    """Columns from `numbers_from` on are aligned right."""
    table = Table(*map(printable, header), box=box.SIMPLE_HEAD if header else None, show_header=bool(header))
    table.pad_edge = table.show_edge = False
    for row in rows:
        table.add_row(*map(printable, row))
    for index, column in enumerate(table.columns):
        column.overflow = "fold"
        boxes = [*map(str, (column.header, *column.cells))]
        words = (word for box in boxes for word in re.findall(r"(?m)(?:^ *)?\S+", box))
        column.min_width = min(LONGEST_UNBROKEN, max(map(len, words), default=1))
        # Otherwise rich takes room from this column too, and later gives it back, past the terminal's edge.
        column.no_wrap = all(len(line) <= column.min_width for box in boxes for line in box.split("\n"))
        column.justify = "right" if numbers_from is not None and index >= numbers_from else "left"
    console, letters = _console(), sum(column.min_width or 0 for column in table.columns)
    if letters + USUAL_GAP * len(table.columns) > console.width:
        table.padding = 0
    # Rather a line that is too long than a word that is broken.
    console.print(table, crop=False)


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{1000 * seconds:.1f} ms"


def _console() -> Console:
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else WIDTH_IN_A_PIPE)
