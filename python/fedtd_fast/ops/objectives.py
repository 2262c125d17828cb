"""What a client does with the global model: its optimiser, and the losses that a defense may add."""

from dataclasses import dataclass
from numbers import Real
from typing import Literal

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.errors import InputError

MAX_COPIES = 1024
MAX_EDGE_ADD = 10


@dataclass(frozen=True)
class Schedule:
    """Full-batch steps from a fresh optimiser. `adam` adds the decay to the gradient, and `adamw` decouples it.

    With `upload="best"` the client returns the step with the best validation accuracy, the earliest on a tie.
    """

    steps: int = 5
    optimizer: Literal["adamw", "adam"] = "adamw"
    learning_rate: float = 0.01
    weight_decay: float = 5e-4
    upload: Literal["last", "best"] = "last"


@dataclass(frozen=True)
class Perturbation:
    """`copies` disturbed copies of a client's graph.

    Each loses a share `edge_drop` of its edges and `feature_drop` of its non-zero features, and gains
    `edge_add` x max(edges, nodes) random pairs, less those that are loops or already edges.
    """

    copies: int = 1
    edge_drop: float = 0.2
    edge_add: float = 0.2
    feature_drop: float = 0.2

    def __post_init__(self) -> None:
        if not isinstance(self.copies, int):
            raise InputError(f"copies must be a whole number, but got {self.copies!r}.")
        for name, most in (("copies", MAX_COPIES), ("edge_drop", 1), ("edge_add", MAX_EDGE_ADD), ("feature_drop", 1)):
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) <= most):
                raise InputError(f"{name} must be between 0 and {most}, but got {value!r}.")


@dataclass(frozen=True)
class EnergyShift:
    """FedTD's L_ESC: the mean over nodes of Σ_j ‖∇S_j‖² + ½S_j², with S_j = (E - M_j)·E / (E² + `softening`).

    `features="client"` takes the slope only along features that occur on the client, which keeps updates sparse.
    `units="rms"` takes it per root mean square of the client's non-zero features, so that their scale does not matter.
    """

    perturbation: Perturbation = Perturbation()
    weight: float = 1.0
    softening: float = 0.01
    features: Literal["all", "client"] = "all"
    units: Literal["raw", "rms"] = "raw"


@dataclass(frozen=True)
class NormCalibration:
    """FedTGE's local phase: after training, `steps` sign-like steps on the LayerNorm alone, then one ordinary step.

    With p the log-sum-exp of a node's logits and q the same under shuffled feature columns and random edges, the loss
    is L_ESC's for the score p - q/p (`code`) or (p - q)/p (`paper`), with 1/p softened to p / (p² + `softening`).
    """

    steps: int = 30
    score: Literal["code", "paper"] = "code"
    softening: float = 0.01

    def shuffles(self, seed: int, round: int, features: int) -> Tensor:
        """For each step, where each feature column goes (int32). All clients use the same."""
        columns = torch.arange(features, dtype=torch.int32).expand(self.steps, -1).numpy()
        return torch.from_numpy(
            seeds.numpy_rng(seed, "shuffled features", round).permuted(columns, axis=1)
        ).contiguous()


@dataclass(frozen=True)
class LabelPrior:
    """Logit adjustment (Menon et al., ICLR 2021): cross-entropy and validation see the logits plus the logarithm of the
    client's own label counts, each raised by one. The shared model then need not learn any client's skew."""

    @staticmethod
    def offsets(labels: Tensor, training: Tensor, owners: Tensor, shape: tuple[int, int]) -> Tensor:
        """`shape` is clients x classes. The others have a value per node; `training` flags those to count."""
        counts = (owners * shape[1] + labels)[training].bincount(minlength=shape[0] * shape[1]).view(shape)
        # In float64, because torch's vector and scalar logarithms may differ in the last place.
        return counts.double().log1p().float()


FusedObjective = EnergyShift | NormCalibration | LabelPrior


def round_key(seed: int, round: int) -> int:
    """The key from which each client derives its dropout and perturbations in this round."""
    return seeds.key(seed, "local training", round)


def run_key(seed: int) -> int:
    """The key from which each client derives what it draws only once."""
    return seeds.key(seed, "local training")
