"""Node features: sparse rows, dense rows, or both, as in a sparse graph with learned trigger nodes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import memory, threads
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.sparse import Pattern, grouped

MAX_WIDTH = 2**24
MAX_NONZEROS = 2**31 - 1
MAX_LENGTH = 1e6
# Past this share of non-zeros, a dense product beats the sparse one.
DENSE_ABOVE = 0.5
# The same, for products of pairs of rows, whose sparse form has no kernel.
DENSE_PAIRS_ABOVE = 0.03


@dataclass(frozen=True, eq=False)
class Features:
    """An n x `width` float32 matrix: a CSR matrix, plus the rows `dense` at the nodes `dense_nodes`.

    `offsets`, `columns` (ascending within a row) and `dense_nodes` (ascending) are int32. A dense node's CSR row is
    empty.
    """

    offsets: Tensor
    columns: Tensor
    values: Tensor
    dense_nodes: Tensor
    dense: Tensor

    def __post_init__(self) -> None:
        indices = (self.offsets, self.columns, self.dense_nodes)
        if any(index.dtype != torch.int32 or index.dim() != 1 for index in indices) or len(self.offsets) == 0:
            raise InputError("features: offsets, columns and dense_nodes must be int32 vectors.")
        if self.dense.dim() != 2 or len(self.dense) != len(self.dense_nodes) or self.values.shape != self.columns.shape:
            raise InputError("features: the values do not have the shape of their indices.")
        if not 1 <= self.width <= MAX_WIDTH:
            raise InputError(f"features: needed 1 to {MAX_WIDTH:,} columns, but got {self.width:,}.")
        if self.offsets[0] != 0 or self.offsets[-1] != len(self.columns) or not _within(self.offsets.diff(), 2**31):
            raise InputError("features: offsets must rise from 0 to the number of values.")
        if not _within(self.offsets, 2**31) or not _within(self.columns, self.width):
            raise InputError(f"features: a column is outside 0 to {self.width - 1}.")
        if not _within(self.dense_nodes, self.num_nodes) or (self.dense_nodes.diff() <= 0).any():
            raise InputError("features: dense_nodes must be ascending node numbers.")
        if not (_finite(self.values) and _finite(self.dense)):
            raise InputError("features: found NaN or infinity; every feature must be a finite float32.")

    @classmethod
    def from_matrix(cls, matrix: Any) -> "Features":
        """From a SciPy sparse matrix or a dense array, in whichever form trains faster."""
        if hasattr(matrix, "tocsr"):
            csr = matrix.tocsr().astype("float32")
            csr.sum_duplicates()
            csr.eliminate_zeros()
            if csr.nnz <= DENSE_ABOVE * csr.shape[0] * csr.shape[1]:
                offsets, columns, values = map(torch.from_numpy, (csr.indptr, csr.indices, csr.data))
                return cls.from_csr(offsets, columns, values, csr.shape[1])
            matrix = csr.toarray()
        dense = torch.as_tensor(matrix).detach().to_dense().float()
        if dense.dim() != 2:
            raise InputError(f"features: needed a matrix of nodes x features, but got shape {tuple(dense.shape)}.")
        if dense.count_nonzero() > DENSE_ABOVE * dense.numel():
            return cls.from_dense(dense)
        present = dense != 0
        return cls.from_csr(ragged.ptr_of(present.sum(1)), present.nonzero()[:, 1], dense[present], dense.shape[1])

    @classmethod
    def from_csr(cls, offsets: Tensor, columns: Tensor, values: Tensor, width: int) -> "Features":
        if len(values) > MAX_NONZEROS:
            raise InputError(f"features: {len(values):,} non-zeros are past the limit of {MAX_NONZEROS:,}.")
        values = values.float().contiguous()
        columns = columns.int().contiguous()
        return cls(offsets.int().contiguous(), columns, values, columns[:0], values.new_empty(0, width))

    @classmethod
    def from_dense(cls, dense: Tensor) -> "Features":
        nodes = torch.arange(len(dense), dtype=torch.int32, device=dense.device)
        dense = dense.float().contiguous()
        return cls(nodes.new_zeros(len(dense) + 1), nodes[:0], dense.new_empty(0), nodes, dense)

    @property
    def num_nodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def width(self) -> int:
        return self.dense.shape[1]

    def take(self, nodes: Tensor) -> "Features":
        """The rows `nodes`, in that order, repeats allowed.

        The sparse and the dense part are each shared if all of it stays in order, as when triggers are attached.
        """
        lengths = self.offsets[1:][nodes] - self.offsets[:-1][nodes]
        offsets, columns, values = ragged.ptr_of(lengths), self.columns, self.values
        if offsets[-1] != len(values) or not _rises(nodes[lengths > 0]):
            positions = ragged.gather(self.offsets, nodes)[0]
            columns, values = columns.index_select(0, positions), values.index_select(0, positions)
        slot = self.offsets.new_full((self.num_nodes,), -1)
        slot[self.dense_nodes] = torch.arange(len(self.dense), dtype=torch.int32, device=slot.device)
        slot = slot[nodes]
        dense_nodes = (slot >= 0).nonzero().flatten()
        slots = slot[dense_nodes]
        dense = self.dense if len(slots) == len(self.dense) and _rises(slots) else self.dense.index_select(0, slots)
        return Features(offsets.int(), columns, values, dense_nodes.int(), dense)

    def only_at(self, nodes: Tensor) -> "Features":
        """With the sparse rows emptied, except at the flagged nodes."""
        lengths = self.offsets.diff()
        kept = nodes.repeat_interleave(lengths)
        offsets = ragged.ptr_of(lengths * nodes).int()
        return Features(offsets, self.columns[kept], self.values[kept], self.dense_nodes, self.dense)

    def followed_by(self, other: "Features") -> "Features":
        if other.width != self.width:
            raise InputError(f"features: new rows need {self.width} columns, but have {other.width}.")
        return Features(
            torch.cat([self.offsets, other.offsets[1:] + len(self.values)]),
            _joined(self.columns, other.columns),
            _joined(self.values, other.values),
            torch.cat([self.dense_nodes, other.dense_nodes + self.num_nodes]),
            _joined(self.dense, other.dense),
        )

    def to_dense(self) -> Tensor:
        matrix = self.values.new_zeros(self.num_nodes, self.width)
        matrix[ragged.owners(self.offsets), self.columns] = self.values
        return matrix.index_add_(0, self.dense_nodes, self.dense)

    def times(self, weight: Tensor) -> Tensor:
        """X·weight, differentiable in `weight`, without making X dense."""
        sparse = torch.nn.functional.embedding_bag(
            self.columns, weight, self.offsets, mode="sum", per_sample_weights=self.values, include_last_offset=True
        )
        return sparse.index_add(0, self.dense_nodes, self.dense @ weight) if len(self.dense) else sparse

    def squared_norms(self) -> Tensor:
        norms = self.values.new_zeros(self.num_nodes)
        # Several threads would add in no fixed order.
        with threads.limited_to(1):
            norms.index_put_((ragged.owners(self.offsets),), self.values.square(), accumulate=True)
            return norms.index_add_(0, self.dense_nodes, self.dense.square().sum(1))

    def with_length(self, length: float) -> "Features":
        """With every row that is not empty scaled to this Euclidean length. 0 leaves them as they are."""
        if not length:
            return self
        scale = (length / self.squared_norms().sqrt()).nan_to_num(0, 0)
        values, dense = self.values * scale[ragged.owners(self.offsets)], self.dense * scale[self.dense_nodes, None]
        return Features(self.offsets, self.columns, values, self.dense_nodes, dense)

    def cosines(self, first: Tensor, second: Tensor) -> Tensor:
        """Between the rows `first[i]` and `second[i]`, and 0 with an empty row. Fastest when `first` is sorted."""
        norms = self.squared_norms().sqrt()
        return (self._dot_products(first, second) / norms[first] / norms[second]).nan_to_num(0, 0, 0).clamp(-1, 1)

    def _dot_products(self, first: Tensor, second: Tensor) -> Tensor:
        cells = self.num_nodes * self.width
        if len(self.values) + self.dense.numel() > DENSE_PAIRS_ABOVE * cells and 16 * cells < memory.budget():
            rows, (offsets, order) = self.to_dense(), grouped(first, self.num_nodes)
            dots = Pattern(offsets, second[order], self.num_nodes).pair_products(rows, rows)
            return torch.empty_like(dots).index_copy(0, order.long(), dots)
        dots = self.values.new_zeros(len(first))
        for block in memory.blocks(len(first), 16 * self.width):
            nodes, slots = first[block].unique_consecutive(return_inverse=True)
            left, right = self.take(nodes).to_dense(), self.take(second[block])
            pairs = ragged.owners(right.offsets)
            with threads.limited_to(1):
                dots[block].index_put_((pairs,), left[slots[pairs], right.columns] * right.values, accumulate=True)
                dots[block].index_add_(0, right.dense_nodes, (left[slots[right.dense_nodes]] * right.dense).sum(1))
        return dots

    def to(self, device: torch.device | str) -> "Features":
        parts = (self.offsets, self.columns, self.values, self.dense_nodes, self.dense)
        return Features(*(part.to(device) for part in parts))


def _rises(indices: Tensor) -> bool:
    return bool((indices.diff() > 0).all())


def _joined(first: Tensor, second: Tensor) -> Tensor:
    if len(first) and len(second):
        return torch.cat([first, second])
    return first if len(first) else second


def _within(indices: Tensor, limit: int) -> bool:
    return len(indices) == 0 or 0 <= int(indices.min()) <= int(indices.max()) < limit


def _finite(values: Tensor) -> bool:
    return values.dtype == torch.float32 and (
        values.numel() == 0 or bool(torch.stack(values.aminmax()).isfinite().all())
    )
