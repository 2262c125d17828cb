"""Nearest-neighbour mixing (Allouah et al., AISTATS 2023): each update becomes the mean of the K − f nearest to it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtd_fast import memory, threads
from fedtd_fast.defenses.base import Filtered, Round, Setup
from fedtd_fast.defenses.parts import metrics, mixing, numerics, pairwise
from fedtd_fast.defenses.parts.limits import CountingDefense


@dataclass
class NNM(CountingDefense):
    """An update is among its own nearest. Alone, the filter is followed by the mean."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        self.require_participants("NNM", 2, 1)
        pairwise.require_room(setup.participants, "NNM")

    def filter_round(self, round: Round) -> Filtered:
        count, vectors = len(round.updates), metrics.updates(round)
        nearest, distances = count - self.tolerated(count, 2, 1), vectors.pairwise(vectors.squared_distances)

        def weights(rows: slice) -> Tensor:
            return numerics.largest(-distances.rows(rows), nearest).double() / nearest

        @threads.limited_to(1)
        def sources(later: Tensor) -> Tensor:
            return sum(
                (later[rows] @ weights(rows) for rows in memory.blocks(count, 8 * count)), torch.zeros_like(later)
            )

        return Filtered(replace(round, updates=mixing.mixed(round.updates, count, weights)), sources)
