"""Partitions that deal items, or whole writers and states, evenly and at random."""

from dataclasses import dataclass

import numpy as np

from fedtd_fast.data.partitions.base import Partition, Pool, at_random, even_sizes
from fedtd_fast.errors import InputError
from fedtd_fast.settings import NonNegative


class Iid(Partition):
    def assign(self, pool: Pool, rng: np.random.Generator) -> np.ndarray:
        return at_random(even_sizes(len(pool), pool.clients), rng)


@dataclass
class Noise(Iid):
    """Feature skew: the deviation of the clients' Gaussian noise rises evenly from 0 to `sigma`."""

    kinds = ("image", "table")

    sigma: NonNegative = 0.1

    def noise_levels(self, clients: int) -> np.ndarray:
        return np.linspace(0, self.sigma, clients)


class Natural(Partition):
    kinds = ("image", "table")

    def assign(self, pool: Pool, rng: np.random.Generator) -> np.ndarray:
        if pool.groups is None:
            raise InputError(
                "the partition 'natural' needs writers or states, which only mnist, femnist and loan record. "
                "Use one of those, or the partition 'dirichlet'."
            )
        names, group = np.unique(pool.groups[pool.items], return_inverse=True)
        if pool.clients > len(names):
            raise InputError(
                f"the partition 'natural' keeps each writer or state whole, and the data have only {len(names):,} for "
                f"{pool.clients:,} clients. Use at most {len(names):,} clients."
            )
        return at_random(even_sizes(len(names), pool.clients), rng)[group]
