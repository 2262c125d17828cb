"""Reads the option `defense`, which is one defense or a chain of them. It imports nothing heavy."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from fedtd_fast.errors import InputError

MOST_STAGES = 16


def split(choice: Any) -> list[Any]:
    """Names, `file.py:Class`, classes or objects, from `a+b` or from a list."""
    parts = choice if isinstance(choice, list | tuple) else [choice]
    stages = [stage for part in parts for stage in (_split_text(part) if isinstance(part, str) else [part])]
    if not 1 <= len(stages) <= MOST_STAGES or any(stage == "" for stage in stages if isinstance(stage, str)):
        raise InputError(f"a chain has 1 to {MOST_STAGES} defenses, as in norm-clip+flame, but got {choice!r}.")
    return stages


def keys(names: Sequence[str]) -> list[str]:
    """Each stage's NAME in `defense.NAME.setting`: its name or its class's. A second of one name ends in `_2`."""
    plain = [name.rpartition(":")[2].rpartition(".")[2].lower().replace("-", "_") for name in names]
    return [f"{key}_{n}" if (n := plain[: place + 1].count(key)) > 1 else key for place, key in enumerate(plain)]


def settings_by_stage(given: Mapping[str, Any], stage_keys: Sequence[str]) -> list[dict[str, Any]]:
    """Deals out the `defense.*` settings. A single defense's need not name it."""
    places = {key.replace("_", ""): place for place, key in enumerate(stage_keys)}
    found: list[dict[str, Any]] = [{} for _ in stage_keys]
    for name, value in given.items():
        stage, _, setting = name.lower().replace("-", "_").rpartition(".")
        if (place := places.get(stage.replace("_", ""), None if stage or len(found) > 1 else 0)) is None:
            forms = " or ".join(f"defense.{key}.{setting}" for key in stage_keys)
            raise InputError(f"defense.{name} does not name one of the defenses in use. Write it as {forms}.")
        if setting in found[place]:
            raise InputError(f"defense.{stage_keys[place]}.{setting} is given twice.")
        found[place][setting if stage else name] = value
    return found


def _split_text(text: str) -> list[str]:
    """A plus within the path of a file that exists joins nothing."""
    pieces, stages = text.split("+"), []
    while pieces:
        joined = ("+".join(pieces[:count]).strip() for count in range(1, len(pieces) + 1))
        stage = next((whole for whole in joined if os.path.isfile(whole.rpartition(":")[0])), pieces[0].strip())
        stages.append(stage if ":" in stage else stage.lower())
        del pieces[: stage.count("+") + 1]
    return stages
