"""Label and quantity skew, after Li, Diao, Chen and He, "Federated Learning on Non-IID Data Silos" (ICDE 2022)."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from fedtd_fast import memory
from fedtd_fast.data.partitions.base import NOBODY, Partition, Pool, at_random, even_sizes, ranks_within
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Count

PUBLISHED_MIN_SIZE = 10
# A Dirichlet split is drawn at most this often, and less often once that would pass this many shares in all.
MAX_ATTEMPTS = 100
MAX_SHARES = 1_000_000


@dataclass
class Classes(Partition):
    """Client i holds class i mod C and `classes` − 1 others. Each class is cut evenly among its holders."""

    classes: Count = 2
    """How many. Client i holds class i mod C, and others at random."""

    def assign(self, pool: Pool, rng: np.random.Generator) -> np.ndarray:
        members = _members_of_classes(pool, rng)
        if self.classes > len(members):
            raise InputError(
                f"partition.classes is {self.classes}, but the data have {len(members)}. Use at most that."
            )
        memory.require(20 * pool.clients * len(members), "drawing each client's classes")
        preference = rng.random((pool.clients, len(members)))
        preference[np.arange(pool.clients), np.arange(pool.clients) % len(members)] = -1
        holds = np.zeros(preference.shape, bool)
        np.put_along_axis(holds, preference.argpartition(self.classes - 1)[:, : self.classes], True, axis=1)

        owner = np.full(len(pool), NOBODY)
        for items, holders in zip(members, map(np.flatnonzero, holds.T), strict=True):
            if len(holders) > len(items):
                # Enough whatever the draw: every client holds the rarest class, or with one class each, every C-th.
                enough = min(map(len, members)) * (len(members) if self.classes == 1 else 1)
                raise InputError(
                    f"the partition 'classes' must cut a class of {len(items):,} among {len(holders):,} clients. "
                    f"Use fewer clients ({enough:,} always works), or the partition 'dirichlet'."
                )
            if len(holders):
                owner[items] = np.repeat(holders, even_sizes(len(items), len(holders)))
        if unheld := int((~holds.any(0)).sum()):
            pool.notes.append(f"No client drew {unheld} of the {len(members)} classes, so no client has their data.")
        return owner


@dataclass
class _Concentrated(Partition):
    alpha: Annotated[float, Field(ge=1e-6, le=1e9)] = 0.5
    """The Dirichlet's concentration. Lower is more skewed."""
    min_size: Count | None = None
    """The least that a client gets. Unset, 10, or half the mean size if that is less."""

    def _resolve_min_size(self, pool: Pool) -> int:
        mean = len(pool) // pool.clients
        if self.min_size is None:
            self.min_size = min(PUBLISHED_MIN_SIZE, max(1, mean // 2))
        if self.min_size > mean:
            raise InputError(
                f"{pool.clients:,} clients cannot each hold {self.min_size:,} of {len(pool):,} items. "
                f"Set partition.min_size to {mean:,} or less, or use fewer clients."
            )
        return self.min_size


class Dirichlet(_Concentrated):
    """Each class in turn is shared by a Dirichlet draw among the clients that are still below the mean size."""

    def assign(self, pool: Pool, rng: np.random.Generator) -> np.ndarray:
        least, members = self._resolve_min_size(pool), _members_of_classes(pool, rng)
        memory.require(8 * pool.clients * len(members), "drawing each client's share of each class")
        for _ in range(np.clip(MAX_SHARES // (pool.clients * len(members)), 1, MAX_ATTEMPTS)):
            counts = self._draw_counts(list(map(len, members)), pool.clients, rng)
            if counts.sum(0).min() >= least:
                break
        owner, label = np.empty((2, len(pool)), np.int64)
        for number, (items, row) in enumerate(zip(members, counts, strict=True)):
            owner[items], label[items] = np.repeat(np.arange(pool.clients), row), number

        missing = (least - counts.sum(0)).clip(0)
        if missing.any():
            moved = rng.choice(np.flatnonzero(ranks_within(owner, rng) >= least), missing.sum(), replace=False)
            # In order of class, so that a client which is topped up stays skewed.
            receivers = rng.permutation(pool.clients)
            owner[moved[label[moved].argsort(kind="stable")]] = np.repeat(receivers, missing[receivers])
            pool.notes.append(
                f"No Dirichlet draw gave every client {least} items, so {len(moved):,} of {len(pool):,} were moved to "
                f"the {np.count_nonzero(missing):,} that fell short."
            )
        return owner

    def _draw_counts(self, class_sizes: list[int], clients: int, rng: np.random.Generator) -> np.ndarray:
        counts, held = np.zeros((len(class_sizes), clients), np.int64), np.zeros(clients, np.int64)
        mean = sum(class_sizes) / clients
        for row, size in zip(counts, class_sizes, strict=True):
            # The same law as a draw over all clients that is then renormalised, but it cannot divide by zero.
            below = np.flatnonzero(held < mean)
            row[below] = _dirichlet_sizes(size, len(below), self.alpha, rng)
            held += row
        return counts


class Quantity(_Concentrated):
    """Every client gets `min_size` items, and one Dirichlet draw shares out the rest."""

    def assign(self, pool: Pool, rng: np.random.Generator) -> np.ndarray:
        least = self._resolve_min_size(pool)
        return at_random(least + _dirichlet_sizes(len(pool) - least * pool.clients, pool.clients, self.alpha, rng), rng)


def _dirichlet_sizes(total: int, parts: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    ends = rng.dirichlet(np.full(parts, alpha)).cumsum()
    return np.diff((ends / ends[-1] * total).astype(np.int64), prepend=0)


def _members_of_classes(pool: Pool, rng: np.random.Generator) -> list[np.ndarray]:
    """The shuffled items of each class that occurs. An unlabelled node goes with a class drawn at random."""
    labels = pool.labels[pool.items]
    unlabelled = labels < 0
    if not (pool.labels >= 0).any():
        raise InputError("this partition deals by class, but the data have no labels. Use louvain, metis or iid.")
    labels[unlabelled] = rng.choice(pool.labels[pool.labels >= 0], unlabelled.sum())
    order = rng.permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
