"""Classifying whole graphs, such as molecules."""

from dataclasses import dataclass, replace
from typing import Any

from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.data.whole_graphs import WholeGraphs
from fedtd_fast.settings import Count, Positive
from fedtd_fast.tasks.graphs.scoring import GraphScorer
from fedtd_fast.tasks.graphs.task import GraphSettings, GraphTask

PAPER_PROTOCOL = {"optimizer": "adam-kept", "learning_rate": 7e-4, "weight_decay": 0, "batch_size": 128}


@dataclass(kw_only=True)
class WholeGraphSettings(GraphSettings):
    learning_rate: Positive = 0.005
    batch_size: Count = 32
    """Graphs in a step."""


class WholeGraphScorer(GraphScorer):
    def _before_trigger(self, attacked: ClientGraphs, triggered: ClientGraphs) -> ClientGraphs:
        """A graph that is too small for the trigger loses its role, and so is not scored without it either."""
        return replace(attacked, roles=triggered.roles)


class WholeGraphTask(GraphTask):
    settings_class = WholeGraphSettings
    default_model = "gin"
    scorer_class = WholeGraphScorer

    @classmethod
    def defaults(cls, config: Config, group: str) -> dict[str, Any]:
        return PAPER_PROTOCOL if (config.protocol, group) == ("paper", "train") else {}

    def resampled(self, clients: WholeGraphs, whole: int) -> WholeGraphs:
        return clients.regrouped(self.redrawn_rows(clients, whole), clients.ptr)
