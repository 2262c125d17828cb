"""Cuts a round's clients into groups that train together, and keeps what has been worked out about each group."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.batched.inputs import HeldRows, entry_keys
from fedtd_fast.models.module_passes import group_of
from fedtd_fast.ops import ragged

# The working set of a group. The kernels take a client at a time, so only a client must fit the cache. Smaller groups
# pay Python's cost more often, and larger ones push their activations out of the last-level cache.
GROUP_BYTES = {"cpu": 96 * 2**20}
GROUP_BYTES_ELSEWHERE = 2**31
# The groups that are kept may together have so many times the federation's clients: enough to train and to predict.
CLIENTS_KEPT = 3


class Grouping:
    """Of one federation's graphs. It holds no reference to them, so that they can key a weak dictionary."""

    def __init__(self, clients: ClientGraphs) -> None:
        self._features, self._ptr = clients.features, clients.graph.ptr
        self.nodes = self._ptr.diff().long()
        self.edges = clients.graph.offsets[self._ptr].diff().long()
        self.has_dense_rows = torch.searchsorted(clients.features.dense_nodes, self._ptr).diff() > 0
        self._groups: dict[tuple[object, ...], tuple[ClientGraphs, HeldRows]] = {}
        self._kept = 0
        self.plan: tuple[object, list[tuple[Tensor, ClientGraphs, HeldRows]]] | None = None

    @cached_property
    def touched_rows(self) -> Tensor:
        """How many features each client has. One with a dense row has all."""
        width = self._features.width
        keys = ragged.sort_keys(entry_keys(self._features, self._ptr)).unique_consecutive()
        return (keys // width).bincount(minlength=len(self.nodes)).masked_fill(self.has_dense_rows, width)

    def cut(self, kinds: Tensor, sizes: Tensor, limit: int | None = None) -> Iterator[Tensor]:
        """Groups of about equal bytes, as ascending places among `sizes`. A group's clients are of one kind."""
        limit = limit or min(GROUP_BYTES.get(sizes.device.type, GROUP_BYTES_ELSEWHERE), memory.budget() // 8)
        most_clients = (2**31 - 1) // self._features.width
        for kind in kinds.unique().tolist():
            places = (kinds == kind).nonzero().flatten()
            own = sizes[places].clamp(min=1)
            ends = own.cumsum(0)
            total = int(ends[-1])
            each = -(-total // -(-total // max(1, limit)))
            counts = ((ends - (own + 1) // 2) // each).unique_consecutive(return_counts=True)[1]
            for some in places.split(counts.tolist()):
                yield from some.split(most_clients)

    def group(
        self, clients: ClientGraphs, ids: Tensor, numbers: Tensor, all_rows: bool
    ) -> tuple[ClientGraphs, HeldRows]:
        key = (all_rows, *ids.tolist(), *numbers.tolist())
        if key not in self._groups:
            if self._kept + len(ids) > CLIENTS_KEPT * len(clients):
                self._groups, self._kept = {}, 0
            data = clients.select(ids)
            self._groups[key] = data, HeldRows(group_of(data, numbers), all_rows or len(data.features.dense) > 0)
            self._kept += len(ids)
        return self._groups[key]
