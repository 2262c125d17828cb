"""FGGP (Wan et al., AAAI 2024): clients align class prototypes across two views, and prototypes vote on predictions.

It addresses domain shift, and filters nobody.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Annotated, cast

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fedtd_fast import threads
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.defenses.base import Defense, Local, Needs, Reports, Round, Setup, Step, Verdict
from fedtd_fast.defenses.parts import combiners, finch
from fedtd_fast.defenses.parts.augmented_graph import AugmentedGraph
from fedtd_fast.defenses.parts.prototype_loss import PrototypeLoss, likeliest
from fedtd_fast.errors import InputError
from fedtd_fast.models.guards import PrototypeVotes
from fedtd_fast.ops.softmax import softmax, undiverted
from fedtd_fast.settings import Count, Positive
from fedtd_fast.training.graphs.step import GraphStep

PerNode = Annotated[int, Field(ge=0, le=1000)]
# The queue is saved in the header of the model's file, which safetensors limits to 100 MB.
MOST_QUEUED_VALUES = 2**22 - 2**18


@dataclass
class FGGP(Defense):
    """Every `refresh` rounds each node is joined to its `neighbors` nearest in the global model's embedding.

    The second view is drawn from those edges, the real ones and `pairs` random pairs per node, where the authors use
    all n² pairs. The model itself, followed by a ReLU, stands in for their separate encoder. The server queues the last
    `queue` prototypes per class, on average, and a node takes the vote of the `voters` nearest.
    """

    kinds = ("graph",)
    limited_because = "it adds edges between similar nodes, and builds its prototypes from labelled nodes"
    needs = Needs.REPORTS | Needs.HIDDEN_UNITS | Needs.HISTORY

    refresh: Count = 20
    """Rounds between searches for each node's nearest."""
    neighbors: PerNode = 3
    """How many nearest, in the global model's embedding, each node is joined to."""
    pairs: PerNode = 3
    """Random pairs per node in the second view."""
    temperature: Positive = 0.5
    """Of the loss on prototypes."""
    queue: Count = 10
    """Prototypes that the server keeps per class, on average."""
    voters: Count = 30
    """The nearest prototypes that vote on a node."""
    vote_temperature: Positive = 0.1
    """Of that vote."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        if (values := self.queue * setup.layout.classes * (setup.hidden_units or 0)) > MOST_QUEUED_VALUES:
            raise InputError(
                f"fggp's prototypes would have {values:,} values, but a model's file holds {MOST_QUEUED_VALUES:,}. "
                "Lower defense.queue."
            )

    def local_loss(self, step: Step) -> Tensor | None:
        return self._loss(cast(GraphStep, step))

    @undiverted
    def _loss(self, step: GraphStep) -> Tensor:
        if FGGP not in step.cache:
            first, sizes = step.graph.ptr[step.owner], step.group.nodes.sizes[step.owner]
            strangers = first + (step.rand(2, self.pairs).permute(1, 2, 0).double() * sizes).long()
            graph = AugmentedGraph(step.graph, self._nearest(step), strangers.flatten(1))
            step.cache[FGGP] = PrototypeLoss(step.group, graph, self.temperature)
        return step.cache[FGGP](step)

    def _nearest(self, step: GraphStep) -> Tensor:
        """An edge from each node to each of its nearest."""
        nodes, period, numbers = step.group.nodes, (step.round - 1) // self.refresh, step.clients.tolist()
        stale = defaultdict(list)
        for number, (first, stop) in zip(numbers, itertools.pairwise(nodes.ptr.tolist()), strict=True):
            stamp = self.state.get(f"stamp.{number}")
            if stamp is None or stamp.tolist() != [period, stop - first]:
                stale[stop - first].append((number, first))
        # Clients of one size are searched together.
        for size, members in stale.items():
            rows = step.clients.new_tensor(members)[:, 1:] + torch.arange(size, device=step.clients.device)
            found = finch.nearest_by_cosine(step.received.hidden[rows], self.neighbors)
            stamp = step.clients.new_tensor([period, size])
            for (number, _), table in zip(members, found, strict=True):
                self.state[f"stamp.{number}"], self.state[f"nearest.{number}"] = stamp.clone(), table.clone()
        tables = [self.state[f"nearest.{number}"].flatten() for number in numbers]
        sources = torch.repeat_interleave((nodes.sizes - 1).clamp(0, self.neighbors)[step.owner])
        return torch.stack([sources, torch.cat(tables) + nodes.ptr[step.owner[sources]]])

    @threads.limited_to(1)
    def report(self, local: Local) -> Reports:
        """A class that a client neither holds nor predicts has a prototype of zeros."""
        assert local.hidden is not None
        clients, classes = local.reporting(), local.logits.shape[1]
        confidence, labels = likeliest(softmax(local.logits), clients.labels, clients.has_role(Role.TRAIN))
        weighted = functional.pad(local.hidden, (0, 1), value=1) * confidence[:, None]
        sums = weighted.new_zeros(len(clients) * classes, weighted.shape[1])
        sums.index_add_(0, clients.graph.graph_of_node() * classes + labels, weighted)
        prototypes = sums[:, :-1] / sums[:, -1:].clamp(min=torch.finfo().tiny)
        return {"prototypes": prototypes.unflatten(0, (-1, classes)), "nodes": clients.ptr.diff().float()}

    def report_shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {"prototypes": (self.setup.layout.classes, self.setup.hidden_units or 0), "nodes": ()}

    def aggregate(self, round: Round) -> Verdict:
        self._enqueue(round.reports["prototypes"])
        nodes = round.reports["nodes"].double().clamp(min=0)
        return combiners.weighted_sum(round, combiners.shares(nodes if nodes.any() else nodes + 1))

    @threads.limited_to(1)
    def _enqueue(self, prototypes: Tensor) -> None:
        queue = self.state.get("queue", prototypes[:0, 0])
        labels = self.state.get("queue_labels", prototypes.new_empty(0, dtype=torch.long))
        for label, sent in enumerate(prototypes.unbind(1)):
            sent = sent[sent.any(1)].double()
            if len(sent):
                centres = functional.normalize(finch.means(sent, finch.coarsest_partition(sent)), dim=1).float()
                queue, labels = torch.cat([queue, centres]), functional.pad(labels, (0, len(centres)), value=label)
        length = self.queue * prototypes.shape[1]
        self.state |= {"queue": queue[-length:], "queue_labels": labels[-length:]}

    def guard(self) -> PrototypeVotes | None:
        if not len(self.state.get("queue", ())):
            return None
        prototypes, labels = tuple(map(tuple, self.state["queue"].tolist())), tuple(self.state["queue_labels"].tolist())
        return PrototypeVotes(prototypes, labels, self.voters, self.vote_temperature)
