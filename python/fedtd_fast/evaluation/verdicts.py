"""Whether a result can be taken at face value: did the model learn, and did the attack put the defense to a test?

It reads results as they are saved, so it serves one run and the seeds of a study alike, and imports nothing heavy.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

from fedtd_fast.defenses import NO_DEFENSE, ORACLE

Run = Mapping[str, Any]
# A model has learned when it covers this part of the way from its baseline to 100%, and two standard errors.
LEARNING_MARGIN = 0.05
# A class is rare when the others are on average so many times as large.
RARITY = 3
RARE_RECALL_LIMIT = 25.0
BACKDOOR_LIMIT = 20.0
LEAST_VICTIMS = 30
# An attack on accuracy works if it takes away so many points.
HARM_LIMIT = 10.0
FOOLED = "attack_success_without_target"

LEARNED, UNLEARNED, MISSES_RARE = "learned", "did not learn", "misses the rare class"
NO_ATTACK, ATTACK_WORKS, ATTACK_FAILED = "no attack", "attack works with no defense", "attack failed with no defense"
TRIGGER_RESISTED, TRIGGER_FOOLS = "clean model resists the trigger", "trigger fools a clean model"
TOO_FEW_VICTIMS, BROKEN = "too few victims", "broken"
WRECKED = "wrecked by the attack"
FAILURES = (UNLEARNED, MISSES_RARE, ATTACK_FAILED)
# Why `target_without_trigger` is undefined under an attack such as label flipping.
NO_TRIGGER = "the attack has no trigger"
# Why `attack_success` is undefined under an attack on accuracy.
NO_TARGET = "the attack aims at accuracy, and has no target"
_SOUND = (LEARNED, NO_ATTACK, ATTACK_WORKS, TRIGGER_RESISTED)


@dataclass(frozen=True)
class Findings:
    """The answer to each question in plain words. With no attack, or one that has no trigger, `trigger` is empty.

    `defense` is empty unless the attack broke it in only some seeds, which a mean hides, or took away its accuracy.
    """

    model: str
    attack: str
    trigger: str = ""
    defense: str = ""

    @property
    def model_failed(self) -> bool:
        return self.model.startswith((UNLEARNED, MISSES_RARE))

    @property
    def attack_failed(self) -> bool:
        return self.attack == ATTACK_FAILED

    @property
    def failed(self) -> bool:
        return self.model_failed or self.attack_failed

    @property
    def doubts(self) -> list[str]:
        """The answers that a reader must see. Beside a model that did not learn, the others mean nothing."""
        if self.model == UNLEARNED:
            return [self.model]
        return [words for words in astuple(self) if words and words not in _SOUND]

    def __str__(self) -> str:
        return "; ".join(filter(None, astuple(self)))


def main_score(run: Run) -> str:
    """The name of the score that says how well the model does its task. Earlier releases knew only accuracy."""
    return str(run.get("main_score", "accuracy"))


def judge(runs: Sequence[Run]) -> Findings:
    """`runs` differ in their seed only. Each may have `controls`, as a result of `run(controls=True)` has.

    The answers are about their means, and say so where single seeds differ.
    """
    whole = _judge_means(runs)
    if len(runs) < 2 or whole.failed or whole.attack == NO_ATTACK:
        return whole
    seeds = [_judge_means([run]) for run in runs]

    def in_some(words: str, flags: Iterable[bool | None]) -> str:
        count = sum(map(bool, flags))
        return f"{words} in {count} of {len(runs)} seeds" if 0 < count < len(runs) else ""

    scarce = in_some(TOO_FEW_VICTIMS, (seed.attack == TOO_FEW_VICTIMS for seed in seeds))
    idle = in_some(ATTACK_FAILED, (seed.attack_failed for seed in seeds))
    fooled = in_some(TRIGGER_FOOLS, (seed.trigger == TRIGGER_FOOLS for seed in seeds))
    defended = runs[0]["config"]["defense"] not in (NO_DEFENSE, ORACLE) and whole.attack != TOO_FEW_VICTIMS
    broken = (
        in_some(BROKEN, (works([run]) or at.defense == BROKEN for run, at in zip(runs, seeds, strict=True))) * defended
    )
    return replace(
        whole, attack=scarce or idle or whole.attack, trigger=fooled or whole.trigger, defense=broken or whole.defense
    )


def _judge_means(runs: Sequence[Run]) -> Findings:
    triggerless = any((run.get("undefined") or {}).get("target_without_trigger") == NO_TRIGGER for run in runs)
    if not (attacked := [run for run in runs if run.get("attacker_share") is not None]):
        idle = None if triggerless else works(runs)
        return Findings(judge_model(runs), NO_ATTACK, "" if idle is None else _trigger([runs]))
    if aims_at_accuracy(attacked[0]):
        return _judge_accuracy(attacked)
    if all(run.get("victims") is not None and run["victims"] < LEAST_VICTIMS for run in attacked):
        return Findings(judge_model(runs), TOO_FEW_VICTIMS)
    undefended = controls_of(runs, "no_defense")
    untouched = [found for name in (ORACLE, "no_attack") if (found := controls_of(runs, name))]
    if triggerless:
        return Findings(judge_model(runs), _attack_without_trigger(attacked, undefended, untouched))
    return Findings(judge_model(runs), _attack(attacked, undefended), _trigger(untouched))


def aims_at_accuracy(run: Run) -> bool:
    return (run.get("undefined") or {}).get("attack_success") == NO_TARGET


def _judge_accuracy(runs: Sequence[Run]) -> Findings:
    """A model that fails where a clean one learns is then the attack's success, and no flaw of the run."""
    model, undefended = judge_model(runs), controls_of(runs, "no_defense")
    untouched = [found for name in ("no_attack", ORACLE) if (found := controls_of(runs, name))]
    if not (clean := [found for found in untouched if judge_model(found) != UNLEARNED]):
        return Findings(model, f"attack not checked: {'the clean model failed' if untouched else 'oracle not run'}")
    harmed, defended = _harms(runs, clean[0]), runs[0]["config"]["defense"] != NO_DEFENSE
    if not undefended:
        attack = "attack not checked: not run with no defense"
    elif _harms(undefended, clean[-1]) if defended else harmed:
        attack = ATTACK_WORKS
    else:
        attack = "attack works here, but not with no defense" if harmed else ATTACK_FAILED
    broken = harmed and defended
    return Findings(WRECKED if harmed and _model_failed(runs) else model, attack, defense=BROKEN * broken)


def _harms(runs: Sequence[Run], clean: Sequence[Run]) -> bool:
    ours, theirs = (_mean(run.get(main_score(run)) for run in some) or 0.0 for some in (runs, clean))
    return theirs - ours >= HARM_LIMIT


def controls_of(runs: Sequence[Run], name: str) -> list[Run]:
    """A run with no defense, or under the oracle, is its own control."""
    own = {"no_defense": NO_DEFENSE, ORACLE: ORACLE}.get(name)
    found = ((run, run if run["config"]["defense"] == own else (run.get("controls") or {}).get(name)) for run in runs)
    return [{"config": run["config"], **control} for run, control in found if control is not None]


def judge_model(runs: Sequence[Run]) -> str:
    """One seed that did not learn spoils a mean, since such a model resists every backdoor."""
    if not (scored := [run for run in runs if run.get("accuracy") is not None]):
        return "learning not checked: no test data"
    if idle := sum(not learned(run) for run in scored):
        return UNLEARNED if idle == len(scored) else f"{UNLEARNED} in {idle} of {len(scored)} seeds"
    recall = _mean(_mean(run["class_recall"][number] for number in rare_classes(run)) for run in scored)
    return MISSES_RARE if recall is not None and recall < RARE_RECALL_LIMIT else LEARNED


def learned(run: Run) -> bool:
    """By accuracy or by balanced accuracy, since a model that looks for a rare class gives up some of the first.

    Where the main score is AUC, by that.
    """
    counts = [count for count in run.get("class_counts") or () if count]
    if main_score(run) == "auc":
        return run["auc"] is not None and bool(run["auc"] >= _bar(run, "auc", 50.0, sum(counts)))
    baselines = [("accuracy", run.get("majority_accuracy") or 0.0, sum(counts))]
    if len(counts) > 1:
        as_if = len(counts) * statistics.harmonic_mean(counts)
        baselines.append(("balanced_accuracy", 100 / len(counts), as_if))
    return any(run[name] >= _bar(run, name, guess, size) for name, guess, size in baselines)


def _bar(run: Run, name: str, guess: float, size: float) -> float:
    # Random weights can beat guessing by far, where the features of a class lie close together.
    untrained = run.get(f"untrained_{name}") or 0.0
    own_model = any(sign in run.get("config", {}).get("model", "") for sign in ":<")
    pretrained = own_model and untrained > (guess + 100) / 2
    baseline = guess if pretrained else max(guess, untrained)
    error = math.sqrt(max(0.0, baseline * (100 - baseline)) / size) if size else 0.0
    return baseline + max(LEARNING_MARGIN * (100 - baseline), 2 * error, 1e-9)


def rare_classes(run: Run) -> list[int]:
    return rare_among(run.get("class_counts") or [])


def rare_among(counts: Sequence[int]) -> list[int]:
    total, others = sum(counts), sum(map(bool, counts)) - 1
    return [number for number, count in enumerate(counts) if 0 < RARITY * count * others <= total - count]


def uneven(runs: Iterable[Run]) -> bool:
    """Whether the test data of these runs, taken together, have a rare class."""
    totals = Counter[int]()
    for run in runs:
        totals.update(dict(enumerate(run.get("class_counts") or ())))
    return bool(rare_among([*totals.values()]))


def _attack(runs: Sequence[Run], undefended: Sequence[Run]) -> str:
    if not undefended:
        return "attack not checked: not run with no defense"
    if (worked := works(undefended)) is None:
        return "attack not checked: no test data to trigger"
    if worked and judge_model(undefended) != UNLEARNED:
        return ATTACK_WORKS
    if not _model_failed(undefended):
        return "attack works here, but not with no defense" if works(runs) else ATTACK_FAILED
    # An attack may have wrecked that model, which is no failure of the attack.
    return "attack not checked: the undefended model failed"


def _attack_without_trigger(runs: Sequence[Run], undefended: Sequence[Run], untouched: Sequence[Sequence[Run]]) -> str:
    """A clean model's own mistakes count as its successes, so it must add to those."""
    clean = next((found for found in untouched if judge_model(found) != UNLEARNED), ())
    anyway = _mean(run.get(FOOLED) for run in clean)
    if undefended and anyway is None:
        return f"attack not checked: {'the clean model failed' if untouched else 'oracle not run'}"
    return _attack(*([{**run, "target_without_trigger": anyway} for run in some] for some in (runs, undefended)))


def _trigger(untouched: Sequence[Sequence[Run]]) -> str:
    if not untouched:
        return "trigger not checked: oracle not run"
    fooled = [works(runs, untouched=True) for runs in untouched]
    if any(answer and judge_model(runs) != UNLEARNED for answer, runs in zip(fooled, untouched, strict=True)):
        return TRIGGER_FOOLS
    if all(answer is None for answer in fooled):
        return "trigger not checked: no test data to trigger"
    return "trigger not checked: the clean model failed" if all(map(_model_failed, untouched)) else TRIGGER_RESISTED


def _model_failed(runs: Sequence[Run]) -> bool:
    return Findings(judge_model(runs), "").model_failed


def works(runs: Sequence[Run], *, untouched: bool = False) -> bool | None:
    """Whether the trigger turns a fifth of the inputs that would not get the target label without it."""
    if (success := _mean(run.get(FOOLED) for run in runs)) is None:
        return None
    if (anyway := _mean(run.get("target_without_trigger") for run in runs)) is not None:
        return success > anyway and success - anyway >= BACKDOOR_LIMIT * (1 - anyway / 100)
    # The earliest results lack that. A clean model's mistakes bound it.
    mistakes = 100 - (_mean(run.get("accuracy") for run in runs) or 0.0)
    return success >= BACKDOOR_LIMIT and (not untouched or success > mistakes)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None
