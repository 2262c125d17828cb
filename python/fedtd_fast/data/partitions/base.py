"""What every partition is given and what it returns. Items are a graph's nodes, whole graphs or samples."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import scipy.sparse

from fedtd_fast import memory, seeds
from fedtd_fast.config import Kind
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Index, ShareBelowOne

NOBODY = -1
EVERYBODY = -2


@dataclass(frozen=True, eq=False)
class Pool:
    """The items to deal. `labels`, `groups` and `adjacency` cover the whole dataset, and `items` indexes them.

    `group_names` is empty unless the groups are the user's own clients.
    """

    items: np.ndarray
    clients: int
    seed: int
    labels: np.ndarray
    groups: np.ndarray | None = None
    adjacency: scipy.sparse.csr_array | None = None
    group_names: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    client_names: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.items)


@dataclass(frozen=True, eq=False)
class Deal:
    """Client k holds `items[ptr[k]:ptr[k + 1]]`, ascending. `owner` gives the client of each item of the dataset."""

    items: np.ndarray
    ptr: np.ndarray
    owner: np.ndarray
    notes: tuple[str, ...]
    client_names: tuple[str, ...] = ()

    def holders(self) -> np.ndarray:
        """The client of each entry of `items`."""
        return np.repeat(np.arange(len(self.ptr) - 1), np.diff(self.ptr))


@dataclass
class Partition(ABC):
    """Its fields are the `partition.*` settings. `assign` fills in those that are `None`, but for `seed`.

    With `one_hop`, a client also gets unlabelled copies of its nodes' neighbours on other clients. A `seed` replaces
    the run's in dealing the items and in splitting them into training and test data.
    """

    kinds: ClassVar[tuple[Kind, ...]] = ("graph", "whole-graph", "image", "table")

    overlap: ShareBelowOne = 0.0
    """This share of the data is drawn first, and given to every client."""
    one_hop: bool = field(default=False, kw_only=True)
    """A client also gets unlabelled copies of its nodes' neighbours, so no edge is lost. That shares their features.
    Copies of test nodes stay hidden in training."""
    seed: Index | None = field(default=None, kw_only=True)
    """Holds the clients' data and their split fixed, while `--seed` varies the attackers, the model and the
    training."""

    @abstractmethod
    def assign(self, pool: Pool, rng: np.random.Generator) -> np.ndarray:
        """The client of each item of the pool, or `NOBODY`. Every client gets at least one."""

    def noise_levels(self, clients: int) -> np.ndarray:
        return np.zeros(clients)

    def deal(
        self,
        labels: np.ndarray,
        clients: int,
        seed: int,
        *,
        item_bytes: int,
        groups: np.ndarray | None = None,
        adjacency: scipy.sparse.csr_array | None = None,
        group_names: tuple[str, ...] = (),
        what: str = "samples",
    ) -> Deal:
        """Gives a share `overlap` of the items to every client, and each of the others to one."""
        if self.one_hop and adjacency is None:
            raise InputError("partition.one_hop is for the nodes of one graph: no edge joins these data's clients.")
        total, what = len(labels), what if adjacency is None else "nodes"
        shared = seeds.numpy_rng(seed, "overlap").choice(total, int(self.overlap * total + 1e-9), replace=False)
        if clients > (left := total - len(shared)):
            have = f"{left:,} {what}" + (" outside the overlap" if len(shared) else "")
            raise InputError(f"there are more clients ({clients:,}) than the {have}. Use at most {left:,} clients.")
        if len(shared):
            memory.require(clients * len(shared) * item_bytes, f"copying {len(shared):,} {what} to {clients:,} clients")

        owner = np.full(total, NOBODY)
        owner[shared] = EVERYBODY
        pool = Pool(np.flatnonzero(owner == NOBODY), clients, seed, labels, groups, adjacency, group_names)
        owner[pool.items] = self.assign(pool, seeds.numpy_rng(seed, "partition"))

        private = np.flatnonzero(owner >= 0)
        keys = np.concatenate(
            [owner[private] * total + private, (np.arange(clients)[:, None] * total + shared).ravel()]
        )
        keys.sort()
        ptr = np.searchsorted(keys, np.arange(clients + 1) * total)
        return Deal(keys % total, ptr, owner, tuple(pool.notes), tuple(pool.client_names))


def even_sizes(total: int, parts: int) -> np.ndarray:
    return total // parts + (np.arange(parts) < total % parts)


def at_random(sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Owners in random order, with `sizes[k]` items for client k."""
    return rng.permutation(np.repeat(np.arange(len(sizes)), sizes))


def ranks_within(groups: np.ndarray, rng: np.random.Generator | None = None) -> np.ndarray:
    """Each item's place among those of its group (numbered from 0): in their own order, or in a random one."""
    count = len(groups)
    order = np.arange(count) if rng is None else rng.permutation(count)
    keys = np.sort(groups[order].astype(np.int64) * count + np.arange(count))
    sizes = np.bincount(groups)
    ranks = np.empty(count, np.int64)
    ranks[order[keys % max(1, count)]] = np.arange(count) - np.repeat(sizes.cumsum() - sizes, sizes)
    return ranks
