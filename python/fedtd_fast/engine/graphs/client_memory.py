"""What graph clients keep from one round to the next. It lies in the task's state, so it is checkpointed."""

from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.ops.objectives import Moments
from fedtd_fast.training.trainer import Lesson, Trainer
from fedtd_fast.updates import Updates


def recalled(
    lesson: Lesson, state: dict[str, Tensor], clients: int, trainer: Trainer, ids: Tensor, starts: Tensor
) -> Lesson:
    """The lesson with the clients' moments, if its optimiser keeps any, and their previous models, if `state` does."""
    if lesson.schedule.keeps_moments:
        if "moments" not in state:
            memory.require(
                8 * clients * trainer.moments_width, f"train.optimizer={lesson.schedule.optimizer}, for all clients,"
            )
            blank = Moments.zeros(clients, trainer.moments_width, ids.device)
            state.update(moments=blank.values, moment_steps=blank.steps)
        lesson = replace(lesson, moments=Moments(state["moments"], state["moment_steps"]))
    if "previous" in state:
        newcomers = ~state["has_previous"][ids]
        state["previous"][ids[newcomers]] = starts[newcomers] if len(starts) > 1 else starts
        lesson = replace(lesson, previous=state["previous"])
    return lesson


def room_for_previous(clients: int, model: Tensor) -> dict[str, Tensor]:
    memory.require(4 * clients * len(model), "keeps_previous_model, which stores a model for every client,")
    flags = torch.zeros(clients, dtype=torch.bool, device=model.device)
    return {"previous": model.new_zeros(clients, len(model)), "has_previous": flags}


def keep_previous(state: dict[str, Tensor], ids: Tensor, starts: Tensor, updates: Updates) -> None:
    """A client whose training diverged keeps what it had."""
    if "previous" not in state:
        return
    for block in memory.blocks(len(ids), 8 * updates.shape[1]):
        trained = updates.run(block).columns(0, updates.shape[1]) + (starts[block] if len(starts) > 1 else starts)
        finite = trained.sum(1).isfinite()
        state["previous"][ids[block][finite]] = trained[finite]
        state["has_previous"][ids[block][finite]] = True
