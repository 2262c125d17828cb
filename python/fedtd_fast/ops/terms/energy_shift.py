"""FedTD's term."""

from dataclasses import dataclass, field
from typing import Any, Literal

from fedtd_fast.ops.perturbation import Perturbation
from fedtd_fast.ops.terms.base import KernelCall, Term


@dataclass(frozen=True)
class EnergyShift(Term):
    """FedTD's L_ESC: the mean over nodes of Σ_j ‖∇S_j‖² + ½S_j², with S_j = (E - M_j)·E / (E² + `softening`).

    `features="client"` takes the slope only along features that occur on the client, which keeps updates sparse.
    `units="rms"` takes it per root mean square of the client's non-zero features, so that their scale does not matter.
    """

    perturbation: Perturbation = field(default_factory=Perturbation)
    weight: float = 1.0
    softening: float = 0.01
    features: Literal["all", "client"] = "all"
    units: Literal["raw", "rms"] = "raw"

    @property
    def touches_all_rows(self) -> bool:
        return self.features == "all"

    @property
    def reads_all_nodes(self) -> bool:
        return True

    def kernel_fields(self, call: KernelCall) -> dict[str, dict[str, Any]]:
        fields = {
            "perturbation": call.batch.perturbation_fields(self.perturbation),
            "weight": self.weight,
            "softening": self.softening,
            "slope_weights": call.batch.mean_squares if self.units == "rms" else None,
        }
        return {"energy_shift": fields}
