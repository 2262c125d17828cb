"""Attacks whose trigger features come from a generator."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import cache, memory
from fedtd_fast.attacks.generators.bounds import Bounds
from fedtd_fast.attacks.generators.constant import ConstantFeatures
from fedtd_fast.attacks.generators.generator import Generated, Limit, cut
from fedtd_fast.attacks.generators.training import GeneratorSpec
from fedtd_fast.attacks.relabelling import remembered
from fedtd_fast.attacks.subgraphs.attack import COPIES_OF_FEATURES, SubgraphAttack, Triggers
from fedtd_fast.attacks.subgraphs.groups import AttackerGroup, side_by_side
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import Features
from fedtd_fast.settings import Count

# While it trains, a generator has gradients, Adam's two moments and one more copy beside its weights.
COPIES_IN_TRAINING = 5

Steps = Annotated[int, Field(ge=1, le=1_000_000)]


@dataclass
class GeneratorAttack(SubgraphAttack):
    """`generator_width="full"` is the published generator, with one hidden unit per feature."""

    features: Literal["learned", "bounded"] = "learned"
    """The trigger's features: `learned` without limit, or `bounded` by the attacker's data."""
    generator_width: Count | Literal["full"] = 128
    """The generator's hidden units. `full` is the published one per feature."""
    generator_steps: Steps = 400
    """The generator's training steps."""
    surrogate_norms: bool = False
    """The GCN that the generator trains against has a LayerNorm on its inputs and on its hidden units, as in FedTGE."""

    @abstractmethod
    def train(self, group: AttackerGroup) -> dict[str, Tensor]:
        """The weights of one group's generator."""

    def fit(self) -> None:
        self.groups = groups = self.form_groups(self.chosen)
        features = self.own.features.width
        self.hidden = features if self.generator_width == "full" else self.generator_width
        self.generator_bytes = 4 * (self.hidden + 1) * ((self.trigger_size + 1) * features + self.trigger_size**2)
        self._require(self.copies_held() + COPIES_IN_TRAINING)
        self.limits = side_by_side(self.limit, groups)
        self.generators = side_by_side(self.train, groups, self.generator_bytes * (len(groups) + COPIES_IN_TRAINING))

    def copies_held(self) -> int:
        return len(self.groups)

    def limit(self, group: AttackerGroup) -> Limit | None:
        if self.features != "bounded":
            return None
        return Bounds.of(group.graph.features) if len(group.nodes) else torch.zeros_like

    def trained(
        self, group: AttackerGroup, train: Callable[..., dict[str, Tensor]], **options: Any
    ) -> dict[str, Tensor]:
        """`train(graph, victims, spec=..., **options)` for this group, or its cached result."""
        bounded = self.features == "bounded" and len(group.nodes) > 0
        shape = (self.setup.classes, self.target, self.trigger_size, self.hidden)
        spec = GeneratorSpec(*shape, bounded, self.generator_steps, group.seed, self.surrogate_norms)
        victims = group.find(self.chosen)
        inputs = dataclasses.asdict(spec) | {
            name: cache.digest(value) if isinstance(value, Tensor) else value
            for name, value in (options | {"victims": victims, "method": train.__name__}).items()
        }
        return group.trained("generators", inputs, lambda: train(group.graph, victims, spec=spec, **options))

    @property
    def is_frozen(self) -> bool:
        return super().is_frozen and not self.adaptive

    @remembered
    def trigger(self, clients: ClientGraphs, victims: Tensor, model: Tensor) -> ClientGraphs:
        return super().trigger(clients, victims, model)

    def triggers(self, clients: ClientGraphs, victims: Tensor) -> Triggers:
        def generate(number: int, nodes: Tensor) -> Triggers:
            inputs = ConstantFeatures(clients.features.take(nodes))
            made = Generated.of(inputs, self.generators[number], self.limits[number])
            return Triggers(Features.from_dense(made.rows.flatten(0, 1)), self.links(made, clients, nodes))

        return self.group_by_group(generate, clients, victims)

    def links(self, made: Generated, clients: ClientGraphs, victims: Tensor) -> Tensor:
        return cut(made.edge_scores).bool()

    def group_by_group(
        self, generate: Callable[[int, Tensor], Triggers], clients: ClientGraphs, victims: Tensor
    ) -> Triggers:
        """Calls `generate(group number, its victims)` and puts the triggers back in the order of `victims`."""
        shape = (len(victims), self.trigger_size, clients.features.width)
        memory.require(4 * COPIES_OF_FEATURES * shape[0] * shape[1] * shape[2], f"triggering {shape[0]:,} nodes")
        rows = torch.empty(shape, device=clients.device)
        group_of_victim = self.group_of[clients.graph.graph_of_node()[victims]]

        def fill(number: int) -> tuple[Tensor, Tensor]:
            slots = (group_of_victim == number).nonzero().flatten()
            part = generate(number, victims[slots])
            rows.index_copy_(0, slots, part.features.dense.view(-1, *shape[1:]))
            return part.links, victims[slots, None] if part.anchors is None else part.anchors

        parts = side_by_side(fill, group_of_victim.unique().tolist())
        place = group_of_victim.argsort(stable=True).argsort()
        links, anchors = (torch.cat(pieces)[place] for pieces in zip(*parts, strict=True))
        return Triggers(Features.from_dense(rows.flatten(0, 1)), links, anchors)

    def _require(self, copies: int) -> None:
        if copies * self.generator_bytes > memory.budget():
            raise InputError(
                f"training {len(self.groups)} trigger generator(s) of {self.generator_bytes // 4:,} parameters needs "
                f"about {copies * self.generator_bytes / 1e6:,.1f} MB, but memory_budget is "
                f"{memory.budget() / 1e6:,.1f} MB. Lower attack.generator_width, or raise memory_budget."
            )
