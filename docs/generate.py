"""Fills the generated blocks of the README and the docs, and draws the figure: `python -m docs.generate`.

A page marks a block with two comments. The first names a function of `MAKERS`, and may give it arguments:

    <!-- generated: settings gcn gat -->
    <!-- end -->

A test fails when a page differs from what this would write.
"""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType
from typing import Any

import typer.main

from docs.results import audits, figure, guard, noniid, tables
from fedtd_fast import cli
from fedtd_fast.about.entries import KINDS, Listing, entries
from fedtd_fast.about.fields import Setting, spelled
from fedtd_fast.engine import catalog
from fedtd_fast.studies import comparison

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- generated: ([^\n]*?) -->\n).*?^(<!-- end -->)$", re.MULTILINE | re.DOTALL)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, numbers_from: int | None = None) -> str:
    """Columns from `numbers_from` on are aligned right."""

    def line(cells: Sequence[str]) -> str:
        return "|" + "".join(" " + cell.replace("|", r"\|") + " |" if cell else " |" for cell in cells)

    rule = ("--:" if numbers_from is not None and at >= numbers_from else "---" for at in range(len(header)))
    return "\n".join([line(header), f"|{'|'.join(rule)}|", *map(line, rows)])


def settings(source: str, *patterns: str) -> str:
    """The settings that `fedtd list` gives for `source`, which is a name, or NAME/KIND as in `train/image`.

    Patterns choose among them, as `server_*` does. One that starts with `!` leaves some out.
    """
    name, _, kind = source.partition("/")
    entry = next(entry for entry in entries(name) if not kind or kind in entry.kinds)

    def matching(pattern: str) -> list[Setting]:
        if found := [setting for setting in entry.settings if fnmatch(setting.name, f"*.{pattern}")]:
            return found
        raise ValueError(f"{source} has no setting like {pattern!r}")

    wanted = [setting for pattern in patterns if pattern[0] != "!" for setting in matching(pattern)] or entry.settings
    unwanted = [setting for pattern in patterns if pattern[0] == "!" for setting in matching(pattern[1:])]
    rows = ([f"`{one.name}`", _default(one), _meaning(one)] for one in wanted if one not in unwanted)
    return table(["Setting", "Default", "Meaning"], rows)


def options(command: str) -> str:
    """As `--help` gives them."""

    def row(option: Any) -> list[str]:
        meaning, _, default = option.help.partition("[default: ")
        return [f"`{option.opts[0]}`", default.removesuffix("]"), meaning.strip()]

    found = typer.main.get_command(cli.app).commands[command].params
    return table(["Option", "Default", "Meaning"], (row(one) for one in found if one.opts[0].startswith("--")))


def defenses() -> str:
    def row(entry: Listing) -> list[str]:
        data = [] if entry.kinds == [*KINDS] else ["graphs" if "whole-graph" in entry.kinds else "labelled nodes"]
        return [f"`{entry.name}`", entry.paper, ", ".join(data + entry.needs), _own_settings(entry)]

    return table(["Defense", "Paper", "Needs", "Settings"], map(row, _all("defenses")))


def attacks(kind: str) -> str:
    found = [entry for entry in _all("attacks") if kind in entry.kinds and entry.name != "none"]
    return table(["Attack", "Paper", "What it does"], ([f"`{at.name}`", at.paper, at.summary] for at in found))


def partitions() -> str:
    found = _all("partitions")
    shared = set.intersection(*({setting.name for setting in entry.settings} for entry in found))

    def row(entry: Listing) -> list[str]:
        data = "all" if entry.kinds == [*KINDS] else ", ".join(KINDS[kind] for kind in entry.kinds)
        return [f"`{entry.name}`", ", ".join(entry.needs) or data, entry.summary, _own_settings(entry, shared)]

    return table(["Partition", "Data", "Each client gets", "Settings"], map(row, found))


def comparisons() -> str:
    methods = comparison.USUAL_ATTACKS, comparison.USUAL_DEFENSES
    rows = ([data.capitalize(), *(_quoted(names[kind]) for names in methods)] for kind, data in KINDS.items())
    return table(["Data", "Attacks", "Defenses"], rows)


def results(source: ModuleType, name: str, *arguments: str) -> str:
    header, *rows = getattr(source, name)(*arguments)
    return table(header, rows, numbers_from=1)


MAKERS: dict[str, Callable[..., str]] = {
    "settings": settings,
    "options": options,
    "defenses": defenses,
    "attacks": attacks,
    "partitions": partitions,
    "comparisons": comparisons,
    "results": functools.partial(results, tables),
    "audits": functools.partial(results, audits),
    "guard": functools.partial(results, guard),
    "noniid": functools.partial(results, noniid),
}


def filled(text: str) -> str:
    def block(found: re.Match[str]) -> str:
        maker, *arguments = found[2].split()
        return f"{found[1]}{MAKERS[maker](*arguments)}\n{found[3]}"

    if not text.count("<!-- generated:") == text.count("<!-- end -->") == len(BLOCK.findall(text)):
        raise ValueError("a generated block needs its two comments, each on a line of its own")
    return BLOCK.sub(block, text)


def _all(plural: str) -> list[Listing]:
    """Without those of other packages, which have no place in our docs."""
    return [entry for name in catalog.names()[plural] for entry in entries(name) if entry.built_in]


def _default(setting: Setting) -> str:
    paper = setting.other_defaults.get("--protocol paper")
    return spelled(setting.default) + ("" if paper is None else f" (paper: {spelled(paper)})")


def _meaning(setting: Setting) -> str:
    """With any choice that the words leave out."""
    named = setting.meaning + f"`{spelled(setting.default)}`"
    others = [choice for choice in setting.choices if f"`{choice}`" not in named]
    return setting.meaning + (f" It also takes {_quoted(others)}." if others else "")


def _own_settings(entry: Listing, shared: Iterable[str] = ()) -> str:
    own = (setting for setting in entry.settings if setting.name not in shared)
    return _quoted(setting.name.partition(".")[2] for setting in own)


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    for page in PAGES:
        old = page.read_text(encoding="utf-8")
        if (new := filled(old)) != old:
            page.write_text(new, encoding="utf-8")
            print(f"Updated {page.relative_to(ROOT)}")
    if not figure.is_current():
        figure.draw()
        print(f"Updated {figure.FIGURE.relative_to(ROOT)}")
