"""Bulyan (El Mhamdi et al., ICML 2018): repeated Krum picks K − 2f updates, and each coordinate averages the K − 4f of
their values that are nearest to the median."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtd_fast.defenses.base import Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, metrics, numerics
from fedtd_fast.defenses.parts.limits import CountingDefense, require_pairwise


@dataclass
class Bulyan(CountingDefense):
    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        self.require_participants("Bulyan", 4, 3)
        require_pairwise(setup, "Bulyan", matrices=5)

    def aggregate(self, round: Round) -> Verdict:
        attackers, vectors = self.tolerated(len(round.updates), 4, 3), metrics.updates(round)
        squares = vectors.matrix(vectors.squared_distances).cpu().numpy()
        # Two clients that are each other's nearest must tie exactly.
        squares = np.minimum(squares, squares.T)
        accepted = torch.from_numpy(_repeated_krum(squares, attackers)).to(round.model.device)
        positions = accepted.nonzero().flatten()
        means = [
            _mean_around_median(block[positions, columns].T, 2 * attackers)
            for _, block in round.updates.column_blocks()
            for columns in numerics.cache_blocks(block.shape[1], 4 * len(block))
        ]
        return Verdict(round.model + torch.cat(means), combiners.shares(accepted), accepted)


def _repeated_krum(squares: np.ndarray, attackers: int) -> np.ndarray:
    """Flags the winners. Scores are summed afresh whenever the neighbours have halved, so rounding never builds up."""
    chosen = np.zeros(len(squares), dtype=bool)
    while (left := np.flatnonzero(~chosen)).size > 2 * attackers:
        neighbors = max(1, left.size - attackers - 2)
        picks = min(max(1, neighbors // 2), left.size - 2 * attackers)
        chosen[left[_winners(squares[np.ix_(left, left)], neighbors, picks)]] = True
    return chosen


def _winners(squares: np.ndarray, neighbors: int, picks: int) -> list[int]:
    """Krum's next winners, in O(K) each: a pick costs every score one neighbour, the winner or else its farthest."""
    everyone = np.arange(len(squares))
    np.fill_diagonal(squares, -1)
    order = squares.argsort(1)
    np.fill_diagonal(squares, 0)
    rank = np.empty(order.shape, dtype=np.int32)
    rank[everyone[:, None], order] = everyone
    scores = np.take_along_axis(squares, order[:, : neighbors + 1], 1).sum(1)
    farthest, gone = np.full(len(squares), neighbors), np.zeros(len(squares), dtype=bool)
    winners = [int(scores.argmin())]
    while len(winners) < picks:
        winner = winners[-1]
        gone[winner], scores[winner] = True, np.inf
        rows = np.flatnonzero(~gone)
        nearer = rank[rows, winner] < farthest[rows]
        scores[rows] -= squares[rows, np.where(nearer, winner, order[rows, farthest[rows]])]
        rows = rows[~nearer]
        while rows.size:
            farthest[rows] -= 1
            rows = rows[gone[order[rows, farthest[rows]]]]
        winners.append(int(scores.argmin()))
    return winners


def _mean_around_median(values: Tensor, dropped: int) -> Tensor:
    """Each row's mean without its `dropped` values farthest from the median. The rest are a run in sorted order."""
    ordered, count = numerics.sorted_rows(values).double(), values.shape[1]
    middle = (ordered[:, (count - 1) // 2, None] + ordered[:, count // 2, None]) / 2
    start = (middle - ordered[:, :dropped] > ordered[:, count - dropped :] - middle).sum(1, keepdim=True)
    kept = ordered.gather(1, start + torch.arange(count - dropped, device=values.device))
    return (numerics.row_sums(kept) / (count - dropped)).float()
