"""After its usual training, each client softens its output layer, so that no single input can sway it far.

fedtd run --defense examples/second_phase.py:SoftHead --set defense.epochs=3
"""

from dataclasses import dataclass

from torch.nn.functional import cross_entropy

from fedtd_fast.defenses.base import Defense, Phase


@dataclass
class SoftHead(Defense):
    epochs: int = 2
    smoothing: float = 0.2

    def local_phases(self):
        return [Phase(self.smoothed_loss, self.epochs, parameters=[self.setup.layout.head.name])]

    def smoothed_loss(self, step):
        losses = cross_entropy(step.logits, step.labels.clamp(min=0), reduction="none", label_smoothing=self.smoothing)
        return step.mean_by_client(losses, where=step.train)
