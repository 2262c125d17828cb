"""Bulyan (El Mhamdi et al., ICML 2018): repeated Krum picks K − 2f updates, and each coordinate averages the K − 4f of
their values that are nearest to the median."""

from dataclasses import dataclass

import numpy as np
import torch

from fedtd_fast import memory
from fedtd_fast.defenses.base import Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, metrics
from fedtd_fast.defenses.parts.limits import CountingDefense
from fedtd_fast.defenses.parts.pairwise import Pairwise, require_room
from fedtd_fast.ops.order_statistics import column_cores, sorted_keys


@dataclass
class Bulyan(CountingDefense):
    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        self.require_participants("Bulyan", 4, 3)
        require_room(setup.participants, "Bulyan")

    def aggregate(self, round: Round) -> Verdict:
        attackers, vectors = self.tolerated(len(round.updates), 4, 3), metrics.updates(round)
        chosen = _repeated_krum(vectors.pairwise(vectors.squared_distances), attackers)
        accepted = torch.from_numpy(chosen).to(round.model.device)
        positions = accepted.nonzero().flatten()
        means = [column_cores(block, positions, 2 * attackers) for _, block in round.updates.column_blocks()]
        return Verdict(round.model + torch.cat(means), combiners.shares(accepted), accepted)


def _repeated_krum(squares: Pairwise, attackers: int) -> np.ndarray:
    """Flags the winners. Scores are summed afresh whenever the neighbours have halved, so rounding never builds up,
    or sooner if the budget has no room for more."""
    chosen = np.zeros(len(squares), dtype=bool)
    while (left := np.flatnonzero(~chosen)).size > 2 * attackers:
        neighbors = max(1, left.size - attackers - 2)
        room = memory.budget() // 4 // (8 * left.size)
        picks = min(max(1, min(neighbors // 2, room)), left.size - 2 * attackers)
        chosen[left[_winners(squares, left, neighbors, picks)]] = True
    return chosen


def _winners(squares: Pairwise, left: np.ndarray, neighbors: int, picks: int) -> list[int]:
    """Krum's next winners among `left`, in O(K) each: a pick costs every score one neighbour, the winner or else its
    farthest. So only each client's `picks` farthest neighbours need be held.

    A key is a distance whose last bits, far below its precision, are the neighbour's number. Keys never tie.
    """
    everyone, number = np.arange(len(left)), (1 << len(squares).bit_length()) - 1

    def distance(keys: np.ndarray) -> np.ndarray:
        return (keys & ~number).view(np.float64)

    scores, outer = np.empty(len(left)), np.empty((len(left), picks), np.int64)
    # An eighth of a block: the sort needs many rows at once, and their copies should reuse their memory.
    for run in memory.blocks(len(squares), 64 * len(squares)):
        own, block = everyone[slice(*left.searchsorted([run.start, run.stop]))], squares.rows(run)
        keys = block.cpu().numpy()[left[own] - run.start].take(left, 1).view(np.int64)
        keys &= ~number
        keys |= everyone
        keys[np.arange(len(own)), own] = 0  # Its distance to itself comes first.
        keys = sorted_keys(torch.from_numpy(keys)).numpy()
        scores[own], outer[own] = distance(keys[:, : neighbors + 1]).sum(1), keys[:, : neighbors + 1][:, -picks:]

    farthest, gone = np.full(len(left), picks - 1), np.zeros(len(left), dtype=bool)
    limits, winners = outer[:, -1].copy(), [int(scores.argmin())]
    while len(winners) < picks:
        winner = winners[-1]
        gone[winner], scores[winner] = True, np.inf
        to_winner = squares[left[winner]][left].view(np.int64) & ~number | winner
        scores -= distance(np.minimum(to_winner, limits))
        rows = np.flatnonzero((to_winner >= limits) & ~gone)
        while rows.size:
            farthest[rows] -= 1
            limits[rows] = outer[rows, farthest[rows]]
            rows = rows[gone[limits[rows] & number]]
        winners.append(int(scores.argmin()))
    return winners
