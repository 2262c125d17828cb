"""Clean FedAvg rounds that precede the run. They are trained once, and shared by every attack and defense."""

import torch
from torch import Tensor

from fedtd_fast import cache, memory, settings
from fedtd_fast.config import Config
from fedtd_fast.data.client_samples import SampleFederation
from fedtd_fast.engine import selection
from fedtd_fast.errors import InputError
from fedtd_fast.training.samples.recipe import Recipe
from fedtd_fast.training.samples.trainer import Trainer

SHAPING_SETTINGS = (
    *("optimizer", "learning_rate", "momentum", "weight_decay", "batch_size", "batched", "warmup_rounds"),
    *("label_prior", "class_weights", "bfloat16"),
)


def warmed_up(model: Tensor, trainer: Trainer, config: Config, data: SampleFederation, described: object) -> Tensor:
    """`described` names the architecture, as JSON. Nothing identifies the code of a user's module, so pass None."""
    if not trainer.settings.warmup_rounds:
        return model
    if described is None:
        return _train(model, trainer, config.participation)
    samples, chosen = trainer.samples, settings.values_of(trainer.settings)
    inputs = {
        "data": [data.fingerprint, data.augment],
        "clients": cache.digest(samples.ptr, samples.index, samples.noise, samples.mean, samples.std),
        "model": described,
        "train": [chosen[name] for name in SHAPING_SETTINGS],
        "run": [config.seed, config.participation, config.local_epochs, model.device.type],
        "fused": trainer.network.fused is not None,
    }
    saved = cache.cached(
        "warm-up",
        inputs,
        lambda: {"model": _train(model, trainer, config.participation)},
        code=("ops", "data", "models", "training", "engine/selection.py", "seeds.py"),
    )
    return saved["model"].to(model.device)


def _train(model: Tensor, trainer: Trainer, participation: float) -> Tensor:
    nobody = torch.zeros(len(trainer.samples), dtype=torch.bool, device=model.device)
    count = selection.share_of(len(nobody), participation)
    # Negative numbers keep these draws apart from those of the run's own rounds.
    for round in range(-1, -trainer.settings.warmup_rounds - 1, -1):
        ids = selection.draw_participants(nobody, count, trainer.seed, round, "random")
        total = torch.zeros_like(model, dtype=torch.float64)
        for block in memory.blocks(count, 12 * len(model)):
            trained = trainer.train(model.expand(len(ids[block]), -1), ids[block], round, Recipe())
            total += trained.sum(0, dtype=torch.float64)
        model = (total / count).float()
        if not model.isfinite().all():
            raise InputError(f"the warm-up diverged in its round {-round}: lower train.learning_rate.")
    return model
