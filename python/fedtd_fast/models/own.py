"""The user's own model: a module, or a class or function that builds one, given as itself or as `file.py:name`."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedtd_fast import settings, user_code
from fedtd_fast.errors import InputError
from fedtd_fast.registry import Registry

# A default of 0 often stands for a rate, so an integer default admits fractions too.
SETTING_TYPES = {bool: bool, int: int | float, float: float, str: str}
_NAMED = Registry("model", __name__, {}, extensible=True)


def is_own(choice: Any) -> bool:
    return ":" in choice if isinstance(choice, str) else choice is not None


class OwnModel:
    """`settings_class` has a field for each of the builder's arguments whose default is a number, switch or text."""

    def __init__(self, choice: Any) -> None:
        # A file may build its module as it is imported, and every process must then get the same weights.
        with seeded(0):
            self._source = source = _NAMED.load(choice) if isinstance(choice, str) else choice
        if not callable(source):
            raise InputError(f"model must be a name, a torch.nn.Module, or what builds one, but got {source!r}.")
        self.name = choice if isinstance(choice, str) else _name(source)
        arguments = [] if isinstance(source, nn.Module) else self._arguments()
        self._required = [argument.name for argument in arguments if argument.default is argument.empty]
        fields = [(at.name, SETTING_TYPES[type(at.default)], at.default) for at in arguments if _is_setting(at)]
        self.settings_class = dataclasses.make_dataclass("Settings", fields)
        if isinstance(choice, str):
            # Studies watch the file that a class of settings comes from.
            self.settings_class.__module__ = user_code.module_name(choice.rpartition(":")[0])
        if len(self._required) not in (0, 2):
            raise InputError(
                f"the model {self.name} requires the arguments ({', '.join(self._required)}), but is built with the "
                "size of an input and the number of classes, or with nothing. Name a function that builds it."
            )

    def build(self, shape: Sequence[int], classes: int, given: Mapping[str, Any]) -> tuple[nn.Module, dict[str, Any]]:
        """A float32 module of our own to change, and its `model.*` settings. It draws on the global generator."""
        if isinstance(self._source, nn.Module) and given:
            raise InputError(f"model.{next(iter(given))} does not apply to a module that is already built.")
        inputs = shape[0] if len(shape) == 1 else tuple(shape)
        chosen: Any = settings.build(self.settings_class, given, "model")
        with blamed(f"the model {self.name} cannot be built"):
            if isinstance(self._source, nn.Module):
                module = copy.deepcopy(self._source)
            else:
                module = self._source(**dict(zip(self._required, (inputs, classes), strict=False)), **vars(chosen))
        if not isinstance(module, nn.Module):
            raise InputError(f"the model {self.name} must be a torch.nn.Module, but is a {type(module).__name__}.")
        return module.float(), settings.values_of(chosen, "model")

    def _arguments(self) -> list[inspect.Parameter]:
        with blamed(f"the model {self.name} cannot be built"):
            found = inspect.signature(self._source).parameters.values()
        return [argument for argument in found if argument.kind not in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD)]


@contextmanager
def seeded(key: int) -> Iterator[None]:
    """Torch's initialisers read only the global generator."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(key)
        yield


@contextmanager
def blamed(what: str) -> Iterator[None]:
    """Whatever the user's code raises is a mistake in the input."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{what}: {type(error).__name__}: {error}") from error


def check_logits(module: nn.Module, output: Any, rows: int, classes: int, noun: str) -> None:
    """`output` is the module's answer to `rows` inputs."""
    if not isinstance(output, Tensor) or output.shape != (rows, classes):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"for {rows} {noun} of {classes} classes the model must return logits of shape ({rows}, {classes}), but "
            f"returned {found}."
        )
    if (output >= 0).all() and torch.allclose(output.sum(1).float(), torch.ones(rows, device=output.device)):
        raise InputError("the model returns probabilities, but the loss needs logits: leave out the last softmax.")
    if lazy := [name for name, value in module.named_parameters() if is_lazy(value)]:
        raise InputError(f"the model's lazy parameter {lazy[0]} has no size, since a prediction does not use it.")


def _is_setting(argument: inspect.Parameter) -> bool:
    return type(argument.default) in SETTING_TYPES


def _name(source: Any) -> str:
    if isinstance(source, nn.Module) or not hasattr(source, "__qualname__"):
        return f"<{type(source).__name__}>"
    return f"{source.__module__}:{source.__qualname__}"
