"""The single-node backdoor on link prediction (Dai and Sun, arXiv:2401.02663)."""

import math
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import softplus

from fedtd_fast import seeds
from fedtd_fast.attacks.base import AttackSetup, Step
from fedtd_fast.attacks.links import LinkAttack
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.data.link_graphs import LinkGraphs, places_among
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.pairs import NonEdges, edge_counts
from fedtd_fast.settings import NonNegative

Rate = Annotated[float, Field(gt=0, le=1)]
# Each turn takes a pass of the model.
MOST_TURNS = 100


@dataclass(kw_only=True)
class SingleNode(LinkAttack):
    """Each attacker joins one new node to both ends of some unlinked pairs, and trains on those pairs as links."""

    poison_rate: Rate = 0.1
    """An attacker's poisoned pairs, as a share of its training edges."""
    feature_share: Rate = 0.01
    """The trigger node has this share of the features: those that are rarest among the attackers' nodes."""
    redraw: bool = True
    """Attackers draw new pairs in every round. A model learns fixed pairs by heart, and then ignores the trigger."""
    weight: NonNegative = 2.0
    """Attackers add the mean loss on the poisoned pairs, times this, to their usual loss. With 0 they only poison."""

    def prepare(self, setup: AttackSetup) -> None:
        super().prepare(setup)
        clients: LinkGraphs = setup.clients
        self._row = self._rare_row(clients.select(setup.attackers).features)
        wanted = self._pairs_at_once(clients)
        wanted = torch.zeros_like(wanted).index_copy(0, setup.attackers, wanted[setup.attackers])
        self._unlinked = NonEdges(clients.barred, wanted)
        self._latest: tuple[int, LinkGraphs] | None = None

    def poison(self, round: int, model: Tensor) -> LinkGraphs:
        clients, draw = self.setup.clients, round * self.redraw
        if self._latest is None or self._latest[0] != draw:
            pairs = self._unlinked.pairs(seeds.torch_rng(self.setup.seed, "poisoned pairs", draw))
            joined = clients.attach(*self._nodes_for(clients, pairs))
            self._owners = clients.owners()[pairs[0]]
            self._pairs = pairs - clients.ptr[self._owners]
            self._latest = draw, joined.with_links(places_among(clients, joined)[pairs])
        return self._latest[1]

    def local_loss(self, step: Step) -> Tensor | None:
        places = torch.arange(len(step.clients), device=step.clients.device)
        place = places.new_full((len(self.setup.clients),), -1).index_copy(0, step.clients, places)[self._owners]
        place, pairs = place[place >= 0], self._pairs[:, place >= 0]
        first, second = pairs + torch.searchsorted(step.owner, place)
        losses = softplus(-(step.logits[first] * step.logits[second]).sum(1)) / place.bincount()[place]
        return self.weight * losses.new_zeros(len(places)).index_add(0, place, losses)

    def turns(self, clients: ClientGraphs, victims: Tensor) -> Tensor:
        """About as many pairs at once as in training, since the node's degree decides how much of it reaches each."""
        owner = clients.owners()[victims[0]]
        turns = owner.bincount(minlength=len(clients)) // self._pairs_at_once(clients).clamp(min=1)
        return torch.arange(len(owner), device=owner.device) % turns.clamp(1, MOST_TURNS)[owner]

    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        return clients.attach(*self._nodes_for(clients, victims))

    def _pairs_at_once(self, clients: ClientGraphs) -> Tensor:
        return (self.poison_rate * edge_counts(clients.graph).double() - 1e-9).ceil().long()

    def _nodes_for(self, clients: ClientGraphs, pairs: Tensor) -> tuple[Tensor, Features, Tensor]:
        """What `attach` takes: one node for each client that has some of the pairs, joined to all their ends."""
        ends = pairs.flatten()
        owners, node = clients.owners()[ends].unique(return_inverse=True)
        return owners, self._row.take(torch.zeros_like(owners)), torch.stack([ends, clients.graph.num_nodes + node])

    def _rare_row(self, own: Features) -> Features:
        """It is as long as the attackers' rows are on average, unless that takes a value above all of theirs."""
        uses = own.columns.bincount(minlength=own.width) + own.dense.count_nonzero(0)
        # Where every node has every feature, those with the least mass stand in.
        by_mass = own.dense.abs().sum(0).argsort(stable=True)
        rarest = by_mass[uses[by_mass].argsort(stable=True)][: math.ceil(self.feature_share * own.width - 1e-9) or 1]
        largest = max((float(part.abs().max()) for part in (own.values, own.dense) if part.numel()), default=0.0)
        value = min(largest, float(own.squared_norms().sqrt().mean()) / math.sqrt(len(rarest))) or 1.0
        offsets, values = rarest.new_tensor([0, len(rarest)]), own.values.new_full((len(rarest),), value)
        return Features.from_csr(offsets, rarest.sort().values, values, own.width)
