"""Having clients' models run on clean data, within the memory budget."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.defenses.base import ReferenceData, Round, Setup
from fedtd_fast.ops.arrays import empty

ModelBlocks = Callable[[int], Iterator[Tensor]]


def draw_validators(round: Round, setup: Setup, most: int) -> list[int]:
    """The rows of the participants that validate: all of them, or `most` at random, so that the cost is not K²."""
    order = torch.randperm(len(round.clients), generator=seeds.torch_rng(setup.seed, "validators", round.number))
    return round.clients.argsort().cpu()[order[:most].sort().values].tolist()


def model_blocks(round: Round, output_size: int) -> Iterator[Tensor]:
    """The participants' models, so few at a time that there is room for `output_size` values from each."""
    return (_models(round, block) for block in _blocks(round, output_size))


def kept_model_blocks(round: Round) -> ModelBlocks:
    """`model_blocks` for many passes over one round. If all models fit a quarter of the budget, they are made once."""
    if 4 * len(round.updates) * len(round.model) > memory.budget() // 4:
        return functools.partial(model_blocks, round)
    models = _models(round, slice(None))
    return lambda output_size: (models[block] for block in _blocks(round, output_size))


def _blocks(round: Round, output_size: int) -> Iterator[slice]:
    # Copies of a quarter of the usual block are small enough for the allocator to reuse their memory.
    quarters = 4 if round.model.is_cpu else 1
    return memory.blocks(len(round.updates), quarters * (4 * len(round.model) + 16 * output_size))


def _models(round: Round, rows: slice) -> Tensor:
    out = empty(len(round.clients[rows]), len(round.model), device=round.model.device)
    first = rows.start or 0
    for block in memory.blocks(len(out), 4 * len(round.model)):
        updates = round.updates.run(slice(first + block.start, first + block.stop))
        torch.add(updates.columns(0, len(round.model)), round.model, out=out[block])
    return out


def log_probabilities(logits: Tensor) -> Tensor:
    """In float64, and finite even where a model is so large that its logits have overflowed."""
    return logits.nan_to_num().double().log_softmax(-1)


def class_means(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Averages the last axis, which has one value per sample, within each class. A class with no samples gets 0."""
    members = torch.nn.functional.one_hot(labels, classes).to(values)
    return values @ members / members.sum(0).clamp(min=1)


def root_update(root: ReferenceData, round: Round, state: dict[str, Tensor]) -> Tensor:
    """Where clients keep their moments, the server keeps its own in `state`, so that its update is of their kind."""
    kept = {key.removeprefix("root/"): value.clone() for key, value in state.items() if key.startswith("root/")}
    update = root.update(round.model, round.number, kept)
    state |= {f"root/{key}": value for key, value in kept.items()}
    return update.nan_to_num(0, 0, 0)
