"""G²uardFL's description of a client: statistics of its model and its update, whole and by layer."""

import torch
from torch import Tensor

from fedtd_fast.defenses.parts.numerics import ratio, sorted_rows
from fedtd_fast.models.layout import Layout

QUANTILES = (0, 1, 0.5, 0.05, 0.95)


def statistics(rows: Tensor) -> Tensor:
    """Each row's norm, mean, deviation, sum, count above the mean, minimum, maximum, median, and 5% and 95% points."""
    ordered, width = sorted_rows(rows), rows.shape[1]
    total = rows.sum(1, keepdim=True)
    mean = total / width
    places = torch.tensor(QUANTILES, dtype=torch.float64, device=rows.device) * (width - 1)
    quantiles = ordered[:, places.long()].lerp(ordered[:, places.ceil().long()], places.frac().float())
    above = width - torch.searchsorted(ordered, mean, right=True)
    deviation = ordered.sub_(mean).norm(dim=1, keepdim=True) / width**0.5
    return torch.cat([rows.norm(dim=1, keepdim=True), mean, deviation, total, above, quantiles], 1)


def profiles(model: Tensor, updates: Tensor, previous: Tensor, layout: Layout) -> Tensor:
    """One row per update. `previous` holds the same clients' last updates."""
    trained, layers = model + updates, [slice(entry.start, entry.stop) for entry in layout.entries]
    columns = [statistics(updates[:, part] - previous[:, part]) for part in layers]
    for part in (slice(None), *layers):
        of_model, of_update = statistics(trained[:, part]), statistics(updates[:, part])
        to_global = _cosines(trained[:, part], of_model[:, 0], model[part])
        columns += [of_model, of_update, to_global, _cosines(updates[:, part], of_update[:, 0], previous[:, part])]
    return torch.cat(columns, 1).nan_to_num()


def _cosines(rows: Tensor, lengths: Tensor, others: Tensor) -> Tensor:
    return ratio((rows * others).sum(1), lengths * others.norm(dim=-1))[:, None]
