"""Gives each finished cell the controls that its verdict needs, from the other cells of its study."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.studies.store import Record

_NAMES = {NO_DEFENSE: "no_defense", ORACLE: ORACLE}


def controls_by_cell(cells: Sequence[tuple[Mapping[str, Any], Record]]) -> list[dict[str, Record]]:
    """`cells` holds options and results. A control has the cell's own options, seed included, but for the defense."""
    places = [_place(options) for options, _ in cells]
    found: dict[str, dict[str, Record]] = {place: {} for place in places}
    for place, (_, result) in zip(places, cells, strict=True):
        if name := _NAMES.get(result["config"]["defense"]):
            found[place].setdefault(name, result)
    return [found[place] for place in places]


def _place(options: Mapping[str, Any]) -> str:
    return repr(sorted(item for item in options.items() if item[0].split(".")[0] != "defense"))
