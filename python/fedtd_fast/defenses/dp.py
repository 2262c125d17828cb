"""DP-FedAvg (McMahan et al., ICLR 2018): differential privacy for each client's data as a whole."""

import secrets
from dataclasses import dataclass, replace
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.defenses.base import PARTS, Acts, Defense, Filtered, Mechanism, Round, Setup
from fedtd_fast.defenses.parts.combiners import clip_factors
from fedtd_fast.settings import Positive
from fedtd_fast.updates import DenseUpdates, Updates

# The hooks that do the work, by who clips and who adds the noise.
ON_SERVER = {"filter_round", "mean_shares", "after_aggregate"}
CLIPPING_ON_CLIENTS = {"before_upload", "mean_shares", "after_aggregate"}
ON_CLIENTS = {"before_upload"}
STEPS = ON_SERVER | ON_CLIENTS | {"aggregate"}
NOT_FINITE = "Some updates were not finite, so their clients sent noise alone. Try a lower train.learning_rate."


@dataclass
class DP(Defense):
    """Each update is clipped to `bound`, and noise of deviation `noise` · `bound` is added to the sum, or to each."""

    feature_names = ("length",)
    # Each pair of `bound` and `noise` that a round has used. ε is worked out for one.
    _used = frozenset[tuple[float, float]]()

    bound: Positive = 1.0
    """The longest update. It is fixed, since a bound taken from the updates would make ε false."""
    noise: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    """The noise multiplier: each coordinate gets noise with a standard deviation of this times `bound`."""
    delta: Annotated[float, Field(gt=0, lt=1)] = 1e-5
    """The δ at which ε is stated. It should be well below one over the number of clients."""
    where: Literal["server", "client"] = "server"
    """The `server` adds the noise to the sum, or each `client` adds it to its own update."""

    def __post_init__(self) -> None:
        self._use(ON_SERVER if self.where == "server" else ON_CLIENTS)

    def under_secure_aggregation(self) -> str | None:
        """The server can no longer clip, so it relies on the clients to."""
        self._use(CLIPPING_ON_CLIENTS if self.where == "server" else ON_CLIENTS)
        return super().under_secure_aggregation()

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        self._used = frozenset()
        self._expected = setup.participants if setup.chance is None else setup.chance * setup.clients
        if self.delta * setup.clients >= 1:
            self.result_warnings = (
                f"defense.delta is {self.delta:g}, which with {setup.clients:,} clients allows one client's data to be "
                "published outright. Choose it well below one over their number.",
            )

    def mechanism(self) -> Mechanism:
        varied = ["its bound or noise during the run"] * bool(self._used - {(self.bound, self.noise)})
        return Mechanism(self.noise, self.delta, self.where == "client", (*sorted(self._overridden()), *varied))

    def before_upload(self, round: int, clients: Tensor, updates: Updates) -> Updates:
        if "before_upload" not in self.hooks:
            return updates
        clipped = updates.scaled(self._factors(norms := updates.norms()))
        if self.where == "server":
            return clipped
        # An upload that is not finite would tell the server something of the client's data, whatever the noise.
        rows, finite = torch.empty(updates.shape, device=updates.device), norms.isfinite().tolist()
        if not all(finite) and NOT_FINITE not in self.result_warnings:
            self.result_warnings += (NOT_FINITE,)
        for block, values in clipped.row_blocks():
            for row, own, client, sound in zip(
                rows[block], values, clients[block].tolist(), finite[block], strict=True
            ):
                torch.add(self._noise(own, round, client), own if sound else 0, out=row)
        return DenseUpdates(rows)

    def filter_round(self, round: Round) -> Filtered:
        factors = self._factors(norms := round.updates.norms())
        clipped = replace(round, updates=round.updates.scaled(factors))
        return Filtered(clipped, lambda coefficients: coefficients * factors, features=norms[:, None])

    def mean_shares(self, sizes: Tensor) -> Tensor:
        """The server divides by the number that it expects, since the number that came depends on each of them."""
        count = self._expected if self.where == "server" else len(sizes)
        return torch.full((len(sizes),), 1 / count, device=sizes.device)

    def after_aggregate(self, round: int, before: Tensor, after: Tensor) -> Tensor:
        return after + self._noise(after, round) / self._expected if self.where == "server" else after

    def _factors(self, norms: Tensor) -> Tensor:
        """An update that is not finite stays so, and adds nothing to the sum."""
        return clip_factors(norms, self.bound).where(norms.isfinite(), 1)

    def _noise(self, like: Tensor, *counters: int) -> Tensor:
        """NumPy draws it, since torch's generator keeps only 32 bits of a seed, and those could be searched."""
        self._used |= {(self.bound, self.noise)}
        deployed, seed = self.setup.deployed, self.setup.seed
        rng = np.random.default_rng(secrets.randbits(128)) if deployed else seeds.numpy_rng(seed, "dp", *counters)
        draws = torch.from_numpy(rng.standard_normal(len(like), np.float32))
        return draws.mul_(self.noise * self.bound).to(like.device)

    def _overridden(self) -> set[str]:
        return {hook for hook in STEPS if getattr(type(self), hook) is not getattr(DP, hook)}

    def _use(self, steps: set[str]) -> None:
        """Declares only the hooks that have work to do, since they decide what the server must be given."""
        hooks, acts = type(self).hooks - (STEPS - steps - self._overridden()), Acts.NOWHERE
        for part, own in PARTS.items():
            acts |= part if hooks.intersection(own) else Acts.NOWHERE
        vars(self).update(hooks=hooks, acts=acts)
