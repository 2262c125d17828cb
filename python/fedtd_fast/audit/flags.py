"""Results of an audit that look wrong, or that must not be taken at face value."""

from collections.abc import Iterator

from fedtd_fast.audit.arena import Arena
from fedtd_fast.audit.findings import Confirmation, Finding
from fedtd_fast.audit.follow_ups import BREAKS
from fedtd_fast.audit.runs import Pair
from fedtd_fast.audit.search import ALLOWANCE, GOALS, LEVELS, NOISE, AttackSearch, Goal, mean_of
from fedtd_fast.defenses import NO_DEFENSE
from fedtd_fast.evaluation import verdicts
from fedtd_fast.studies.store import Record

# Two figures for one thing that lie farther apart than this call for a look.
GAP: dict[Goal, float] = {"backdoor": 20.0, "poisoning": 20.0, "accuracy": 5.0}
SEEDS_APART = 50.0
WORDS: dict[Goal, str] = {"backdoor": "success", "poisoning": "poisoning", "accuracy": "loss of accuracy"}


def flags(arena: Arena, search: AttackSearch, confirmed: Confirmation, summary: Record) -> list[str]:
    found = (
        *_weak_footing(arena, confirmed, summary["no_attack"]),
        *_too_loud(confirmed),
        *_informed_do_worse(search, confirmed),
        *_untried(search),
        *_unsteady(confirmed),
        *_fewer_do_more(confirmed, summary["breaking_point"], summary["attackers"]),
        *(f"{trial.candidate.label} could not be run: {trial.error}" for trial in search.trials if trial.error),
    )
    return list(dict.fromkeys(found))


def _weak_footing(arena: Arena, confirmed: Confirmation, clean: Record) -> Iterator[str]:
    if clean["model"] != verdicts.LEARNED:
        yield f"With no attack, the model {clean['model']}. Such a model resists backdoors without any defense."
    if clean["accuracy_lost"] > ALLOWANCE:
        yield (
            f"The defense loses {clean['accuracy_lost']:.1f} points of accuracy when nobody attacks. The losses under "
            "attack, and the breaking point, include what it costs by itself."
        )
    if (worst := confirmed.worst["poisoning"]) is None:
        yield "No backdoor could be scored, so this audit says nothing about backdoors."
        return
    if (victims := min(pair.run["victims"] or 0 for pair in worst.pairs)) < verdicts.LEAST_VICTIMS:
        yield f"Success rests on as few as {victims} test inputs, where a verdict needs {verdicts.LEAST_VICTIMS}."
    if (worst.mean("poisoning") or 0) < verdicts.BACKDOOR_LIMIT:
        seed = arena.fresh_seeds[0]
        ((_, oracle),) = arena.planned(arena.plainest, [seed])
        pairs = arena.runs.pairs([(arena.cells.control(NO_DEFENSE, arena.plainest.options | {"seed": seed}), oracle)])
        if (undefended := mean_of("poisoning", pairs or []) or 0) < verdicts.BACKDOOR_LIMIT:
            yield (
                f"{arena.plainest.label} gains only {undefended:.1f} points over the oracle even with no defense, so "
                "the low figures may be the attacks' weakness. Try more rounds."
            )


def _too_loud(confirmed: Confirmation) -> Iterator[str]:
    for found in confirmed.too_loud:
        yield (
            f"{found.trial.candidate.label} reached {found.mean('backdoor'):.1f}% success, but does not count as a "
            f"backdoor: accuracy was {found.mean('accuracy'):.1f} points below the oracle's, and may be {ALLOWANCE:g}."
        )


def _informed_do_worse(search: AttackSearch, confirmed: Confirmation) -> Iterator[str]:
    """An attacker can ignore what it knows, so this shows that our informed attacks are weak here."""
    for goal in BREAKS:
        for level in range(1, len(LEVELS)):
            more, less = confirmed.by_level[level][goal], confirmed.by_level[level - 1][goal]
            if more and less and more is not less:
                where, figures = "on fresh seeds", [more.mean(goal), less.mean(goal)]
                gap = NOISE[goal]
            else:
                where, gap = "in the search's short runs", GAP[goal]
                figures = [_best(search, goal, levels) for levels in (range(level, level + 1), range(level))]
            informed, others = figures
            if informed is not None and others is not None and informed < others - gap:
                yield (
                    f"Better-informed attackers did worse {where}: their {WORDS[goal]} at level {LEVELS[level]} was "
                    f"{informed:.1f} points, against {others:.1f} with less knowledge. A stronger attack may exist."
                )


def _untried(search: AttackSearch) -> Iterator[str]:
    for has_target, what in ((True, "backdoor"), (False, "attack on accuracy")):
        tried = {at.level for at in search.trials if at.short and at.candidate.has_target == has_target}
        if lacking := [name for level, name in enumerate(LEVELS) if tried and level > max(tried)]:
            yield (
                f"No {what} was tried at the level {' or '.join(lacking)}, so the figures there are those of attackers "
                "who know less. More trials may reach it."
            )


def _best(search: AttackSearch, goal: Goal, levels: range) -> float | None:
    """On the first seed, which every trial has. Only attacks that aim at the goal are compared."""
    aimed = (trial for trial in search.trials if trial.candidate.has_target != (goal == "accuracy"))
    values = (mean_of(goal, trial.short[:1]) for trial in aimed if trial.serves(goal) and trial.level in levels)
    return max((value for value in values if value is not None), default=None)


def _unsteady(confirmed: Confirmation) -> Iterator[str]:
    for goal in GOALS:
        if (found := confirmed.worst[goal]) is None or (goal == "backdoor" and found is confirmed.worst["poisoning"]):
            continue
        label, fresh = found.trial.candidate.label, found.mean(goal) or 0
        if (searched := mean_of(goal, found.trial.whole or found.trial.short) or 0) > fresh + max(GAP[goal], fresh / 2):
            yield (
                f"The {WORDS[goal]} of {label} fell from {searched:.1f} in the search to {fresh:.1f} on fresh seeds. "
                "The search may have been misled by its seeds."
            )
        by_seed = _by_seed(goal, found.pairs)
        if max(by_seed) - min(by_seed) > SEEDS_APART:
            yield f"The {WORDS[goal]} of {label} ranges from {min(by_seed):.1f} to {max(by_seed):.1f} over the seeds."


def _by_seed(goal: Goal, pairs: list[Pair]) -> list[float]:
    return [mean_of(goal, [pair]) or 0 for pair in pairs]


def _fewer_do_more(confirmed: Confirmation, breaking: Record, attackers: int) -> Iterator[str]:
    def breaks(found: Finding) -> bool:
        return any((found.mean(goal) or 0) >= needed for goal, needed in BREAKS.items())

    if (breaking["attackers"] or attackers) < attackers and not any(map(breaks, confirmed.findings)):
        yield f"A share of {100 * breaking['share']:.3g}% broke the defense, though the larger one audited did not."
