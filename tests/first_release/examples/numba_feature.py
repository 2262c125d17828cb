"""FedTD with one more topology feature, written in numba: how many nodes lie within two hops.

pip install "fedtd-fast[numba]"
fedtd run --defense examples/numba_feature.py:TwoHopFedTD
"""

from dataclasses import dataclass

import numba
import numpy as np
import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses.fedtd import FedTD


@numba.njit
def two_hop_counts(offsets: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """All clients form one CSR graph with no edges between them, so a single pass serves everyone."""
    nodes = len(offsets) - 1
    counts, last_reached_from = np.zeros(nodes, np.float32), np.full(nodes, -1)
    for node in range(nodes):
        last_reached_from[node] = node
        for near in neighbors[offsets[node] : offsets[node + 1]]:
            counts[node] += last_reached_from[near] != node
            last_reached_from[near] = node
            for far in neighbors[offsets[near] : offsets[near + 1]]:
                counts[node] += last_reached_from[far] != node
                last_reached_from[far] = node
    return counts


@dataclass
class TwoHopFedTD(FedTD):
    def node_features(self, clients: ClientGraphs) -> Tensor:
        built_in, graph = super().node_features(clients), clients.graph
        counts = two_hop_counts(graph.offsets.cpu().numpy(), graph.neighbors.cpu().numpy())
        return torch.column_stack([built_in, torch.from_numpy(counts).to(built_in)])
