"""Clean FedAvg rounds that precede the run. They are trained once, and shared by every attack and defense."""

from dataclasses import asdict, replace

import torch
from torch import Tensor

from fedtd_fast import cache, memory
from fedtd_fast.config import share_of
from fedtd_fast.engine import selection
from fedtd_fast.errors import InputError
from fedtd_fast.models.own import is_own
from fedtd_fast.tasks.task import Task


def warmed_up(task: Task, fingerprint: str) -> Tensor:
    """The model that the first round starts from. `fingerprint` is the dataset's."""
    config, train = task.config, task.train
    # Nothing identifies the code of a user's module.
    if not train.warmup_rounds or is_own(config.model):
        return _trained(task)
    inputs = {
        "data": [fingerprint, task.identity()],
        "model": [task.model_name, task.model_settings],
        "train": [asdict(task.plain.schedule), repr(task.plain.objective), train.warmup_rounds],
        "trainer": [task.trainer.name, *(getattr(train, name, None) for name in ("batched", "bfloat16"))],
        "run": [config.seed, config.participation, task.model.device.type],
    }
    code = ("ops", "data", "models", "training", "engine/selection.py", "engine/warmup.py", "seeds.py")
    return cache.cached("warm-up", inputs, lambda: {"model": _trained(task)}, code=code)["model"].to(task.model.device)


def _trained(task: Task) -> Tensor:
    model, has_data = task.model, task.sizes(task.clients) > 0
    count = share_of(len(has_data), task.config.participation)
    # Negative numbers keep these draws apart from those of the run's own rounds.
    for round in range(-1, -task.train.warmup_rounds - 1, -1):
        ids = selection.draw_participants(torch.zeros_like(has_data), count, task.config.seed, round, "random")
        ids, total = ids[has_data[ids]], torch.zeros_like(model, dtype=torch.float64)
        for block in memory.blocks(len(ids), 12 * len(model)):
            updates, _ = task.trainer.train(task.clients, ids[block], model[None], replace(task.plain, round=round))
            total += updates.weighted_sum(model.new_full((len(updates),), 1 / len(ids)))
        model = (model + total).float()
        if not model.isfinite().all():
            raise InputError(f"the warm-up diverged in its round {-round}: lower train.learning_rate.")
    return model
