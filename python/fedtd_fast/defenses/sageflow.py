"""Sageflow (Park et al., NeurIPS 2021): drops models that are unsure on the server's data, and weighs by loss."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import threads
from fedtd_fast.defenses.base import Defense, Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, validation
from fedtd_fast.settings import Count, Positive


@dataclass
class Sageflow(Defense):
    """Rejects a mean entropy of `entropy`·ln(classes) or more, and weighs the rest by loss^-`delta`.

    The default is the authors' 2 nats on ten classes. The filter waits until the global model itself passes it: before
    that it would reject everyone, and training would never begin. `by_size` weighs by sample count too, as the paper
    does and its code does not.
    """

    needs = Needs.ROOT_DATA
    feature_names = ("entropy", "loss")

    entropy: Positive = 0.87
    """The mean entropy that is rejected, as a share of ln(classes). 0.87 is the authors' 2 nats on ten classes."""
    delta: Annotated[float, Field(ge=0, le=1e6)] = 5.0
    """A weight is the loss to the power of minus this."""
    root_size: Count = 1000
    """Samples in the root data."""
    by_size: bool = False
    """Weigh by sample count too, as the paper does and its code does not."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        assert setup.root is not None
        self._root = setup.root(self.root_size)

    def aggregate(self, round: Round) -> Verdict:
        classes = self.setup.layout.classes
        blocks = validation.model_blocks(round, len(self._root.labels) * classes)
        features = torch.cat([self._entropy_and_loss(models) for models in blocks])
        limit = self.entropy * math.log(classes)
        accepted = (features[:, 0] < limit) | (self._entropy_and_loss(round.model[None])[0, 0] >= limit)
        with threads.limited_to(1):
            prior = combiners.size_shares(round, accepted) if self.by_size else accepted.double()
            merit = prior.log() - self.delta * features[:, 1].clamp(min=torch.finfo().tiny).log()
            weights = merit.softmax(0).nan_to_num()
        return combiners.weighted_sum(round, weights, accepted, features)

    def _entropy_and_loss(self, models: Tensor) -> Tensor:
        logits, labels = self._root.logits(models), self._root.labels
        with threads.limited_to(1):
            logs = validation.log_probabilities(logits)
            of_truth = logs.gather(2, labels.expand(len(logs), -1)[..., None])[..., 0]
            return -torch.stack([(logs.exp() * logs).sum(2).mean(1), of_truth.mean(1)], 1)
