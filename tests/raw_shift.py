"""L_ESC in raw units along all features, with no ramp, so that its slopes weigh much even on a test's tiny clients."""

import functools

from fedtd_fast.ops.objectives import EnergyShift

raw_shift = functools.partial(EnergyShift, softening=0.01, features="all", units="raw", step=1.0, ramp=0)
