"""What the certificate assumes: that a new edge changes no node's features, and no node's logits without edges."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.data.sources import DEGREE_NAMES
from fedtd_fast.errors import InputError
from fedtd_fast.models.certificate import ROUNDING
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs

# The model is tried with a new node for each new edge, up to so many per node, and with at least so many in all.
MOST_PER_NODE, FEWEST_NEW = 4, 4096
LOUD = 1e3


class NoCertificate(InputError):
    """The text says which premise fails."""


def require_fixed_features(feature_names: Sequence[str]) -> None:
    if set(DEGREE_NAMES) <= set(feature_names):
        raise NoCertificate("no label can be certified: this model's features are degrees, which a new edge changes")


def independent_logits(clients: ClientGraphs, logits_of: Callable[[ClientGraphs], Tensor], edges: int) -> Tensor:
    """`logits_of(clients)`, if the same nodes get the same logits among far fewer others, and among far more."""
    logits = logits_of(clients)
    for change, changed, places, nodes in _probes(clients, edges):
        try:
            again, before = logits_of(changed)[places], logits[nodes]
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise NoCertificate(f"no label can be certified: the model fails when {change} ({cause})") from error
        allowed = ROUNDING / 2 * (1 + before.abs().amax(1, keepdim=True))
        # A node whose logits overflow is not certified, and its vote is not counted on.
        if not (((again - before).abs() <= allowed).all(1) | ~before.isfinite().all(1)).all():
            raise NoCertificate(
                f"no label can be certified: even without edges, a node's logits change when {change}. The model "
                "is random, or it looks across nodes, as a graph-wide norm or pooling does"
            )
    return logits


def _probes(clients: ClientGraphs, edges: int) -> Iterator[tuple[str, ClientGraphs, Tensor | slice, Tensor | slice]]:
    """What was done, the graphs, and the nodes to compare in these and in `clients`. The cheap one comes first, since a
    model that attends to all nodes might not survive the other."""
    owners, sizes = clients.owners(), clients.ptr.diff().long()
    numbers, no_edges = torch.arange(len(owners), device=clients.device), owners.new_empty(2, 0)
    last = (numbers >= clients.ptr[1:][owners] - 2).nonzero().flatten()
    graph = Graphs.from_edge_index(no_edges, len(last), ragged.ptr_of(sizes.clamp(max=2)))
    few = ClientGraphs(graph, clients.features.take(last), clients.labels[last], clients.roles[last])
    yield "other nodes are removed", few, slice(None), last

    gained = sizes * min(edges, MOST_PER_NODE)
    gained[sizes.argmax()] += max(0, FEWEST_NEW - int(gained.max()))
    before = ragged.ptr_of(gained)
    count, width, rng = int(before[-1]), clients.features.width, torch.Generator().manual_seed(0)
    columns, values = torch.randint(width, (count,), generator=rng), LOUD * torch.randn(count, generator=rng)
    new = Features.from_csr(torch.arange(count + 1), columns, values, width).to(clients.device)
    yield "nodes are added", clients.attach(ragged.owners(before), new, no_edges), numbers + before[owners], slice(None)
