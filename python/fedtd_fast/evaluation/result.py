"""What a run returns, and how it is saved."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tomli_w
from torch import Tensor

from fedtd_fast.models import model_file
from fedtd_fast.storage.files import move_aside, write_atomically
from fedtd_fast.storage.migrations import FORMAT_VERSION


@dataclass(eq=False)
class Result(Mapping[str, Any]):
    """Reads as `result.accuracy` or `result["accuracy"]`, and `dict(result)` is the saved JSON.

    Rates are in percent, and None where they have no meaning: `undefined` says why. `epsilon` is no rate.
    `run(**result.config)` repeats the run.
    """

    accuracy: float | None
    failure_rate: float | None
    balanced: float | None
    attack_success: float | None
    attack_success_with_target: float | None
    attack_success_without_target: float | None
    target_recall: float | None
    majority_accuracy: float | None
    attacker_weight: float | None
    attacker_share: float | None
    tpr: float | None
    tnr: float | None
    non_finite: int
    attackers: list[int]
    setup_seconds: float
    seconds_per_round: float
    kind: str
    engine: str
    engine_reason: str
    device: str
    device_reason: str
    notes: list[str]
    warnings: list[str]
    history: list[dict[str, Any]] = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    versions: dict[str, str] = field(repr=False)
    controls: dict[str, dict[str, Any]] | None = field(default=None, repr=False)
    success: bool | None = None
    format_version: int = FORMAT_VERSION
    model: dict[str, Tensor] = field(default_factory=dict, repr=False)
    model_description: model_file.Description | None = field(default=None, repr=False)
    verdict: str | None = None
    balanced_accuracy: float | None = None
    macro_f1: float | None = None
    auc: float | None = None
    average_precision: float | None = None
    class_recall: list[float | None] | None = None
    class_counts: list[int] | None = field(default=None, repr=False)
    class_names: list[str] | None = field(default=None, repr=False)
    attack_success_honest: float | None = None
    target_without_trigger: float | None = None
    untrained_accuracy: float | None = field(default=None, repr=False)
    untrained_balanced_accuracy: float | None = field(default=None, repr=False)
    lifespan: int | None = None
    lifespan_at_least: bool = False
    edges_kept: float | None = None
    undefined: dict[str, str] = field(default_factory=dict, repr=False)
    certified_failure_rate: float | None = None
    victims: int | None = None
    cut_short: bool = False
    knowledge: str | None = None
    main_score: str = "accuracy"
    epsilon: float | None = None
    untrained_auc: float | None = field(default=None, repr=False)
    feature_names: list[str] = field(default_factory=list, repr=False)

    def __getitem__(self, name: str) -> Any:
        if name not in _SAVED:
            raise KeyError(name)
        return getattr(self, name)

    def __iter__(self) -> Iterator[str]:
        return iter(_SAVED)

    def __len__(self) -> int:
        return len(_SAVED)

    def to_json(self) -> str:
        return json.dumps(dict(self), allow_nan=False)

    def save(self, folder: str | os.PathLike[str], *, keep_earlier: bool = True) -> None:
        """Writes `result.json`, `config.toml` and `model.safetensors`. Files of those names move to `earlier/N`."""
        options = _without_none(self.config) | {"set": _without_none(self.config["set"])}
        # The result goes first: on a disk that is nearly full, it is the one to keep.
        contents = {
            "result.json": self.to_json().encode(),
            "config.toml": tomli_w.dumps(options).encode(errors="replace"),
            model_file.FILE_NAME: model_file.encode(self.model, self.model_description),
        }
        if keep_earlier:
            move_aside(Path(folder), contents)
        for name, content in contents.items():
            write_atomically(Path(folder, name), content)


_SAVED = tuple(entry.name for entry in dataclasses.fields(Result) if entry.name not in ("model", "model_description"))


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
