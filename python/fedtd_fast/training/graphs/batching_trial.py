"""Finds out whether a user's module can be batched, by training clients both ways.

Small made-up clients show which layer is at fault. The run's own then show code that depends on a graph's size.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.models import own
from fedtd_fast.models.batched.inputs import HeldRows, Inputs
from fedtd_fast.models.batched.own_net import BatchedOwnNet
from fedtd_fast.models.batched.stacking import Unbatchable, name_of
from fedtd_fast.models.layout import Layout
from fedtd_fast.models.module_passes import group_of
from fedtd_fast.models.own_graph_net import OwnGraphNet
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.objectives import FusedObjective, Schedule
from fedtd_fast.training.graphs.batched_trainer import BatchedTrainer
from fedtd_fast.training.graphs.grouping import GROUP_BYTES, GROUP_BYTES_ELSEWHERE
from fedtd_fast.training.graphs.stacked import StackedModels
from fedtd_fast.training.graphs.torch_trainer import TorchTrainer
from fedtd_fast.training.trainer import Trainer, Training

# Each client's graphs, by their nodes. They add up to a prime that is unlikely to be a layer's width.
GRAPHS = ((5, 9, 6), (3, 8, 4, 7), (6, 5, 8))
NODES = sum(map(sum, GRAPHS))
FEATURES_PER_NODE = 16
# A share of the largest value. Rounding stays far below it, and any mixing of clients goes far above.
TOLERANCE = 2e-3
REDUCTIONS = {"sum", "mean", "max", "min", "amax", "amin", "norm", "std", "var", "logsumexp", "quantile"}
READINGS = {"item", "bool", "int", "tolist", "numpy"}
# So many of the run's clients, from the smallest to the largest, also train in the loop.
COMPARED = 4
ONE_STEP = Schedule(1, "sgd", learning_rate=1.0, weight_decay=0.0, batch_size=2**30)


def batched(
    net: OwnGraphNet, layout: Layout, real: ClientGraphs | None, objective: FusedObjective | None = None
) -> BatchedOwnNet | str:
    """The module for many clients at once, or why there is none. `real` and `objective` are what the run trains on."""
    on_cpu = copy.deepcopy(net).cpu()
    candidate, watch = BatchedOwnNet(on_cpu, on_trial=True), _Watch()
    with own.seeded(0):
        clients, models = _clients(net, layout.classes), _models(on_cpu, layout)
        try:
            with watch.over(candidate.net), watch:
                _learn_inputs(candidate, layout, clients, models)
            watch = _Watch()
            cause = _difference(candidate, on_cpu, layout, clients, models, objective)
            watch = _Watch()
            if cause is None and real is not None:
                cause = _difference_at_full_size(candidate, net, layout, real, models[:1])
        except Unbatchable as error:
            cause = watch.culprit, str(error)
        # Whatever fails here is tried again in the loop, which reports it if it is the module's own fault.
        except Exception as error:
            cause = watch.culprit, f"fails when it is batched ({type(error).__name__}: {error})"
    if cause is None:
        return BatchedOwnNet(net, candidate.sparse, candidate.drops_features)
    name, kind = cause[0].removeprefix("module").removeprefix("."), type(net.get_submodule(cause[0])).__name__
    return f"the layer {name} ({kind}) {cause[1]}" if name else f"{kind}.forward {cause[1]}"


def _learn_inputs(candidate: BatchedOwnNet, layout: Layout, clients: ClientGraphs, models: Tensor) -> None:
    """Also runs it to the end in both modes, for the watch."""
    held = HeldRows(group_of(clients, torch.arange(len(clients))), True)
    stacked = StackedModels(candidate, layout, {}, held, Schedule(), models)
    for training in (False, True):
        stacked.passes(held.group, 0).run(held.group.edges, None, None, training)
    candidate.learn_inputs(stacked.values, Inputs(held, clients.features), held.group.edges)


def _difference(
    candidate: BatchedOwnNet,
    net: OwnGraphNet,
    layout: Layout,
    clients: ClientGraphs,
    models: Tensor,
    objective: FusedObjective | None,
) -> tuple[str, str] | None:
    """The first layer whose outputs differ from the loop's, and failing that whether the updates do."""
    reference, ids = copy.deepcopy(net), torch.arange(len(clients))
    training = Training(0, 1, ONE_STEP)
    # Terms may take many steps, over which long ones would let rounding grow.
    with_terms = Training(0, 1, ONE_STEP.faster(0.01), objective)
    watches, results = (_Watch(), _Watch()), []
    trainers: tuple[Trainer, Trainer] = (
        BatchedTrainer(candidate, layout, group_bytes=2**62),
        TorchTrainer(reference, layout),
    )
    for trainer, module, watch in zip(trainers, (candidate.net, reference), watches, strict=True):
        with _WithoutDropout(), watch.over(module):
            logits = trainer.run(clients, ids, models).logits
            watch.training = True
            trainer.train(clients, ids, models, training)
        with _WithoutDropout():
            updates = [trainer.train(clients, ids, models, how)[0].rows(ids) for how in (training, with_terms)]
            results.append((logits, *updates))
    ours, theirs = (watch.outputs for watch in watches)
    for call, both in ours.items():
        if call in theirs and not _near(both[1], theirs[call][1]):
            own_fault = not call[1] or _near(both[0], theirs[call][0])
            return call[1] if own_fault else _caller(net, call[1]), "mixes the nodes of different clients"
    if not all(map(_near, *results)):
        return "module", "trains differently when it is batched"
    return None


def _difference_at_full_size(
    small: BatchedOwnNet, net: OwnGraphNet, layout: Layout, real: ClientGraphs, model: Tensor
) -> tuple[str, str] | None:
    """A batched module takes a whole group for its graph. The group here is twice the run's, as triggers add nodes."""
    group_bytes = 2 * GROUP_BYTES.get(real.device.type, GROUP_BYTES_ELSEWHERE)
    candidate, sizes = BatchedOwnNet(net, small.sparse, small.drops_features, on_trial=True), real.graph.ptr.diff()
    learners = ragged.count(real.has_role(Role.TRAIN), real.ptr).nonzero().flatten()
    if not len(learners):
        return None
    ranks = torch.linspace(0, len(learners) - 1, COMPARED, dtype=torch.float64).long().unique()
    compared = learners[sizes[learners].argsort(stable=True)[ranks]]
    others = torch.arange(len(real), device=real.device).repeat(2)
    fitting = sizes[others].cumsum(0) * 4 * candidate.floats_per_node < group_bytes
    crowd = real.select(torch.cat([compared, others[fitting][: 2 * group_bytes // (4 * layout.size)]]))
    ids, model, results = torch.arange(len(crowd), device=real.device), model.to(real.device), []
    first, rows, without_dropout = ids[: len(compared)], int(crowd.ptr[len(compared)]), _WithoutDropout()
    ways = (
        (BatchedTrainer(candidate, layout, group_bytes=group_bytes), ids),
        (TorchTrainer(copy.deepcopy(net), layout), first),
    )
    for trainer, some in ways:
        with without_dropout:
            updates = trainer.train(crowd, some, model, Training(0, 1, ONE_STEP))[0]
            results.append((trainer.run(crowd, some, model).logits[:rows], updates.rows(first)))
    if candidate.dropout_rates != without_dropout.rates or not all(map(_near, *results)):
        return "module", "trains differently when it is batched at the clients' real sizes"
    return None


def _caller(net: nn.Module, name: str) -> str:
    name = name.rpartition(".")[0]
    return _caller(net, name) if isinstance(net.get_submodule(name), nn.ModuleList | nn.ModuleDict) else name


def _near(ours: Any, theirs: Any) -> bool:
    """Lists hold a tensor for each client or one for all, or None where the rows are not nodes or graphs."""
    if isinstance(ours, list):
        if any(part is None for part in (*ours, *theirs)):
            return True
        ours, theirs = torch.cat(ours), torch.cat(theirs)
    return ours.shape == theirs.shape and bool((ours - theirs).abs().max() <= TOLERANCE * theirs.abs().max() + 1e-6)


def _clients(net: OwnGraphNet, classes: int) -> ClientGraphs:
    """Random ones, whose features differ in scale."""
    sizes, width = torch.tensor([size for graphs in GRAPHS for size in graphs]), net.trial_graph()[0].shape[1]
    member_ptr, rows = ragged.ptr_of(sizes), ragged.ptr_of(torch.tensor(list(map(len, GRAPHS))))
    member = ragged.owners(member_ptr).repeat(2)
    edges = member_ptr[member] + (torch.rand(2, len(member)) * sizes[member]).long()
    graph = Graphs.from_edge_index(edges, NODES, member_ptr[rows])
    columns = torch.randint(width, (NODES, max(1, min(FEATURES_PER_NODE, width // 3))))
    x = torch.zeros(NODES, width).scatter_(1, columns, torch.rand(columns.shape)) * (1 + graph.graph_of_node()[:, None])
    count = len(sizes) if net.pools else NODES
    parts = (
        graph,
        Features.from_matrix(x),
        torch.randint(classes, (count,)).int(),
        torch.full((count,), Role.TRAIN).byte(),
    )
    return WholeGraphs(*parts, member_ptr=member_ptr.int()) if net.pools else ClientGraphs(*parts)


def _models(net: nn.Module, layout: Layout) -> Tensor:
    """One for each client, off the first values, at which a gate of zero could hide a whole branch."""
    models = layout.flatten(net).repeat(len(GRAPHS), 1)
    for entry in layout.entries:
        values = models[:, entry.start : entry.stop]
        noise = torch.rand_like(values) - (0 if entry.is_statistic else 0.5)
        values += 0.5 * noise * (values.abs().max() if values.any() else 1)
    return models


class _WithoutDropout(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.rates: set[float] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._note if name_of(func) == "dropout" else func)(*args, **kwargs or {})

    def _note(
        self, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, **train: bool
    ) -> Tensor:
        if train.get("train", training) and p:
            self.rates.add(p)
        return input


class _Watch(TorchFunctionMode):
    """Follows a module's layers, to say which one is running and what each gave.

    As a mode, it refuses what small clients' numbers might not show: a reduction over nodes, or a branch on values.
    """

    def __init__(self) -> None:
        super().__init__()
        self.outputs: dict[tuple[bool, str, int], tuple[list[Tensor | None], list[Tensor | None]]] = {}
        self.training = False
        self._running: list[str] = []
        self._calls: Counter[str] = Counter()
        self._random_state = torch.get_rng_state()

    @property
    def culprit(self) -> str:
        return self._running[-1] if self._running else "module"

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name, first = func(*args, **kwargs or {}), name_of(func), args[0] if args else None
        if self._running and isinstance(first, Tensor) and first.is_floating_point():
            reduced = result[0] if isinstance(result, tuple) and result else result
            if name in REDUCTIONS and NODES in first.shape and NODES not in reduced.shape:
                raise Unbatchable(f"takes the {name} over all nodes")
            if name in READINGS or getattr(func, "__name__", "") == "__float__":
                raise Unbatchable("reads a tensor's value into Python")
        return result

    @contextmanager
    def over(self, net: OwnGraphNet) -> Iterator[None]:
        with ExitStack() as hooks:
            for name, layer in net.module.named_modules(prefix="module"):
                hooks.enter_context(layer.register_forward_pre_hook(lambda *_, name=name: self._enter(name)))
                hooks.enter_context(layer.register_forward_hook(lambda *call, name=name: self._leave(name, *call)))
            yield

    def _enter(self, name: str) -> None:
        if name == "module":
            self._running, self._calls, self._random_state = [], Counter(), torch.get_rng_state()
        self._refuse_draws()
        self._running.append(name)

    def _leave(self, name: str, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        self._refuse_draws()
        self._running.pop()
        self._calls[name] += 1
        notes = self.outputs.setdefault((self.training, name, self._calls[name]), ([], []))
        for noted, value in zip(notes, (inputs[0] if inputs else None, output), strict=True):
            noted.append(self._rows(value))

    def _refuse_draws(self) -> None:
        if not torch.equal(self._random_state, torch.get_rng_state()):
            raise Unbatchable("draws random numbers other than dropout's")

    @staticmethod
    def _rows(value: Any) -> Tensor | None:
        """A copy, if it has a row per node or graph. A stand-in has none."""
        counts = {NODES, sum(map(len, GRAPHS)), *map(sum, GRAPHS), *map(len, GRAPHS)}
        with torch._C.DisableTorchFunction():
            usable = isinstance(value, Tensor) and value.dim() > 1 and len(value) in counts and any(value.stride())
            return value.detach().clone() if usable else None
