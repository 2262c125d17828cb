"""`GraphNet` for many clients at once."""

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.models.batched.inputs import Dropout, Inputs
from fedtd_fast.models.batched.net import Stacked
from fedtd_fast.models.graph_net import ATTENTION_SLOPE
from fedtd_fast.ops.adjacency import Adjacency
from fedtd_fast.ops.graph_layer import GraphLayer
from fedtd_fast.ops.network import Layer, Network
from fedtd_fast.ops.passes import Pass
from fedtd_fast.ops.segments import Segments


class BatchedGraphNet:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.floats_per_node = 4 * sum(layer.parts * layer.units for layer in network.stack)

    def by_feature(self, slopes: bool) -> dict[str, bool]:
        return {"weight1": False}

    def counters(self, clients: int) -> dict[str, Tensor]:
        return {}

    def dropout_keys(self, key: int) -> list[int]:
        """Except under GAT: for each layer but the last, the key from which `run` draws the dropout of its output."""
        dropout, stack = Dropout(key, torch.empty(0)), self.network.stack
        draws = (self.network.dropout and before.drops for before in stack)
        takes_key = [
            (layer.mixing == "gcn" and not layer.skip) or due
            for layer, due in zip(stack, [False, *draws], strict=False)
        ]
        return [dropout.next_key() if takes else 0 for takes in takes_key][1:]

    def run(self, own: Stacked, x: Inputs, edges: Adjacency, dropout: Dropout, *, training: bool, dense: bool) -> Pass:
        network, group = self.network, x.held.group
        rate, rows, last = network.dropout if training else 0.0, group.nodes, network.stack[-1]
        if rate and network.kind == "gat":
            x = x.dropped(dropout, rate)
        hidden, inputs, pending = x.times(own["weight1"]), [], 0.0
        for layer in network.stack:
            weights, biases = own[layer.name("weight")] if layer.number > 1 else None, own[layer.name("bias")]
            # Unless a residual link needs the result too, a GCN's layer applies the dropout before it by itself.
            if layer.mixing == "gcn" and not layer.skip:
                relu, key = layer.activation == "relu", dropout.next_key()
                inputs.append(hidden)
                values = GraphLayer(edges.normalised, rows, group.numbers, relu, pending, key)(hidden, weights, biases)
            else:
                values = dropout(hidden, pending, rows)
                inputs.append(values)
                if layer is last and network.pools:
                    members = Segments(group.graph.ptr) if group.members is None else group.members
                    hidden = values = getattr(members, network.readout)(values)
                    rows = group.rows
                if weights is not None:
                    weights = torch.cat(weights.chunk(2, 2), 1) if layer.parts == 2 else weights
                    values = rows.matmul(values, weights, transposed=True)
                if layer.mixing == "gat":
                    values = _attend(layer, own, values, edges.unweighted(), rows, dropout, rate)
                values = _mix(layer, values, edges, rows, biases)
            if layer is not last:
                hidden = _normalised(layer, own, values, rows) if layer.layer_norm else values
                hidden, pending = hidden + inputs[-layer.skip] if layer.skip else hidden, rate * layer.drops
        return Pass(values, hidden if last.number > 1 else values)


def _mix(layer: Layer, values: Tensor, edges: Adjacency, rows: Segments, biases: Tensor) -> Tensor:
    """With the bias and the activation."""
    if layer.mixing == "gcn":
        values = edges.normalised @ values
    elif layer.mixing == "sage":
        sent, own = values.chunk(2, 1)
        values = own + edges.mean(sent)
    elif layer.mixing == "sum":
        values = values + edges.sum(values)
    values = values + rows.spread(biases)
    return (
        functional.elu(values)
        if layer.activation == "elu"
        else values.relu_()
        if layer.activation == "relu"
        else values
    )


def _normalised(layer: Layer, own: Stacked, values: Tensor, rows: Segments) -> Tensor:
    gain, shift = (rows.spread(own[layer.name(role)]) for role in ("norm_weight", "norm_bias"))
    return torch.addcmul(shift, functional.layer_norm(values, values.shape[1:]), gain)


def _attend(
    layer: Layer, own: Stacked, values: Tensor, edges: Adjacency, nodes: Segments, dropout: Dropout, rate: float
) -> Tensor:
    by_head = values.unflatten(1, (-1, layer.heads))
    as_source, as_target = (
        (by_head * nodes.spread(own[layer.name(role)]).view_as(by_head)).sum(1) for role in ("source", "target")
    )
    pattern = edges.with_loops.by_target[0]
    by_target, by_client = pattern.by_row, Segments(pattern.offsets[nodes.ptr])
    scores = functional.leaky_relu(pattern.at_columns(as_source) + by_target.spread(as_target), ATTENTION_SLOPE)
    weights = (scores - by_target.spread(by_target.max(scores.detach()))).exp()
    weights = dropout(weights / by_target.spread(by_target.sum(weights)), rate, by_client)
    return by_target.sum(pattern.at_columns(values).unflatten(1, (-1, layer.heads)) * weights[:, None]).flatten(1)
