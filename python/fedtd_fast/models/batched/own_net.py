"""The user's graph module for many clients at once."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.models.batched import layers
from fedtd_fast.models.batched.inputs import Dropout, Inputs
from fedtd_fast.models.batched.net import Stacked
from fedtd_fast.models.batched.stacking import DenseNeeded, Stacking, Unbatchable
from fedtd_fast.models.own_graph_net import OwnGraphNet
from fedtd_fast.ops.adjacency import Adjacency
from fedtd_fast.ops.passes import Pass


class BatchedOwnNet:
    """It works on a copy of `net`, whose features are dense until `learn_inputs` has seen how it uses them.

    `sparse` has the matrices that multiply them. `on_trial` leaves dropout out, for comparisons with the loop.
    """

    def __init__(
        self,
        net: OwnGraphNet,
        sparse: Mapping[str, bool] | None = None,
        drops_features: bool = False,
        on_trial: bool = False,
    ) -> None:
        self._original, self.net = net, copy.deepcopy(net)
        self.sparse, self.drops_features, self.on_trial = dict(sparse or {}), drops_features, on_trial
        self._tensors: dict[str, Tensor] = {**dict(self.net.named_parameters()), **dict(self.net.named_buffers())}
        self._now: Stacking
        self.dropout_rates: set[float] = set()
        layers.swap(self.net, lambda: self._now)
        matrices = (value for value in net.parameters() if value.dim() == 2)
        self.floats_per_node = 4 * sum(min(value.shape) for value in matrices)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return BatchedOwnNet, (self._original, self.sparse, self.drops_features, self.on_trial)

    def by_feature(self, slopes: bool) -> Mapping[str, bool]:
        """A slope through dropout needs its mask at the zeros too."""
        return {} if slopes and self.drops_features else self.sparse

    def counters(self, clients: int) -> dict[str, Tensor]:
        return {
            name: value.repeat(clients) for name, value in self._tensors.items() if name.endswith("batches_tracked")
        }

    def run(self, own: Stacked, x: Inputs, edges: Adjacency, dropout: Dropout, *, training: bool, dense: bool) -> Pass:
        held = {} if dense else {id(self._tensors[name]): own[name] for name in self.sparse}
        try:
            return self._run(own, x, edges, None if self.on_trial else dropout, held, training, dense)
        except (Unbatchable, DenseNeeded) as error:
            if self.on_trial:
                raise
            cause = str(error) or "needs its features dense"
            raise InputError(f"on these data, unlike in its trial, the model {cause}. Use engine=torch.") from error

    def learn_inputs(self, own: Stacked, x: Inputs, edges: Adjacency) -> None:
        """`own` has every row, as it does while nothing is `sparse`."""
        multiplied: dict[int, bool] = {}
        others: set[int] = set()
        for training in (False, True):
            try:
                self._run(own, x, edges, None, None, training, False)
            except DenseNeeded:
                return
            multiplied, others = multiplied | self._now.multiplied, others | self._now.used_otherwise
            self.drops_features |= self._now.drops_features
        found = {name: multiplied[id(value)] for name, value in self._tensors.items() if id(value) in multiplied}
        if len(found) == len(multiplied) and not others & multiplied.keys():
            self.sparse = found

    def _run(
        self,
        own: Stacked,
        x: Inputs,
        edges: Adjacency,
        dropout: Dropout | None,
        held: Mapping[int, Tensor] | None,
        training: bool,
        dense: bool,
    ) -> Pass:
        group, edges = x.held.group, edges.unweighted()
        stacked = {id(self._tensors[name]): values for name, values in own.items()}
        self._now = now = Stacking(group, edges, dropout, stacked, held)
        features, batch = (
            x.dense() if dense else now.stand_in(x),
            None if group.members is None else group.members.owner,
        )
        if self.net.training != training:
            self.net.train(training)
        with now:
            logits, hidden = self.net.logits_and_hidden(features, edges.edge_index, batch)
        self.dropout_rates |= now.dropout_rates
        if now.features_behind(hidden):
            raise DenseNeeded
        return Pass(logits, hidden)
