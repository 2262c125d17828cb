"""A loss on a step, in the form that `Defense.objective` may return: for one client and its module."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.models.module_passes import ModulePasses, group_of
from fedtd_fast.ops.passes import Frozen
from fedtd_fast.training.graphs.cross_entropy import CrossEntropy
from fedtd_fast.training.graphs.step import GraphStep, LocalRound


class OneClientLoss:
    """Cross-entropy plus `loss`. The first call for a client in a round must have the module as it was received."""

    def __init__(self, loss: Callable[[GraphStep], Tensor], seed: int) -> None:
        self._loss, self._seed = loss, seed
        self._latest: tuple[ClientGraphs, int] | None = None

    def __call__(self, module: nn.Module, client: ClientGraphs, number: int, round: int) -> Tensor:
        if self._latest != (client, round):
            self._latest, self._steps, self._x = (client, round), 0, client.features.to_dense()
            group = group_of(client, torch.tensor([number], device=client.device))
            self._round, self._cache = LocalRound(self._seed, round, group), dict[object, object]()
            received = {name: value.clone() for name, value in module.state_dict().items()}
            self._frozen: dict[Frozen, dict[str, Tensor]] = {"received": received}
        whole, self._steps = self._round, self._steps + 1
        passes = ModulePasses(module, whole.group, self._x, self._frozen)
        step = GraphStep.begin(whole, whole.group, None, passes, self._steps - 1, whole.key(self._steps - 1, 0))
        step.cache = self._cache
        return CrossEntropy(whole.group, ())(step) + self._loss(step).sum()
