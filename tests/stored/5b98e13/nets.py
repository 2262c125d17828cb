import torch
from torch import nn


class NormedGraphNet(nn.Module):
    def __init__(self, features, classes):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(features, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, classes)

    def forward(self, x, edge_index):
        hidden = self.first(x)
        return self.last(self.norm(hidden.index_add(0, edge_index[1], hidden[edge_index[0]])).relu())


class NormedMlp(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, classes)

    def forward(self, x):
        return self.last(torch.relu(self.norm(self.first(x))))
