"""Gathers the updates of groups of clients as each group finishes."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedtd_fast.models.layout import Layout
from fedtd_fast.ops import ragged
from fedtd_fast.ops.fused.buffers import Recycler
from fedtd_fast.training.graphs.idle_rows import IdleRows
from fedtd_fast.training.graphs.stacked import StackedModels
from fedtd_fast.updates import DenseUpdates, RowSparseUpdates, Updates


class StackedUpdates:
    """Client k holds `rows[k]` rows of each matrix in `by_feature`. The others are `idle`."""

    def __init__(
        self,
        layout: Layout,
        by_feature: Mapping[str, bool],
        models: Tensor,
        rows: Tensor,
        idle: IdleRows | None,
        buffers: Recycler,
    ) -> None:
        self._layout, self._by_feature, self._models = layout, by_feature, models
        self._sparse, self._idle, device = self.can_be_sparse(layout, by_feature), idle, models.device
        if not self._sparse:
            self._tail_start, self._tails = 0, buffers.empty(len(rows), layout.size, device=device)
            return
        first = layout.entries[0]
        self._tail_start, self._tails = first.stop, models.new_empty(len(rows), layout.size - first.stop)
        self._ptr = ragged.ptr_of(rows)
        self._row_ids = torch.empty(int(self._ptr[-1]), dtype=torch.int32, device=device)
        self._rows = buffers.empty(len(self._row_ids), first.shape[1], device=device)

    @staticmethod
    def can_be_sparse(layout: Layout, by_feature: Mapping[str, bool]) -> bool:
        """Row-sparse updates begin with their one matrix, a row per feature."""
        return dict(by_feature) == {layout.entries[0].name: False}

    @torch.no_grad()
    def take(self, places: Tensor, trained: StackedModels) -> None:
        """`places` ascend. It uses up `trained`."""
        starts = self._models[places] if len(self._models) > 1 else self._models
        first, last = places[[0, -1]].tolist()
        where = slice(first, last + 1) if last - first < len(places) else places
        entries = list(self._layout.entries)
        if self._sparse:
            self._take_rows(places, isinstance(where, slice), trained, entries.pop(0).name)
        tails = self._tails[where]
        # Entry by entry, since torch transposes a matrix far sooner within a subtraction than in a copy.
        for entry in entries:
            values = trained.by_client(entry.name, self._all_rows(trained, entry.name))
            out = tails[:, entry.start - self._tail_start : entry.stop - self._tail_start].view(values.shape)
            torch.sub(values, starts[:, entry.start : entry.stop].view(len(starts), *values.shape[1:]), out=out)
        if not isinstance(where, slice):
            self._tails[where] = tails

    def result(self) -> Updates:
        if not self._sparse:
            return DenseUpdates(self._tails)
        first = self._layout.entries[0]
        idle = self._idle
        shared = idle.ends[first.name] - idle.starts[first.name] if idle else self._rows.new_zeros(first.shape)
        whole = self._rows.new_ones(len(self._tails))
        return RowSparseUpdates(shared, whole, self._ptr, self._row_ids, self._rows, self._tails)

    def _all_rows(self, trained: StackedModels, name: str) -> Tensor:
        values, held = trained.values[name], trained.held
        if name not in self._by_feature or held.complete or self._idle is None:
            return values
        return self._idle.ends[name].repeat(len(held.rows), 1).index_copy_(0, held.keys, values)

    def _take_rows(self, places: Tensor, contiguous: bool, trained: StackedModels, name: str) -> None:
        held, values = trained.held, trained.values[name]
        base = self._idle.ends[name].index_select(0, held.features) if self._idle else trained.starts()[name]
        if contiguous:
            first = int(self._ptr[places[0]])
            self._row_ids[first : first + len(values)] = held.features
            torch.sub(values, base, out=self._rows[first : first + len(values)])
        else:
            positions = ragged.gather(self._ptr, places)[0]
            self._row_ids.index_copy_(0, positions, held.features)
            self._rows.index_copy_(0, positions, values.sub_(base))
