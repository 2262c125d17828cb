"""How many nodes or graphs each attacker poisons, and which."""

import torch
from torch import Tensor

from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.ops import ragged


def share_of(counts: Tensor, rate: float) -> Tensor:
    """⌊rate·count⌋ as on paper, although 0.29·100 is just under 29 in floating point."""
    return (counts.double() * rate + 1e-9).long()


def pool_of(clients: ClientGraphs) -> Tensor:
    """Which nodes are neither for training nor for testing. Hidden test nodes have no label."""
    return (clients.labels != UNLABELLED) & ~clients.has_role(Role.TRAIN)


def choose(clients: ClientGraphs, eligible: Tensor, budgets: Tensor, *scores: Tensor) -> Tensor:
    """Ascending rows: as many as its budget of each client's eligible ones, those of lowest score."""
    found, owner = eligible.nonzero().flatten(), clients.owners()
    order = found[sorted_by(*(key[found] for key in (owner, *scores)))]
    rank = torch.arange(len(order), device=order.device) - ragged.ptr_of(eligible)[clients.ptr][owner[order]]
    return order[rank < budgets[owner[order]]].sort().values


def sorted_by(*keys: Tensor) -> Tensor:
    """The order that sorts by the first key. Later keys break the ties of earlier ones."""
    order = torch.arange(len(keys[0]), device=keys[0].device)
    for key in reversed(keys):
        order = order[key[order].argsort(stable=True)]
    return order
