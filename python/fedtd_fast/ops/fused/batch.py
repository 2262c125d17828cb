"""All clients' graphs and features, with what the kernels need to know of them in advance."""

import functools

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs

# What each costs in a step, measured in stored features. They only balance work between threads.
COST_OF_NODE, COST_OF_DENSE_FEATURE, COST_OF_ROW = 30, 0.5, 10


class Batch:
    """Worth keeping between rounds: the index by column is built once."""

    def __init__(self, graph: Graphs, features: Features) -> None:
        if graph.num_nodes != features.num_nodes:
            raise InputError(f"the graph has {graph.num_nodes} nodes, but there are {features.num_nodes} feature rows.")
        self.graph, self.features = graph, features
        self._entry_ptr = features.offsets[graph.ptr]
        dense_ptr = torch.searchsorted(features.dense_nodes, graph.ptr, out_int32=True)
        sizes = torch.stack([graph.ptr, graph.offsets[graph.ptr], self._entry_ptr, dense_ptr]).diff()
        self.nodes, neighbors, nonzeros, self._dense_nodes = sizes.long()
        dense_entries = self._dense_nodes * features.width
        self.costs = COST_OF_NODE * self.nodes + neighbors + nonzeros + COST_OF_DENSE_FEATURE * dense_entries
        largest = torch.nn.functional.pad(sizes, (0, 1)).amax(1).tolist()
        self.largest = dict(
            zip(("most_nodes", "most_neighbors", "most_nonzeros", "most_dense_nodes"), largest, strict=True)
        )
        self.fields = self.largest | {
            "ptr": graph.ptr,
            "offsets": graph.offsets,
            "neighbors": graph.neighbors,
            "feature_offsets": features.offsets.contiguous(),
            "columns": features.columns.contiguous(),
            "values": features.values.contiguous(),
            "dense_ptr": dense_ptr,
            "dense_nodes": features.dense_nodes.contiguous(),
            "dense": features.dense.contiguous(),
        }

    @functools.cached_property
    def touched_rows(self) -> Tensor:
        """Per client, how many rows of W₁ its features touch. A dense node touches them all."""
        return self.column_index["touched_ptr"].diff().long().masked_fill(self._dense_nodes > 0, self.features.width)

    @functools.cached_property
    def mean_squares(self) -> Tensor:
        """Per client, the mean square of its sparse features, or if it has none, of its non-zero dense ones."""
        values, dense, dense_ptr = self.features.values, self.features.dense, self.fields["dense_ptr"]

        def mean(squares: Tensor, counts: Tensor, ptr: Tensor) -> Tensor:
            totals = torch.segment_reduce(torch.stack([squares, counts], 1).double(), "sum", offsets=ptr, unsafe=True)
            return totals[:, 0] / totals[:, 1].clamp(min=1)

        of_sparse = mean(values.square(), values != 0, self._entry_ptr)
        return of_sparse.where(of_sparse > 0, mean(dense.square().sum(1), dense.count_nonzero(1), dense_ptr)).float()

    @functools.cached_property
    def column_index(self) -> dict[str, Tensor]:
        """`ColumnIndex` in csrc/common/network/args.h. Built in runs of clients, to bound the temporaries."""
        clients = self.graph.num_graphs
        mean_bytes = 16 * len(self.features.values) // max(1, clients)
        parts = [self._index_some(some) for some in memory.blocks(clients, mean_bytes)] or [
            self._index_some(slice(0, 0))
        ]
        index = {name: torch.cat([part.pop(name) for part in parts]) for name in list(parts[0])}
        index["touched_ptr"] = ragged.ptr_of(index.pop("touched_counts")).int()
        index["column_offsets"] = ragged.ptr_of(index.pop("column_lengths")).int()
        return index

    def _index_some(self, some: slice) -> dict[str, Tensor]:
        features, bounds = self.features, slice(some.start, some.stop + 1)
        node_ptr, entry_ptr = self.graph.ptr[bounds], self._entry_ptr[bounds]
        (first_node, last_node), (first, last) = node_ptr[[0, -1]].tolist(), entry_ptr[[0, -1]].tolist()
        client, node = ragged.owners(entry_ptr), ragged.owners(features.offsets[first_node : last_node + 1])
        # Sorting keeps each entry within its client's range, so `client` holds for both orders.
        keys, order = (client * features.width + features.columns[first:last]).sort(stable=True)
        pairs, column, lengths = keys.unique_consecutive(return_inverse=True, return_counts=True)
        counts = (pairs // features.width).bincount(minlength=len(node_ptr) - 1)
        local_columns = torch.empty_like(order).index_copy_(0, order, column - ragged.ptr_of(counts)[client])
        return {
            "touched_counts": counts,
            "touched": (pairs % features.width).int(),
            "local_columns": local_columns.int(),
            "column_lengths": lengths.int(),
            "column_nodes": (node[order] - (node_ptr - first_node)[client]).int(),
            "column_positions": (order - (entry_ptr - first)[client]).int(),
            "column_values": features.values[first:last][order],
        }


def class_counts(labels: Tensor, training: Tensor, owners: Tensor, shape: tuple[int, int]) -> Tensor:
    """`shape` is clients x classes. The others have a value per sample; `training` flags those to count."""
    return (owners * shape[1] + labels)[training].bincount(minlength=shape[0] * shape[1]).view(shape)
