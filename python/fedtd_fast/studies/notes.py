"""The notes and warnings of many runs, each kind said once."""

import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass

from fedtd_fast.studies.results import SavedCell

# A number that stands alone. Text in quotes is matched so as to be passed over: it is a name, whatever it holds.
_NUMBER = re.compile(r"(?<!\w)'[^']*'(?!\w)|(?<![\w./=-])(\d+(?:,\d{3})*(?:\.\d+)?)(?![\w/]|\.\w)")


@dataclass(frozen=True)
class Remark:
    """Where the cells' texts differ, `text` has the means of their figures. `dataset` is named if that matters."""

    text: str
    cells: list[SavedCell]
    averaged: bool
    dataset: str = ""

    def line(self, finished: int, who: str = "") -> str:
        who = f" on {self.dataset}" * bool(self.dataset) + who
        if self.averaged:
            return f"Mean of {len(self.cells):,} cells{who}: {self.text}"
        count = len(self.cells)
        return self.text if count == finished else f"In {count:,} cell{'s' * (count > 1)}{who}: {self.text}"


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
    return [_pooled(found, dataset) for (_, dataset), found in kinds.items()]


def _pooled(found: list[tuple[str, SavedCell]], dataset: str) -> Remark:
    texts = [text for text, _ in found]
    columns = zip(*(filter(None, _NUMBER.findall(text)) for text in texts), strict=True)

    def mean(match: re.Match[str]) -> str:
        if not match[1] or len(set(written := next(columns))) == 1:
            return match[0]
        return f"{statistics.fmean(float(number.replace(',', '')) for number in written):,.1f}"

    return Remark(_NUMBER.sub(mean, texts[0]), [cell for _, cell in found], len(set(texts)) > 1, dataset)
