"""Clients made of communities, after Liu et al., "Bkd-FedGNN" (2023), with a slack that shrinks for small clients."""

from dataclasses import dataclass
from importlib import metadata

import numpy as np
import scipy.sparse
import torch

from fedtd_fast import cache, seeds
from fedtd_fast.data.partitions.base import NOBODY, Partition, Pool, ranks_within
from fedtd_fast.data.sources import digest
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Index, Positive

PUBLISHED_SLACK = 40


@dataclass
class Louvain(Partition):
    """With t items per client, communities are cut into pieces of t − `slack`, and no client passes t + `slack`."""

    kinds = ("graph",)

    resolution: Positive = 1.0
    """Higher gives smaller communities."""
    slack: Index | None = None
    """How far a client's size may pass the mean. Unset, the lesser of 40 and ⌊N/4K⌋."""

    def assign(self, pool: Pool, rng: np.random.Generator) -> np.ndarray:
        target = len(pool) // pool.clients
        if self.slack is None:
            self.slack = min(PUBLISHED_SLACK, target // 4)
        if self.slack >= target:
            raise InputError(f"partition.slack must be below the {target:,} nodes per client, but is {self.slack:,}.")
        community = communities(pool.adjacency, self.resolution, pool.seed)[pool.items]
        return deal_communities(community, pool.clients, self.slack)


def communities(adjacency: scipy.sparse.csr_array, resolution: float, seed: int) -> np.ndarray:
    def detect() -> dict[str, torch.Tensor]:
        # This implementation is sequential, so a seed gives one answer at any thread count.
        from sknetwork import clustering

        state = seeds.key(seed, "louvain") % 2**32
        louvain = clustering.Louvain(
            resolution, "newman", shuffle_nodes=True, return_probs=False, return_aggregate=False, random_state=state
        )
        return {"community": torch.from_numpy(louvain.fit_predict(scipy.sparse.csr_matrix(adjacency, dtype=float)))}

    if not adjacency.nnz:
        return np.arange(adjacency.shape[0])
    inputs = {"graph": digest(adjacency.indptr, adjacency.indices), "resolution": resolution, "seed": seed}
    inputs["library"] = metadata.version("scikit-network")
    return cache.cached("louvain", inputs, detect, code=["data/partitions"])["community"].numpy()


def deal_communities(community: np.ndarray, clients: int, slack: int) -> np.ndarray:
    total = len(community)
    longest = total // clients - slack
    pieces_in = -(-np.bincount(community) // longest)
    piece = (pieces_in.cumsum() - pieces_in)[community] + ranks_within(community) // longest
    owner = _rotate(np.bincount(piece), clients, total // clients + slack)[piece]

    # Pieces that fit on no client are poured, one after another, into the clients that are below the mean.
    waiting = np.flatnonzero(owner == NOBODY)
    room = (-(-total // clients) - np.bincount(owner[owner != NOBODY], minlength=clients)).clip(0)
    owner[waiting[piece[waiting].argsort(kind="stable")]] = np.repeat(np.arange(clients), room)[: len(waiting)]
    return owner


def _rotate(sizes: np.ndarray, clients: int, capacity: int) -> np.ndarray:
    """Deals pieces in turn, largest first, passing over clients without room. It makes O(capacity) laps."""
    order = np.argsort(-sizes, kind="stable")
    owner = np.full(len(sizes), NOBODY)
    owner[order[:clients]] = np.arange(clients)
    loads, turn, too_large = sizes[order[:clients]].tolist(), 0, capacity + 1
    for piece, size in zip(order[clients:].tolist(), sizes[order[clients:]].tolist(), strict=True):
        if size >= too_large:
            continue
        fitting = (step for step in range(turn, turn + clients) if loads[step % clients] + size <= capacity)
        if (step := next(fitting, None)) is None:
            too_large = size
        else:
            owner[piece], turn = step % clients, step + 1
            loads[step % clients] += size
    return owner
