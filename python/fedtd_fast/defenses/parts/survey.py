"""What clients tell fedtd-guard about their graphs and the global model.

They read only training labels, so that validation data stay fit for choosing settings.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.defenses.base import Reports
from fedtd_fast.defenses.fedtd import label_homophily
from fedtd_fast.defenses.parts import numerics
from fedtd_fast.models.guards import ABSTENTIONS
from fedtd_fast.ops import ragged
from fedtd_fast.ops.objectives import LabelPrior

# Leads are cut to this size, so that one sort orders every client's own.
WIDEST = 1e5


class Survey:
    """Holds what is the same in every round, and not `clients` itself, which can thus key a weak cache."""

    def __init__(self, clients: ClientGraphs, classes: int) -> None:
        graph, self._training, self._ptr = clients.graph, clients.has_role(Role.TRAIN), clients.ptr
        offsets = LabelPrior.offsets(clients.labels, self._training, graph.graph_of_node(), (len(clients), classes))
        self._shares = offsets.double().softmax(1).float()
        self._homophily = label_homophily(replace(clients, labels=clients.labels.where(self._training, UNLABELLED)))
        degrees = graph.degrees().double()
        totals = torch.nn.functional.pad((degrees / (degrees + ABSTENTIONS)).cumsum(0), (1, 0))[self._ptr].diff()
        self._reach = (totals / self._ptr.diff().clamp(min=1)).float()
        # The edges from a training node to any other kind.
        source, sink = graph.edge_index()
        outward = self._training[source] & ~self._training[sink]
        self._near_labels, self._far_ends = clients.labels[source[outward]], sink[outward]
        self._outward_ptr = ragged.ptr_of(outward)[graph.offsets[self._ptr]]

    def of_graphs(self, ids: Tensor) -> Reports:
        return {"homophily": self._homophily[ids], "shares": self._shares[ids]}

    def of_model(self, ids: Tensor, logits: Tensor) -> Reports:
        """`reach` is the share of the trust that the mean node's neighbours hold."""
        ptr = ragged.ptr_of(self._ptr.diff()[ids])
        nodes = (
            torch.arange(len(logits), device=ptr.device) + (self._ptr[ids] - ptr[:-1])[ragged.owners(ptr, len(logits))]
        )
        training = self._training[nodes]
        return {
            "reach": self._reach[ids],
            "doubt": self._doubts(nodes, logits.argmax(1))[ids],
            "margin": margins(logits, ptr),
            "surplus": surpluses(logits, ptr, ~training, self._shares[ids], ragged.count(training, ptr)),
        }

    def _doubts(self, nodes: Tensor, said: Tensor) -> Tensor:
        """How far the model falls short on nodes that it was not trained on, from 0 to 1 at chance, or 0 if unknown.

        A perfect model's labels would match their training neighbours' as often as the homophily says.
        """
        said = said.new_zeros(len(self._training)).index_copy_(0, nodes, said)
        edges, chance = self._outward_ptr.diff(), 1 / self._shares.shape[1]
        matching = ragged.count(said[self._far_ends] == self._near_labels, self._outward_ptr) / edges
        doubts = ((self._homophily - matching) / (self._homophily - chance)).clamp(0, 1)
        return doubts.where((edges > 0) & (self._homophily > chance), 0)


def margins(logits: Tensor, ptr: Tensor) -> Tensor:
    """By how much a client's median node prefers its best class to its second. `ptr` divides the rows."""
    return ragged.quantiles(_leads(logits).amax(1), ptr, 3)[:, 1]


def surpluses(logits: Tensor, ptr: Tensor, unseen: Tensor, shares: Tensor, trained: Tensor) -> Tensor:
    """Clients x classes: how far a class's logit must fall for no more of the `unseen` nodes to get it than the class
    `shares` of the client's `trained` nodes explain, give or take a standard error. It is never below 0."""
    if not len(logits):
        return torch.zeros_like(shares)
    counts = ragged.count(unseen, ptr)[:, None]
    error = (shares * (1 - shares) * (1 / counts.clamp(min=1) + 1 / trained[:, None].clamp(min=1))).sqrt()
    ranks = torch.minimum((counts * (shares + error)).long(), (counts - 1).clamp(min=0))
    apart = 2 * WIDEST * torch.arange(len(shares), dtype=torch.float64, device=logits.device)
    leads = _leads(logits).nan_to_num(0).clamp(0, WIDEST) * unseen[:, None]
    ordered = numerics.sorted_rows(apart[ragged.owners(ptr, len(logits))] - leads.T).T
    found = apart[:, None] - ordered.gather(0, (ptr[:-1, None] + ranks).clamp(max=len(logits) - 1))
    return (found * (counts > 0)).float()


def _leads(logits: Tensor) -> Tensor:
    """Each logit less the best of the node's others."""
    best, leader = logits.max(1, keepdim=True)
    second = logits.scatter(1, leader, -torch.inf).amax(1, keepdim=True)
    return (logits - best).scatter_(1, leader, best - second)
