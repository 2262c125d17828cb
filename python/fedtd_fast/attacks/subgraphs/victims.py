"""How many nodes each attacker poisons, and which."""

from typing import Literal

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.ops import ragged

Base = Literal["pool", "all"]


def pool_of(clients: ClientGraphs) -> Tensor:
    """Which nodes are neither for training nor for testing. Hidden test nodes have no label."""
    return (clients.labels != UNLABELLED) & ~clients.has_role(Role.TRAIN)


def budgets(clients: ClientGraphs, rate: float, base: Base) -> Tensor:
    """⌊rate x base⌋ for each client, but at least one, or most of thousands of small attackers would be honest."""
    counted = ragged.count(pool_of(clients), clients.ptr) if base == "pool" else clients.ptr.diff()
    # The nudge keeps 0.29 x 100 from being rounded down to 28.
    return (counted.double() * rate + 1e-9).long().clamp(min=int(rate > 0))


def choose(clients: ClientGraphs, budgets: Tensor, *scores: Tensor) -> Tensor:
    """Ascending victims: each client's pool nodes of lowest score, then its training nodes if the pool runs out.

    Later scores break the ties of earlier ones.
    """
    owner = clients.graph.graph_of_node()
    order = (clients.labels != UNLABELLED).nonzero().flatten()
    for key in (*reversed(scores), clients.has_role(Role.TRAIN), owner):
        order = order[key[order].argsort(stable=True)]
    starts = ragged.ptr_of(owner[order].bincount(minlength=len(clients)))
    rank = torch.arange(len(order), device=order.device) - starts[owner[order]]
    return order[rank < budgets[owner[order]]].sort().values
