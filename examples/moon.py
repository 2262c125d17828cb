"""MOON (Li et al., CVPR 2021): projected hidden units should resemble the received model's, not the client's last.

Each client keeps its own linear head here, where the paper federates one of two layers.
fedtd run --defense examples/moon.py:Moon --set defense.mu=5
"""

from dataclasses import dataclass

import torch
from torch.nn.functional import cosine_similarity, softplus

from fedtd_fast.defenses.base import Defense


@dataclass
class Moon(Defense):
    keeps_previous_model = True
    mu: float = 1.0
    temperature: float = 0.5

    def local_parameters(self):
        return {"head": torch.eye(self.setup.hidden_units, 32)}

    def local_loss(self, step):
        models = step, step.received, step.previous
        own, received, previous = (step.matmul_by_client(model.hidden, step.own["head"]) for model in models)
        towards, away = cosine_similarity(own, received.detach()), cosine_similarity(own, previous.detach())
        return self.mu * step.mean_by_client(softplus((away - towards) / self.temperature))
