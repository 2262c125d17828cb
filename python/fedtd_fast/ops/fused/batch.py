"""All clients' graphs and features, with what the kernels need to know of them in advance."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused import low_rank
from fedtd_fast.ops.fused.reuse import Latest
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.perturbation import Perturbation

# What each costs in a step, measured in stored features. They only balance work between threads.
COST_OF_NODE, COST_OF_DENSE_FEATURE, COST_OF_ROW = 30, 0.5, 10
TRAIN_ROLE = 1
_PER_ENTRY = ("local_columns", "column_nodes", "column_positions")
_indexed, _binary = Latest(), Latest()


class Batch:
    """Worth keeping between rounds: the index by column is built once.

    A sample is what has a label. That is a node, unless `member_ptr` cuts the nodes into whole graphs.
    `nodes`, `nonzeros`, `samples`, `costs` and `touched_rows` have a value per client, and lie on the host.
    """

    def __init__(self, graph: Graphs, features: Features, member_ptr: Tensor | None = None) -> None:
        if graph.num_nodes != features.num_nodes:
            raise InputError(f"the graph has {graph.num_nodes} nodes, but there are {features.num_nodes} feature rows.")
        self.graph, self.features, self.has_members = graph, features, member_ptr is not None
        self._entry_ptr = features.offsets[graph.ptr]
        self._sample_ptr = graph.ptr if member_ptr is None else _members_by_client(graph, member_ptr)
        dense_ptr = torch.searchsorted(features.dense_nodes, graph.ptr, out_int32=True)
        bounds = [graph.ptr, graph.offsets[graph.ptr], self._entry_ptr, dense_ptr, self._sample_ptr]
        sizes = torch.stack(bounds).diff().cpu().long()
        self.nodes, neighbors, self.nonzeros, self._dense_nodes, self.samples = sizes
        dense_cost = COST_OF_DENSE_FEATURE * self._dense_nodes * features.width
        self.costs = COST_OF_NODE * self.nodes + neighbors + self.nonzeros + dense_cost
        names = ("most_nodes", "most_neighbors", "most_nonzeros", "most_dense_nodes", "most_samples")
        self.largest = dict(zip(names, functional.pad(sizes, (0, 1)).amax(1).tolist(), strict=True))
        self.fields: dict[str, Any] = self.largest | {
            "ptr": graph.ptr,
            "offsets": graph.offsets,
            "neighbors": graph.neighbors,
            "feature_offsets": features.offsets.contiguous(),
            "columns": features.columns.contiguous(),
            "values": features.values.contiguous(),
            "dense_ptr": dense_ptr,
            "dense_nodes": features.dense_nodes.contiguous(),
            "dense": features.dense.contiguous(),
            "is_binary": _binary.of(
                features.values,
                (features.offsets, features.columns, features.dense_nodes),
                lambda: _is_binary(features),
            ),
            "sample_ptr": self._sample_ptr,
            "member_ptr": None if member_ptr is None else member_ptr.contiguous(),
            "largest_member": 0 if member_ptr is None else int(functional.pad(member_ptr.diff(), (0, 1)).max()),
        }
        self._counted: tuple[Tensor, Tensor, Tensor] | None = None

    def perturbation_fields(self, how: Perturbation) -> dict[str, Any]:
        neighbors, nodes = self.largest["most_neighbors"], self.largest["most_nodes"]
        if nodes + neighbors + 2 * max(neighbors, how.edge_add * max(neighbors, nodes)) >= 2**31:
            raise InputError("a client's perturbed graph could pass the limit of 2^30 edges. Use more clients.")
        return vars(how)

    def training_counts(self, labels: Tensor, roles: Tensor, classes: int) -> Tensor:
        """Clients x classes."""
        if self._counted is None or self._counted[0] is not labels or self._counted[1] is not roles:
            owners, shape = ragged.owners(self._sample_ptr), (self.graph.num_graphs, classes)
            self._counted = labels, roles, class_counts(labels, (roles & TRAIN_ROLE) != 0, owners, shape)
        return self._counted[2]

    @functools.cached_property
    def touched_rows(self) -> Tensor:
        """How many rows of W₁ a client's features touch. A dense node touches them all."""
        touched = self.column_index["touched_ptr"].diff().cpu().long()
        return touched.masked_fill(self._dense_nodes > 0, self.features.width)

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
        features = self.features
        return _indexed.of(features.values, (self.graph.ptr, features.offsets, features.columns), self._column_index)

    def _column_index(self) -> dict[str, Tensor]:
        clients = self.graph.num_graphs
        mean_bytes = 16 * len(self.features.values) // max(1, clients)
        # Those with a value per entry are filled in place, since joining their parts would hold them twice.
        index = {name: torch.empty_like(self.features.columns, dtype=torch.int32) for name in _PER_ENTRY}
        index["column_values"] = torch.empty_like(self.features.values)
        parts = []
        for some in list(memory.blocks(clients, mean_bytes)) or [slice(0, 0)]:
            part, (first, last) = self._index_some(some), self._entry_ptr[[some.start, some.stop]].tolist()
            for name, whole in index.items():
                whole[first:last] = part.pop(name)
            parts.append(part)
        index |= {name: torch.cat([part.pop(name) for part in parts]) for name in list(parts[0])}
        index["touched_ptr"] = ragged.ptr_of(index.pop("touched_counts")).int()
        index["column_offsets"] = ragged.ptr_of(index.pop("column_lengths")).int()
        return index

    @functools.cached_property
    def dense_factors(self) -> dict[str, Any]:
        """`DenseFactors` in csrc/common/network/args.h. Only dense rows among sparse ones are likely to have any."""
        dense, ptr = self.features.dense, self.fields["dense_ptr"]
        found = {}
        if dense.is_cpu and not self.has_members:
            likely = (self._dense_nodes * dense.shape[1] >= low_rank.FEWEST_VALUES) & (self.nonzeros > 0)
            for client in likely.nonzero().flatten().tolist():
                if factors := low_rank.factors_of(dense[ptr[client] : ptr[client + 1]]):
                    found[client] = torch.cat(factors)
        if not found:
            return {"factor_ptr": None, "factor_values": None, "most_rank": 0}
        sizes = torch.zeros_like(self._dense_nodes)
        sizes[list(found)] = torch.tensor([both.numel() for both in found.values()])
        return {
            "factor_ptr": ragged.ptr_of(sizes),
            "factor_values": torch.cat([both.flatten() for both in found.values()]),
            "most_rank": max(both.shape[1] for both in found.values()),
        }

    def _index_some(self, some: slice) -> dict[str, Tensor]:
        features, bounds = self.features, slice(some.start, some.stop + 1)
        node_ptr, entry_ptr = self.graph.ptr[bounds], self._entry_ptr[bounds]
        (first_node, last_node), (first, last) = node_ptr[[0, -1]].tolist(), entry_ptr[[0, -1]].tolist()
        client, node = ragged.owners(entry_ptr), ragged.owners(features.offsets[first_node : last_node + 1])
        # Sorting keeps each entry within its client's range, so `client` holds for both orders.
        keys, order = ragged.stable_sort(client * features.width + features.columns[first:last])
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


def _is_binary(features: Features) -> bool:
    """Whether csrc/common/network/binary.h may pay. A plan decides for each client."""
    cells, columns = (features.num_nodes - len(features.dense)) * features.width, features.columns
    if not features.values.is_cpu or len(columns) <= cells // 12 or not (features.values == 1).all():
        return False
    # Columns may fall only where a row starts.
    return bool(torch.isin((columns.diff() <= 0).nonzero() + 1, features.offsets).all())


def _members_by_client(graph: Graphs, member_ptr: Tensor) -> Tensor:
    """The kernels rely on all that this checks."""
    if member_ptr.dtype == torch.int32 and member_ptr.dim() == 1 and len(member_ptr) and (member_ptr.diff() > 0).all():
        ptr = torch.searchsorted(member_ptr, graph.ptr, out_int32=True)
        if ptr[0] == 0 and ptr[-1] == len(member_ptr) - 1 and torch.equal(member_ptr[ptr], graph.ptr):
            member = ragged.owners(member_ptr)
            if torch.equal(member.repeat_interleave(graph.degrees()), member[graph.neighbors]):
                return ptr
    raise InputError("member_ptr must be int32, and cut each client into runs of nodes that no edge joins.")
