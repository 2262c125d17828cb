"""How attacks on node classification choose their victims."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor

from fedtd_fast.attacks.relabelling import Candidates, RelabellingAttack
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup, form_groups
from fedtd_fast.attacks.subgraphs.typicality import cluster_scores, entropy_scores
from fedtd_fast.attacks.victims import pool_of
from fedtd_fast.data.client_graphs import UNLABELLED, Role
from fedtd_fast.ops import ragged
from fedtd_fast.settings import Share

VictimChoice = Literal["random", "degree", "clustering", "cluster", "entropy"]


@dataclass
class NodeAttack(RelabellingAttack):
    """Victims come from an attacker's pool, and from its training nodes once the pool is used up."""

    poison_rate: Share = 0.3
    """Victims, as a share of `poison_base`."""
    poison_base: Literal["pool", "all"] = "pool"
    """The `pool` is an attacker's labelled nodes that neither train nor test. FedTD's paper counts `all` its nodes."""
    victims: VictimChoice = "random"
    """`random`, the highest `degree` or `clustering`, UGBA's nodes of low degree near the centre of a `cluster`, or
    SPEAR's of highest `entropy` in each class."""
    volume: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    """At test time, the trigger's features are multiplied by this."""

    def candidates(self) -> Candidates:
        own, setup = self.own, self.setup
        base = ragged.count(pool_of(own), own.ptr)
        if self.poison_base == "all":
            base = own.ptr.diff() + (0 if setup.test_rows is None else setup.test_rows[setup.attackers])
        return Candidates(own.labels != UNLABELLED, base, [own.has_role(Role.TRAIN), *self.victim_scores()])

    def victim_scores(self) -> list[Tensor]:
        if self.victims not in ("cluster", "entropy"):
            return self.highest_first(self.victims)
        measure = cluster_scores if self.victims == "cluster" else entropy_scores
        scores = measure(self.own, self.form_groups(self.own_nodes[:0]), self.group_of, self.setup.classes)
        return [self.own.labels == self.target, scores]

    def form_groups(self, victims: Tensor) -> list[AttackerGroup]:
        return form_groups(self.own, self.setup.attackers, self.group_of, victims, self.setup.seed)
