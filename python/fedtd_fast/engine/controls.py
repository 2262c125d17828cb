"""The runs that put a result in context, and the warnings that keep it from being misread."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fedtd_fast.config import Config
from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.engine import history
from fedtd_fast.engine.result import Result

BACKDOOR_LIMIT = 20.0
ACCURACY_ALLOWANCE = 3.0
SUCCESS_RULE = f"attack success below {BACKDOOR_LIMIT:g}, and accuracy at most {ACCURACY_ALLOWANCE:g} below no defense"
# Attackers who keep this part of their proportional weight have not been told apart.
UNNOTICED_WEIGHT = 0.9


def run_controls(config: Config, result: Result, play: Callable[[Config, str], Result]) -> dict[str, dict[str, Any]]:
    """Each control changes one thing in the run. One that would change nothing is not played again."""
    attacked, defense = result.attacker_share is not None, result.config["defense"]
    played = {
        "no_attack": play(_dormant(config), "no attack") if attacked else result,
        "no_defense": play(_defended_by(config, NO_DEFENSE), "no defense") if defense != NO_DEFENSE else result,
        ORACLE: play(_defended_by(config, ORACLE), ORACLE) if defense != ORACLE else result,
    }
    return {name: {key: run[key] for key in (*history.SCORES, *history.RATES)} for name, run in played.items()}


def _dormant(config: Config) -> Config:
    """The attackers hold a trigger and never train on it, so it is measured on a model that they did not touch."""
    kept = {key: value for key, value in config.set.items() if key != "attack.last_round"}
    return dataclasses.replace(config, set=kept | {"attack.first_round": config.rounds + 1})


def _defended_by(config: Config, defense: str) -> Config:
    kept = {key: value for key, value in config.set.items() if not key.startswith("defense.")}
    return dataclasses.replace(config, defense=defense, set=kept)


def succeeds(defended: Mapping[str, Any], undefended: Mapping[str, Any]) -> bool | None:
    """Whether a defense of images or tables passes the study's rule, beside no defense under the same attack."""
    if None in (defended["attack_success"], defended["accuracy"], undefended["accuracy"]):
        return None
    lost = round(undefended["accuracy"] - defended["accuracy"], 9)
    return bool(defended["attack_success"] < BACKDOOR_LIMIT and lost <= ACCURACY_ALLOWANCE)


def cautions(result: Result) -> list[str]:
    """The warnings that the result, and its controls if it has any, call for."""
    return [text for check in (_evasion, _harmless, _unnoticed, _unlearned) if (text := check(result))]


def _evasion(result: Result) -> str | None:
    untouched: list[Mapping[str, Any]] = [result.controls["no_attack"]] if result.controls else []
    if result.attacker_share is None or result.config["defense"] == ORACLE:
        untouched.append(result)
    for scores in untouched:
        success, accuracy = scores["attack_success_without_target"], scores["accuracy"]
        # A model sends some inputs to the target class by mistake, trigger or not.
        if success is not None and accuracy is not None and success > max(BACKDOOR_LIMIT, 100 - accuracy):
            return (
                f"The trigger works on a model that no attacker touched: {success:.1f}% of triggered inputs from "
                "other classes get the target label. No aggregation rule can remove that part of the attack."
            )
    return None


def _harmless(result: Result) -> str | None:
    """The study's rule would call any defense a success against such an attack."""
    if result.kind == "graph" or result.attacker_share is None:
        return None
    undefended = result if result.config["defense"] == NO_DEFENSE else (result.controls or {}).get("no_defense", {})
    if (success := undefended.get("attack_success")) is None or success >= BACKDOOR_LIMIT:
        return None
    return (
        f"The attack fails even with no defense: {success:.1f}% of triggered inputs get the target label. "
        "A low figure under a defense is then no credit to the defense."
    )


def _unnoticed(result: Result) -> str | None:
    weight, share = result.attacker_weight, result.attacker_share
    if result.model_description and result.model_description.guard:
        return None
    if weight is None or share is None or result.config["defense"] == NO_DEFENSE or weight < UNNOTICED_WEIGHT * share:
        return None
    how = "like" if weight <= share / UNNOTICED_WEIGHT else "more than"
    return (
        f"The defense weighs attackers {how} everyone else: they are {share:.1f}% of the participants "
        f"and hold {weight:.1f}% of the weight."
    )


def _unlearned(result: Result) -> str | None:
    if result.accuracy is None or result.majority_accuracy is None or result.accuracy > result.majority_accuracy:
        return None
    return (
        f"Accuracy ({result.accuracy:.1f}%) is no better than always guessing the majority class "
        f"({result.majority_accuracy:.1f}%), so the attack's figures say little."
    )
