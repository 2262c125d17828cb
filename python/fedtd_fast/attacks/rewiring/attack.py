"""What every attack on whole graphs does: choose victim graphs, rewrite some nodes of each, and relabel them.

The protocol is Bkd-FedGNN's (Liu, Lai, Ning and Liu, 2023).
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import memory, ops, seeds
from fedtd_fast.attacks.base import AttackSetup, GraphAttack
from fedtd_fast.attacks.generators.generator import pairs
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
class RewiringAttack(GraphAttack):
    """Subclasses write `rewire`, and `fit` if they have something to learn first.

    Without `trigger_size`, a trigger has `trigger_share` of a typical graph's nodes. `poison_rate` is a share of an
    attacker's training graphs. `own` holds the attackers' clean graphs, and `chosen` the victims among them.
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

    def fit(self) -> None:
        """Runs once, after the victims are chosen."""

    @abstractmethod
    def rewire(self, clients: WholeGraphs, victims: Tensor, nodes: Tensor) -> Rewiring:
        """For these graphs of the attackers, of whom `setup.attackers[i]` is client i. `nodes` suggests where."""

    def prepare(self, setup: AttackSetup) -> None:
        super().prepare(setup)
        clients: WholeGraphs = setup.clients
        self.size = self.trigger_size = self.trigger_size or self._size_for(clients.sizes())
        if self.size > (largest := int(clients.sizes().max())):
            raise InputError(f"attack.trigger_size is {self.size}, but the largest training graph has {largest} nodes.")
        self.own = clients.select(setup.attackers)
        self._own_graphs = ragged.gather(clients.ptr, setup.attackers)[0]
        self._own_nodes = ragged.gather(clients.graph.ptr, setup.attackers)[0]
        # Drawn for all clients, so that an attacker's choices do not depend on who else attacks.
        self.chosen = self._choose_victims(self._luck(len(clients.labels), "victims")[self._own_graphs])
        luck = self._luck(clients.graph.num_nodes, "trigger nodes")[self._own_nodes]
        self.places = lowest_nodes(self.own, self.chosen, self.size, *self._node_scores(), luck)
        self.fit()
        self._poisoned = self.poisoned()

    def poison(self, round: int, model: Tensor) -> ClientGraphs:
        return self._poisoned

    def poisoned(self) -> WholeGraphs:
        """All clients' training graphs, with the triggers as they are now."""
        if not len(self.chosen):
            return self.setup.clients
        made = self._checked_rewiring(self.own, self.chosen, self.places)
        relabelled = self.setup.clients.relabelled(self._own_graphs[self.chosen], self.target)
        return replace(made, nodes=self._own_nodes[made.nodes]).applied_to(relabelled)

    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        """Victims that are too small for the trigger lose their role, so they do not count."""
        assert isinstance(clients, WholeGraphs)
        fits = clients.sizes() >= self.size
        clients = replace(clients, roles=clients.roles.where(fits, clients.roles & int(Role.CLEAN_TEST)))
        if not len(victims := victims[fits[victims]]):
            return clients
        nodes = lowest_nodes(clients, victims, self.size, self._luck(clients.graph.num_nodes, "tested nodes"))
        return self._checked_rewiring(clients, victims, nodes).applied_to(clients)

    def _checked_rewiring(self, clients: WholeGraphs, victims: Tensor, nodes: Tensor) -> Rewiring:
        memory.require(64 * len(victims) * self.size**2, f"triggering {len(victims):,} graphs")
        return self.rewire(clients, victims, nodes)

    def _size_for(self, sizes: Tensor) -> int:
        cut = int(TRIMMED * len(sizes))
        typical = float(sizes.sort().values[cut : len(sizes) - cut].double().mean())
        return min(MAX_SIZE, max(LEAST_SIZE, int(self.trigger_share * typical)))

    def _choose_victims(self, luck: Tensor) -> Tensor:
        """At least one each, or most of thousands of small attackers would be honest."""
        own, training = self.own, self.own.has_role(Role.TRAIN)
        budgets = (ragged.count(training, own.ptr).double() * self.poison_rate + 1e-9).long()
        budgets = budgets.clamp(min=int(self.poison_rate > 0))
        eligible = training & (own.labels != self.target) & (own.sizes() > self.size)
        found, owner = eligible.nonzero().flatten(), own.owners()
        order = found[_sorted_by(owner[found], luck[found])]
        rank = torch.arange(len(order), device=order.device) - ragged.ptr_of(eligible)[own.ptr][owner[order]]
        if idle := int((ragged.count(eligible, own.ptr) == 0).sum()):
            self.result_notes += (
                f"{idle:,} of the {len(own):,} attackers have nothing to poison: no training graph outside the target "
                f"class with more than {self.size} nodes.",
            )
        return order[rank < budgets[owner[order]]].sort().values

    def _node_scores(self) -> list[Tensor]:
        if self.placement == "degree":
            return [-self.own.graph.degrees()]
        return [-torch.as_tensor(ops.clustering(self.own.graph))] if self.placement == "clustering" else []

    def _luck(self, count: int, purpose: str) -> Tensor:
        return torch.rand(count, generator=seeds.torch_rng(self.setup.seed, purpose)).to(self.setup.attackers.device)

    def identities(self) -> Tensor:
        """The client whose trigger each attacker uses."""
        ids = self.setup.attackers
        return ids[:1].expand_as(ids) if self.report == "collude" else ids


def lowest_nodes(clients: WholeGraphs, members: Tensor, count: int, *scores: Tensor) -> Tensor:
    """m x `count`: each member's nodes of lowest score. Later scores break the ties of earlier ones."""
    nodes, ptr = ragged.gather(clients.member_ptr, members)
    order = _sorted_by(ragged.owners(ptr), *(score[nodes] for score in scores))
    return nodes[order][ptr[:-1, None] + torch.arange(count, device=nodes.device)]


def edges_outside(clients: WholeGraphs, nodes: Tensor) -> Tensor:
    """In both directions, the edges that do not join two of the nodes."""
    edges, inside = clients.graph.edge_index(), nodes.new_zeros(clients.graph.num_nodes, dtype=torch.bool)
    inside[nodes] = True
    return edges[:, ~inside[edges].all(0)]


def _sorted_by(*keys: Tensor) -> Tensor:
    order = torch.arange(len(keys[0]), device=keys[0].device)
    for key in reversed(keys):
        order = order[key[order].argsort(stable=True)]
    return order
