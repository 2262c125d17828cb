"""Metrics: which vector stands for a client."""

from dataclasses import replace

import torch

from fedtd_fast import memory
from fedtd_fast.defenses.base import Round, Setup
from fedtd_fast.defenses.parts.vectors import Vectors
from fedtd_fast.models.layout import Entry, Layout
from fedtd_fast.updates import DenseUpdates, collect, low_dct


def updates(round: Round) -> Vectors:
    return Vectors(round.updates)


def models(round: Round) -> Vectors:
    return Vectors(round.updates, round.model)


def without_statistics(round: Round, layout: Layout) -> Round:
    """The round with its running means and variances, if it has any, cut off."""
    size = layout.without_statistics().size
    if size == layout.size:
        return round

    def cut(rows: slice) -> DenseUpdates:
        return DenseUpdates(round.updates.run(rows).columns(0, size).contiguous())

    return replace(round, model=round.model[:size], updates=collect(cut, torch.full_like(round.clients, 4 * size)))


def last_layer(round: Round, layout: Layout, *, bias: bool = False) -> Vectors:
    """The change in the output layer's weights, and on request in its bias."""
    return Vectors.of(
        torch.cat([round.updates.columns(entry.start, entry.stop) for entry in head(layout, bias=bias)], 1)
    )


def head(layout: Layout, *, bias: bool = False) -> list[Entry]:
    return [layout.head, layout.head_bias] if bias and layout.head_bias else [layout.head]


def low_frequencies(round: Round) -> Vectors:
    """FreqFed's low DCT coefficients of each model. The transform is linear, so the global model takes it once."""
    of_model = low_dct(DenseUpdates(round.model[None]))
    return Vectors(low_dct(round.updates), of_model.columns(0, of_model.shape[1])[0])


def require_last_layer(setup: Setup) -> None:
    width = setup.layout.head.stop - setup.layout.head.start
    memory.require(8 * setup.participants * width, f"holding {setup.participants:,} clients' output layers")


def last_layer_warnings(setup: Setup) -> tuple[str, ...]:
    blind = (
        "The defense has nothing to judge: it reads the output layer, which clients keep to themselves under "
        "train.personalize=fedper. Its verdicts mean nothing."
    )
    return (blind,) if setup.head_is_private else ()
