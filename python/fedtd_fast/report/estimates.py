"""The measures of a run, and their means over seeds."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedtd_fast.errors import unknown_name

ROUNDING = 1e-9


@dataclass(frozen=True)
class Metric:
    """`name` is the result's field, and `sign` is −1 where less is better."""

    name: str
    title: str
    short: str = ""
    sign: int = 1

    @property
    def heading(self) -> str:
        return self.short or self.title

    @property
    def in_text(self) -> str:
        return self.title if self.title.isupper() else self.title[0].lower() + self.title[1:]

    def value(self, scores: Mapping[str, Any]) -> float | None:
        """From a result, or from a record of its history."""
        if self.name == CLASS_BALANCED.name:
            found, fooled = BALANCED_ACCURACY.value(scores), FOOLED.value(scores)
            return None if found is None or fooled is None else (found + 100 - fooled) / 2
        if self.name.startswith(f"{CLASS_RECALL.name}."):
            recall = zip(scores.get("class_names") or (), scores.get(CLASS_RECALL.name) or (), strict=False)
            return dict(recall).get(self.name.partition(".")[2])
        return scores.get(self.name)


ACCURACY = Metric("accuracy", "Accuracy")
AUC = Metric("auc", "AUC")
BALANCED_ACCURACY = Metric("balanced_accuracy", "Balanced accuracy")
CLASS_RECALL = Metric("class_recall", "Recall by class")
FAILURE_RATE = Metric("failure_rate", "Failure rate")
BALANCED = Metric("balanced", "Balanced score")
CLASS_BALANCED = Metric("class_balanced", "Class-balanced score")
ATTACK_SUCCESS = Metric("attack_success", "Attack success", sign=-1)
# Where `attack_success` counts the target class too, it stays near that class's share however weak the attack is.
FOOLED = Metric("attack_success_without_target", "Attack success on other classes", sign=-1)
ATTACKER_WEIGHT = Metric("attacker_weight", "Attackers' weight", sign=-1)
TPR = Metric("tpr", "Attackers rejected (TPR)")
TNR = Metric("tnr", "Honest accepted (TNR)")
ATTACKER_SHARE = Metric("attacker_share", "Attackers among the participants")
VICTIMS = Metric("victims", "Victims")
DETECTION = (ATTACKER_WEIGHT, TPR, TNR)
# The metrics that a user may choose, as a report explains them.
MEANINGS = {
    ACCURACY: "Accuracy is on clean test data.",
    BALANCED_ACCURACY: "Balanced accuracy is the mean of the classes' recalls, so a rare class counts as any other.",
    Metric("macro_f1", "Macro F1"): "Macro F1 is the mean of the classes' F1 scores.",
    AUC: "AUC is the area under the ROC curve, of each class against the rest, or of links against non-links.",
    Metric("average_precision", "Average precision"): (
        "Average precision is that of the rarer of two classes, or the mean over more."
    ),
    CLASS_RECALL: "",
    Metric("target_recall", "Recall of the target"): "Recall of the target is the clean accuracy on the target class.",
    ATTACK_SUCCESS: "Attack success is the share of triggered test inputs that get the attacker's label.",
    FOOLED: "Attack success on other classes leaves out the inputs that already have the attacker's label.",
    Metric("attack_success_with_target", "Attack success on all classes", sign=-1): (
        "Attack success on all classes counts the inputs that already have the attacker's label."
    ),
    Metric("attack_success_honest", "Attack success on honest clients", sign=-1): (
        "Attack success on honest clients is on their test data of other classes than the target."
    ),
    FAILURE_RATE: "The failure rate is 100 − attack success.",
    Metric("certified_failure_rate", "Certified failure rate"): (
        "The certified failure rate is the share of victims that provably no trigger within the certificate's "
        "budget of edges can give the attacker's label."
    ),
    BALANCED: "The balanced score is the mean of accuracy (on links, AUC) and 100 − attack success.",
    CLASS_BALANCED: (
        "The class-balanced score is the mean of balanced accuracy and 100 − attack success on other classes, so a "
        "rare class counts as any other."
    ),
    ATTACKER_WEIGHT: "The attackers' weight is their share of the aggregate.",
    TPR: "TPR is the share of attackers that were rejected.",
    TNR: "TNR is the share of honest clients that were accepted.",
}
SCORES = [metric for metric in MEANINGS if metric != CLASS_RECALL]


def named(names: Iterable[str]) -> list[Metric]:
    known = {metric.name: metric for metric in MEANINGS}
    wanted = list(dict.fromkeys(name.strip().lower().replace("-", "_") for name in names if name.strip()))
    if unknown := [name for name in wanted if name not in known]:
        raise unknown_name("metric", unknown[0], known)
    return [known[name] for name in wanted]


def recall_of(class_name: str) -> Metric:
    return Metric(f"{CLASS_RECALL.name}.{class_name}", class_name)


@dataclass(frozen=True)
class Estimate:
    """A mean of `n` seeds, and half the width of its 95% interval. One seed gives no interval."""

    mean: float
    margin: float | None
    n: int
    seeds: tuple[float, ...] = field(default=(), compare=False)

    @property
    def overruns(self) -> bool:
        """Whether the interval of a percentage runs past 0 or 100, and so describes the seeds badly."""
        return self.margin is not None and abs(self.mean - 50) + self.margin > 50 + ROUNDING

    @property
    def direction(self) -> int:
        """The sign of the mean if the interval leaves out zero, and otherwise 0."""
        if self.margin is None or abs(self.mean) <= self.margin + ROUNDING:
            return 0
        return 1 if self.mean > 0 else -1

    def columns(self) -> dict[str, float | None]:
        low, high = (None, None) if self.margin is None else (self.mean - self.margin, self.mean + self.margin)
        return {"n": self.n, "mean": self.mean, "ci95_low": low, "ci95_high": high}


def estimate(values: Iterable[float]) -> Estimate | None:
    """Student's interval, with n − 1 degrees of freedom."""
    from scipy.special import stdtrit

    sample = list(values)
    if (n := len(sample)) < 2:
        return Estimate(sample[0], None, 1) if sample else None
    mean = statistics.fmean(sample)
    variance = math.fsum((value - mean) ** 2 for value in sample) / (n - 1)
    return Estimate(mean, float(stdtrit(n - 1, 0.975)) * math.sqrt(variance / n), n, tuple(sample))


def paired(ours: Mapping[int, float], control: Mapping[int, float]) -> Estimate | None:
    """The difference seed by seed, over the seeds that both have."""
    return estimate(value - control[seed] for seed, value in ours.items() if seed in control)
