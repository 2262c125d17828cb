"""A symmetric K x K matrix of comparisons between clients, and what defenses work out from one, a block at a time."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from fedtd_fast import memory, threads
from fedtd_fast.defenses.parts import numerics
from fedtd_fast.ops.arrays import empty
from fedtd_fast.updates.matrix_file import MatrixFile
from fedtd_fast.updates.spill_file import require_disk


def fits_in_memory(clients: int) -> bool:
    """Two such matrices at once, beside the round's updates. A tiny one is always held."""
    return clients <= numerics.LARGEST_FULL_DECOMPOSITION or 8 * clients**2 <= memory.budget() // 4


def require_room(clients: int, name: str, matrices: int = 1) -> None:
    """Refuses before any training if so many matrices would fit neither the memory budget nor the disk."""
    if not fits_in_memory(clients):
        require_disk(8 * matrices * clients**2, f"{name}'s comparisons of {clients:,} clients")


class Pairwise:
    """Held in memory if it fits, and otherwise in a temporary file. Only the half above the diagonal is computed.

    `tile(rows, first)` compares a run of clients with all from `first` on, in float64. `first` is the run's own start.
    In its place may come the whole matrix, if that is exactly symmetric.
    """

    def __init__(self, clients: int, device: torch.device, tile: Callable[[slice, int], Tensor] | Tensor) -> None:
        self._count, self.device = clients, device
        self._store: Tensor | MatrixFile
        if isinstance(tile, Tensor):
            self._store = tile
            return
        self._store = (
            empty(clients, clients, dtype=torch.float64, device=device)
            if fits_in_memory(clients)
            else MatrixFile(clients)
        )
        for rows in self._runs():
            values, height = tile(rows, rows.start), rows.stop - rows.start
            # Two clients that are each other's nearest must tie exactly.
            values[:, :height] = torch.minimum(values[:, :height], values[:, :height].T)
            self._write(rows.start, rows.start, values)
            self._write(rows.stop, rows.start, values[:, height:].T)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> np.ndarray:
        return self._on_host[row] if isinstance(self._store, Tensor) else self._store.read(slice(row, row + 1))[0]

    def rows(self, rows: slice) -> Tensor:
        """It may be a view: do not write to it."""
        if isinstance(self._store, Tensor):
            return self._store[rows]
        return torch.from_numpy(self._store.read(rows)).to(self.device)

    def blocks(self) -> Iterator[tuple[slice, Tensor]]:
        """All rows, on the CPU in runs that stay in its cache."""
        runs = numerics.cache_blocks(self._count, 8 * self._count) if self.device.type == "cpu" else self._runs()
        return ((rows, self.rows(rows)) for rows in runs)

    @threads.limited_to(1)
    def principal_components(self, *, standardize: bool = False) -> Tensor:
        """As `numerics.principal_components` of the rows, on request after `numerics.standardized`."""
        if self._count <= numerics.LARGEST_FULL_DECOMPOSITION:
            whole = self.rows(slice(0, self._count))
            return numerics.principal_components(numerics.standardized(whole) if standardize else whole)
        mean = self._column_means()
        deviation = (sum((block - mean).square_().sum(0) for _, block in self.blocks()) / self._count) ** 0.5
        varies = (deviation > numerics.ROUNDING * mean.abs()).to(mean)
        if not varies.any():
            return mean.new_zeros(self._count, 2)
        scale = numerics.ratio(varies, deviation) if standardize else varies

        def scatter_times(vector: Tensor) -> Tensor:
            weights, total = scale * vector, torch.zeros_like(vector)
            centre, weight = mean @ weights, mean.new_zeros(())
            for _, block in self.blocks():
                projected = block @ weights - centre
                total.addmv_(block.T, projected)
                weight += projected.sum()
            return scale * (total - weight * mean)

        values, axes = numerics.leading_eigenpairs(scatter_times, mean, 2, tolerance=1e-10)
        axes = scale[:, None] * axes
        points = torch.cat([block @ axes for _, block in self.blocks()]) - mean @ axes
        return numerics.coordinates(values, numerics.ratio(points, points.norm(dim=0)), 2)

    @threads.limited_to(1)
    def distances_between_rows(self) -> "Pairwise":
        """Takes each client's row as a point, and gives the Euclidean distances between those. It costs K³."""
        mean = self._column_means()
        squares = torch.cat([(block - mean).square_().sum(1) for _, block in self.blocks()])

        def tile(rows: slice, first: int) -> Tensor:
            own = self.rows(rows) - mean
            later = (run for run in self._runs() if run.start >= first)
            gaps = torch.cat([own @ (self.rows(run) - mean).T for run in later], 1)
            gaps.mul_(-2).add_(squares[first:]).add_(squares[rows, None])
            return gaps.masked_fill_(gaps <= numerics.ROUNDING * squares.max(), 0).sqrt_()

        return Pairwise(self._count, self.device, tile)

    def _column_means(self) -> Tensor:
        return torch.cat([block.mean(1) for _, block in self.blocks()])  # of the rows, which are the same

    def _runs(self) -> Iterator[slice]:
        return memory.blocks(self._count, 8 * self._count)

    def _write(self, top: int, left: int, values: Tensor) -> None:
        if isinstance(self._store, Tensor):
            self._store[top : top + len(values), left : left + values.shape[1]] = values
        else:
            self._store.write(top, left, values.cpu().numpy())

    @functools.cached_property
    def _on_host(self) -> np.ndarray:
        return self.rows(slice(0, self._count)).cpu().numpy()
