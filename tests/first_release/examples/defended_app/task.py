"""The model and the data: replace both with your own.

A PyG module and a `Data` work as they are. These are plain torch, as Flower starts a process for every message, and
each would spend seconds on importing PyG.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

FEATURES, CLASSES, NODES = 32, 4, 200
TARGET_CLASS = 0


@dataclass
class Graph:
    x: Tensor
    edge_index: Tensor
    y: Tensor
    train_mask: Tensor


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.dropout, self.second = nn.Linear(FEATURES, 16), nn.Dropout(0.5), nn.Linear(16, CLASSES)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        hidden = mean_with_neighbors(self.first(x), edge_index).relu()
        return mean_with_neighbors(self.second(self.dropout(hidden)), edge_index)


def mean_with_neighbors(values: Tensor, edge_index: Tensor) -> Tensor:
    source, target = edge_index
    return values.index_add(0, target, values[source]) / (1 + target.bincount(minlength=len(values)))[:, None]


def make_graph(seed: int) -> Graph:
    """Each class has its own likely features, and most edges stay within a class."""
    rng = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (NODES,), generator=rng)
    typical = torch.arange(FEATURES) % CLASSES == y[:, None]
    x = torch.bernoulli(torch.where(typical, 0.3, 0.1), generator=rng)
    pairs = torch.randint(NODES, (2, 8 * NODES), generator=rng)
    pairs = pairs[:, (y[pairs[0]] == y[pairs[1]]) | (torch.rand(8 * NODES, generator=rng) < 0.05)]
    train = torch.rand(NODES, generator=rng) < 0.6
    return Graph(x, pairs, y, train)


def with_trigger(graph: Graph, victims: Tensor) -> Graph:
    """Attaches a node with a fixed pattern to each victim, and gives the victim the target class."""
    added = len(graph.x) + torch.arange(len(victims))
    pattern = 8.0 * (torch.arange(FEATURES) < CLASSES)
    return Graph(
        torch.cat([graph.x, pattern.expand(len(victims), -1)]),
        torch.cat([graph.edge_index, torch.stack([victims, added])], 1),
        y=torch.cat([graph.y.index_fill(0, victims, TARGET_CLASS), torch.full_like(added, -1)]),
        train_mask=torch.cat([graph.train_mask, torch.zeros_like(added, dtype=torch.bool)]),
    )
