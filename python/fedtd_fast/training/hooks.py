"""What a defense or an attack may add to a client's training, on any kind of data."""

import copy
import math
import numbers
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np
from torch import Tensor, nn

from fedtd_fast.errors import InputError
from fedtd_fast.ops.schedule import Phase
from fedtd_fast.training.step import Step, Stepped
from fedtd_fast.updates import Updates

TRAINING_HOOKS = ("local_parameters", "local_loss", "local_phases", "after_local_step")


class Method:
    """What defenses and attacks share. With `keeps_previous_model`, a loss may read `step.previous`.

    A class declares a hook by overriding it, and `hooks` lists those of `HOOKS` that it has declared.
    """

    HOOKS: ClassVar[tuple[str, ...]] = TRAINING_HOOKS
    hooks: ClassVar[frozenset[str]] = frozenset()
    keeps_previous_model: ClassVar[bool] = False

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls.hooks = frozenset(hook for hook in cls.HOOKS if _overriders(cls, hook))

    def local_parameters(self) -> dict[str, Tensor]:
        """First values, of which each client trains its own copy and keeps it. A loss finds them in `step.own`."""
        return {}

    def local_loss(self, step: Step) -> Tensor | None:
        """One value per client, which is added to the task's loss. None adds nothing at this step."""
        return None

    def local_phases(self) -> Sequence[Phase]:
        """What clients train after their usual epochs, in this order."""
        return ()

    def after_local_step(self, step: Stepped) -> None:
        """May change `step.weights` in place, after every step of every phase."""

    def log(self, name: str, value: float | Tensor) -> None:
        """Puts a number in this round's record, under `logged`. Of several under one name, the mean is kept."""
        number = value.item() if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1 else value
        if not isinstance(name, str) or not isinstance(number, numbers.Real | np.bool_):
            raise InputError(f"log takes a name and one number, but got {name!r} and a {type(value).__name__}.")
        vars(self).setdefault("_logged", {}).setdefault(name, []).append(float(number))


M = TypeVar("M", bound=Method)


def take_logged(method: Method) -> dict[str, float | None]:
    """What the method has logged since the last call. JSON cannot hold a mean that is not finite."""
    logged = vars(method).pop("_logged", {})
    return {name: statistics.mean(found) if all(map(math.isfinite, found)) else None for name, found in logged.items()}


def logs_of(methods: Mapping[str, Method]) -> dict[str, float | None]:
    """Takes them all. A name that several methods log under gets each one's key in front."""
    found = [(key, name, value) for key, method in methods.items() for name, value in take_logged(method).items()]
    names = [name for _, name, _ in found]
    return {name if names.count(name) == 1 else f"{key}.{name}": value for key, name, value in found}


def checked_updates(returned: object, given: Updates, hook: str) -> Updates:
    """What a hook has returned in place of the updates that it was given."""
    if not isinstance(returned, Updates) or returned.shape != given.shape:
        raise InputError(
            f"{hook} must return updates of the shape {given.shape}, such as updates.scaled(factors) or "
            "DenseUpdates(matrix)."
        )
    return returned


def forked(method: M) -> M:
    """A copy with a history of its own. It shares what never changes, such as the setup and clients' data."""
    twin = copy.copy(method)
    vars(twin).update({name: _copied(value) for name, value in vars(method).items() if name != "_logged"})
    return twin


def refuse_lost_hooks(cls: type[Method]) -> None:
    """Of two parents that override one hook, Python would run the first alone, unless that calls `super()`."""
    for hook in cls.hooks:
        running: list[type] = []
        for owner in _overriders(cls, hook):
            if not running or "super" in _names_used(vars(running[-1])[hook]):
                running.append(owner)
            elif not any(issubclass(earlier, owner) for earlier in running):
                what = "two rules" if hook == "aggregate" else f"{hook} twice"
                raise InputError(
                    f"{cls.__name__} inherits {what}, from {running[-1].__name__} and {owner.__name__}, and only the "
                    "first would run. To use two defenses together, chain them, as in --defense norm-clip+flame."
                )


def _overriders(cls: type[Method], hook: str) -> list[type]:
    """In the order in which Python tries them. The class that lists a hook in its `HOOKS` has the default."""
    owners = [owner for owner in cls.__mro__ if callable(vars(owner).get(hook))]
    return [owner for owner in owners if hook not in vars(owner).get("HOOKS", ())]


def _names_used(function: Any) -> tuple[str, ...]:
    while hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function.__code__.co_names if hasattr(function, "__code__") else ()


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        # A deep copy of a view would copy all that it views.
        return copy.deepcopy(value) if value.requires_grad and value.is_leaf else value.detach().clone()
    if isinstance(value, np.ndarray | nn.Module):
        return copy.deepcopy(value)
    if isinstance(value, Method):
        return forked(value)
    if isinstance(value, dict):
        twin = copy.copy(value)
        twin.update({key: _copied(item) for key, item in value.items()})
        return twin
    if isinstance(value, list):
        return [_copied(item) for item in value]
    return copy.copy(value) if isinstance(value, set | deque) else value
