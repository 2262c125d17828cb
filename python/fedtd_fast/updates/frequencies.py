"""The low frequencies of updates, which FreqFed compares."""

import torch

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.ops import dct
from fedtd_fast.ops.arrays import empty
from fedtd_fast.updates.base import Updates
from fedtd_fast.updates.collect import collect
from fedtd_fast.updates.dense import DenseUpdates
from fedtd_fast.updates.spill_file import in_memory


def low_dct(updates: Updates, keep: int | None = None) -> Updates:
    """Each row's low triangle of DCT coefficients, within the memory budget.

    A row is written line by line into the smallest square that holds it, padded with zeros. Of the square's orthonormal
    DCT, the coefficients (r, c) with r < keep, c < keep and r + c ≤ keep are kept, in the order of r and then c.
    `keep` is by default half of the square's side.
    """
    side = dct.square_side(updates.shape[1])
    kept = max(1, side // 2) if keep is None else keep
    if not 1 <= kept <= side:
        raise InputError(f"keep must be between 1 and {side} for updates of {updates.shape[1]} values, not {kept}")
    size = dct.triangle_size(kept)

    def transform(rows: slice) -> Updates:
        out = empty(rows.stop - rows.start, size, device=updates.device)
        for block in memory.blocks(len(out), 4 * updates.shape[1]):
            part = in_memory(updates, slice(rows.start + block.start, rows.start + block.stop))
            dct.low_triangle(part.stored, kept, out[block])
        return DenseUpdates(out)

    return collect(transform, torch.full((len(updates),), 4 * size))
