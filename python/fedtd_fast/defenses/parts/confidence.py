"""What clients can tell fedtd-guard about a model's logits. `ptr` divides the rows among the clients."""

import torch
from torch import Tensor

from fedtd_fast.defenses.parts import numerics
from fedtd_fast.ops import ragged

# Leads are cut to this size, so that one sort orders every client's own.
WIDEST = 1e5


def margins(logits: Tensor, ptr: Tensor) -> Tensor:
    """By how much a client's median node prefers its best class to its second."""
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
