"""The `train.*` settings that every task has. A task's subclass adds its own, and may change defaults."""

from dataclasses import dataclass, fields
from typing import Literal

from fedtd_fast.ops.objectives import ClassWeights, LabelPrior, Term
from fedtd_fast.ops.schedule import Optimizer, Schedule
from fedtd_fast.settings import Count, Index, NonNegative, Positive, ShareBelowOne
from fedtd_fast.training.server_optimizer import ServerOptimizer

# With 19% attackers and 10 participants, `mean` has two in nine rounds of ten and otherwise one. `floor` always has
# one, and draws at random where it would have none. `random` ignores who attacks.
Draw = Literal["mean", "floor", "random"]


@dataclass(kw_only=True)
class TrainSettings(ServerOptimizer):
    optimizer: Optimizer = "adamw"
    """`adamw`, `adam` and `sgd` restart in every round. Under `adamw-kept` and `adam-kept` a client keeps its moments,
    which are twice the model's size. On nodes the default is `adamw-kept` up to 100 clients, and `adamw` beyond."""
    learning_rate: Positive = 0.01
    """The clients' step size."""
    weight_decay: NonNegative = 5e-4
    """Decoupled under AdamW, and otherwise L2."""
    momentum: ShareBelowOne = 0.9
    """For `sgd`."""
    label_prior: bool = False
    """Adds log(1 + a client's count of a class) to that logit in training, so that the model need not learn the
    client's skew."""
    class_weights: Literal["none", "balanced"] = "none"
    """With `balanced`, each class that a client has weighs the same in its loss."""
    warmup_rounds: Index = 0
    """Clean FedAvg rounds before round 1."""
    personalize: Literal["fine-tune", "fedper", "fedbn", "ditto"] | None = None
    """Gives each client a model of its own."""
    personal_epochs: Count | None = None
    """The epochs that train it, under `fine-tune` and `ditto`. Unset, the local epochs."""
    ditto_lambda: NonNegative = 0.1
    """The weight of Ditto's penalty."""
    attacker_draw: Draw = "random"
    """How many participants attack. With 19% and 10 participants, `mean` has 2 in nine rounds of ten and otherwise 1,
    `floor` always 1, and `random` a varying number."""
    judge_statistics: bool = False
    """Whether defenses see BatchNorm's running statistics."""

    def schedule(self, epochs: int) -> Schedule:
        return Schedule(
            epochs, **{at.name: getattr(self, at.name) for at in fields(Schedule) if hasattr(self, at.name)}
        )

    def terms(self) -> tuple[Term, ...]:
        """How these settings change the task's loss."""
        return (*[LabelPrior()] * self.label_prior, *[ClassWeights()] * (self.class_weights == "balanced"))
