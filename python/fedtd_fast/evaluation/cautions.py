"""The warnings that keep a result from being misread."""

from fedtd_fast.defenses import NO_DEFENSE, ORACLE
from fedtd_fast.evaluation import verdicts
from fedtd_fast.evaluation.result import Result

# Attackers who keep this part of their proportional weight have not been told apart.
UNNOTICED_WEIGHT = 0.9
# A rare class is pointed out while less than this much of it is found.
RARE_RECALL_WARNING = 50.0
FEW_EDGES = 25.0
# Two trainings of one clean model differ by about so many points of attack success.
CHANCE = 5.0


def cautions(result: Result) -> list[str]:
    """The warnings that the result, and its controls if it has any, call for."""
    findings = verdicts.judge([result])
    of_attack = (_few_victims(result, findings), _evasion(result, findings), _harmless(result, findings))
    of_model = (_unnoticed(result), _unlearned(result), _rare_class(result), _undefined(result), _few_edges(result))
    return [text for text in (*of_attack, *of_model) if text]


def _few_victims(result: Result, findings: verdicts.Findings) -> str | None:
    if findings.attack != verdicts.TOO_FEW_VICTIMS:
        return None
    return (
        f"Attack success rests on too few victims to judge the attack or the defense by: {result['victims']}, where a "
        f"verdict needs {verdicts.LEAST_VICTIMS}. Use more test data or, on graphs, more attackers."
    )


def _evasion(result: Result, findings: verdicts.Findings) -> str | None:
    """Only the lowest figure of a model that no attacker touched is beyond a rule's reach."""
    if findings.trigger != verdicts.TRIGGER_FOOLS:
        return None
    found = (run for name in ("no_attack", ORACLE) for run in verdicts.controls_of([result], name))
    untouched = [run for run in found if run.get(verdicts.FOOLED) is not None and verdicts.learned(run)] or [result]
    least, most = (pick(untouched, key=lambda run: run[verdicts.FOOLED]) for pick in (min, max))
    inputs = "of triggered inputs from other classes get the target label"
    if not verdicts.works([least], untouched=True):
        return (
            f"The trigger works on one model that no attacker touched, where {most[verdicts.FOOLED]:.1f}% {inputs}, "
            f"but not on the other, where {least[verdicts.FOOLED]:.1f}% do. Compare the oracle with no attack."
        )
    said = f"The trigger works on a model that no attacker touched: {least[verdicts.FOOLED]:.1f}% {inputs}."
    beaten = (result[verdicts.FOOLED] or 0) < least[verdicts.FOOLED] - CHANCE
    return (
        said
        if beaten or not verdicts.controls_of([result], ORACLE)
        else f"{said} No aggregation rule can remove that part of the attack."
    )


def _harmless(result: Result, findings: verdicts.Findings) -> str | None:
    """The study's rule would call any defense a success against such an attack."""
    if not findings.attack_failed:
        return None
    if verdicts.aims_at_accuracy(result):
        score = "AUC" if result.main_score == "auc" else "accuracy"
        return (
            f"The attack fails even with no defense, where it costs under {verdicts.HARM_LIMIT:g} points of {score}. "
            f"A high {score} under a defense is then no credit to the defense."
        )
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
    if result.main_score == "auc":
        scores = (f"{'undefined' if at is None else format(at, '.1f')}" for at in (result.auc, result.untrained_auc))
        return (
            "The model did not learn: its AUC ({}) is not clearly better than guessing (50) or not training ({}), so "
            "the attack's figures say little."
        ).format(*scores)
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
    if result.kind == "links":
        return f"The partition keeps only {result.edges_kept:.1f}% of the edges. To keep more, use --partition metis."
    remedy = "" if result.config.get("partition") == "metis" else "--partition metis or "
    return (
        f"The partition keeps only {result.edges_kept:.1f}% of the edges, so clients learn mostly from their nodes' "
        f"features. To keep more, use {remedy}partition.one_hop=true."
    )


def _undefined(result: Result) -> str | None:
    reason = result.undefined.get("auc")
    return reason and f"AUC and average precision are undefined, since {reason}."
