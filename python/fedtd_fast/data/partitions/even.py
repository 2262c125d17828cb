"""Partitions that deal items, or whole groups of them, evenly and at random."""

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
    """The last client's deviation. The others' rise evenly from 0."""

    def noise_levels(self, clients: int) -> np.ndarray:
        return np.linspace(0, self.sigma, clients)


class Natural(Partition):
    def assign(self, pool: Pool, rng: np.random.Generator) -> np.ndarray:
        if pool.groups is None:
            raise InputError(
                "the partition 'natural' needs writers or states, as mnist, femnist and loan record, or a client "
                "column in your own data (data.client_column). Without them, use the partition 'dirichlet'."
            )
        present, group = np.unique(pool.groups[pool.items], return_inverse=True)
        if pool.clients > len(present):
            what = "of the data's own clients" if pool.group_names else "writer or state"
            raise InputError(
                f"the partition 'natural' keeps each {what} whole, and the data have only {len(present):,} for "
                f"{pool.clients:,} clients. Use at most {len(present):,} clients."
            )
        if pool.group_names and pool.clients == len(present):
            pool.client_names.extend(pool.group_names[number] for number in present)
            return group
        if pool.group_names:
            pool.notes.append(f"The data's own {len(present):,} clients were merged at random into {pool.clients:,}.")
        return at_random(even_sizes(len(present), pool.clients), rng)[group]
