"""What an audit measures after its search: the breaking point, the lifespan and the cost with no attack."""

from collections.abc import Iterable

from fedtd_fast.audit.arena import Arena, affordable
from fedtd_fast.audit.candidates import Candidate
from fedtd_fast.audit.findings import Confirmation, Finding, learning, repeated_by, summarised
from fedtd_fast.audit.runs import NO_ATTACK, Pair
from fedtd_fast.audit.search import Goal, mean_of
from fedtd_fast.config import share_of
from fedtd_fast.defenses import NO_DEFENSE
from fedtd_fast.errors import InputError
from fedtd_fast.evaluation import lifespan as lifespans
from fedtd_fast.evaluation import verdicts
from fedtd_fast.studies.cells import Cell
from fedtd_fast.studies.shares import refuse_too_many_attackers
from fedtd_fast.studies.store import Record

SHARES = (0.1, 0.2, 0.3, 0.4, 0.5)
# A defense is broken by so many points of success above the oracle's, or of accuracy below it.
BREAKS: dict[Goal, float] = {"poisoning": 50.0, "accuracy": 10.0}
# An attack plays whole runs at another share only if short ones take it this part of the way to breaking the defense.
PROMISING = 0.4
MOST_SEEDS = 3
SCORES_IN_A_RUN = 10


def breaking_point(arena: Arena, confirmed: Confirmation) -> Record:
    """Scans upwards, since more attackers need not do more harm. It replays the attacks that the search found."""
    config, scanned = arena.config, list[Record]()
    found = [at for worst in (*confirmed.by_level, confirmed.worst) for goal in BREAKS if (at := worst[goal])]
    found = sorted(dict.fromkeys(found), key=lambda at: (at.trial.candidate.is_slow, at.trial.level))
    shares = {share_of(config.clients, share): share for share in (*SHARES, config.malicious)}
    for count, share in sorted(shares.items()):
        entry: Record = {"share": count / config.clients, "attackers": count, "outcome": "held"}
        try:
            refuse_too_many_attackers([arena.cells.defended(NO_ATTACK | {"malicious": share})])
            entry |= _first_to_break(arena, found, share)
        except InputError as error:
            entry |= {"outcome": "not run", "reason": str(error)}
        scanned.append(entry)
        if entry["outcome"] == "broken":
            break
    broken = scanned[-1] if scanned[-1]["outcome"] == "broken" else {"share": None, "attackers": None}
    held = [entry["share"] for entry in scanned if entry["outcome"] == "held"]
    return {name: value for name, value in broken.items() if name != "outcome"} | {
        "held": max(held, default=None),
        "scanned": [
            {name: at[name] for name in ("share", "attackers", "outcome", "reason") if name in at} for at in scanned
        ],
    }


def _first_to_break(arena: Arena, found: Iterable[Finding], share: float) -> Record:
    def played(candidate: Candidate, seeds: Iterable[int], short: bool) -> tuple[list[tuple[Cell, Cell]], list[Pair]]:
        plan = arena.planned(candidate, seeds, short=short, malicious=share)
        if (pairs := arena.runs.pairs(plan)) is None:
            raise InputError(str(arena.runs.error(plan)))
        return plan, pairs

    for finding in found:
        candidate, plan, pairs = finding.trial.candidate, finding.cells, finding.pairs
        if share != arena.config.malicious:
            if _progress(played(candidate, arena.short_seeds[: 1 if candidate.is_slow else None], True)[1]) < PROMISING:
                continue
            plan, pairs = played(candidate, affordable(candidate, arena.fresh_seeds[:MOST_SEEDS]), False)
        if _progress(pairs) >= 1:
            return {"outcome": "broken"} | Finding(finding.trial, plan, pairs).record()
    return {}


def _progress(pairs: list[Pair]) -> float:
    return max((mean_of(goal, pairs) or 0) / needed for goal, needed in BREAKS.items())


def lifespan(arena: Arena, poisoning: Finding | None) -> Record:
    """The attackers leave at the run's usual end, and the others train for as long again."""
    unmeasured: Record = {"rounds": None, "at_least": False}
    if poisoning is None or (success := poisoning.mean("backdoor")) is None or success <= lifespans.THRESHOLD:
        return unmeasured | {"reason": f"the worst poisoning does not pass {lifespans.THRESHOLD:g}% success"}
    if success - (poisoning.mean("poisoning") or 0) > lifespans.THRESHOLD:
        return unmeasured | {"reason": lifespans.FOOLS_THE_CONTROL}
    candidate, rounds = poisoning.trial.candidate, arena.config.rounds
    last = min(rounds, int(candidate.options.get("attack.last_round", rounds)))
    longer = {"rounds": last + rounds, "attack.last_round": last, "eval_every": max(1, rounds // SCORES_IN_A_RUN)}
    seeds = arena.fresh_seeds[: 1 if candidate.is_slow else MOST_SEEDS]
    arena.runs.play(cells := [arena.cells.defended(candidate.options | longer | {"seed": seed}) for seed in seeds])
    runs = [run for cell in cells if (run := arena.runs.result(cell)) and run["lifespan"] is not None]
    if len(runs) < len(cells):
        error = arena.runs.error([(cell, cell) for cell in cells])
        return unmeasured | {"reason": f"a longer run failed: {error}" if error else "nothing was triggered"}
    middle = sorted(runs, key=lambda run: (run["lifespan"], run["lifespan_at_least"]))[len(runs) // 2]
    return {
        "rounds": middle["lifespan"],
        "at_least": middle["lifespan_at_least"],
        "by_seed": [run["lifespan"] for run in runs],
        "scored_every": longer["eval_every"],
        **repeated_by(cells),
    }


def without_attack(arena: Arena) -> Record:
    """The defense beside FedAvg, when every client is honest."""
    options = [NO_ATTACK | {"seed": seed} for seed in arena.fresh_seeds]
    plan = [(arena.cells.defended(at), arena.cells.control(NO_DEFENSE, at)) for at in options]
    if (pairs := arena.runs.pairs(plan)) is None:
        raise InputError(f"the defense failed with no attack: {arena.runs.error(plan)}")
    runs = [pair.run for pair in pairs]
    figures = summarised(learning(pairs, "fedavg") | {"tnr": ([run["tnr"] for run in runs], 0)})
    judged = {"model": verdicts.judge_model(runs), "main_score": verdicts.main_score(runs[0])}
    return figures | judged | repeated_by([run for run, _ in plan])
