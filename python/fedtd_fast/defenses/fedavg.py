"""No defense: FedAvg (McMahan et al. 2017), as the plain mean that both papers use."""

from dataclasses import dataclass

from fedtd_fast.defenses.base import Defense


@dataclass
class FedAvg(Defense):
    """Every hook at its default."""
