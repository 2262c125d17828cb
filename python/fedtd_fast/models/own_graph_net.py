"""The user's graph module, made to behave as the built-in ones do."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.own import blamed, check_logits
from fedtd_fast.models.trials import REMEMBERS, require_no_memory, without_trace
from fedtd_fast.ops.features import Features

# A module is tried on a path of so many nodes. Its number of edges differs, which tells rows of nodes from theirs.
TRIAL_NODES = 5
# One that pools is tried on so many copies of the path.
TRIAL_GRAPHS = 3
DATA_SIGNATURES = {("data",), ("batch",), ("graph",)}
EDGE_DATA = ("edge_attr", "edge_weight", "edge_type")


class OwnGraphNet(nn.Module):
    """Called as `(x, edge_index)`, it gives logits. It takes `module` over, and gives its lazy layers their sizes.

    One that `pools` gives a row per graph, and takes each node's graph as `batch`. Without it, there is one graph.
    With no `classes`, it gives embeddings of any length.
    """

    def __init__(self, module: nn.Module, features: int, classes: int | None, *, pools: bool = False) -> None:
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

    def trial_graph(self, nodes: int = TRIAL_NODES) -> tuple[Tensor, Tensor]:
        """Features and edges on which to try the module."""
        device = next(self.parameters(), torch.empty(0)).device
        x = torch.rand(nodes, self._features, generator=torch.Generator().manual_seed(0))
        path = torch.arange(nodes).unfold(0, 2, 1).T
        return x.to(device), torch.cat([path, path.flip(0)], 1).to(device)

    def require_no_memory(self, clients: ClientGraphs | None = None) -> None:
        """In training and in prediction. It is tried on the largest of `clients`, or else on a small graph."""
        inputs = self._trial_inputs(TRIAL_NODES)
        if clients is not None:
            largest = clients.select(clients.graph.ptr.diff().argmax()[None]).to(inputs[0].device)
            inputs = largest.features.to_dense(), largest.graph.edge_index(), largest.batch()
        for training in (False, True):
            self._require_no_memory(*inputs, training=training)

    def _require_no_memory(self, x: Tensor, edges: Tensor, batch: Tensor | None, *, training: bool) -> None:
        """What it remembers may be filed under the graph's size, so the second graph has the same."""
        moved = x.roll(1, 0), (edges + 1) % len(x), batch
        if batch is not None:
            moved = x.flip(0), len(x) - 1 - edges, batch.max() - batch.flip(0)
        graphs = (x, edges, batch), moved, self._trial_inputs(TRIAL_NODES + 1)
        require_no_memory(self, [functools.partial(self, *graph) for graph in graphs], "a graph", training=training)

    def _trial_inputs(self, nodes: int) -> tuple[Tensor, Tensor, Tensor | None]:
        x, edges = self.trial_graph(nodes)
        if not self.pools:
            return x, edges, None
        copies = torch.arange(TRIAL_GRAPHS, device=x.device)
        edges = (edges[:, None] + nodes * copies[:, None]).flatten(1)
        return x.repeat(TRIAL_GRAPHS, 1), edges, copies.repeat_interleave(nodes)

    @torch.no_grad()
    def _examine(self, classes: int | None) -> None:
        x, edges, batch = self._trial_inputs(TRIAL_NODES)
        rows, noun = (TRIAL_GRAPHS, "graphs") if self.pools else (len(x), "nodes")
        call = "model(x, edge_index, batch)" if self.pools else "model(x, edge_index)"
        with blamed(f"the model cannot run as {call}"):
            self._takes_data = tuple(inspect.signature(self.module.forward).parameters) in DATA_SIGNATURES
        # Lazy layers get their shapes in this first call. A graph that it leaves outside the module, where no trial can
        # take it back, is too large for the next.
        ran = False
        with suppress(Exception), without_trace(self.module):
            self._call(*self._trial_inputs(TRIAL_NODES + 2))
            ran = True
        try:
            with without_trace(self.module), ExitStack() as hooks:
                for name, layer in self.module.named_modules():
                    if name and any(value.dim() == 2 for value in layer.parameters(recurse=False)):
                        hooks.enter_context(layer.register_forward_pre_hook(self._noting(name, rows)))
                logits, self._ends_in_softmax = self._before_softmax(x, edges, batch)
        except InputError:
            raise
        except Exception as error:
            tried = f"the model cannot run as {call} on {len(x)} nodes with {self._features:,} features"
            advice = self._advice(error, ran)
            raise InputError(f"{tried}: {type(error).__name__}: {error}{advice}") from error
        self.outputs = classes or (logits.shape[-1] if isinstance(logits, Tensor) and logits.dim() else 1)
        check_logits(self.module, logits, rows, self.outputs, noun)
        if logits.logsumexp(1).abs().max() < 1e-6:
            raise InputError("the model returns log-probabilities, whose energy is always 0. Return the logits.")
        with without_trace(self.module):
            self._widths = [values.shape[1] for values in self.logits_and_hidden(x, edges, batch)]
        self._require_no_memory(x, edges, batch, training=False)

    def _advice(self, error: Exception, ran_before: bool) -> str:
        if ran_before:
            return f"\nIt has just run on a larger graph, so probably {REMEMBERS.format('a graph')}"
        code = getattr(self.module.forward, "__code__", None)
        named = f"{error} {code and (code.co_names, code.co_varnames)}"
        if wanted := [name for name in EDGE_DATA if name in named]:
            return f"\n{wanted[0]} is never passed to a model: it gets the nodes' features and the edges' ends alone."
        return ""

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
