"""Predicting which pairs of a graph's nodes are linked, by the inner product of their embeddings."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import cache, seeds
from fedtd_fast.attacks.base import Attack
from fedtd_fast.attacks.links import LinkAttack
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.data.link_graphs import LinkFederation, LinkGraphs
from fedtd_fast.defenses.base import ReferenceData
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.errors import InputError
from fedtd_fast.evaluation.scores import Scores
from fedtd_fast.ops.pairs import edge_counts, pairs_of
from fedtd_fast.settings import Positive
from fedtd_fast.tasks.graphs.reference_data import noise_graph
from fedtd_fast.tasks.graphs.task import GraphTask
from fedtd_fast.tasks.links.reference_data import ReferencePairs, labelled_pairs, root_graph
from fedtd_fast.tasks.links.scoring import LinkScorer
from fedtd_fast.tasks.task import ModelsOf
from fedtd_fast.training.graphs.link_loss import LinkLoss
from fedtd_fast.training.settings import TrainSettings

# PyG's example.
PAPER_PROTOCOL: dict[str, dict[str, Any]] = {
    "train": {"optimizer": "adam-kept", "learning_rate": 0.01, "weight_decay": 0},
    "model": {"dropout": 0},
}


@dataclass(kw_only=True)
class LinkSettings(TrainSettings):
    learning_rate: Positive = 0.002

    def __post_init__(self) -> None:
        if self.terms():
            raise InputError("train.label_prior and train.class_weights are for classes, and do not apply to links.")


class LinkTask(GraphTask):
    settings_class = LinkSettings
    default_model = "gcn"

    clients: LinkGraphs

    def __init__(self, config: Config, data: LinkFederation, defense: Chain, device: torch.device) -> None:
        super().__init__(config, data, defense, device)
        self.plain = replace(self.plain, task_loss=LinkLoss)
        self._validation, self._test = data.validation.to(device), data.test.to(device)

    @classmethod
    def defaults(cls, config: Config, group: str) -> dict[str, Any]:
        return PAPER_PROTOCOL.get(group, {}) if config.protocol == "paper" else {}

    def _without_test(self, clients: ClientGraphs) -> ClientGraphs:
        return clients

    def _for_trials(self) -> ClientGraphs:
        """A module is tried with cross-entropy, which takes labels."""
        own = self.clients
        return ClientGraphs(own.graph, own.features, torch.zeros_like(own.labels), own.roles + Role.TRAIN)

    def arm(self, attack: Attack | None, attackers: Tensor) -> None:
        if attack and attack.has_target and not isinstance(attack, LinkAttack):
            raise InputError(f"an attack on links must subclass LinkAttack, but {type(attack).__name__} does not.")
        self._prepare(attack, attackers)
        self._on_test, self._on_validation = (
            LinkScorer(pairs, self._attack, attackers) for pairs in (self._test, self._validation)
        )

    def attackers_starts(self, models: Tensor, mine: Tensor) -> Tensor:
        return models

    def sizes(self, clients: Any) -> Tensor:
        return edge_counts(clients.links)

    def resampled(self, clients: Any, whole: int) -> LinkGraphs:
        """A client trains on its first link, and on each other with a chance of a half."""
        links = pairs_of(clients.links)
        luck = torch.rand(links.shape[1], generator=seeds.torch_rng(self.config.seed, "resampled")).to(clients.device)
        owner = clients.owners()[links[0]]
        kept = (owner < whole) | (luck < 0.5) | (owner.diff(prepend=owner[:1] - 1) > 0)
        return replace(clients, links=clients.with_edges(links[:, kept]).graph)

    def identity(self) -> Any:
        return [super().identity(), cache.digest(self.clients.barred.offsets, self.clients.barred.neighbors)]

    def evaluate(self, model: Tensor, models_of: ModelsOf | None = None) -> Scores:
        return self._on_test.score(model, self._predictor(self._all_models(model, models_of)))

    def validate(self, model: Tensor, models_of: ModelsOf | None = None) -> Scores:
        return self._on_validation.score(model, self._predictor(self._all_models(model, models_of)))

    def evaluate_untrained(self) -> Scores:
        return self._on_test.clean_scores(self._predictor(self.untrained[None]))

    def attack_success_on_honest(self, model: Tensor, models_of: ModelsOf | None = None) -> float:
        return self._on_test.success_on_honest(model, self._predictor(self._all_models(model, models_of)))

    def label_counts(self) -> Tensor:
        return torch.stack([self.clients.negatives.counts, self.sizes(self.clients)], 1)

    def root(self, size: int) -> ReferenceData:
        graph = root_graph(self.clients, size, self.config.seed)
        return self._pairs(graph, *labelled_pairs(graph, size, seeds.torch_rng(self.config.seed, "root pairs")))

    def validator(self, client: int, per_class: int | None) -> ReferenceData:
        graph = self.clients.select(torch.tensor([client], device=self.clients.device))
        generator = seeds.torch_rng(self.config.seed, "validator pairs", client)
        return self._pairs(graph, *labelled_pairs(graph, per_class, generator))

    def noise(self, count: int, draw: int) -> ReferenceData:
        graph, nodes = noise_graph(self.clients, 2 * count, self.config.seed, draw)
        return self._pairs(graph, nodes.view(2, count), nodes.new_zeros(count))

    def _pairs(self, graph: ClientGraphs, pairs: Tensor, labels: Tensor) -> ReferenceData:
        nodes = torch.arange(graph.graph.num_nodes, device=graph.device)
        return ReferencePairs(self._reference(graph, nodes), pairs, labels)
