"""From `config.model`, a name or the user's own module, to a checked module on the device."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from fedtd_fast import seeds, settings
from fedtd_fast.config import Config
from fedtd_fast.errors import InputError
from fedtd_fast.models import SAMPLE_MODELS


def build_module(config: Config, example: Tensor, classes: int) -> tuple[nn.Module, str, dict[str, Any]]:
    """The module, its name and its `model.*` settings. `example` is a batch of one input, on the device."""
    shape, given = tuple(example.shape[1:]), config.section("model")
    choice = _usual_model(shape) if config.model is None else config.model
    if not isinstance(choice, str | nn.Module):
        raise InputError(f"model must be a name or an instance of torch.nn.Module, but got {choice!r}.")
    # Torch's initialisers read only the global generator.
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seeds.key(config.seed, "model"))
        if isinstance(choice, str):
            chosen = settings.build(SAMPLE_MODELS.load(choice), given, "model")
            return chosen.build(shape, classes).to(example.device), choice, settings.values_of(chosen, "model")
        if given:
            raise InputError(f"model.{next(iter(given))} does not apply to your own module.")
        module = copy.deepcopy(choice).to(example.device, torch.float32)
        _check_output(module, example, classes)
        return module, f"<{type(choice).__name__}>", {}


def _usual_model(shape: tuple[int, ...]) -> str:
    """The study's choice: the MLP for tables, the CNN for grey images and ResNet-18 for colour."""
    return "mlp" if len(shape) != 3 else "cnn" if shape[0] == 1 else "resnet18"


@torch.no_grad()
def _check_output(module: nn.Module, example: Tensor, classes: int) -> None:
    """This also gives lazy layers their parameters."""
    batch = torch.cat([example, example])
    try:
        output = module.eval()(batch)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"the model cannot run on a batch of shape {tuple(batch.shape)}: {error}") from error
    if not isinstance(output, Tensor) or output.shape != (2, classes):
        found = f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(f"for 2 samples the model must return logits of shape (2, {classes}), but returned {found}.")
