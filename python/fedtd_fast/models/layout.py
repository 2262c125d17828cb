"""How a module's state lies in the flat vector that the server works on."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.models.norms import norm_parameters


@dataclass(frozen=True)
class Entry:
    name: str
    shape: tuple[int, ...]
    start: int
    is_statistic: bool = False
    is_norm: bool = False

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


@dataclass(frozen=True)
class Layout:
    """Trainable parameters in the module's order, then its running means and variances.

    `outputs` is the width of a model that gives embeddings, and not a logit for each class.
    """

    entries: tuple[Entry, ...]
    classes: int
    outputs: int | None = None

    @classmethod
    def of(cls, module: nn.Module, classes: int, outputs: int | None = None) -> "Layout":
        trainable = [(name, value, False) for name, value in module.named_parameters() if value.requires_grad]
        running = [(name, value, True) for name, value in module.named_buffers() if _is_statistic(name)]
        if not trainable:
            raise InputError("the model has no trainable parameters.")
        norms = set(map(id, norm_parameters(module)))
        entries: list[Entry] = []
        for name, value, is_statistic in trainable + running:
            start = entries[-1].stop if entries else 0
            entries.append(Entry(name, tuple(value.shape), start, is_statistic, id(value) in norms))
        return cls(tuple(entries), classes, outputs)

    @property
    def size(self) -> int:
        return self.entries[-1].stop

    @property
    def head(self) -> Entry:
        """The output layer's weights: the last matrix with one row per class, or failing that the last weights."""
        weights = [entry for entry in self.entries if len(entry.shape) >= 2]
        if not weights:
            raise InputError("the model has no output layer: none of its parameters is a matrix.")
        return ([entry for entry in weights if entry.shape[:-1] == (self.outputs or self.classes,)] or weights)[-1]

    @property
    def head_bias(self) -> Entry | None:
        width = self.outputs or self.classes
        biases = [entry for entry in self.entries if "bias" in entry.name and entry.shape == (width,)]
        return biases[-1] if biases else None

    def without_statistics(self) -> "Layout":
        return replace(self, entries=tuple(entry for entry in self.entries if not entry.is_statistic))

    def named(self, patterns: Iterable[str], others: Iterable[str] = ()) -> list[str]:
        """The names, among these and `others`, that match a pattern such as `conv1.*`. Each pattern must match one."""
        # A user's graph module lies inside ours, as `module`.
        spelled = {name: name.removeprefix("module.") for name in (*(entry.name for entry in self.entries), *others)}
        found: set[str] = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            if not (
                hits := {name for name, short in spelled.items() if name == pattern or fnmatchcase(short, pattern)}
            ):
                raise unknown_name("parameter", pattern, spelled.values())
            found |= hits
        return [name for name in spelled if name in found]

    def columns(self, names: Iterable[str], device: torch.device) -> Tensor:
        """Flags the places of these entries."""
        flags, wanted = torch.zeros(self.size, dtype=torch.bool), set(names)
        for entry in self.entries:
            flags[entry.start : entry.stop] = entry.name in wanted
        return flags.to(device)

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views by name. Leading dimensions, such as one for clients, are kept."""
        return {e.name: flat[..., e.start : e.stop].reshape(flat.shape[:-1] + e.shape) for e in self.entries}

    def flatten(self, module: nn.Module) -> Tensor:
        state = _state(module)
        return torch.cat([state[entry.name].detach().flatten() for entry in self.entries]).float()

    @torch.no_grad()
    def load(self, module: nn.Module, flat: Tensor) -> None:
        state = _state(module)
        for name, value in self.split(flat).items():
            state[name].copy_(value)


def _is_statistic(name: str) -> bool:
    return name.endswith(("running_mean", "running_var"))


def _state(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}
