"""FedAvg on whole graphs as a researcher would write it with PyTorch Geometric: one client after another.

It gets every cheap advantage: batches are collated once, and each client keeps its own module and fused Adam.
"""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GINConv, global_mean_pool

from fedtd_fast.data.client_graphs import Role
from fedtd_fast.data.whole_graphs import WholeGraphs

State = dict[str, Tensor]


class Gin(nn.Module):
    """Three layers and mean pooling, under the names that a run exports."""

    def __init__(self, features: int, classes: int, hidden: int = 32) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (
            GINConv(nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, hidden)))
            for inputs in (features, hidden, hidden)
        )
        self.head = nn.Linear(hidden, classes)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        for conv in (self.conv1, self.conv2, self.conv3):
            x = conv(x, edge_index).relu()
        return self.head(global_mean_pool(x, batch))


class PygGraphLoop:
    """Calling it trains every client for one epoch from `start`, and returns the mean model."""

    def __init__(
        self, clients: WholeGraphs, state: State, learning_rate: float, batch_size: int, seed: int = 0
    ) -> None:
        model = Gin(clients.features.width, len(state["head.bias"])).to(clients.device)
        self._names = [name for name, _ in model.named_parameters()]
        self.start = model.state_dict() | {name: state[name].to(clients.device) for name in self._names}
        self._models = [copy.deepcopy(model) for _ in range(len(clients))]
        self._optimisers = [torch.optim.Adam(own.parameters(), learning_rate, fused=True) for own in self._models]
        training = clients.has_role(Role.TRAIN).nonzero().flatten()
        by_client = training.split(clients.owners()[training].bincount(minlength=len(clients)).tolist())
        # Published sets are sorted by class.
        rng = torch.Generator().manual_seed(seed)
        by_client = [members[torch.randperm(len(members), generator=rng)] for members in by_client]
        self._batches = [
            [_collated(clients.subgraph(some)) for some in members.split(batch_size) if len(some)]
            for members in by_client
        ]

    def __call__(self) -> State:
        for model, optimiser, batches in zip(self._models, self._optimisers, self._batches, strict=True):
            model.load_state_dict(self.start)
            for *inputs, labels in batches:
                optimiser.zero_grad()
                functional.cross_entropy(model(*inputs), labels).backward()
                optimiser.step()
        with torch.no_grad():
            by_name = zip(self._names, *(model.parameters() for model in self._models), strict=True)
            return {name: torch.stack(values).mean(0) for name, *values in by_name}


def _collated(graphs: WholeGraphs) -> tuple[Tensor, ...]:
    return graphs.features.to_dense(), graphs.graph.edge_index(), graphs.batch(), graphs.labels.long()
