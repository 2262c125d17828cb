"""What is measured of one model."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Scores:
    """In percent, or None where there is nothing to measure.

    `attack_success` is one of the two readings after it, as `attack.count_target` says, and rests on `victims` inputs.
    `majority_accuracy` is what always guessing the commonest test class would score, and `target_without_trigger`
    what `attack_success_without_target` would be with no trigger. `undefined` says why a score is None.
    `main_score` names the one that says how well the model does its task.
    """

    accuracy: float | None
    majority_accuracy: float | None
    target_recall: float | None = None
    attack_success: float | None = None
    attack_success_with_target: float | None = None
    attack_success_without_target: float | None = None
    target_without_trigger: float | None = None
    balanced_accuracy: float | None = None
    macro_f1: float | None = None
    auc: float | None = None
    average_precision: float | None = None
    class_recall: list[float | None] | None = None
    class_counts: list[int] | None = None
    undefined: dict[str, str] = field(default_factory=dict)
    certified_failure_rate: float | None = None
    victims: int | None = None
    main_score: str = "accuracy"


class Undefined(Exception):
    """A score has no meaning in this run, for the reason given."""
