"""Bucketing (Karimireddy et al., ICLR 2022): the updates are shuffled, and each small group becomes its mean."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.defenses.base import Defense, Filtered, Needs, Round, Setup
from fedtd_fast.defenses.parts import mixing
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Count

NEEDS_OF_CLIENTS = {
    Needs.REPORTS: "reads each client's report",
    Needs.VALIDATORS: "has the round's clients validate each other",
    Needs.TRUE_ATTACKERS: "is told which clients attack",
    Needs.HISTORY: "follows each client from round to round",
}


@dataclass
class Bucketing(Defense):
    """A later stage sees each bucket as one client, and assumes as many attackers as before."""

    size: Count = 2
    """Updates in a bucket. The last bucket may hold fewer."""

    def for_later_stage(self, setup: Setup, later: Defense) -> Setup:
        needs = later.needs if getattr(later, "history_is_by_client", True) else later.needs & ~Needs.HISTORY
        if reason := next((reason for need, reason in NEEDS_OF_CLIENTS.items() if need in needs), None):
            raise InputError(
                f"{type(later).__name__} cannot stand behind bucketing: it {reason}, "
                "and a bucket is the mean of several clients who change in every round."
            )
        return replace(setup, participants=math.ceil(setup.participants / self.size))

    def filter_round(self, round: Round) -> Filtered:
        # Clients draw their places, so the order in which updates arrive does not matter.
        rng, device = seeds.torch_rng(self.setup.seed, "bucketing", round.number), round.clients.device
        order = torch.randperm(self.setup.clients, generator=rng).to(device)[round.clients].argsort()
        bucket = order.argsort() // self.size
        members = bucket.bincount()
        share = 1 / members[bucket].double()

        def weights(rows: slice) -> Tensor:
            return (torch.arange(rows.start, rows.stop, device=device)[:, None] == bucket) * share

        updates = mixing.mixed(round.updates, len(members), weights)
        sizes = round.sizes.new_zeros(len(members)).index_add_(0, bucket, round.sizes)
        buckets = Round(round.number, round.model, updates, round.clients[order[:: self.size]], sizes)
        return Filtered(buckets, lambda later: later[bucket] * share)
