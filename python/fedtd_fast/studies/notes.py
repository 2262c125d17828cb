"""The notes and warnings of many runs, each kind said once."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from fedtd_fast.studies.places import Places
from fedtd_fast.studies.results import SavedCell

# A number that stands alone. Text in quotes is matched so as to be passed over: it is a name, whatever it holds.
_NUMBER = re.compile(r"(?<!\w)'[^']*'(?!\w)|(?<![\w./=-])(\d+(?:,\d{3})*(?:\.\d+)?)(?![\w/]|\.\w)")


@dataclass(frozen=True)
class Remark:
    """Where the cells' texts differ, `text` has the means of their figures."""

    text: str
    cells: list[SavedCell]
    averaged: bool

    def line(self, places: Places, finished: list[SavedCell]) -> str:
        who, count = places.describe(self.cells, finished), len(self.cells)
        if not who and not self.averaged:
            return self.text
        cells = f"{count:,} cell{'s' * (count > 1)}" + f" with {who}" * bool(who)
        return f"{'Mean of' if self.averaged else 'In'} {cells}: {self.text}"


def remarks(cells: Iterable[SavedCell], field: str) -> list[Remark]:
    """`field` is `notes` or `warnings`. Figures of a dataset or its classes are not averaged over several."""
    finished = [(cell, cell.result) for cell in cells if cell.result]
    several = len({result["config"]["dataset"] for _, result in finished}) > 1
    kinds: dict[tuple[str, str], list[tuple[str, SavedCell]]] = {}
    for cell, result in finished:
        for text in result[field]:
            form = _NUMBER.sub(lambda match: "\0" if match[1] else match[0], text)
            of_data = several and form != text and (field == "notes" or " '" in text)
            kinds.setdefault((form, result["config"]["dataset"] * of_data), []).append((text, cell))
    return [*map(_pooled, kinds.values())]


def _pooled(found: list[tuple[str, SavedCell]]) -> Remark:
    texts = [text for text, _ in found]
    columns = zip(*(filter(None, _NUMBER.findall(text)) for text in texts), strict=True)

    def mean(match: re.Match[str]) -> str:
        if not match[1] or len(set(written := next(columns))) == 1:
            return match[0]
        return f"{statistics.fmean(float(number.replace(',', '')) for number in written):,.1f}"

    return Remark(_NUMBER.sub(mean, texts[0]), [cell for _, cell in found], len(set(texts)) > 1)
