"""What an update claims, which is how much more each feature should count for each class, and who shares odd claims."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedtd_fast.models.layout import Entry, Layout
from fedtd_fast.updates import DenseUpdates

# A client's pattern is its oddest claims, picked out by this power. Capping them at the 8th stops a few from being all.
POWER, LEAST_PATTERN = 4, 8
# A client that makes less than this share of a pair's claims does not bear them out.
LEAST_SUPPORT = 0.05
# Weight decay makes all who lack a class undo the model's claims for it alike, with a correlation below this.
UNLEARNING = -0.4


@dataclass(frozen=True)
class Wiring:
    """The matrix that reads the features, and those that lead from it to the classes, last first.

    They are found by their shapes. Where a layer has two matrices, or two halves, the later reads the node itself.
    """

    first: Entry
    later: tuple[Entry, ...]
    by_feature: bool
    classes: int

    @classmethod
    def of(cls, layout: Layout) -> "Wiring | None":
        """None if the shapes form no chain."""
        matrices = [entry for entry in layout.entries if len(entry.shape) == 2]
        if not matrices:
            return None
        # Our own networks store a row per feature, and torch's layers a column.
        by_feature, start = matrices[0].name == "weight1", 0
        while not by_feature and start + 1 < len(matrices) and matrices[start + 1].shape == matrices[0].shape:
            start += 1
        width, later = layout.classes, list[Entry]()
        for entry in reversed(matrices[start + 1 :]):
            if width in (entry.shape[0], 2 * entry.shape[0]) and not (later and entry.shape == later[0].shape):
                later.append(entry)
                width = entry.shape[1]
        units = matrices[start].shape[by_feature]
        return cls(matrices[start], tuple(later), by_feature, layout.classes) if units in (width, 2 * width) else None

    @property
    def features(self) -> int:
        return self.first.shape[not self.by_feature]

    def claims(self, model: Tensor, changes: Tensor) -> Tensor:
        """K x classes x features, from K changes to the first matrix, as if the model had no activations."""
        units = changes.unflatten(1, self.first.shape)
        units = units.mT if self.by_feature else units
        route = torch.eye(self.classes, device=model.device)
        for entry in self.later:
            route = route[:, -entry.shape[0] :] @ model[entry.start : entry.stop].view(entry.shape)
        return normalize(route - route.mean(0), dim=1) @ units[:, -route.shape[1] :]


@dataclass(frozen=True)
class Claims:
    """The clients' in this round and summed over the last few (K x classes x features), and the model's own."""

    now: Tensor
    lately: Tensor
    model: Tensor


@dataclass(frozen=True)
class Pairs:
    """Classes x K: the client whose odd claims are most like each client's own, and their `likeness`, at most 1.

    `dissent` is the share of all clients that doubt the pair, each weighed by how usual its own claims are.
    `support` (classes x K x K) is how much every client makes the claims that such a pair shares, the first making 1.
    """

    partners: Tensor
    likeness: Tensor
    unexplained: Tensor
    dissent: Tensor
    support: Tensor


def shared_patterns(claims: Claims, holders: Tensor) -> Pairs:
    """A likeness is explained if all `holders` (K x classes) of the class bear the pair's claims out. Then they are the
    class's own features, which are odd only because few clients hold it."""
    now = _unit(claims.now)
    usual = _unit(DenseUpdates(now.flatten(1)).trimmed_mean((len(now) - 1) // 2).view(now.shape[1:]))[:, None]
    now = now.transpose(0, 1).contiguous()
    agreement = now @ usual.mT
    odd = now - agreement * usual
    patterns = odd.clamp(min=0)
    patterns = (patterns / patterns.topk(LEAST_PATTERN).values[..., -1:].clamp(min=1e-6)).clamp_(max=1).pow_(POWER)
    # Clients with like data agree about every class, and those with one trigger only about its target.
    broad = _correlations(odd)
    elsewhere = ((broad.sum(0) - broad) / max(1, len(broad) - 1)).clamp(min=0)
    alike = (_correlations(patterns) - elsewhere) * (1 - torch.eye(odd.shape[1], device=odd.device))
    likeness, partners = alike.max(2)
    shared = torch.minimum(patterns, patterns[torch.arange(len(patterns), device=odd.device)[:, None], partners])
    # A holder that has fitted its nodes claims little more, so its earlier claims speak for it.
    borne = shared @ _unit(claims.lately).permute(1, 2, 0)
    doubting = holders.T[:, None] & (borne < LEAST_SUPPORT * (shared * now).sum(2, keepdim=True))
    # Claims for one class spill over to the classes near it.
    gains = shared.transpose(0, 1) @ claims.now.mT
    favoured = (gains.diagonal(dim1=1, dim2=2) == gains.amax(2)).T
    unlearning = ~holders.T & ((now @ _unit(claims.model)[..., None])[..., 0] < UNLEARNING)
    support = shared @ odd.mT
    support /= support.diagonal(dim1=1, dim2=2)[..., None].clamp(min=1e-6)
    dissent = (doubting * agreement.mT.clamp(min=0)).mean(2)
    return Pairs(partners, likeness, doubting.any(2) & favoured & ~unlearning, dissent, support)


def _unit(rows: Tensor) -> Tensor:
    return normalize(rows - rows.mean(-1, keepdim=True), dim=-1)


def _correlations(rows: Tensor) -> Tensor:
    rows = _unit(rows)
    return rows @ rows.mT
