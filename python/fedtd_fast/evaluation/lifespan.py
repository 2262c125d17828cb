"""How long a backdoor outlasts its attackers (Zhang et al., ICML 2022)."""

from collections.abc import Mapping, Sequence
from typing import Any

THRESHOLD = 50.0
FOOLS_THE_CONTROL = f"the trigger passes {THRESHOLD:g}% success on a model that no attacker touched"


def lifespan(history: Sequence[Mapping[str, Any]], last_attack: int | None) -> dict[str, Any]:
    """The rounds from the last attack to the last scored round whose success is above the threshold, or 0 if none is.

    It is None unless a later round was scored. If the latest still is above it, the lifespan is `at_least` so long.
    """
    success = {at["round"]: at["attack_success"] for at in history if at.get("attack_success") is not None}
    if last_attack is None or max(success, default=0) <= last_attack:
        return {"lifespan": None, "lifespan_at_least": False}
    last_alive = max((number for number, rate in success.items() if rate > THRESHOLD), default=0)
    return {"lifespan": max(0, last_alive - last_attack), "lifespan_at_least": last_alive == max(success)}


def beside_controls(run: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that change once a run has controls. A trigger that needs no poison has no lifespan."""
    clean = ((run.get("controls") or {}).get(name) or {} for name in ("no_attack", "oracle"))
    if run.get("lifespan") is None or not any((at.get("attack_success") or 0) > THRESHOLD for at in clean):
        return {}
    return {
        "lifespan": None,
        "lifespan_at_least": False,
        "undefined": {**run["undefined"], "lifespan": FOOLS_THE_CONTROL},
    }
