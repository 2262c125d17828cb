"""What Opt-GDBA does on nodes and on whole graphs alike: its generators learn against the global model."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fedtd_fast import threads
from fedtd_fast.attacks.generators.training import Weights
from fedtd_fast.attacks.relabelling import RelabellingAttack
from fedtd_fast.attacks.subgraphs.groups import side_by_side
from fedtd_fast.data.client_graphs import ClientGraphs

REHEARSAL_STEPS = 30


class RetrainedOnGlobalModel(RelabellingAttack):
    """It comes first among an attack's parents. `state` holds each group's weights and its optimiser's moments."""

    @abstractmethod
    def descend(self, group: int, weights: Weights, moments: Weights) -> None:
        """One step in place against `setup.module`, which holds the global model."""

    def begin(self, generators: Sequence[Mapping[str, Tensor]], steps: int, every: int = 1, size: int = 1) -> None:
        """A generator takes `steps` steps once in `every` rounds, and needs `size` bytes to do so. It also does in each
        of the first `every` rounds, or a short run would meet a weak trigger."""
        self._groups, self._steps, self._every, self._bytes_each = range(len(generators)), steps, every, size
        self.setup.module.eval().requires_grad_(False)
        self.state = self._planted_from = {"round": torch.tensor(0)} | {
            f"weights/{group}/{name}": value.to(self.own.device)
            for group, weights in enumerate(generators)
            for name, value in weights.items()
        }

    def weights_of(self, group: int, part: str = "weights") -> Weights:
        prefix = f"{part}/{group}/"
        return {key.removeprefix(prefix): value for key, value in self.state.items() if key.startswith(prefix)}

    def poison(self, round: int, model: Tensor) -> ClientGraphs:
        if self.state is not self._planted_from:
            # A resumed run has replaced it, and training in place must not alter the checkpoint.
            self.state = _copied(self.state)
        wait = 1 if round < self.first_round + self._every else self._every
        if not (latest := int(self.state["round"])) or round >= latest + wait:
            self._retrain(model, self._steps)
            self.state = self.state | {"round": torch.tensor(round)}
        if self._planted_from is not self.state:
            self._poisoned, self._planted_from = self.poisoned(), self.state
        return self._poisoned

    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        kept = self.state
        try:
            if kept["round"] == 0:
                # An untrained generator would make any model look safe, so a copy first rehearses against this one.
                self.state = _copied(kept)
                self._retrain(model, REHEARSAL_STEPS)
            return super().trigger(clients, victims, model)  # type: ignore[safe-super]
        finally:
            self.state = kept

    def _retrain(self, model: Tensor, steps: int) -> None:
        self.setup.layout.load(self.setup.module, model)

        # The gradients all but vanish once the backdoor is in.
        @threads.flushing_subnormals()
        @torch.enable_grad()
        def train(group: int) -> Weights:
            weights = {name: value.detach().requires_grad_() for name, value in self.weights_of(group).items()}
            moments = self.weights_of(group, "moments")
            for _ in range(steps):
                self.descend(group, weights, moments)
            return {f"moments/{group}/{name}": value for name, value in moments.items()}

        for moments in side_by_side(train, self._groups, self._bytes_each):
            self.state.update(moments)


def _copied(state: Weights) -> Weights:
    return {name: value.clone() for name, value in state.items()}
