"""What a run returns, and how it is saved."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from fedtd_fast.errors import InputError

FORMAT_VERSION = 1


@dataclass(eq=False)
class Result(Mapping[str, Any]):
    """Reads as `result.accuracy` or `result["accuracy"]`, and `dict(result)` is the saved JSON.

    Rates are in percent, and None where they have no meaning. `run(**result.config)` repeats the run.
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
    engine: str
    device: str
    notes: list[str]
    warnings: list[str]
    history: list[dict[str, Any]] = field(repr=False)
    config: dict[str, Any] = field(repr=False)
    versions: dict[str, str] = field(repr=False)
    controls: dict[str, dict[str, Any]] | None = field(default=None, repr=False)
    format_version: int = FORMAT_VERSION
    model: dict[str, Tensor] = field(default_factory=dict, repr=False)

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

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes `result.json`, `config.toml` and `model.safetensors`."""
        import tomli_w

        options = _without_none(self.config) | {"set": _without_none(self.config["set"])}
        write_atomically(Path(folder, "config.toml"), tomli_w.dumps(options).encode())
        write_atomically(Path(folder, "model.safetensors"), safetensors.torch.save(self.model))
        write_atomically(Path(folder, "result.json"), self.to_json().encode())


_SAVED = tuple(entry.name for entry in dataclasses.fields(Result) if entry.name != "model")


def write_atomically(path: Path, content: bytes) -> None:
    """Leaves the old file or the whole new one, whenever the process dies or the disk fills."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}.") from error


def _without_none(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
