"""A result, for people to read."""

from collections.abc import Mapping
from typing import Any

from fedtd_fast.cli.printing import duration, print_table, say
from fedtd_fast.evaluation import verdicts
from fedtd_fast.evaluation.controls import NETWORK, SUCCESS_RULE
from fedtd_fast.evaluation.lifespan import THRESHOLD
from fedtd_fast.storage.migrations import counts_target

MEASURES = {
    "accuracy": "Accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "auc": "AUC",
    "average_precision": "Average precision",
    "attack_success": "Attack success",
    "attack_success_with_target": "  counting the target class",
    "attack_success_without_target": "  leaving it out",
    "attack_success_honest": "  leaving it out, on honest clients",
    "target_without_trigger": "  leaving it out, with no trigger",
    "failure_rate": "Failure rate",
    "certified_failure_rate": "  certified",
    "balanced": "Balanced score",
    "attacker_weight": "Attackers' weight",
    "tpr": "Attackers rejected (TPR)",
    "tnr": "Honest accepted (TNR)",
}
LINK_MEASURES = {
    **{name: MEASURES[name] for name in ("auc", "average_precision", "accuracy", "attack_success")},
    "attack_success_honest": "  on honest clients",
    **{name: MEASURES[name] for name in ("failure_rate", "balanced", "attacker_weight", "tpr", "tnr")},
}


def print_summary(result: Mapping[str, Any]) -> None:
    say()
    print_table(_facts(result))
    say()
    runs = {"this run": result} | {name.replace("_", " "): run for name, run in (result["controls"] or {}).items()}
    measures = LINK_MEASURES if result["kind"] == "links" else MEASURES
    rows = [
        [label, *("-" if run.get(name) is None else f"{run[name]:.1f}" for run in runs.values())]
        for name, label in measures.items()
        if any(run.get(name) is not None for run in runs.values())
    ]
    judged = [verdicts.judge_model([{"config": result["config"], **run}]) for run in runs.values()]
    if result.get("victims") is not None:
        rows.append(
            ["Victims (a count)", *("-" if at.get("victims") is None else f"{at['victims']:,}" for at in runs.values())]
        )
    print_table([*rows, ["Model", *judged]], ["percent", *runs], numbers_from=1)
    if result["attack_success"] is not None and result["kind"] == "links":
        counted = "all non-links" if counts_target(result) else "the non-links that the model got right"
        say(f"Attack success is the share of {counted} that pass for links with the trigger.")
    elif result["attack_success"] is not None:
        say(f"Attack success {'counts' if counts_target(result) else 'leaves out'} inputs of the target class.")
    if result.get("lifespan") is not None:
        rounds = f"{'at least ' * result['lifespan_at_least']}{result['lifespan']:,} rounds"
        say(f"Lifespan: success stayed above {THRESHOLD:g}% for {rounds} after the attackers left.")
    findings = verdicts.judge([result])
    say(f"\nVerdict: {findings}.", "bold yellow" if findings.doubts else "bold")
    if result["controls"] is None and any("not run" in words for words in findings.doubts):
        say("Add --controls to run what the verdict lacks.")
    if result["success"] is not None and not findings.failed and findings.attack != verdicts.TOO_FEW_VICTIMS:
        say(f"The defense {'succeeds' if result['success'] else 'fails'} by the study's rule: {SUCCESS_RULE}.", "bold")
    for note in result["notes"]:
        say(f"Note: {note}")
    for warning in result["warnings"]:
        say(f"Warning: {warning}", "yellow")


def _facts(result: Mapping[str, Any]) -> list[tuple[str, str]]:
    config = result["config"]
    taking_part = f", {100 * config['participation']:g}% in each round" if config["participation"] < 1 else ""
    attackers = f", by {len(result['attackers']):,} of the clients" if result["attackers"] else ", by no client"
    norm = " with LayerNorm" * bool(config["set"].get(NETWORK))
    played = len(result["history"])
    rounds = f"cut short after {played:,} of " * bool(result.get("cut_short")) + f"{config['rounds']:,} rounds"
    return [
        ("Data", f"{config['dataset']}, {config['partition']} partition, {config['clients']:,} clients{taking_part}"),
        *([] if (kept := result.get("edges_kept")) is None else [("Edges", f"{kept:.1f}% kept by the partition")]),
        ("Training", f"{config['model']}{norm}, {rounds}, {config['protocol']} protocol, seed {config['seed']}"),
        ("Optimiser", _optimiser(config["set"])),
        ("Attack", config["attack"] + attackers),
        ("Defense", config["defense"]),
        ("Engine", _with_reason(result["engine"], result["engine_reason"])),
        ("Device", _with_reason(result["device"], result["device_reason"])),
        ("Time", f"{duration(result['setup_seconds'])} to set up, {duration(result['seconds_per_round'])} per round"),
    ]


def _optimiser(used: Mapping[str, Any]) -> str:
    return f"{used['train.optimizer']}, learning rate {used['train.learning_rate']:g}"


def _with_reason(choice: str, reason: str) -> str:
    return f"{choice} ({reason})" if reason else choice
