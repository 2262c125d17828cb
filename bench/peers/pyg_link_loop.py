"""Link prediction as PyTorch Geometric's `link_pred` example does it: centrally, and in a loop over clients."""

import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.nn import GCNConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.transforms import NormalizeFeatures, RandomLinkSplit
from torch_geometric.utils import negative_sampling

from fedtd_fast.data.client_graphs import ClientGraphs

State = dict[str, Tensor]


class Encoder(nn.Module):
    def __init__(self, features: int, dropout: float = 0.0, *, normalize: bool = True) -> None:
        super().__init__()
        self.conv1, self.conv2 = GCNConv(features, 128, normalize=normalize), GCNConv(128, 64, normalize=normalize)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, *edges: Tensor) -> Tensor:
        return self.conv2(self.dropout(self.conv1(x, *edges).relu()), *edges)


def logits(z: Tensor, pairs: Tensor) -> Tensor:
    return (z[pairs[0]] * z[pairs[1]]).sum(1)


def descend(optimiser: torch.optim.Optimizer, z: Tensor, edge_index: Tensor, links: Tensor) -> None:
    others = negative_sampling(edge_index, len(z), links.shape[1])
    labels = torch.cat([z.new_ones(links.shape[1]), z.new_zeros(others.shape[1])])
    optimiser.zero_grad()
    functional.binary_cross_entropy_with_logits(logits(z, torch.cat([links, others], 1)), labels).backward()
    optimiser.step()


def recipe_auc(x: Tensor, edge_index: Tensor) -> float:
    """On test edges, in percent, at the best of 100 steps by validation."""
    split = RandomLinkSplit(0.05, 0.1, is_undirected=True, add_negative_train_samples=False)
    train, *held_out = split(NormalizeFeatures()(Data(x, edge_index)))
    model, scores = Encoder(x.shape[1]), []
    optimiser = torch.optim.Adam(model.parameters(), 0.01)

    @torch.no_grad()
    def auc(data: Data) -> float:
        return 100 * roc_auc_score(data.edge_label, logits(model(data.x, data.edge_index), data.edge_label_index))

    for _ in range(100):
        descend(optimiser, model(train.x, train.edge_index), train.edge_index, train.edge_label_index)
        scores.append([*map(auc, held_out)])
    return max(scores, key=lambda both: both[0])[1]


class PygLinkLoop:
    """Calling it trains every client that has edges from `state`, and returns the mean model.

    Subgraphs and their normalisation are prepared once.
    """

    def __init__(self, clients: ClientGraphs, state: State, rate: float, dropout: float, steps: int) -> None:
        self._start, self._rate, self._steps, self._clients = state, rate, steps, []
        self._model = Encoder(clients.features.width, dropout, normalize=False)
        for number in torch.arange(len(clients)).split(1):
            own = clients.select(number)
            if (edges := own.graph.edge_index()).numel():
                normalised = gcn_norm(edges, num_nodes=own.graph.num_nodes)
                self._clients.append((own.features.to_dense(), normalised, edges, edges[:, edges[0] < edges[1]]))

    def __call__(self) -> State:
        mean = {name: torch.zeros_like(value) for name, value in self._start.items()}
        for x, normalised, edges, links in self._clients:
            self._model.load_state_dict(self._start)
            optimiser = torch.optim.AdamW(self._model.parameters(), self._rate, weight_decay=5e-4, fused=True)
            for _ in range(self._steps):
                descend(optimiser, self._model(x, *normalised), edges, links)
            for name, value in self._model.state_dict().items():
                mean[name].add_(value, alpha=1 / len(self._clients))
        return mean
