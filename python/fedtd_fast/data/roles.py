"""Draws which labelled nodes, graphs or samples are for training, for validation and for test."""

import numpy as np

from fedtd_fast import seeds
from fedtd_fast.data import copies
from fedtd_fast.data.client_graphs import UNLABELLED, Role
from fedtd_fast.data.partitions.base import EVERYBODY, Deal, ranks_within
from fedtd_fast.data.sources import GraphSource
from fedtd_fast.data.splits import TEST
from fedtd_fast.errors import InputError

_IN_ORDER = np.array([Role.TRAIN, Role.VALIDATION, TEST, Role.UNUSED], np.uint8)


def draw_roles(
    deal: Deal,
    labels: np.ndarray,
    source: GraphSource,
    seed: int,
    given: np.ndarray | None = None,
    first: np.ndarray | None = None,
) -> np.ndarray:
    """One role per entry of `deal.items`. Fills in `source.split` and `source.rounding`.

    `given` is the dataset's own split, if it is to be used. Otherwise item i takes the role of its copy `first[i]`.
    """
    holders, item = deal.holders(), source.item
    source.split = "random" if given is None else "given"
    if given is None:
        everyone = np.arange(len(labels))
        first = everyone if first is None else first
        if source.split_seed is None:
            roles = _drawn(deal, labels, source, seed, first)
        else:
            undivided = Deal(everyone, np.array([0, len(labels)]), np.zeros_like(everyone), ())
            roles = _drawn(undivided, labels, source, source.split_seed, first)[deal.items]
        advice = f"Use fewer clients, more labelled {item}s, or data.rounding=random."
    else:
        roles, advice = given[deal.items], f"None holds such a {item} of the data's own split (data.split)."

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


def drawn_test_set(
    strata: np.ndarray, first: np.ndarray, share: float, wanted: copies.Copies, purpose: str
) -> tuple[np.ndarray, list[str]]:
    """A mask of `share` of each stratum's samples, the same for every seed, and a note on copies."""

    def drawn(first: np.ndarray) -> np.ndarray:
        originals, places = np.unique(first, return_inverse=True)
        own = strata[originals]
        counts = np.floor(share * np.bincount(own) + 1e-9)
        return (ranks_within(own, seeds.numpy_rng(0, purpose)) < counts[own])[places]

    first, notes = copies.kept_together(first, wanted, bool(drawn(first).any()), "samples")
    return drawn(first), notes


def _drawn(deal: Deal, labels: np.ndarray, source: GraphSource, seed: int, first: np.ndarray) -> np.ndarray:
    rng, holders = seeds.numpy_rng(seed, "roles"), deal.holders()
    labelled, originals = labels[deal.items] != UNLABELLED, first[deal.items]
    # What has copies, or lies with all clients, is split once, as if it were one more client's.
    overlaps = deal.owner[deal.items] == EVERYBODY
    common = labelled & np.where(overlaps, source.shared_roles == "same", np.bincount(originals)[originals] > 1)
    own, (distinct, places) = labelled & ~common, np.unique(originals[common], return_inverse=True)
    drawn = _split(np.concatenate([np.full(len(distinct), len(deal.ptr) - 1), holders[own]]), source, rng)
    roles = np.zeros(len(holders), np.uint8)
    roles[common], roles[own] = drawn[places], drawn[len(distinct) :]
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
