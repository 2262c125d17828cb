"""Updates too large for the memory budget, kept in a temporary file."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.ops import ragged
from fedtd_fast.updates.base import Updates
from fedtd_fast.updates.dense import DenseUpdates
from fedtd_fast.updates.row_sparse import RowSparseUpdates
from fedtd_fast.updates.spill_file import Part, Record, SpillFile, in_memory


class SpilledUpdates(Updates):
    """Parts that each hold a run of clients, of which one at a time is in memory.

    The first question about whole columns writes a second copy, cut into bands of columns. So every method reads the
    file once, and none reads it once for each block.
    """

    def __init__(self, parts: Iterable[Updates]) -> None:
        self._file = SpillFile()
        self._records: list[tuple[slice, Record]] = []
        self._last_read: tuple[Record, Part] | None = None
        # Parts can be joined without becoming dense only if all are sparse over this same shared part.
        self._shared: Tensor | None = None
        self._holders = torch.zeros((), dtype=torch.int64)  # of each feature
        norms, own_rows, count = [], [], 0
        for part in map(in_memory, parts):
            if isinstance(part, RowSparseUpdates) and (not self._records or _shares(part, self._shared)):
                self._shared = part.shared
                self._holders = self._holders + torch.bincount(part.row_ids, minlength=len(part.shared)).cpu()
                own_rows.append(part.ptr.diff().cpu())
            else:
                self._shared = None
            self._records.append((slice(count, count + len(part)), self._file.write(part)))
            norms.append(part.norms())
            count, width = count + len(part), part.shape[1]
            del part  # before the next one is made
        self._shape, self._norms = (count, width), torch.cat(norms)
        self._row_bytes = torch.full((count,), 4 * (width - self._head_width))
        if self._shared is not None:
            self._row_bytes += torch.cat(own_rows) * self._own_row_bytes

    @property
    def shape(self) -> tuple[int, int]:
        return self._shape

    @property
    def device(self) -> torch.device:
        return self._norms.device

    def run(self, rows: slice) -> Part:
        return self._gather(torch.arange(*rows.indices(len(self))))

    def row_bytes(self) -> Tensor:
        return self._row_bytes

    def rows(self, positions: Tensor) -> Tensor:
        return self._gather(positions).columns(0, self.shape[1])

    def columns(self, start: int, stop: int) -> Tensor:
        blocks = [
            self._read_band(records).columns(max(start - band.start, 0), stop - band.start)
            for band, records in self._bands
            if band.start < stop and start < band.stop
        ]
        return torch.cat([torch.empty(len(self), 0, device=self.device), *blocks], 1)

    def select(self, positions: Tensor) -> Updates:
        blocks = list(memory.uneven_blocks(self._row_bytes[positions.cpu()]))
        if len(blocks) <= 1:
            return self._gather(positions)
        return SpilledUpdates(self._gather(positions[block]) for block in blocks)

    def scaled(self, factors: Tensor) -> Updates:
        return SpilledUpdates(part.scaled(factors[rows]) for rows, part in self._parts())

    def replaced(self, positions: Tensor, rows: Tensor) -> Updates:
        def replace(run: slice, part: Part) -> Part:
            inside = (positions >= run.start) & (positions < run.stop)
            return part.replaced(positions[inside] - run.start, rows[inside]) if inside.any() else part

        return SpilledUpdates(replace(run, part) for run, part in self._parts())

    def take_columns(self, indices: Tensor) -> Tensor:
        return torch.cat([part.take_columns(indices) for _, part in self._parts()])

    def dot(self, vector: Tensor) -> Tensor:
        return torch.cat([part.dot(vector) for _, part in self._parts()])

    def norms(self) -> Tensor:
        return self._norms.clone()

    def gram(self, rows: slice = slice(None)) -> Tensor:
        return _total(self._read_band(records).gram(rows) for _, records in self._bands)

    def trimmed_mean(self, trim: int) -> Tensor:
        return torch.cat([self._read_band(records).trimmed_mean(trim) for _, records in self._bands])

    def sign_votes(self) -> Tensor:
        return _total(part.sign_votes() for _, part in self._parts())

    def _weighted_sums(self, weights: Tensor) -> Tensor:
        return _total(part._weighted_sums(weights[:, rows]) for rows, part in self._parts())

    @property
    def _head_width(self) -> int:
        return 0 if self._shared is None else self._shared.numel()

    @property
    def _own_row_bytes(self) -> int:
        return 0 if self._shared is None else 4 * self._shared.shape[1] + 4

    def _parts(self) -> Iterator[tuple[slice, Part]]:
        self._last_read = None
        return ((rows, self._file.read(record)) for rows, record in self._records)

    def _gather(self, positions: Tensor) -> Part:
        wanted, order = torch.arange(len(self))[positions.cpu()].sort(stable=True)
        edges = torch.searchsorted(
            wanted, torch.tensor([rows.start for rows, _ in self._records] + [len(self)])
        ).tolist()
        pieces = []
        for (rows, record), first, last in zip(self._records, edges, edges[1:], strict=False):
            if first < last:
                # Consecutive small runs mostly lie in one part.
                if not self._last_read or self._last_read[0] is not record:
                    self._last_read = record, self._file.read(record)
                pieces.append(self._last_read[1].select((wanted[first:last] - rows.start).to(self.device)))
        if not pieces:
            return DenseUpdates(torch.empty(0, self.shape[1], device=self.device))
        joined = join_rows(pieces)
        return joined if bool((order.diff() > 0).all()) else joined.select(order.argsort().to(self.device))

    @cached_property
    def _bands(self) -> list[tuple[slice, list[Record]]]:
        """The columns of each band, and its piece of each part."""
        head, bands = self._head_width, list[tuple[slice, list[Record]]]()
        width = 1 if self._shared is None else self._shared.shape[1]
        if head:
            features = memory.uneven_blocks(self._holders * self._own_row_bytes)
            bands += [(slice(block.start * width, block.stop * width), []) for block in features]
        dense = memory.blocks(self.shape[1] - head, 4 * len(self))
        bands += [(slice(head + block.start, head + block.stop), []) for block in dense]
        for _, part in self._parts():
            for band, records in bands:
                if isinstance(part, RowSparseUpdates) and band.start < head:
                    records.append(self._file.write(part.of_features(band.start // width, band.stop // width)))
                else:
                    records.append(self._file.write(DenseUpdates(part.columns(band.start, band.stop))))
        return bands

    def _read_band(self, records: list[Record]) -> Part:
        return join_rows([self._file.read(record) for record in records])


def _shares(part: RowSparseUpdates, shared: Tensor | None) -> bool:
    return shared is not None and torch.equal(part.shared, shared)


def join_rows(parts: Sequence[Part]) -> Part:
    """The rows of all the parts, in order."""
    if len(parts) == 1:
        return parts[0]
    sparse = [part for part in parts if isinstance(part, RowSparseUpdates)]
    if len(sparse) < len(parts) or not all(_shares(part, sparse[0].shared) for part in sparse[1:]):
        return DenseUpdates(torch.cat([part.columns(0, part.shape[1]) for part in parts]))
    joined = {
        name: torch.cat([getattr(part, name) for part in sparse])
        for name in ("shared_scale", "row_ids", "values", "tail")
    }
    return RowSparseUpdates(
        sparse[0].shared, ptr=ragged.ptr_of(torch.cat([part.ptr.diff() for part in sparse])), trusted=False, **joined
    )


def _total(terms: Iterator[Tensor]) -> Tensor:
    total = next(terms)
    for term in terms:
        total += term
    return total
