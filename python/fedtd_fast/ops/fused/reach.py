"""Fewer rows of features that give some nodes the same outputs. It pays most on the dense rows of learned triggers."""

from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused.reuse import Latest
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.network import Network

_reached = Latest()


def features_that_reach(read: Tensor, network: Network, graph: Graphs, features: Features) -> Features:
    """`read` flags the nodes whose outputs matter."""
    inner = read
    for _ in range(network.layers - 1):
        inner = inner | (ragged.count(inner[graph.neighbors], graph.offsets) > 0)
    readers = ragged.count(inner[graph.neighbors], graph.offsets)
    features = _only_at(features, inner | (readers > 0))
    # GAT numbers its dropout by place among the dense rows, and does not sum its neighbours linearly.
    if network.kind == "gat" or not len(features.dense):
        return features
    nodes = features.dense_nodes.long()
    kept = inner[nodes] | (readers[nodes] > 0)
    (leaves,) = (~inner[nodes] & (readers[nodes] == 1)).nonzero(as_tuple=True)

    # These rows meet only in their one reader's first sum, which is linear, so the first of them can carry them all.
    neighbors = graph.neighbors[ragged.gather(graph.offsets, nodes[leaves])[0]]
    reader, order = neighbors[inner[neighbors]].sort(stable=True)
    leaves, sizes = leaves[order], reader.unique_consecutive(return_counts=True)[1]
    carriers = leaves[ragged.ptr_of(sizes)[:-1]]
    scale = (graph.degrees()[nodes] + 1).rsqrt() if network.kind == "gcn" else features.dense.new_ones(len(nodes))
    shares = scale[leaves] / scale[carriers].repeat_interleave(sizes)
    sums = torch.nn.functional.embedding_bag(
        leaves, features.dense, ragged.ptr_of(sizes)[:-1], mode="sum", per_sample_weights=shares
    )
    kept[leaves] = False
    kept[carriers] = True
    dense = features.dense[kept].index_copy_(0, ragged.ptr_of(kept)[carriers], sums)
    return replace(features, dense_nodes=features.dense_nodes[kept], dense=dense)


def _only_at(features: Features, nodes: Tensor) -> Features:
    def sparse_part() -> tuple[Tensor, Tensor, Tensor]:
        kept = features.only_at(nodes)
        return kept.offsets, kept.columns, kept.values

    flags = nodes & (features.offsets.diff() > 0)
    sparse = _reached.of(features.values, (features.offsets, features.columns, flags), sparse_part)
    return Features(*sparse, features.dense_nodes, features.dense)
