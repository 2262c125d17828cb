"""The graphs of all clients as one value."""

import operator
from dataclasses import dataclass

import torch

from fedtd_fast.errors import InputError
from fedtd_fast.ops.arrays import Array, Kind, as_tensor, kind_of
from fedtd_fast.ops.ragged import sort_keys

# Kernels index with 32 bits, and step a little past the end of a range before they compare.
MAX_NODES = 2_000_000_000
MAX_EDGES = 1_000_000_000


@dataclass(frozen=True, eq=False)
class Graphs:
    """K simple undirected graphs, end to end in one block-diagonal CSR matrix.

    Node v's neighbours are `neighbors[offsets[v]:offsets[v + 1]]`: global ids, ascending, without v itself. Every
    edge is stored from both ends. Graph k owns the nodes `ptr[k]` to `ptr[k + 1] - 1`, and may own none.

    Construction checks all of this, and kernels rely on it: do not write to the tensors afterwards.

    >>> Graphs.from_edge_index([[0, 1, 1, 2], [1, 0, 2, 2]], num_nodes=4).degrees().tolist()
    [1, 2, 1, 0]
    """

    offsets: torch.Tensor  # int32 [n + 1]
    neighbors: torch.Tensor  # int32 [2E]
    ptr: torch.Tensor  # int32 [K + 1]
    kind: Kind = "torch"  # of the arrays that kernels return

    def __post_init__(self) -> None:
        for name in ("offsets", "neighbors", "ptr"):
            part = getattr(self, name)
            if not (isinstance(part, torch.Tensor) and part.dtype == torch.int32 and part.ndim == 1):
                raise InputError(f"Graphs: {name} must be a one-dimensional int32 tensor")
            if part.device != self.offsets.device:
                raise InputError(f"Graphs: {name} is on {part.device}, but offsets is on {self.offsets.device}")
            object.__setattr__(self, name, part.contiguous())
        _check_offsets("offsets", self.offsets, len(self.neighbors))
        _check_sizes(self.num_nodes, len(self.neighbors) // 2)
        _check_offsets("ptr", self.ptr, self.num_nodes)
        source, target = self.edge_index()
        _check_ends(source, target, self.ptr, self.num_nodes)
        keys = _pack(source, target)
        if (keys[1:] <= keys[:-1]).any() or (source == target).any():
            raise InputError("Graphs: each node's neighbours must be ascending, without repeats or the node itself")
        if not torch.equal(keys, sort_keys(_pack(target, source))):
            raise InputError("Graphs: every edge must be stored from both of its ends")

    @classmethod
    def from_edge_index(cls, edge_index: Array, num_nodes: int, ptr: Array | None = None) -> "Graphs":
        """From a [2, E] array of node ids. Directions and repeats are ignored, and self-loops dropped.

        `ptr` holds the node offsets of the clients, from 0 to `num_nodes`; without it there is one graph.
        """
        edges = _integers(edge_index, "edge_index")
        if edges.ndim != 2 or len(edges) != 2:
            raise InputError(f"edge_index must have shape [2, E], not {list(edges.shape)}")
        try:
            num_nodes = operator.index(num_nodes)
        except TypeError as error:
            raise InputError(f"num_nodes must be an integer, not {num_nodes!r}") from error
        _check_sizes(num_nodes, edges.shape[1])
        starts = _integers([0, num_nodes] if ptr is None else ptr, "ptr").to(edges.device)
        _check_offsets("ptr", starts, num_nodes)
        source, target = edges
        _check_ends(source, target, starts, num_nodes)

        loops = source == target
        if loops.any():
            source, target = edges[:, ~loops]
        keys = torch.unique_consecutive(sort_keys(torch.cat([_pack(source, target), _pack(target, source)])))
        offsets = torch.zeros(num_nodes + 1, dtype=torch.int32, device=edges.device)
        offsets[1:] = torch.bincount(keys >> 32, minlength=num_nodes).cumsum(0)
        return cls.unchecked(offsets, (keys & 0xFFFFFFFF).int(), starts.int(), kind_of(edge_index))

    @classmethod
    def unchecked(
        cls, offsets: torch.Tensor, neighbors: torch.Tensor, ptr: torch.Tensor, kind: Kind = "torch"
    ) -> "Graphs":
        """Skips the checks, for code inside this package whose result is valid by construction."""
        graphs = object.__new__(cls)
        vars(graphs).update(offsets=offsets, neighbors=neighbors, ptr=ptr, kind=kind)
        return graphs

    @property
    def num_nodes(self) -> int:
        return len(self.offsets) - 1

    @property
    def num_graphs(self) -> int:
        return len(self.ptr) - 1

    @property
    def device(self) -> torch.device:
        return self.offsets.device

    def degrees(self) -> torch.Tensor:
        """int32 [n]."""
        return self.offsets.diff()

    def edge_index(self) -> torch.Tensor:
        """int64 [2, 2E]: every edge in both directions, sorted."""
        return torch.stack([_owners(self.offsets, len(self.neighbors)), self.neighbors.long()])

    def graph_of_node(self) -> torch.Tensor:
        """int64 [n]."""
        return _owners(self.ptr, self.num_nodes)

    def to(self, device: torch.device | str) -> "Graphs":
        offsets = self.offsets.to(device)
        if offsets is self.offsets:
            return self
        return self.unchecked(offsets, self.neighbors.to(device), self.ptr.to(device))


def _integers(array: Array, name: str) -> torch.Tensor:
    tensor = as_tensor(array, name)
    if tensor.numel() and (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool):
        raise InputError(f"{name} must hold integers, not {tensor.dtype}")
    return tensor.long()


def _owners(offsets: torch.Tensor, total: int) -> torch.Tensor:
    return torch.repeat_interleave(offsets.diff().long(), output_size=total)


def _pack(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return (source << 32).bitwise_or_(target)


def _check_sizes(num_nodes: int, num_edges: int) -> None:
    if not 0 <= num_nodes <= MAX_NODES:
        raise InputError(f"num_nodes must be between 0 and {MAX_NODES:,}, not {num_nodes:,}")
    if num_edges > MAX_EDGES:
        raise InputError(f"{num_edges:,} edges are more than the limit of {MAX_EDGES:,}")


def _check_offsets(name: str, offsets: torch.Tensor, total: int) -> None:
    if offsets.ndim != 1 or not len(offsets) or offsets[0] != 0 or offsets[-1] != total:
        raise InputError(f"{name} must be a list of offsets that starts at 0 and ends at {total}")
    if (offsets[1:] < offsets[:-1]).any():
        raise InputError(f"{name} must not decrease")


def _check_ends(source: torch.Tensor, target: torch.Tensor, ptr: torch.Tensor, num_nodes: int) -> None:
    if not len(source):
        return
    for node in (*source.aminmax(), *target.aminmax()):
        if not 0 <= node < num_nodes:
            raise InputError(f"an edge names node {int(node)}, which is out of range for {num_nodes} nodes")
    if len(ptr) > 2:
        owner = _owners(ptr, num_nodes).int()
        crossing = owner[source] != owner[target]
        if crossing.any():
            edge = crossing.nonzero()[0, 0]
            u, v = int(source[edge]), int(target[edge])
            raise InputError(f"the edge ({u}, {v}) joins client {int(owner[u])} to client {int(owner[v])}")
