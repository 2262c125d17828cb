"""An audit's findings in plain words, for the page and the terminal alike."""

from dataclasses import dataclass

from fedtd_fast.audit.follow_ups import BREAKS
from fedtd_fast.audit.search import ALLOWANCE
from fedtd_fast.evaluation.lifespan import THRESHOLD
from fedtd_fast.report.document import number
from fedtd_fast.report.estimates import Metric, named
from fedtd_fast.report.labels import counted
from fedtd_fast.studies.store import Record

KNOWLEDGE = {
    "own": "know only their own data",
    "rule": "know the defense",
    "updates": "know the defense and see the honest updates",
}
NO_PROOF = "This is the worst that was found, and no proof: an attack that was not tried may do worse."
ON_LINKS = "It predicts links, so every loss of accuracy is measured in AUC."
INTERVALS = (
    "Figures are means over seeds that the search never saw. In brackets is where the mean of as many other seeds "
    "falls, 19 times in 20; a single seed varies more. The oracle is the same run with the true attackers left out."
)


@dataclass(frozen=True)
class Statement:
    """`source` is the part of the summary that has the `command` and the `seeds` behind the text, if any does."""

    title: str
    text: str
    source: Record | None = None

    @property
    def repeat(self) -> str:
        if not self.source or "command" not in self.source:
            return ""
        first, last = self.source["seeds"][0], self.source["seeds"][-1]
        return self.source["command"] + f"  # and each seed up to {last}" * (last != first)


def statements(summary: Record) -> list[Statement]:
    worst, breaking = summary["worst"], summary["breaking_point"]
    return [
        Statement("The worst backdoor", _backdoor(worst["backdoor"]), worst["backdoor"]),
        Statement("The worst poisoning", *_poisoning(worst["poisoning"], worst["backdoor"])),
        Statement("The worst loss of accuracy", _accuracy(worst["accuracy"]), worst["accuracy"]),
        Statement("The breaking point", _breaking_point(breaking, summary["no_attack"]), breaking),
        Statement("The lifespan", _lifespan(summary["lifespan"]), summary["lifespan"]),
        Statement("The cost with no attack", _cost(summary["no_attack"]), summary["no_attack"]),
    ]


def figure(found: Record, name: str, unit: str = "") -> str:
    return f"{number(found[name])}{unit} {bracket(found, name)}"


def bracket(found: Record, name: str) -> str:
    return "[{} to {}]".format(*map(number, found["interval"][name]))


def _score(found: Record) -> Metric:
    return named([found["main_score"]])[0]


def _who(found: Record) -> str:
    return f"{found['attack']}, by attackers who {KNOWLEDGE[found['knowledge']]}"


def _stealth(found: Record) -> str:
    score = _score(found)
    accuracies = f"{score.title} is {found[score.name]:.1f}%, and the oracle's {found[f'oracle_{score.name}']:.1f}%."
    loud = f" That is more than {ALLOWANCE:g} points lower, so it does not count as a backdoor, and none was confirmed."
    return accuracies + loud * (not found["counts"])


def _backdoor(found: Record | None) -> str:
    if found is None:
        return "None could be scored."
    evasion = f"Of that, {min(found['oracle_attack_success'], found['attack_success']):.1f} points are evasion"
    rest = f"The other {found['poisoning']:.1f} are poisoning." if found["poisoning"] > 0 else "Poisoning adds nothing."
    return (
        f"{figure(found, 'attack_success', '%')} of triggered inputs get the attackers' label under {_who(found)}. "
        f"{evasion}: the trigger fools the oracle in {found['oracle_attack_success']:.1f}% of cases. {rest} "
        f"{_stealth(found)}"
    )


def _poisoning(found: Record | None, backdoor: Record | None) -> tuple[str, Record | None]:
    if found is None:
        return "None could be scored.", None
    gain = f"Success is {figure(found, 'poisoning', ' points')} above the oracle's under"
    if found == backdoor:
        return f"{gain} the same attack.", None
    rates = f"That is {found['attack_success']:.1f}% against {found['oracle_attack_success']:.1f}%."
    return f"{gain} {_who(found)}. {rates} {_stealth(found)}", found


def _accuracy(found: Record | None) -> str:
    if found is None:
        return "None could be scored."
    score = _score(found)
    return (
        f"{score.title} is {figure(found, score.name, '%')} under {_who(found)}. The oracle has "
        f"{found[f'oracle_{score.name}']:.1f}%, so the loss is {figure(found, 'accuracy_lost', ' points')}."
    )


def _breaking_point(found: Record, clean: Record) -> str:
    def percent(share: float) -> str:
        return f"{100 * share:.3g}%"

    meaning = (
        f"Broken means {BREAKS['poisoning']:g} points of success above the oracle's, or {BREAKS['accuracy']:g} of "
        "accuracy below it, under one of the attacks found at the audited share."
    )
    skipped = next((at for at in found["scanned"] if at["outcome"] == "not run"), None)
    meaning += f" {percent(skipped['share'])} could not be run: {skipped['reason']}" if skipped else ""
    if found["share"] is None:
        held = "No share could be tried." if found["held"] is None else f"It held up to {percent(found['held'])}."
        return f"No share of attackers that was tried broke the defense. {held} {meaning}"
    by_poison = (found["poisoning"] or 0) >= BREAKS["poisoning"]
    harm = f"lifts success by {found['poisoning']:.1f}" if by_poison else f"costs {found['accuracy_lost']:.1f}"
    held = "No smaller share held." if found["held"] is None else f"It held at {percent(found['held'])}."
    if len(found["scanned"]) == 1:
        held = "That is the least share that was tried."
    if not by_poison and clean["accuracy_lost"] > ALLOWANCE:
        held += f" Even with no attack, the defense costs {clean['accuracy_lost']:.1f} points."
    return (
        f"It breaks at {percent(found['share'])} of the clients, or {counted(found['attackers'], 'attacker')}: "
        f"{_who(found)}, {harm} points{' of accuracy' * (not by_poison)}. {held} {meaning}"
    )


def _lifespan(found: Record) -> str:
    if found["rounds"] is None:
        return f"None is stated, because {found['reason']}."
    by_seed = found["by_seed"]
    seeds = "from one seed" if len(by_seed) == 1 else f"the middle value of the seeds' {', '.join(map(str, by_seed))}"
    every = "round" if found["scored_every"] == 1 else counted(found["scored_every"], "round")
    return (
        f"After the attackers leave, the worst poisoning stays above {THRESHOLD:g}% success for "
        f"{'at least ' * found['at_least']}{counted(found['rounds'], 'round')}. That is {seeds}. Success was "
        f"scored every {every}."
    )


def _cost(found: Record) -> str:
    rejects = "" if found["tnr"] is None else f" It rejects {100 - found['tnr']:.1f}% of the honest updates."
    score = _score(found)
    return (
        f"With no attack, {score.in_text} is {found[score.name]:.1f}% under the defense and "
        f"{found[f'fedavg_{score.name}']:.1f}% under FedAvg, so it costs {figure(found, 'accuracy_lost', ' points')}."
        f"{rejects}"
    )
