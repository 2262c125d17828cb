"""Having clients' models run on clean data, within the memory budget."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.defenses.base import Round, Setup


def draw_validators(round: Round, setup: Setup, most: int) -> list[int]:
    """The rows of the participants that validate: all of them, or `most` at random, so that the cost is not K²."""
    order = torch.randperm(len(round.clients), generator=seeds.torch_rng(setup.seed, "validators", round.number))
    return round.clients.argsort().cpu()[order[:most].sort().values].tolist()


def model_blocks(round: Round, output_size: int) -> Iterator[Tensor]:
    """The participants' models, so few at a time that there is room for `output_size` values from each."""
    for block in memory.blocks(len(round.updates), 4 * len(round.model) + 16 * output_size):
        yield round.model + round.updates.rows(torch.arange(block.start, block.stop, device=round.model.device))


def log_probabilities(logits: Tensor) -> Tensor:
    """In float64, and finite even where a model is so large that its logits have overflowed."""
    return logits.nan_to_num().double().log_softmax(-1)


def class_means(values: Tensor, labels: Tensor, classes: int) -> Tensor:
    """Averages the last axis, which has one value per sample, within each class. A class with no samples gets 0."""
    members = torch.nn.functional.one_hot(labels, classes).to(values)
    return values @ members / members.sum(0).clamp(min=1)
