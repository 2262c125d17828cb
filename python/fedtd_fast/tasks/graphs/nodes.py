"""Classifying the nodes of a graph."""

import functools
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.evaluation.scores import Scores
from fedtd_fast.models.guards import Certificate
from fedtd_fast.models.premises import require_fixed_features
from fedtd_fast.tasks.graphs.scoring import GraphScorer
from fedtd_fast.tasks.graphs.task import GraphSettings, GraphTask

PAPER_PROTOCOL: dict[str, dict[str, Any]] = {
    "train": {"optimizer": "adam", "upload": "best", "test_nodes": "isolated"},
    "attack": {"count_target": True},
}
# Kept moments take twice the model for each client, and make its updates dense.
MOST_CLIENTS_KEEPING_MOMENTS = 100


@dataclass(kw_only=True)
class NodeSettings(GraphSettings):
    test_nodes: Literal["removed", "isolated"] = "removed"
    """Test nodes are `removed` from the graphs that clients train on. `isolated` keeps them, without labels or edges,
    so their features reach any loss, norm or report that reads every node."""


class NodeTask(GraphTask):
    settings_class = NodeSettings
    default_model = "gcn"

    @classmethod
    def defaults(cls, config: Config, group: str) -> dict[str, Any]:
        if config.protocol == "paper":
            return PAPER_PROTOCOL.get(group, {})
        # A fresh Adam steps by the sign of the gradient, so under skew the clients' mean becomes a vote.
        keeps = group == "train" and config.clients <= MOST_CLIENTS_KEEPING_MOMENTS
        return {"optimizer": "adamw-kept"} if keeps else {}

    def _without_test(self, clients: ClientGraphs) -> ClientGraphs:
        if isolated := self.train.test_nodes == "isolated":
            self.notes.append(
                "Test nodes stay in the training graphs, so their features reach any loss, norm or report that reads "
                "every node (train.test_nodes)."
            )
        return clients.without_test(keep_nodes=isolated)

    def _score(self, scorer: GraphScorer, model: Tensor, models: Tensor) -> Scores:
        return scorer.score(model, self._predictor(models), functools.partial(self._certify, models))

    def _certify(self, models: Tensor, clients: ClientGraphs, owners: Tensor) -> Certificate | None:
        """A guard proves nothing about a defense that predicts by a rule of its own."""
        predictor = self.defense.predictor
        if "predict" in predictor.hooks or (guard := predictor.guard()) is None:
            return None
        if proof := guard.certify(self._scaled(clients), functools.partial(self._run, models, owners)):
            require_fixed_features(self._feature_names)
        return proof
