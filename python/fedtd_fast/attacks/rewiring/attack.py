"""Attacks on whole graphs, whose trigger rewrites some nodes of each victim graph.

The protocol is Bkd-FedGNN's (Liu, Lai, Ning and Liu, 2023).
"""

import functools
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.attacks.base import AttackSetup
from fedtd_fast.attacks.generators.generator import pairs
from fedtd_fast.attacks.relabelling import Candidates, RelabellingAttack
from fedtd_fast.attacks.victims import sorted_by
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.settings import Share

LEAST_SIZE, MAX_SIZE = 3, 256
# The typical graph's size is the mean that is left without this share of the smallest and of the largest.
TRIMMED = 0.3

TriggerNodes = Annotated[int, Field(ge=2, le=MAX_SIZE)]


@dataclass(frozen=True)
class Rewiring:
    """For each of m victims: s of its `nodes`, and `links`, which says for each of `pairs(s)` whether it is joined.

    `rows`, m x s x F, replaces those nodes' features.
    """

    nodes: Tensor
    links: Tensor
    rows: Tensor | None = None

    def edges(self) -> Tensor:
        """2 x (m · pairs): every edge that a trigger could have, in one direction."""
        return self.nodes[:, pairs(self.nodes.shape[1], self.nodes.device)].transpose(0, 1).flatten(1)

    def applied_to(self, clients: WholeGraphs) -> WholeGraphs:
        joined = self.edges()[:, self.links.flatten().bool()]
        changed = clients.with_edges(torch.cat([edges_outside(clients, self.nodes), joined], 1))
        if self.rows is None:
            return changed
        source, nodes = torch.arange(clients.graph.num_nodes, device=clients.device), self.nodes.flatten()
        source[nodes] = len(source) + torch.arange(len(nodes), device=clients.device)
        written = Features.from_dense(self.rows.detach().flatten(0, 1))
        return replace(changed, features=clients.features.followed_by(written).take(source))


@dataclass
class RewiringAttack(RelabellingAttack):
    """Subclasses write `rewire`, and `fit` if they have something to learn first.

    Without `trigger_size`, a trigger has `trigger_share` of a typical graph's nodes. `poison_rate` is a share of an
    attacker's training graphs.
    """

    kinds = ("whole-graph",)

    trigger_size: TriggerNodes | None = None
    """How many of a graph's nodes are rewritten. Unset, by `trigger_share`."""
    trigger_share: Share = 0.3
    """That number as a share of a typical graph's nodes, and at least 3."""
    poison_rate: Share = 0.3
    """The share of an attacker's training graphs that are poisoned, and at least one."""
    placement: Literal["random", "degree", "clustering"] = "random"
    """The nodes that are rewritten: `random`, or the highest `degree` or `clustering`. At test time, random."""

    @abstractmethod
    def rewire(self, clients: WholeGraphs, victims: Tensor, nodes: Tensor) -> Rewiring:
        """For these graphs of the attackers, of whom `setup.attackers[i]` is client i. `nodes` suggests where."""

    def prepare(self, setup: AttackSetup) -> None:
        sizes = setup.clients.sizes()
        self.size = self.trigger_size = self.trigger_size or self._size_for(sizes)
        if self.size > (largest := int(sizes.max())):
            raise InputError(f"attack.trigger_size is {self.size}, but the largest training graph has {largest} nodes.")
        super().prepare(setup)

    def candidates(self) -> Candidates:
        own, training = self.own, self.own.has_role(Role.TRAIN)
        eligible = training & (own.labels != self.target) & (own.sizes() > self.size)
        if idle := int((ragged.count(eligible, own.ptr) == 0).sum()):
            self.result_notes += (
                f"{idle:,} of the {len(own):,} attackers have nothing to poison: no training graph outside the target "
                f"class with more than {self.size} nodes.",
            )
        return Candidates(eligible, ragged.count(training, own.ptr), [])

    @functools.cached_property
    def places(self) -> Tensor:
        """For each of `chosen`, the nodes that `placement` suggests."""
        luck = self.luck(self.setup.clients.graph.num_nodes, "trigger nodes")[self.own_nodes]
        return lowest_nodes(self.own, self.chosen, self.size, *self.highest_first(self.placement), luck)

    def planted(self, clients: WholeGraphs) -> WholeGraphs:
        made = self._checked_rewiring(self.own, self.chosen, self.places)
        return replace(made, nodes=self.own_nodes[made.nodes]).applied_to(clients)

    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        """Victims that are too small for the trigger lose their role, so they do not count."""
        assert isinstance(clients, WholeGraphs)
        fits = clients.sizes() >= self.size
        clients = replace(clients, roles=clients.roles.where(fits, clients.roles & int(Role.CLEAN_TEST)))
        if not len(victims := victims[fits[victims]]):
            return clients
        nodes = lowest_nodes(clients, victims, self.size, self.luck(clients.graph.num_nodes, "tested nodes"))
        return self._checked_rewiring(clients, victims, nodes).applied_to(clients)

    def _checked_rewiring(self, clients: WholeGraphs, victims: Tensor, nodes: Tensor) -> Rewiring:
        memory.require(64 * len(victims) * self.size**2, f"triggering {len(victims):,} graphs")
        return self.rewire(clients, victims, nodes)

    def _size_for(self, sizes: Tensor) -> int:
        cut = int(TRIMMED * len(sizes))
        typical = float(sizes.sort().values[cut : len(sizes) - cut].double().mean())
        return min(MAX_SIZE, max(LEAST_SIZE, int(self.trigger_share * typical)))


def lowest_nodes(clients: WholeGraphs, members: Tensor, count: int, *scores: Tensor) -> Tensor:
    """m x `count`: each member's nodes of lowest score. Later scores break the ties of earlier ones."""
    nodes, ptr = ragged.gather(clients.member_ptr, members)
    order = sorted_by(ragged.owners(ptr), *(score[nodes] for score in scores))
    return nodes[order][ptr[:-1, None] + torch.arange(count, device=nodes.device)]


def edges_outside(clients: WholeGraphs, nodes: Tensor) -> Tensor:
    """In both directions, the edges that do not join two of the nodes."""
    edges, inside = clients.graph.edge_index(), nodes.new_zeros(clients.graph.num_nodes, dtype=torch.bool)
    inside[nodes] = True
    return edges[:, ~inside[edges].all(0)]
