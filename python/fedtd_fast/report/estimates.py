"""The measures of a run, and their means over seeds."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

ROUNDING = 1e-9


@dataclass(frozen=True)
class Metric:
    """`name` is the result's field, and `sign` is −1 where less is better."""

    name: str
    title: str
    short: str
    sign: int = 1


ACCURACY = Metric("accuracy", "Accuracy", "A")
FAILURE_RATE = Metric("failure_rate", "Failure rate", "R")
BALANCED = Metric("balanced", "Balanced score", "B")
MAIN_ACCURACY = Metric("accuracy", "Accuracy", "MA")
ATTACK_SUCCESS = Metric("attack_success", "Attack success", "BA", -1)
# On graphs `attack_success` counts the target class too, and so stays near its share however weak the attack is.
FOOLED = Metric("attack_success_without_target", "Attack success on other classes", "", -1)
ATTACKER_WEIGHT = Metric("attacker_weight", "Attackers' weight", "W", -1)
TPR = Metric("tpr", "Attackers rejected", "TPR")
TNR = Metric("tnr", "Honest clients accepted", "TNR")
ATTACKER_SHARE = Metric("attacker_share", "Attackers among the participants", "S")
DETECTION = (ATTACKER_WEIGHT, TPR, TNR)


@dataclass(frozen=True)
class Estimate:
    """A mean of `n` seeds, and half the width of its 95% interval. One seed gives no interval."""

    mean: float
    margin: float | None
    n: int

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
    return Estimate(mean, float(stdtrit(n - 1, 0.975)) * math.sqrt(variance / n), n)


def paired(ours: Mapping[int, float], control: Mapping[int, float]) -> Estimate | None:
    """The difference seed by seed, over the seeds that both have."""
    return estimate(value - control[seed] for seed, value in ours.items() if seed in control)
