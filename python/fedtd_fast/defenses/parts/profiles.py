"""G²uardFL's description of a client: statistics of its model and its update, whole and by layer."""

import math

import torch
from torch import Tensor

from fedtd_fast.defenses.parts.numerics import ratio, sorted_rows
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.order_statistics import row_summaries

QUANTILES = (0, 1, 0.5, 0.05, 0.95)


def statistics(rows: Tensor, columns: slice = slice(None)) -> Tensor:
    """Each row's norm, mean, deviation, sum, count above the mean, minimum, maximum, median, and 5% and 95% points."""
    rows = rows[:, columns]
    ordered, width = sorted_rows(rows), rows.shape[1]
    total = rows.sum(1, keepdim=True)
    mean = total / width
    places = torch.tensor(QUANTILES, dtype=torch.float64, device=rows.device) * (width - 1)
    quantiles = ordered[:, places.long()].lerp(ordered[:, places.ceil().long()], places.frac().float())
    above = width - torch.searchsorted(ordered, mean, right=True)
    deviation = ordered.sub_(mean).norm(dim=1, keepdim=True) / width**0.5
    return torch.cat([rows.norm(dim=1, keepdim=True), mean, deviation, total, above, quantiles], 1)


def _statistics_by_selection(rows: Tensor, columns: slice) -> Tensor:
    width = rows[:, columns].shape[1]
    places = [share * (width - 1) for share in QUANTILES]
    ranked, moments = row_summaries(rows, [*map(math.floor, places), *map(math.ceil, places)], columns)
    lower, upper = ranked.chunk(2, 1)
    quantiles = lower.lerp(upper, ranked.new_tensor([place % 1 for place in places]))
    total, scatter, above = moments.unbind(1)
    norm, deviation = (scatter + total.square() / width).sqrt(), (scatter / width).sqrt()
    return torch.column_stack([norm, total / width, deviation, total, above, quantiles]).float()


def profiles(model: Tensor, updates: Tensor, previous: Tensor, layout: Layout, *, sort: bool = True) -> Tensor:
    """One row per update. `previous` holds the same clients' last updates.

    Without `sort` it is much quicker, but the last digits differ. G²uardFL amplifies those, so small rounds sort.
    """
    describe = statistics if sort else _statistics_by_selection
    layers = [slice(entry.start, entry.stop) for entry in layout.entries]
    parts, scratch = [slice(None), *layers], updates - previous
    columns = [describe(scratch, part) for part in layers]
    trained = torch.add(model, updates, out=scratch)
    of_models, of_updates = ([describe(rows, part) for part in parts] for rows in (trained, updates))
    with_global, with_previous = (
        _sums(scratch.mul_(model), parts),
        _sums(torch.mul(updates, previous, out=scratch), parts),
    )
    for place, part in enumerate(parts):
        of_model, of_update = of_models[place], of_updates[place]
        to_global = ratio(with_global[place], of_model[:, 0] * model[part].norm())
        to_previous = ratio(with_previous[place], of_update[:, 0] * previous[:, part].norm(dim=1))
        columns += [of_model, of_update, to_global, to_previous]
    return torch.column_stack(columns).nan_to_num()


def _sums(products: Tensor, parts: list[slice]) -> list[Tensor]:
    return [products[:, part].sum(1) for part in parts]
