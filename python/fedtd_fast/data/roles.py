"""Splits each client's labelled nodes, or graphs, into those for training, validation and test."""

import numpy as np

from fedtd_fast import seeds
from fedtd_fast.data.client_graphs import UNLABELLED, Role
from fedtd_fast.data.partitions.base import EVERYBODY, Deal, ranks_within
from fedtd_fast.data.sources import GraphSource
from fedtd_fast.data.splits import TEST
from fedtd_fast.errors import InputError

_IN_ORDER = np.array([Role.TRAIN, Role.VALIDATION, TEST, Role.UNUSED], np.uint8)


def draw_roles(
    deal: Deal, labels: np.ndarray, source: GraphSource, seed: int, given: np.ndarray | None = None
) -> np.ndarray:
    """One role per entry of `deal.items`. `given` is the dataset's own split. Fills in `source.rounding`."""
    holders, labelled, item = deal.holders(), labels[deal.items] != UNLABELLED, source.item
    if source.split == "random":
        roles, advice = (
            _drawn(deal, labelled, source, seed),
            f"Use fewer clients, more labelled {item}s, or data.rounding=random.",
        )
    elif given is None:
        raise InputError("data.split is 'given', but these data have no split of their own that we can read.")
    elif given.shape != labels.shape:
        raise InputError(f"the split must have one value for each of {len(labels):,} {item}s, not shape {given.shape}.")
    else:
        roles, advice = given[deal.items] * labelled, "The given split must name some that have labels."

    test = np.flatnonzero(roles == TEST)
    if not len(test) or Role.TRAIN not in roles:
        raise InputError(f"no client has a {'training' if len(test) else 'test'} {item}. {advice}")
    if source.test_split == "halves":
        lower = ranks_within(holders[test]) < (np.bincount(holders[test]) // 2)[holders[test]]
        if not lower.any():
            raise InputError(
                f"data.test_split=halves needs a client with two test {item}s. Use fewer clients, or 'all'."
            )
        roles[test] = np.where(lower, Role.CLEAN_TEST, Role.ATTACK_TEST)
    return roles


def _drawn(deal: Deal, labelled: np.ndarray, source: GraphSource, seed: int) -> np.ndarray:
    rng, holders = seeds.numpy_rng(seed, "roles"), deal.holders()
    # The nodes that all clients hold are split once, as if they were one more client's.
    common = labelled & (deal.owner[deal.items] == EVERYBODY) & (source.shared_roles == "same")
    own, block = labelled & ~common, np.count_nonzero(common[: deal.ptr[1]])
    clients = len(deal.ptr) - 1
    drawn = _split(np.concatenate([np.full(block, clients), holders[own]]), source, rng)
    roles = np.zeros(len(holders), np.uint8)
    roles[common], roles[own] = np.tile(drawn[:block], clients), drawn[block:]
    return roles


def _split(groups: np.ndarray, source: GraphSource, rng: np.random.Generator) -> np.ndarray:
    shares = [source.train_share, source.validation_share, source.test_share]
    # The small term keeps a product such as 0.29 × 100 from rounding down to 28.
    exact = np.outer(shares, np.bincount(groups)) + 1e-9
    if source.rounding is None:
        starved = (np.floor(exact).sum(1) < exact.sum(1) / 2)[[0, 2]].any()
        source.rounding = "random" if starved else "down"
    ranks = ranks_within(groups, rng)
    if source.rounding == "down":
        ends = np.floor(exact).cumsum(0)
    else:
        ends = np.floor(exact.cumsum(0) + rng.random(exact.shape[1]))
    return _IN_ORDER[sum(ranks >= end[groups] for end in ends)]
