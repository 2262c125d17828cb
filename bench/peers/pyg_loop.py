"""The round that a researcher would write with PyTorch Geometric: one client after another.

All that can be is prepared once: subgraphs, normalisation, self-loops and FedTD's perturbed copy.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, dropout_edge

from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.ops.objectives import EnergyShift, Schedule

State = dict[str, Tensor]
SCHEDULE = Schedule()


class TwoLayers(nn.Module):
    """Takes its sizes and weights from a state that a run has exported."""

    def __init__(self, kind: str, state: State, dropout: float) -> None:
        super().__init__()
        first, second = (state[f"conv{layer}.{'lin_l' if kind == 'sage' else 'lin'}.weight"] for layer in (1, 2))
        (hidden, features), classes = first.shape, len(second)
        if kind == "gcn":
            layers = GCNConv(features, hidden, normalize=False), GCNConv(hidden, classes, normalize=False)
        elif kind == "sage":
            layers = SAGEConv(features, hidden), SAGEConv(hidden, classes)
        else:
            heads, options = state["conv1.att_src"].shape[1], {"dropout": dropout, "add_self_loops": False}
            layers = GATConv(features, hidden // heads, heads, **options), GATConv(hidden, classes, **options)
        self.kind, self.dropout, (self.conv1, self.conv2) = kind, dropout, layers
        self.norm = nn.LayerNorm(hidden) if "norm.weight" in state else nn.Identity()

    def forward(self, x: Tensor, edges: tuple[Tensor, ...]) -> Tensor:
        if self.kind == "gat":
            hidden = functional.elu(self.conv1(functional.dropout(x, self.dropout), *edges))
        else:
            hidden = self.conv1(x, *edges).relu()
        return self.conv2(functional.dropout(self.norm(hidden), self.dropout), *edges)


@dataclass
class Client:
    x: Tensor
    edges: tuple[Tensor, ...]
    labels: Tensor
    offset: Tensor | None
    shaken: tuple[Tensor, ...]
    slope_weights: Tensor | None  # by feature
    optimiser: torch.optim.Optimizer | None = None


class PygLoop:
    """Calling it trains every client from `state` and returns the mean model. It runs on the clients' device.

    With `kept`, each client keeps its optimiser from call to call. `esc` is FedTD's loss.
    """

    def __init__(
        self,
        clients: ClientGraphs,
        state: State,
        kind: str,
        dropout: float,
        *,
        esc: EnergyShift | None = None,
        kept: bool = False,
    ) -> None:
        self._kind, self._esc, self._kept = kind, esc, kept
        self._start = {name: value.to(clients.device) for name, value in state.items()}
        self._model = TwoLayers(kind, state, dropout).to(clients.device)
        self._parameters = dict(self._model.named_parameters())
        numbers = torch.arange(len(clients), device=clients.device)
        self._clients = [self._prepare(clients.select(number)) for number in numbers.split(1)]

    def __call__(self) -> State:
        total = {name: torch.zeros_like(value) for name, value in self._start.items()}
        for client in self._clients:
            for name, value in self._parameters.items():
                value.detach().copy_(self._start[name])
            self._train(client)
            for name, value in self._parameters.items():
                total[name] += value.detach()
        return {name: value / len(self._clients) for name, value in total.items()}

    def forget(self) -> None:
        for client in self._clients:
            client.optimiser = None

    def _train(self, client: Client) -> None:
        model, parameters = self._model, list(self._parameters.values())
        optimiser = client.optimiser or torch.optim.AdamW(
            parameters, SCHEDULE.learning_rate, weight_decay=SCHEDULE.weight_decay
        )
        client.optimiser = optimiser if self._kept else None
        x = client.x.detach().requires_grad_(self._esc is not None)
        for _ in range(SCHEDULE.steps):
            optimiser.zero_grad()
            logits = model(x, client.edges)
            loss = functional.cross_entropy(logits, client.labels, ignore_index=UNLABELLED)
            if self._esc:
                energy, perturbed = -logits.logsumexp(1), -model(x + client.offset, client.shaken).logsumexp(1)
                shift = (energy - perturbed) * energy / (energy * energy + self._esc.softening)
                (slope,) = torch.autograd.grad(shift.sum(), x, create_graph=True)
                loss = loss + self._esc.weight * (
                    (slope.square() @ client.slope_weights).log1p().sum() + shift.square().sum() / 2
                ) / len(x)
            loss.backward(inputs=parameters)
            optimiser.step()

    def _prepare(self, client: ClientGraphs) -> Client:
        x, edge_index = client.features.to_dense(), client.graph.edge_index().long()
        labels = client.labels.long().where(client.has_role(Role.TRAIN), UNLABELLED)
        edges, esc = self._ready(edge_index, len(x)), self._esc
        if esc is None:
            return Client(x, edges, labels, None, edges, None)
        offset = -x * (torch.rand_like(x) < esc.perturbation.feature_drop)
        shaken = self._ready(dropout_edge(edge_index, esc.perturbation.edge_drop)[0], len(x))
        unit = float(x[x != 0].square().mean()) if esc.units == "rms" else 1
        step = esc.step * min(1, len(x) / max(1, esc.ramp))
        counted = x.any(0) | esc.touches_all_rows
        return Client(x, edges, labels, offset, shaken, counted * (unit * step**2))

    def _ready(self, edge_index: Tensor, nodes: int) -> tuple[Tensor, ...]:
        if self._kind == "gcn":
            return gcn_norm(edge_index, num_nodes=nodes)
        return (add_self_loops(edge_index, num_nodes=nodes)[0] if self._kind == "gat" else edge_index,)
