"""No defense: FedAvg (McMahan et al. 2017), as the plain mean that both papers use."""

from dataclasses import dataclass

import torch

from fedtd_fast.defenses.base import Defense, Round, Verdict


@dataclass
class FedAvg(Defense):
    def aggregate(self, round: Round) -> Verdict:
        weights = torch.full((len(round.updates),), 1 / len(round.updates), device=round.model.device)
        return Verdict(round.model + round.updates.weighted_sum(weights), weights)
