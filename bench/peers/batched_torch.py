"""A FedAvg round of GCN for all clients at once, in plain torch with sparse matrices.

It uses the native trainer's main idea too: a client holds only the rows of W₁ whose features it has. Clients are
padded to one size so that their second layers form one batched product, and the optimiser is torch's fused one.
"""

import itertools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.ops import ragged
from fedtd_fast.ops.objectives import Schedule

SCHEDULE = Schedule()
# Past this share of non-zero features, a batched dense product beats the sparse one.
DENSE_FROM = 0.15


class Sparse:
    """A CSR matrix beside its transpose, which torch would otherwise rebuild in every backward pass."""

    def __init__(self, rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> None:
        entries = torch.sparse_coo_tensor(torch.stack([rows, columns]), values, shape, check_invariants=False)
        self.matrix, self.transpose = _csr(entries), _csr(entries.t())

    def __matmul__(self, dense: Tensor) -> Tensor:
        return _Product.apply(self, dense.flatten(0, -2))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context, sparse, dense):
        context.sparse = sparse
        return sparse.matrix @ dense

    @staticmethod
    def backward(context, gradient):
        return None, context.sparse.transpose @ gradient.contiguous()


def _csr(entries: Tensor) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # That CSR is in beta.
        csr = entries.coalesce().to_sparse_csr()
    indices = csr.crow_indices().int(), csr.col_indices().int()
    return torch.sparse_csr_tensor(*indices, csr.values(), csr.shape, check_invariants=False)


class BatchedTorch:
    """Calling it trains every client from `state` and returns the mean model. It runs on the clients' device.

    With `kept`, the optimiser's state lasts from call to call.
    """

    def __init__(self, clients: ClientGraphs, state: dict[str, Tensor], dropout: float, *, kept: bool = False) -> None:
        self._kept, self._moments = kept, list[dict[str, Tensor]]()
        self._start = {name: value.to(clients.device) for name, value in state.items()}
        self._dropout, self._count, self._size = dropout, len(clients), int(clients.ptr.diff().max())
        owner = clients.graph.graph_of_node().long()
        nodes = torch.arange(len(owner), device=clients.device)
        place, places = owner * self._size + nodes - clients.ptr[owner], self._count * self._size

        source, target = torch.cat([clients.graph.edge_index(), nodes.expand(2, -1)], 1)
        scale = (clients.graph.degrees() + 1).rsqrt()
        self._adjacency = Sparse(place[target], place[source], scale[source] * scale[target], (places, places))

        train = clients.has_role(Role.TRAIN)
        self._train, self._labels = place[train], clients.labels[train].long()
        self._shares = 1 / owner[train].bincount()[owner[train]]

        features, width = clients.features, clients.features.width
        if len(features.values) + features.dense.numel() > DENSE_FROM * len(owner) * width:
            self._rows = None
            self._x = features.values.new_zeros(places, width).index_put((place,), features.to_dense())
            return
        # A client with dense rows, which are an attacker's triggers, holds all of W₁ and multiplies them densely.
        node, dense_nodes = ragged.owners(features.offsets), features.dense_nodes.long()
        attackers, counts = owner[dense_nodes].unique_consecutive(return_counts=True)
        whole = (attackers[:, None] * width + torch.arange(width, device=clients.device)).flatten()
        held, slot = torch.cat([owner[node] * width + features.columns, whole]).unique(return_inverse=True)
        self._x = Sparse(place[node], slot[: len(node)], features.values, (places, len(held)))
        self._rows = held % width
        self._idle = self._count - self._rows.bincount(minlength=width)
        self._dense, self._dense_places = (
            features.dense.split(counts.tolist()) if len(counts) else (),
            place[dense_nodes],
        )
        starts = slot[len(node) :: width]
        self._cuts = torch.stack([starts, starts + width], 1).flatten().tolist()

    def forget(self) -> None:
        self._moments = []

    def __call__(self) -> dict[str, Tensor]:
        start, count = self._start, self._count
        first = start["conv1.lin.weight"].T.contiguous()
        shared = (start["conv1.bias"][None], start["conv2.lin.weight"].T, start["conv2.bias"][None])
        own_rows = first.repeat(count, 1, 1) if self._rows is None else first.index_select(0, self._rows)
        parameters = [value.requires_grad_() for value in (own_rows, *(part.repeat(count, 1, 1) for part in shared))]
        rate, decay = SCHEDULE.learning_rate, SCHEDULE.weight_decay
        optimiser = torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=True, capturable=first.is_cuda)
        optimiser.state.update(zip(parameters, self._moments, strict=False))
        for _ in range(SCHEDULE.steps):
            optimiser.zero_grad()
            logits = self._logits(*parameters).index_select(0, self._train)
            (functional.cross_entropy(logits, self._labels, reduction="none") @ self._shares).backward()
            optimiser.step()
        self._moments = [optimiser.state[value] for value in parameters] if self._kept else []

        weight1, bias1, weight2, bias2 = (value.detach() for value in parameters)
        if self._rows is None:
            total = weight1.sum(0)
        else:
            total = (first * self._idle[:, None] * (1 - rate * decay) ** SCHEDULE.steps).index_add_(
                0, self._rows, weight1
            )
        return {
            "conv1.lin.weight": total.T / count,
            "conv1.bias": bias1.mean(0)[0],
            "conv2.lin.weight": weight2.mean(0).T,
            "conv2.bias": bias2.mean(0)[0],
        }

    def _logits(self, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor) -> Tensor:
        by_client = (self._count, self._size)
        projected = (self._x.unflatten(0, by_client) if self._rows is None else self._x) @ weight1
        if self._rows is not None and self._dense:
            sizes = [end - begin for begin, end in itertools.pairwise([0, *self._cuts, len(weight1)])]
            products = [x @ weight for x, weight in zip(self._dense, weight1.split(sizes)[1::2], strict=True)]
            projected = projected.index_add(0, self._dense_places, torch.cat(products))
        hidden = ((self._adjacency @ projected).unflatten(0, by_client) + bias1).relu_()
        if hidden.is_cuda:
            hidden = functional.dropout(hidden, self._dropout)
        else:  # There `dropout` draws its mask one value at a time.
            hidden = hidden * torch.rand_like(hidden).ge_(self._dropout).div_(1 - self._dropout)
        return ((self._adjacency @ (hidden @ weight2)).unflatten(0, by_client) + bias2).flatten(0, 1)


def recorded(peer: BatchedTorch) -> Callable[[], dict[str, Tensor]]:
    """The peer's whole round as one CUDA graph. Each replay draws new dropout masks and overwrites the last result."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        peer()  # The libraries make their handles now, which they cannot do while a graph is recorded.
    with torch.cuda.graph(graph, stream=stream):
        result = peer()

    def replay() -> dict[str, Tensor]:
        graph.replay()
        return result

    replay.peer = peer  # The graph reads its tensors.
    return replay
