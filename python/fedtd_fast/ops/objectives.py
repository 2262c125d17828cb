"""All that describes a client's local training, under one import path."""

from fedtd_fast.ops.perturbation import MAX_COPIES, MAX_EDGE_ADD, Perturbation
from fedtd_fast.ops.schedule import Moments, Phase, Schedule, minibatches, round_key, run_key
from fedtd_fast.ops.terms.base import Term, term_of, terms_of
from fedtd_fast.ops.terms.class_balance import ClassWeights, LabelPrior
from fedtd_fast.ops.terms.energy_shift import EnergyShift
from fedtd_fast.ops.terms.norm_calibration import NormCalibration

__all__ = [
    "MAX_COPIES",
    "MAX_EDGE_ADD",
    "TRIAL_TERMS",
    "ClassWeights",
    "EnergyShift",
    "FusedObjective",
    "LabelPrior",
    "Moments",
    "NormCalibration",
    "Perturbation",
    "Phase",
    "Schedule",
    "Term",
    "minibatches",
    "round_key",
    "run_key",
    "term_of",
    "terms_of",
]

# A tuple is the sum of its terms. Without its parameters, so that `isinstance` takes the whole union.
FusedObjective = Term | tuple
# The terms whose kernels a device must get right before it is trusted, by the names of their checks. The
# trial's clients are tiny, so a ramp would hide the slopes from it.
TRIAL_TERMS: dict[str, Term] = {"train with L_ESC": EnergyShift(ramp=0)}
