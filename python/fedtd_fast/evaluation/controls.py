"""The runs that put a result in context, and the warnings that keep it from being misread."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from fedtd_fast.config import Config
from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.evaluation import history, verdicts
from fedtd_fast.evaluation.result import Result
from fedtd_fast.evaluation.verdicts import BACKDOOR_LIMIT

ACCURACY_ALLOWANCE = 3.0
SUCCESS_RULE = f"attack success below {BACKDOOR_LIMIT:g}, and accuracy at most {ACCURACY_ALLOWANCE:g} below no defense"
# Attackers who keep this part of their proportional weight have not been told apart.
UNNOTICED_WEIGHT = 0.9
# A rare class is pointed out while less than this much of it is found.
RARE_RECALL_WARNING = 50.0
FEW_EDGES = 25.0
KEPT_OF_CONTROLS = (*history.SCORES, *history.RATES, *history.FINAL)


def run_controls(config: Config, result: Result, play: Callable[[Config, str], Result]) -> dict[str, dict[str, Any]]:
    """Each control changes one thing in the run. One that would change nothing is not played again."""
    attacked, defense = result.attacker_share is not None, result.config["defense"]
    played = {
        "no_attack": play(_dormant(config), "no attack") if attacked else result,
        "no_defense": play(_defended_by(config, NO_DEFENSE), "no defense") if defense != NO_DEFENSE else result,
        ORACLE: play(_defended_by(config, ORACLE), ORACLE) if defense != ORACLE else result,
    }
    return {name: {key: run[key] for key in KEPT_OF_CONTROLS} for name, run in played.items()}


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
    findings = verdicts.judge([result])
    texts = (_evasion(result, findings), _harmless(result, findings), _unnoticed(result), _unlearned(result))
    return [text for text in (*texts, _rare_class(result), _undefined(result), _few_edges(result)) if text]


def _evasion(result: Result, findings: verdicts.Findings) -> str | None:
    if findings.trigger != verdicts.TRIGGER_FOOLS:
        return None
    untouched = [run for name in ("no_attack", ORACLE) for run in verdicts.controls_of([result], name)] or [result]
    success = max(run["attack_success_without_target"] or 0 for run in untouched)
    return (
        f"The trigger works on a model that no attacker touched: {success:.1f}% of triggered inputs from "
        "other classes get the target label. No aggregation rule can remove that part of the attack."
    )


def _harmless(result: Result, findings: verdicts.Findings) -> str | None:
    """The study's rule would call any defense a success against such an attack."""
    if not findings.attack_failed:
        return None
    (undefended,) = verdicts.controls_of([result], "no_defense")
    anyway, inputs = undefended.get("target_without_trigger"), "triggered inputs" if findings.trigger else "inputs"
    return (
        f"The attack fails even with no defense: {undefended['attack_success_without_target']:.1f}% of {inputs} "
        f"from other classes get the target label{'' if anyway is None else f', and {anyway:.1f}% do anyway'}. "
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
    if result.accuracy is None or verdicts.learned(result):
        return None
    untrained = "" if result.untrained_accuracy is None else f" or not training ({result.untrained_accuracy:.1f}%)"
    return (
        f"The model did not learn: its accuracy ({result.accuracy:.1f}%) is not clearly better than always guessing "
        f"the majority class ({result.majority_accuracy:.1f}%){untrained}, so the attack's figures say little."
    )


def _rare_class(result: Result) -> str | None:
    recalls, counts = result.class_recall or [], result.class_counts or []
    recall, number = min(((recalls[at] or 0.0, at) for at in verdicts.rare_classes(result)), default=(100.0, 0))
    if recall >= RARE_RECALL_WARNING:
        return None
    name = result.class_names[number] if result.class_names else str(number)
    weighted = result.config.get("set", {}).get("train.class_weights", "none") != "none"
    return (
        f"The model finds only {recall:.1f}% of the rare class {name!r}, which is "
        f"{100 * counts[number] / sum(counts):.1f}% of the test data. Accuracy hides that: read balanced_accuracy "
        f"and average_precision{'' if weighted else ', and try train.class_weights=balanced'}."
    )


def _few_edges(result: Result) -> str | None:
    if result.edges_kept is None or result.edges_kept >= FEW_EDGES:
        return None
    remedy = "" if result.config.get("partition") == "metis" else "--partition metis or "
    return (
        f"The partition keeps only {result.edges_kept:.1f}% of the edges, so clients learn mostly from their nodes' "
        f"features. To keep more, use {remedy}partition.one_hop=true."
    )


def _undefined(result: Result) -> str | None:
    reason = result.undefined.get("auc")
    return reason and f"AUC and average precision are undefined, since {reason}."
