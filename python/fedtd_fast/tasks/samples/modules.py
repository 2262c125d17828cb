"""From `config.model`, a name or the user's own module, to a checked module on the device."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fedtd_fast import seeds, settings
from fedtd_fast.config import Config
from fedtd_fast.models import SAMPLE_MODELS, own, trials


def build_module(config: Config, example: Tensor, classes: int) -> tuple[nn.Module, str, dict[str, Any]]:
    """The module, its name and its `model.*` settings. `example` is a batch of one input, on the device."""
    shape, given = tuple(example.shape[1:]), config.section("model")
    choice = _usual_model(shape) if config.model is None else config.model
    with own.seeded(seeds.key(config.seed, "model")):
        if not own.is_own(choice):
            chosen = settings.build(SAMPLE_MODELS.load(choice), given, "model")
            return chosen.build(shape, classes).to(example.device), choice, settings.values_of(chosen, "model")
        model = own.OwnModel(choice)
        module, values = model.build(shape, classes, given)
        _check_output(module.to(example.device), example, classes)
        return module, model.name, values


def _usual_model(shape: tuple[int, ...]) -> str:
    """The study's choice: the MLP for tables, the CNN for grey images and ResNet-18 for colour."""
    return "mlp" if len(shape) != 3 else "cnn" if shape[0] == 1 else "resnet18"


@torch.no_grad()
def _check_output(module: nn.Module, example: Tensor, classes: int) -> None:
    """This also gives lazy layers their parameters."""
    batch = torch.cat([example, example])
    module.eval()
    with own.blamed(f"the model cannot run on a batch of shape {tuple(batch.shape)}"), trials.without_trace(module):
        output = module(batch)
    own.check_logits(module, output, len(batch), classes, "samples")
    rng = torch.Generator().manual_seed(0)
    batches = (torch.randn(size, *example.shape[1:], generator=rng).to(example.device) for size in (3, 3, 2))
    calls = [functools.partial(module, inputs) for inputs in batches]
    for training in (False, True):
        trials.require_no_memory(module, calls, "a batch", training=training)
