"""Defenses in a Flower deployment: a strategy for the `ServerApp`, and a helper for a graph `ClientApp`."""

import importlib.util

if importlib.util.find_spec("flwr") is None:
    raise ModuleNotFoundError(
        'fedtd_fast.flower needs Flower: run `pip install ".[flower]"` in the checkout.', name="flwr"
    )

from fedtd_fast.flower.client import GraphClient
from fedtd_fast.flower.strategy import DefenseStrategy, Outcome

__all__ = ["DefenseStrategy", "GraphClient", "Outcome"]
