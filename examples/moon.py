"""MOON (Li et al., CVPR 2021): a client's hidden units should resemble the received model's, not its own last one's.

The paper compares them after a projection head, which is left out here.

fedtd run --defense examples/moon.py:Moon --set defense.mu=5
"""

from dataclasses import dataclass

from torch.nn.functional import cosine_similarity, softplus

from fedtd_fast.defenses.base import Defense


@dataclass
class Moon(Defense):
    keeps_previous_model = True

    mu: float = 1.0
    temperature: float = 0.5

    def local_loss(self, step):
        towards = cosine_similarity(step.hidden, step.received.hidden)
        away = cosine_similarity(step.hidden, step.previous.hidden)
        return self.mu * step.mean_by_client(softplus((away - towards) / self.temperature))
