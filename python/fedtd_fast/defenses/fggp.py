"""FGGP (Wan et al., AAAI 2024): clients align class prototypes across two views, and prototypes vote on predictions.

It addresses domain shift, and filters nobody.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from fedtd_fast import memory, seeds, threads
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses.base import CustomLoss, Defense, Local, Needs, Reports, Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, finch
from fedtd_fast.defenses.parts.augmented_graph import AugmentedGraph
from fedtd_fast.defenses.parts.prototype_loss import PrototypeLoss, memberships
from fedtd_fast.models.own_graph_net import Net
from fedtd_fast.settings import Count, Positive

PerNode = Annotated[int, Field(ge=0, le=1000)]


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
    neighbors: PerNode = 3
    pairs: PerNode = 3
    temperature: Positive = 0.5
    queue: Count = 10
    voters: Count = 30
    vote_temperature: Positive = 0.1

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        self._latest: tuple[tuple[ClientGraphs, int], PrototypeLoss] | None = None

    def objective(self) -> CustomLoss:
        return self._loss

    def _loss(self, module: nn.Module, client: ClientGraphs, number: int, round: int) -> Tensor:
        net = cast(Net, module)
        if not client.graph.num_nodes:
            return 0 * next(value for value in net.parameters() if value.requires_grad).sum()
        if self._latest is None or self._latest[0] != (client, round):
            generator = seeds.torch_rng(self.setup.seed, "fggp", round, number, device=client.device)
            graph = AugmentedGraph(client.graph, self._nearest(net, client, number, round), self.pairs, generator)
            self._latest = (client, round), PrototypeLoss(client, graph, self.temperature, generator)
        return self._latest[1](net)

    @torch.no_grad()
    def _nearest(self, net: Net, client: ClientGraphs, number: int, round: int) -> Tensor:
        """Called at a client's first step of a round, when `net` is still the global model."""
        stamp = torch.tensor([(round - 1) // self.refresh, client.graph.num_nodes], device=client.device)
        if not torch.equal(stamp, self.state.get(f"stamp.{number}", stamp[:0])):
            embedding = net.eval().run(client.features, client.graph.edge_index())[1]
            net.train()
            self.state[f"stamp.{number}"] = stamp
            self.state[f"nearest.{number}"] = finch.nearest_by_cosine(embedding, self.neighbors)
        return self.state[f"nearest.{number}"]

    @threads.limited_to(1)
    def report(self, local: Local) -> Reports:
        """A class that a client neither holds nor predicts has a prototype of zeros."""
        assert local.hidden is not None
        clients, classes = local.reporting(), local.logits.shape[1]
        confidence, labels = memberships(local.logits.T.log_softmax(0), clients).max(0)
        weighted = functional.pad(local.hidden, (0, 1), value=1) * confidence[:, None]
        sums = weighted.new_zeros(len(clients) * classes, weighted.shape[1])
        sums.index_add_(0, clients.graph.graph_of_node() * classes + labels, weighted)
        prototypes = sums[:, :-1] / sums[:, -1:].clamp(min=torch.finfo().tiny)
        return {"prototypes": prototypes.unflatten(0, (-1, classes)), "nodes": clients.ptr.diff().float()}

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

    def predict(self, clients: ClientGraphs, run: Callable[[ClientGraphs], tuple[Tensor, Tensor]]) -> Tensor:
        logits, hidden = run(clients)
        queue = self.state.get("queue", hidden[:0])
        if not len(queue):
            return logits
        votes = torch.zeros_like(logits)
        with threads.limited_to(1):
            for block in memory.blocks(len(hidden), 16 * len(queue)):
                nearest = (functional.normalize(hidden[block], dim=1) @ queue.T).topk(min(self.voters, len(queue)))
                weights = (nearest.values / self.vote_temperature).softmax(1)
                votes[block].scatter_add_(1, self.state["queue_labels"][nearest.indices], weights)
        return votes
