"""FedPer (Arivazhagan et al. 2019): clients share the body of the model, and each keeps its own output layer.

fedtd run --defense examples/fedper.py:FedPer
"""

from dataclasses import dataclass

from fedtd_fast.defenses.base import Defense


@dataclass
class FedPer(Defense):
    def private_parameters(self, layout):
        return [layout.head.name, layout.head_bias.name]
