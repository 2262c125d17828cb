"""Where each job's results go, and in what order jobs run. It is worked out on the host, so a GPU is not waited for."""

import functools
from typing import Any

import torch
from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.fused.batch import COST_OF_ROW, Batch
from fedtd_fast.ops.mirror import mirrored, on_host, version_of

# Tables beat adding rows when at least one in so many features is 1.
SPARSEST_BINARY = 6


class JobPlan:
    """For the clients `ids` of a batch, each of which holds `rows` rows of W₁, or with None those that it touches."""

    def __init__(self, batch: Batch, ids: Tensor, rows: int | None) -> None:
        self._ids, self._version, chosen = ids, version_of(ids), on_host(ids)
        if ((chosen < 0) | (chosen >= batch.graph.num_graphs)).any():
            raise InputError(f"a client's number is outside 0 to {batch.graph.num_graphs - 1}.")
        self.held = batch.touched_rows[chosen] if rows is None else torch.full_like(chosen, rows)
        sample_ptr, row_ptr = ragged.ptr_of(batch.samples[chosen]), ragged.ptr_of(self.held)
        self.samples, self.rows = int(sample_ptr[-1]), int(row_ptr[-1])
        costs = (batch.costs[chosen] + COST_OF_ROW * self.held).float()
        arrays = {
            "job_sample_ptr": sample_ptr,
            "row_ptr": row_ptr,
            "costs": costs,
            "order": costs.argsort(descending=True, stable=True),
        }
        self.fields: dict[str, Any] = {name: mirrored(array, ids.device) for name, array in arrays.items()} | {
            "clients": ids.contiguous(),
            "total_cost": float(costs.sum()),
            "most_rows": int(self.held.max()) if len(chosen) else 0,
        }
        self._sizes = (batch.nodes[chosen], batch.nonzeros[chosen]) if batch.fields["is_binary"] else None

    def serves(self, ids: Tensor) -> bool:
        return ids is self._ids and version_of(ids) == self._version

    @functools.cached_property
    def repeats_a_client(self) -> bool:
        return len(on_host(self._ids).unique()) < len(self._ids)

    @functools.cached_property
    def kept_bits(self) -> dict[str, Any]:
        """`KeptBits` in csrc/common/network/kernels.h. A job gets room only if tables pay for it."""
        if self._sizes is None:
            return {"bit_ptr": None, "bit_words": None, "bits_are_packed": False}
        nodes, nonzeros = self._sizes
        words = -(-nodes // 32) * -(-self.held // 32) * 32
        ptr = ragged.ptr_of(2 * words * (32 * words <= SPARSEST_BINARY * nonzeros))
        return {"bit_ptr": ptr, "bit_words": torch.empty(int(ptr[-1]), dtype=torch.int32), "bits_are_packed": False}
