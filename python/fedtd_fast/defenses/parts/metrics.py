"""Metrics: which vector stands for a client."""

import torch

from fedtd_fast.defenses.base import Round
from fedtd_fast.defenses.parts.vectors import Vectors
from fedtd_fast.models.layout import Layout


def updates(round: Round) -> Vectors:
    return Vectors(round.updates)


def models(round: Round) -> Vectors:
    return Vectors(round.updates, round.model)


def last_layer(round: Round, layout: Layout, *, bias: bool = False) -> Vectors:
    """The change in the output layer's weights, and on request in its bias."""
    entries = [layout.head, layout.head_bias] if bias else [layout.head]
    return Vectors.of(torch.cat([round.updates.columns(entry.start, entry.stop) for entry in entries if entry], 1))
