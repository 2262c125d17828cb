"""RIGBD (Zhang et al., ICLR 2025): each client suspects the nodes whose predictions most depend on single edges, and
trains its model to deny them their label."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedtd_fast import cache
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.defenses.base import Defense, Setup, Step
from fedtd_fast.defenses.parts.edge_sensitivity import sensitivity
from fedtd_fast.ops import ragged
from fedtd_fast.settings import Count, ShareBelowOne

NOT_SUSPECT = -1


@dataclass
class RIGBD(Defense):
    """Suspects are sought once for each labelling of the graphs, so a trigger that keeps changing is examined once."""

    kinds = ("graph",)
    limited_because = "it suspects labelled nodes whose predictions depend on single edges"

    steps: Count = 200
    """Training steps of the GCN with which a client seeks its suspects."""
    draws: Count = 20
    """How often edges are dropped."""
    drop: ShareBelowOne = 0.5
    """The chance that an edge is dropped."""

    _last: tuple[ClientGraphs, ClientGraphs, Tensor] | None = field(init=False, repr=False, default=None)

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        self.result_notes = (
            "RIGBD cleans a client's own data. It is meant for clients whose data alone is poisoned. Attackers who "
            "control their training skip it: attack.obeys=false is that case.",
        )

    def training_graphs(self, clients: ClientGraphs) -> ClientGraphs:
        """Suspects leave the cross-entropy."""
        if self._last is None or self._last[0] is not clients:
            if (labelling := cache.digest(clients.ptr, clients.labels, clients.roles)) not in self.state:
                self.state[labelling] = self._suspected_targets(clients)
            targets = self.state[labelling]
            roles = clients.roles.masked_fill(targets != NOT_SUSPECT, Role.UNUSED)
            self._last = clients, replace(clients, roles=roles), targets
        return self._last[1]

    def local_loss(self, step: Step) -> Tensor:
        """The suspects' mean probability of the class that their client suspects to be the target."""
        assert self._last is not None
        clients, _, targets = self._last
        if not step.cache:
            step.cache["targets"] = targets[ragged.gather(clients.ptr, step.clients)[0]]
        own = step.cache["targets"]
        return step.mean_by_client(
            step.logits.softmax(1).gather(1, own.clamp(min=0)[:, None])[:, 0], own != NOT_SUSPECT
        )

    def _suspected_targets(self, clients: ClientGraphs) -> Tensor:
        classes, seed = self.setup.layout.classes, self.setup.seed
        scores = sensitivity(clients, classes, seed, steps=self.steps, draws=self.draws, drop=self.drop)
        return suspected_targets(scores * clients.has_role(Role.TRAIN), clients.labels.long(), clients.owners())


def suspected_targets(scores: Tensor, labels: Tensor, owners: Tensor) -> Tensor:
    """Per node, its client's suspected target if it is a suspect. Only nodes that score above 0 are considered.

    The target is the label of a client's highest node. Suspects precede the first two in a row with other labels.
    """
    ranked = scores.argsort(descending=True, stable=True)[: int((scores > 0).sum())]
    ranked = ranked[owners[ranked].argsort(stable=True)]
    owner = owners[ranked]
    first = torch.searchsorted(owner, owner)
    target = labels[ranked[first]]
    differs, is_last = labels[ranked] != target, torch.diff(owner, append=owner[-1:] + 1) != 0
    ends = ragged.ptr_of(differs & (differs.roll(-1) | is_last))
    suspect = ends[1:] == ends[first]
    return torch.full_like(labels, NOT_SUSPECT).index_copy(0, ranked[suspect], target[suspect])
