"""A small set of whole graphs that a network learns in a few rounds."""

import functools

import networkx as nx
import torch
from torch_geometric.data import Data


@functools.cache
def toy_graphs(count=120):
    """Trees of 3 to 14 nodes in three colours. A tree's class is the colour that most of its nodes were given."""
    rng, graphs = torch.Generator().manual_seed(0), []
    for number in range(count):
        size, label = 3 + number // 2 % 12, number % 2
        colours = torch.randint(3, (size,), generator=rng).masked_fill(torch.rand(size, generator=rng) < 0.6, label)
        edges = torch.tensor([*nx.random_labeled_tree(size, seed=number).edges]).T
        graphs.append(Data(torch.eye(3)[colours], torch.cat([edges, edges.flip(0)], 1), y=torch.tensor([label])))
    return graphs
