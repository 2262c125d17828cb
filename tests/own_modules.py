"""Graph modules as users write them."""

import torch
from torch import nn
from torch.nn import functional
from torch_geometric.nn import GAT, GCN, BatchNorm, GATConv, GCNConv, SAGEConv


class Plain(nn.Module):
    def __init__(self, features, classes, hidden=8, cached=False):
        super().__init__()
        self.conv1, self.conv2 = GCNConv(features, hidden, cached=cached), GCNConv(hidden, classes, cached=cached)

    def forward(self, x, edge_index):
        return self.conv2(self.conv1(x, edge_index).relu(), edge_index)


class Introductory(Plain):
    """As in PyG's introduction: it takes a `Data` and returns log-probabilities."""

    def forward(self, data):
        return functional.log_softmax(super().forward(data.x, data.edge_index), dim=1)


class Probabilities(Plain):
    def forward(self, x, edge_index):
        return super().forward(x, edge_index).softmax(-1)


class Deep(nn.Module):
    """Three layers with BatchNorm, lazy inputs, dropout and a log-softmax."""

    def __init__(self, features, classes):
        super().__init__()
        self.convs = nn.ModuleList([SAGEConv(-1, 8), GCNConv(-1, 8), GCNConv(-1, classes)])
        self.norms = nn.ModuleList([nn.BatchNorm1d(8), BatchNorm(8, momentum=None)])

    def forward(self, x, edge_index):
        for conv, norm in zip(self.convs, self.norms, strict=False):
            x = functional.dropout(norm(conv(x, edge_index)).relu(), 0.2, self.training)
        return self.convs[-1](x, edge_index).log_softmax(-1)


class ManyHeads(nn.Module):
    """No matrix has one row per class."""

    def __init__(self, features, classes):
        super().__init__()
        self.conv1, self.conv2 = GATConv(features, 4, heads=2), GATConv(8, classes, heads=2, concat=False)

    def forward(self, x, edge_index):
        return self.conv2(functional.elu(self.conv1(x, edge_index)), edge_index)


class Detached(Plain):
    def forward(self, x, edge_index):
        return super().forward(x.detach(), edge_index)


class Restless(Plain):
    def forward(self, x, edge_index):
        return super().forward(torch.dropout(x, 0.5, True), edge_index)


def library_gcn(features, classes):
    return GCN(features, 8, num_layers=2, out_channels=classes, dropout=0.5)


def library_gat(features, classes):
    return GAT(features, 8, num_layers=2, out_channels=classes, heads=2, norm="layer_norm", jk="cat")
