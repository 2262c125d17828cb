"""FedGTA (Li et al., VLDB 2024): each client gets the mean model of those whose propagated labels resemble its own.

It is a method of personalisation, filters nobody, and has no global model.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fedtd_fast import memory, threads
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.defenses.base import Defense, Local, Needs, Reports, Round, Setup, Verdict
from fedtd_fast.defenses.parts.numerics import cache_blocks
from fedtd_fast.ops.arrays import empty
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.settings import Positive


@dataclass
class FedGTA(Defense):
    """Two clients share models when the cosine of their `moments`, of orders 1 to `orders`, exceeds `epsilon`."""

    kinds = ("graph",)
    limited_because = "it spreads labels along the edges between labelled nodes"
    needs = Needs.REPORTS | Needs.HISTORY
    feature_names = ("confidence", "group size")

    moments: Literal["raw", "central", "hybrid"] = "hybrid"
    """Which moments of the propagated labels a client reports. `hybrid` is both kinds."""
    orders: Annotated[int, Field(ge=1, le=100)] = 10
    """The highest order of those moments."""
    epsilon: Annotated[float, Field(ge=-1, le=1)] = 0.5
    """Two clients share models when their moments have a greater cosine."""
    steps: Annotated[int, Field(ge=0, le=1000)] = 5
    """Steps of label propagation."""
    temperature: Positive = 20.0
    """Softens the labels from which confidence is computed."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        memory.require(4 * (setup.clients + setup.participants) * setup.layout.size, "FedGTA's model for each client")

    def client_models(self) -> Tensor | None:
        return self.state.get("models")

    @threads.limited_to(1)
    def report(self, local: Local) -> Reports:
        clients = local.reporting()
        graph, known = clients.graph, clients.has_role(Role.TRAIN)[:, None]
        truth = functional.one_hot(clients.labels.long().clamp(min=0), local.logits.shape[1]) * known
        start = torch.where(known, truth, local.logits.softmax(1))
        spread = start
        for _ in range(self.steps):
            spread = 0.5 * _smoothed(spread, graph) + 0.5 * start + truth
        sharp = torch.where(known, truth, spread.softmax(1))
        soft = torch.where(known, truth, (spread / self.temperature).softmax(1))
        certainty = graph.degrees() * (1 / math.e + soft.xlogy(soft)).sum(1)
        return {"moments": self._moments(sharp, graph), "confidence": _client_sums(certainty[:, None], graph)[:, 0]}

    def _moments(self, values: Tensor, graph: Graphs) -> Tensor:
        sizes = graph.ptr.diff().clamp(min=1)[:, None]
        centred = values - (_client_sums(values, graph) / sizes)[graph.graph_of_node()]
        base = {"raw": values, "central": centred, "hybrid": torch.cat([values, centred], 1)}[self.moments].double()
        power, sums = torch.ones_like(base), []
        for _ in range(self.orders):
            sums.append(_client_sums(power.mul_(base), graph))
        return (torch.cat(sums, 1) / sizes).float()

    def report_shapes(self) -> dict[str, tuple[int | None, ...]]:
        kinds = 2 if self.moments == "hybrid" else 1
        return {"moments": (kinds * self.orders * self.setup.layout.classes,), "confidence": ()}

    def aggregate(self, round: Round) -> Verdict:
        if "models" not in self.state:
            self.state["models"] = round.model.repeat(self.setup.clients, 1)
        models = self.state["models"]
        trained = empty(*round.updates.shape, device=models.device)
        for run in _short_runs(len(trained), models):
            rows = round.updates.run(run).columns(0, models.shape[1])
            torch.index_select(models, 0, round.clients[run], out=trained[run]).add_(rows)

        with threads.limited_to(1):
            units = functional.normalize(round.reports["moments"].double(), dim=1)
            confidence = round.reports["confidence"].double().clamp(min=0)
            shares, group_sizes = confidence.new_zeros(2, len(units))
            for block in memory.blocks(len(units), max(24 * len(units), 8 * trained.shape[1])):
                members = units[block] @ units.T > self.epsilon
                members.diagonal(block.start).fill_(True)
                # Most clients have the same group, whose mean is then computed once.
                groups, group_of = members.unique(dim=0, return_inverse=True)
                weights = groups * confidence
                weights = functional.normalize(torch.where(weights.any(1, keepdim=True), weights, groups), p=1, dim=1)
                means = weights.float() @ trained
                for run in _short_runs(len(group_of), models):
                    models.index_copy_(0, round.clients[block][run], means.index_select(0, group_of[run]))
                shares += group_of.bincount().double() @ weights
                group_sizes[block] = members.sum(1)
            return Verdict(models.mean(0), shares / len(units), features=torch.stack([confidence, group_sizes], 1))


def _short_runs(count: int, models: Tensor) -> Iterator[slice]:
    """On the CPU, copies of so few models reuse their memory and stay in the cache."""
    return (cache_blocks if models.is_cpu else memory.blocks)(count, 4 * models.shape[1])


def _smoothed(values: Tensor, graph: Graphs) -> Tensor:
    """Â·values, with Â the symmetrically normalised adjacency with loops."""
    scale = (graph.degrees() + 1).rsqrt()[:, None]
    scaled = scale * values
    received = functional.embedding_bag(graph.neighbors, scaled, graph.offsets, mode="sum", include_last_offset=True)
    return scale * (scaled + received)


def _client_sums(values: Tensor, graph: Graphs) -> Tensor:
    return torch.segment_reduce(values, "sum", offsets=graph.ptr)
