"""Words the verdicts of several groups for a table, a figure or a terminal."""

from collections import Counter
from collections.abc import Callable, Sequence

from fedtd_fast.evaluation.verdicts import Findings
from fedtd_fast.report import labels
from fedtd_fast.report.grid import SeedGroup

MAX_NAMED = 8
EVERY = "All"


def failure(findings: Findings) -> str:
    """As few words as fit under a number."""
    return "; ".join([findings.model] * findings.model_failed + ["attack failed"] * findings.attack_failed)


def lines(groups: Sequence[SeedGroup], name: Callable[[SeedGroup], str] = lambda group: group.method) -> list[str]:
    """A line for each doubt, with whom it concerns."""
    return [f"{who}: {words}" for words, who in concerned(groups, name).items()]


def concerned(groups: Sequence[SeedGroup], name: Callable[[SeedGroup], str]) -> dict[str, str]:
    found: dict[str, list[str]] = {}
    for group in groups:
        for words in group.findings.doubts:
            found.setdefault(words, []).append(name(group))
    return {words: EVERY if len(names) == len(groups) else some(names) for words, names in found.items()}


def over_scenarios(groups: Sequence[SeedGroup], noun: str = "scenarios") -> list[str]:
    """The doubts of groups that are shown as one, and how many of them have each."""
    counts = Counter(words for group in groups for words in group.findings.doubts)
    total = len(groups)
    return [words if count == total else f"{words} ({count} of {total} {noun})" for words, count in counts.items()]


def some(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    listed = ("; " if any("," in name for name in names) else ", ").join(names[:MAX_NAMED])
    return f"{listed} and {len(names) - MAX_NAMED:,} more" if len(names) > MAX_NAMED else listed


def full_name(group: SeedGroup) -> str:
    return labels.joined([group.method, *group.scenario])
