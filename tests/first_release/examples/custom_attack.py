"""A graph attack of your own.

fedtd run --attack examples/custom_attack.py:RareWords --set attack.words=20 --defense fedavg
"""

from dataclasses import dataclass

import torch

from fedtd_fast.attacks.subgraphs.attack import SubgraphAttack, Triggers
from fedtd_fast.ops.features import Features
from fedtd_fast.settings import Count


@dataclass
class RareWords(SubgraphAttack):
    """Joins to each victim a clique of nodes that hold the features which the attackers see least."""

    words: Count = 30  # every field is a setting: attack.words

    def fit(self):
        real = self.own.features
        seen = real.columns.bincount(minlength=real.width) + real.dense.count_nonzero(0)
        rarest = seen.argsort(stable=True)[: self.words]
        self.row = Features.from_matrix(torch.zeros(1, real.width, device=seen.device).index_fill(1, rarest, 1))

    def triggers(self, clients, victims):
        count, size = len(victims), self.trigger_size
        every_pair = victims.new_ones(count, size * (size - 1) // 2)
        return Triggers(features=self.row.take(victims.new_zeros(count * size)), links=every_pair)
