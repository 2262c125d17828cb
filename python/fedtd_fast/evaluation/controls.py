"""The runs that put a result in context: how to make them for one run, and how to find them among a study's."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from fedtd_fast.config import Config
from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.evaluation.verdicts import BACKDOOR_LIMIT, Run
from fedtd_fast.settings import canonical

if TYPE_CHECKING:
    from fedtd_fast.evaluation.result import Result

Key = TypeVar("Key", bound=Hashable)
Options = Mapping[str, Any]
ACCURACY_ALLOWANCE = 3.0
SUCCESS_RULE = f"attack success below {BACKDOOR_LIMIT:g}, and accuracy at most {ACCURACY_ALLOWANCE:g} below no defense"
# A defense may change this setting's default, and its controls must have the same network.
NETWORK = "model.layer_norm"


@dataclass(frozen=True)
class Control:
    """The run under the control's own `defense` or, if it has none, the run in which nobody attacks."""

    name: str
    title: str
    meaning: str
    defense: str | None = None

    def is_one(self, run: Run) -> bool:
        return run["config"]["defense"] == self.defense if self.defense else run.get("attacker_share") is None

    def config_for(self, config: Config, run: Run) -> Config:
        """`run` is the result of `config`."""
        chosen = config.set | _network(run)
        if self.defense:
            kept = {name: value for name, value in chosen.items() if not name.startswith("defense.")}
            return dataclasses.replace(config, defense=self.defense, set=kept)
        # The attackers hold a trigger and never train on it, so it is measured on a model that they did not touch.
        never = {"attack.first_round": config.rounds + 1, "attack.last_round": None}
        return dataclasses.replace(config, set=chosen | never)

    def partners(self, runs: Mapping[Key, tuple[Options, Run]]) -> dict[Key, Key]:
        """Each run's control among `runs`, which hold the options that were asked for and the results.

        Where several qualify, it is the one that differs in the fewest options.
        """
        places = {key: self._place(options, run) for key, (options, run) in runs.items()}
        controls: dict[str, dict[Key, Options]] = {}
        for key, (options, run) in runs.items():
            if self.is_one(run):
                controls.setdefault(places[key], {})[key] = options
        partners = {}
        for key, (options, run) in runs.items():
            # An idle attack is still scored on its own trigger, so it is no control for another attack.
            attacks = (options.get("attack"), "none")
            found = controls.get(places[key], {}).items()
            gaps = {other: _distance(options, its) for other, its in found if its.get("attack") in attacks}
            if gaps and not self.is_one(run):
                partners[key] = min(gaps, key=gaps.__getitem__)
        return partners

    def _place(self, options: Options, run: Run) -> str:
        """All that a run and its control have in common."""
        free = ("defense",) if self.defense else ("attack", "malicious")
        shared = {name: value for name, value in options.items() if name.split(".")[0] not in free}
        return canonical(shared | _network(run))


NO_ATTACK = Control("no_attack", "no attack", "the same run, with the same defense, when nobody attacks")
UNDEFENDED = Control("no_defense", "no defense", "the same run under FedAvg", NO_DEFENSE)
KNOWING = Control(ORACLE, "the oracle", "the same run with the true attackers left out", ORACLE)
CONTROLS = (NO_ATTACK, UNDEFENDED, KNOWING)


def run_controls(
    config: Config, result: "Result", play: Callable[[Config, str], "Result"]
) -> dict[str, dict[str, Any]]:
    """Each control changes one thing in the run. One that would change nothing is not played again."""
    # Only now, since it imports torch, which a report does without.
    from fedtd_fast.evaluation import history

    played = {
        at.name: result if at.is_one(result) else play(at.config_for(config, result), at.title) for at in CONTROLS
    }
    kept = (*history.SCORES, *history.RATES, *history.FINAL)
    return {name: {key: run[key] for key in kept} for name, run in played.items()}


def succeeds(defended: Mapping[str, Any], undefended: Mapping[str, Any]) -> bool | None:
    """Whether a defense of images or tables passes the study's rule, beside no defense under the same attack."""
    if None in (defended["attack_success"], defended["accuracy"], undefended["accuracy"]):
        return None
    lost = round(undefended["accuracy"] - defended["accuracy"], 9)
    return bool(defended["attack_success"] < BACKDOOR_LIMIT and lost <= ACCURACY_ALLOWANCE)


def _network(run: Run) -> dict[str, Any]:
    return {name: value for name, value in run["config"]["set"].items() if name == NETWORK}


def _distance(options: Options, others: Options) -> int:
    return sum(options.get(name) != others.get(name) for name in {*options, *others})
