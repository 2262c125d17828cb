"""A saved model as a torch module, which prepares its inputs and guards its predictions as its run did."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fedtd_fast import settings
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.models import MODELS_BY_KIND, SAMPLE_MODELS, guards, model_file, own, premises
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.link_nets import EMBEDDING
from fedtd_fast.models.model_file import Description
from fedtd_fast.models.own_graph_net import Net, OwnGraphNet
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs

State = Mapping[str, Tensor]


class SavedModel(nn.Module):
    """Column c of the logits belongs to `class_names[c]`. `feature_names` is empty if the data named none."""

    def __init__(self, description: Description) -> None:
        super().__init__()
        self.description = description
        self.class_names, self.feature_names = description.class_names, description.feature_names


class SavedGraphModel(SavedModel):
    """As in training, directions, repeats and loops of edges are ignored. `x` may be a SciPy sparse matrix.

    A model of whole graphs takes each node's graph as `batch`, as in PyG. Without it, there is one graph.
    """

    def __init__(self, net: Net, description: Description) -> None:
        super().__init__(description)
        self.net = net
        self.guard = None if description.guard is None else guards.restore(description.guard)

    def forward(self, x: Any, edge_index: Any, batch: Any = None) -> Tensor:
        whole = self._prepared(x, edge_index, batch)
        return self._run(whole)[0] if self.guard is None else self.guard.predict(whole, self._run)

    @torch.no_grad()
    def certified(self, x: Any, edge_index: Any, edges: int | None = None) -> Tensor:
        """Flags the nodes whose label stays, whatever up to `edges` new edges at each node lead to.

        The default is the run's `defense.certify_edges`. Raises `InputError` if the proof's premises fail.
        """
        guard = self.guard
        if isinstance(guard, guards.NeighbourVotes) and edges is not None:
            guard = guards.restore(guards.describe(guard) | {"certify_edges": edges})
        if guard is None or (proof := guard.certify(self._prepared(x, edge_index, None), self._run)) is None:
            raise InputError("this model has no guard that certifies its labels. Train it with --defense fedtd-guard.")
        premises.require_fixed_features(self.feature_names)
        return proof.certified

    def _prepared(self, x: Any, edge_index: Any, batch: Any) -> ClientGraphs:
        features, width = Features.from_matrix(x), self.description.architecture.input_shape[0]
        if features.width != width:
            raise InputError(f"the model takes {width:,} features, but the graph has {features.width:,}.")
        if self.description.preparation.binarize:
            values, dense = (part.masked_fill(part > 0, 1) for part in (features.values, features.dense))
            features = replace(features, values=values, dense=dense)
        if self.description.preparation.row_normalize:
            features = _row_normalized(features)
        features = features.with_length(self.description.preparation.row_length)
        device, count = next(self.parameters()).device, features.num_nodes
        labels = torch.full((count,), UNLABELLED, dtype=torch.int32, device=device)
        graph = Graphs.from_edge_index(torch.as_tensor(edge_index), count).to(device)
        whole = ClientGraphs(graph, features.to(device), labels, torch.zeros_like(labels, dtype=torch.uint8))
        if self.description.kind == "whole-graph":
            whole = _as_members(whole, batch)
        elif batch is not None:
            raise InputError("this model labels nodes, so it takes no batch.")
        return whole

    def _run(self, graphs: ClientGraphs) -> tuple[Tensor, Tensor]:
        return self.net.run(graphs.features, graphs.graph.edge_index(), graphs.batch())


class SavedSampleModel(SavedModel):
    """Takes pixels from 0 to 1, or columns in the table's own units."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, description: Description) -> None:
        super().__init__(description)
        self.net = net
        shape = (-1, 1, 1) if description.kind == "image" else (-1,)
        self.register_buffer("mean", torch.tensor(description.preparation.mean).view(shape))
        self.register_buffer("std", torch.tensor(description.preparation.std).view(shape))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.net((inputs - self.mean) / self.std)


def load_model(path: str | os.PathLike[str], module: Any = None) -> SavedModel:
    """The model that a run saved in the folder or file `path`, ready to predict.

    A model of nodes is called as `model(x, edge_index)`, one of whole graphs as `model(x, edge_index, batch)`, and the
    others as `model(inputs)`. All give logits, but a model of links gives each node's embedding.

    A model of your own needs `module`, in any form that `run(model=...)` takes, because no code named in a file is
    ever run.
    """
    model = restore(*model_file.read(path), module)
    for caveat in model.description.caveats:
        warnings.warn(caveat, stacklevel=2)
    return model


def restore(state: State, description: Description, module: Any) -> SavedModel:
    name, on_graphs = description.architecture.name, description.kind in ("graph", "whole-graph", "links")
    if module is None and name not in MODELS_BY_KIND[description.kind]:
        raise InputError(
            f"the file holds the weights of the model {name!r}, but not its code. Name that with --model, or in Python "
            "with module=."
        )
    with own.seeded(0):
        if on_graphs:
            return SavedGraphModel(_graph_net(state, description, module), description).eval()
        return SavedSampleModel(_sample_net(state, description, module), description).eval()


def _graph_net(state: State, description: Description, module: Any) -> Net:
    architecture, classes = description.architecture, len(description.class_names)
    features = architecture.input_shape[0]
    if module is not None:
        logits = None if description.kind == "links" else classes
        wrapped = OwnGraphNet(
            _own_module(module, description), features, logits, pools=description.kind == "whole-graph"
        )
        _load(wrapped.module, state)
        return wrapped
    chosen = settings.build(MODELS_BY_KIND[description.kind].load(architecture.name), architecture.settings, "model")
    network, held = chosen.network(features, classes), sum(values.numel() for values in state.values())
    if network.size != held:
        raise InputError(f"the file describes a model of {network.size:,} weights, but holds {held:,}.")
    net = GraphNet(network, torch.default_generator)
    net.load_pyg_state(state)
    return net


def _sample_net(state: State, description: Description, module: Any) -> nn.Module:
    architecture = description.architecture
    if module is not None:
        return _load(_own_module(module, description), state)
    chosen = settings.build(SAMPLE_MODELS.load(architecture.name), architecture.settings, "model")
    # Nothing is allocated on the description's word: the file's own tensors become the parameters.
    with torch.device("meta"):
        net = chosen.build(tuple(architecture.input_shape), len(description.class_names))
    return _load(net, state, assign=True)


def _own_module(choice: Any, description: Description) -> nn.Module:
    """Built with those of the run's settings that it has."""
    model, architecture = own.OwnModel(choice), description.architecture
    given = {name: value for name, value in architecture.settings.items() if hasattr(model.settings_class, name)}
    outputs = EMBEDDING if description.kind == "links" else len(description.class_names)
    return model.build(architecture.input_shape, outputs, given)[0].cpu()


def _load(module: nn.Module, state: State, *, assign: bool = False) -> nn.Module:
    with own.blamed("the saved weights do not fit the module"):
        module.load_state_dict(state, assign=assign)
    return module


def _as_members(nodes: ClientGraphs, batch: Any) -> WholeGraphs:
    member = torch.zeros_like(nodes.labels) if batch is None else torch.as_tensor(batch, device=nodes.device)
    found, sizes = member.flatten().unique_consecutive(return_counts=True)
    if member.shape != nodes.labels.shape or not len(found) or found.tolist() != list(range(len(found))):
        raise InputError("batch must give each node's graph, in order, from 0 and with none skipped.")
    labels, roles = nodes.labels[: len(sizes)], nodes.roles[: len(sizes)]
    return WholeGraphs(nodes.graph, nodes.features, labels, roles, member_ptr=ragged.ptr_of(sizes).int())


def _row_normalized(features: Features) -> Features:
    owners = ragged.owners(features.offsets)
    sums = features.values.new_zeros(features.num_nodes).index_add(0, owners, features.values.abs())
    dense = nn.functional.normalize(features.dense, p=1, dim=1, eps=torch.finfo().tiny)
    return replace(features, values=features.values / sums[owners], dense=dense)
