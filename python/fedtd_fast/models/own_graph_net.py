"""The user's graph module, made to behave as the built-in ones do."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from fedtd_fast.errors import InputError
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.own import blamed, check_logits
from fedtd_fast.ops.features import Features

# A module is tried on a path of so many nodes. Its number of edges differs, which tells rows of nodes from theirs.
TRIAL_NODES = 5
# One that pools is tried on so many copies of the path.
TRIAL_GRAPHS = 3
DATA_SIGNATURES = {("data",), ("batch",), ("graph",)}


class OwnGraphNet(nn.Module):
    """Called as `(x, edge_index)`, it gives logits. It takes `module` over, and gives its lazy layers their sizes.

    One that `pools` gives a row per graph, and takes each node's graph as `batch`. Without it, there is one graph.
    """

    def __init__(self, module: nn.Module, features: int, classes: int, *, pools: bool = False) -> None:
        super().__init__()
        self.pools = pools
        self.module, self._features = module, features
        self._takes_data = False
        self._output_layer: str | None = None
        self._ends_in_softmax = False
        _disable_caches(module)
        self.eval()
        self._examine(classes)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> Tensor:
        with ExitStack() as stack:
            # One node or graph has no variance, so BatchNorm uses its running statistics.
            alone = len(x) < 2 or (self.pools and (batch is None or not batch.any()))
            for layer in self.modules() if alone else ():
                if isinstance(layer, _BatchNorm) and layer.training:
                    stack.callback(layer.eval().train)
            inputs = x, edge_index, batch
            return self._before_softmax(*inputs)[0] if self._ends_in_softmax else self._call(*inputs)

    def logits_and_hidden(self, x: Tensor, edge_index: Tensor, batch: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The hidden units are what the last layer of weights takes in. Without such a layer, the logits stand in."""
        if self.pools and not len(x):
            # PyG's pooling and norms fail on a batch of no graphs.
            return x.new_zeros(0, self._widths[0]), x.new_zeros(0, self._widths[1])
        inputs: list[Tensor] = []
        layer = self.module.get_submodule(self._output_layer or "")
        with layer.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments[:1])):
            logits = self(x, edge_index, batch)
        return logits, inputs[-1] if self._output_layer else logits

    def run(self, features: Features, edge_index: Tensor, batch: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return self.logits_and_hidden(features.to_dense(), edge_index, batch)

    def trial_graph(self) -> tuple[Tensor, Tensor]:
        """Features and edges on which to try the module."""
        device = next(self.parameters(), torch.empty(0)).device
        x = torch.rand(TRIAL_NODES, self._features, generator=torch.Generator().manual_seed(0))
        path = torch.arange(TRIAL_NODES).unfold(0, 2, 1).T
        return x.to(device), torch.cat([path, path.flip(0)], 1).to(device)

    @torch.no_grad()
    def _examine(self, classes: int) -> None:
        x, edges = self.trial_graph()
        batch, rows, noun, call = None, len(x), "nodes", "model(x, edge_index)"
        if self.pools:
            copies = torch.arange(TRIAL_GRAPHS, device=x.device)
            x, edges = x.repeat(TRIAL_GRAPHS, 1), (edges[:, None] + TRIAL_NODES * copies[:, None]).flatten(1)
            batch, rows = copies.repeat_interleave(TRIAL_NODES), TRIAL_GRAPHS
            noun, call = "graphs", "model(x, edge_index, batch)"
        tried = f"the model cannot run as {call} on {len(x)} nodes with {self._features:,} features"
        with blamed(tried), ExitStack() as hooks:
            self._takes_data = tuple(inspect.signature(self.module.forward).parameters) in DATA_SIGNATURES
            # Lazy layers have no shapes before this first call.
            self._call(x, edges, batch)
            for name, layer in self.module.named_modules():
                if name and any(value.dim() == 2 for value in layer.parameters(recurse=False)):
                    hooks.enter_context(layer.register_forward_pre_hook(self._noting(name, rows)))
            logits, self._ends_in_softmax = self._before_softmax(x, edges, batch)
        check_logits(self.module, logits, rows, classes, noun)
        if logits.logsumexp(1).abs().max() < 1e-6:
            raise InputError("the model returns log-probabilities, whose energy is always 0. Return the logits.")
        self._widths = [values.shape[1] for values in self.logits_and_hidden(x, edges, batch)]

    def _noting(self, name: str, rows: int) -> Callable[[nn.Module, tuple[Any, ...]], None]:
        def note(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
            if arguments and isinstance(first := arguments[0], Tensor) and first.shape[:-1] == (rows,):
                self._output_layer = name

        return note

    def _before_softmax(self, x: Tensor, edge_index: Tensor, batch: Tensor | None) -> tuple[Tensor, bool]:
        """A last softmax or log-softmax would erase the energies that some defenses work on, so it is undone."""
        with _LastSoftmax() as last:
            output = self._call(x, edge_index, batch)
        return (last.input, True) if last.input is not None and output is last.output else (output, False)

    def _call(self, x: Tensor, edge_index: Tensor, batch: Tensor | None) -> Tensor:
        extra = {"batch": edge_index.new_zeros(len(x)) if batch is None else batch} if self.pools else {}
        if not self._takes_data:
            by_name = "batch" in inspect.signature(self.module.forward).parameters if self.pools else False
            return self.module(x, edge_index, **extra) if by_name else self.module(x, edge_index, *extra.values())
        from torch_geometric.data import Data

        return self.module(Data(x=x, edge_index=edge_index, **extra))


Net = GraphNet | OwnGraphNet


class _LastSoftmax(TorchFunctionMode):
    input: Tensor | None = None
    output: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if args and getattr(func, "__name__", "") in ("softmax", "log_softmax"):
            self.input, self.output = args[0], result
        return result


def _disable_caches(module: nn.Module) -> None:
    """A PyG layer with `cached=True` would answer for every client with the first graph that it saw."""
    for layer in module.modules():
        if getattr(layer, "cached", None) is True:
            vars(layer).update({name: None for name in vars(layer) if name.startswith("_cached")}, cached=False)
