"""The scorer's record of each round. Unlike the defense, it knows who attacks."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedtd_fast.defenses.base import Verdict
from fedtd_fast.evaluation.scores import Scores, Undefined
from fedtd_fast.evaluation.verdicts import NO_TARGET, NO_TRIGGER

Record = dict[str, Any]
RATES = ("attacker_weight", "attacker_share", "tpr", "tnr")
SCORES = (*(field.name for field in dataclasses.fields(Scores)), "failure_rate", "balanced")
FINAL = ("untrained_accuracy", "untrained_balanced_accuracy", "untrained_auc", "attack_success_honest")
# A round with more participants keeps a summary in place of its lists with a value for each.
MOST_LISTED = 10_000


def score_record(scores: Scores) -> Record:
    failure_rate = None if scores.attack_success is None else 100 - scores.attack_success
    main = getattr(scores, scores.main_score)
    balanced = None if failure_rate is None or main is None else (main + failure_rate) / 2
    return dataclasses.asdict(scores) | {"failure_rate": failure_rate, "balanced": balanced}


def final_record(
    latest: Record, untrained: Scores, success_on_honest: Callable[[], float], has_target: bool = True
) -> Record:
    """The last model's scores, with those that are measured only once."""
    record = {name: latest[name] for name in SCORES}
    record |= {f"untrained_{name}": getattr(untrained, name) for name in ("accuracy", "balanced_accuracy", "auc")}
    reasons = {}
    if record["attack_success_with_target"] is None:
        unmeasured = ("attack_success", "attack_success_honest", "failure_rate", "balanced")
        reasons = dict.fromkeys(unmeasured, "no attacker has test data to trigger" if has_target else NO_TARGET)
        return record | {"undefined": record["undefined"] | reasons}
    if record["attack_success_without_target"] is None:
        unmeasured = ("attack_success", "attack_success_without_target", "failure_rate", "balanced")
        reasons = {
            name: "every triggered input already has the target class" for name in unmeasured if record[name] is None
        }
    elif record["target_without_trigger"] is None:
        reasons["target_without_trigger"] = NO_TRIGGER
    try:
        record["attack_success_honest"] = success_on_honest()
    except Undefined as why:
        reasons["attack_success_honest"] = str(why)
    return record | {"undefined": record["undefined"] | reasons}


def verdict_record(
    verdict: Verdict, judged: Tensor, attacking: Tensor, keep_features: bool, listed: bool = True
) -> Record:
    """`attacking` marks the round's attackers among its participants, and `judged` those whose upload was finite.

    The others count as rejected, with no weight. Unless they are `listed`, the record has a `summary`.
    """
    # In NumPy, whose sums do not depend on the thread count, and whose calls cost less.
    present, guilty = judged.cpu().numpy(), attacking.cpu().numpy()
    record: Record = dict.fromkeys((*RATES, "weights", "rejected")) | {"non_finite": int((~present).sum())}
    summary: Record = {"participants": len(present), "weight_quartiles": None, "rejected": None}
    if verdict.weights is not None:
        shares = _among_all(verdict.weights.double(), judged)
        total = float(shares.sum()) or 1.0
        if listed:
            record["weights"] = (100 * shares / total).tolist()
        else:
            summary["weight_quartiles"] = (100 * np.quantile(shares, np.linspace(0, 1, 5)) / total).tolist()
        if guilty.any():
            record["attacker_weight"] = 100 * float(shares[guilty].sum()) / total
    if verdict.accepted is not None:
        accepted = _among_all(verdict.accepted.bool(), judged)
        record["rejected"] = np.flatnonzero(~accepted).tolist() if listed else None
        summary["rejected"] = int((~accepted).sum())
        record |= {"tpr": percent(~accepted[guilty]), "tnr": percent(accepted[~guilty])}
    if guilty.any():
        record["attacker_share"] = percent(guilty)
    if keep_features and verdict.features is not None:
        rows = iter(verdict.features.double().nan_to_num().tolist())
        record["features"] = [next(rows) if own else None for own in present.tolist()]
    return record if listed else record | {"summary": summary}


def _among_all(values: Tensor, judged: Tensor) -> NDArray[Any]:
    """Zero for those who were not judged. By torch, since NumPy would spread a single value over everyone."""
    judged, values = judged.cpu(), values.cpu()
    return values.new_zeros(len(judged)).masked_scatter(judged, values).numpy(force=True)


def mean_rates(history: list[Record]) -> Record:
    """Each rate's mean over the rounds in which it has a meaning."""
    known = {name: [record[name] for record in history if record[name] is not None] for name in RATES}
    return {name: statistics.fmean(values) if values else None for name, values in known.items()}


def percent(flags: Tensor | NDArray[np.bool_]) -> float | None:
    return 100 * int(flags.sum()) / len(flags) if len(flags) else None
