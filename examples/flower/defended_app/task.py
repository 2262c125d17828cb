"""The model and the data: replace both with your own."""

import torch
from torch import Tensor, nn
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv

FEATURES, CLASSES, NODES = 32, 4, 200
TARGET_CLASS = 0


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.dropout, self.conv2 = GCNConv(FEATURES, 16), nn.Dropout(0.5), GCNConv(16, CLASSES)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.conv2(self.dropout(self.conv1(x, edge_index).relu()), edge_index)


def make_graph(seed: int) -> Data:
    """Each class has its own likely features, and most edges stay within a class."""
    rng = torch.Generator().manual_seed(seed)
    y = torch.randint(CLASSES, (NODES,), generator=rng)
    typical = torch.arange(FEATURES) % CLASSES == y[:, None]
    x = torch.bernoulli(torch.where(typical, 0.3, 0.1), generator=rng)
    pairs = torch.randint(NODES, (2, 8 * NODES), generator=rng)
    pairs = pairs[:, (y[pairs[0]] == y[pairs[1]]) | (torch.rand(8 * NODES, generator=rng) < 0.05)]
    train = torch.rand(NODES, generator=rng) < 0.6
    return Data(x, torch.cat([pairs, pairs.flip(0)], 1), y=y, train_mask=train)


def with_trigger(graph: Data, victims: Tensor) -> Data:
    """Attaches a node with a fixed pattern to each victim, and gives the victim the target class."""
    added = graph.num_nodes + torch.arange(len(victims))
    pattern = 8.0 * (torch.arange(FEATURES) < CLASSES)
    return Data(
        torch.cat([graph.x, pattern.expand(len(victims), -1)]),
        torch.cat([graph.edge_index, torch.stack([victims, added]), torch.stack([added, victims])], 1),
        y=torch.cat([graph.y.index_fill(0, victims, TARGET_CLASS), torch.full_like(added, -1)]),
        train_mask=torch.cat([graph.train_mask, torch.zeros_like(added, dtype=torch.bool)]),
    )
