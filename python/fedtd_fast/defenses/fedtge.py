"""FedTGE (Wan et al., ICLR 2025): clients calibrate and report their nodes' energies, and the server clusters them."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fedtd_fast import memory, seeds, threads
from fedtd_fast.defenses.base import Defense, Local, Needs, Reports, Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, finch
from fedtd_fast.ops.objectives import NormCalibration
from fedtd_fast.settings import Count, Positive, Share

# Past so many clients in a round, one step of calibration stands for this many.
MOST_WITH_EVERY_STEP, STRIDE_BEYOND = 500, 3


@dataclass
class FedTGE(Defense):
    """An energy here is the log-sum-exp of a node's logits, as in the authors' code: the paper's has the other sign.

    `suspect` is the cluster to reject: the one with the `highest` energies (the code), or the `lowest` (the paper).
    When there is just one cluster, a random share `keep` of it stays. Attackers report their trigger nodes too, so
    padding alone can expose them; `lengths="cut"` cuts every report to the shortest instead.

    Calibration lowers the LayerNorm's gain by about `steps` learning rates a round. With `norm="shared"` the server
    averages it like any weight, and the model predicts one class within a few rounds; by default it stays local.

    With a `stride` of n, calibration takes an n-th of its steps, each n times as long. Unset, it is 1 up to 500 clients
    in a round, and 3 beyond.
    """

    kinds = ("graph", "whole-graph")
    needs = Needs.LAYER_NORM | Needs.REPORTS
    feature_names = ("mean energy", "degree")

    tau: Annotated[float, Field(ge=-1, le=1)] = 0.85
    """Two clients are linked when their energies have a greater cosine."""
    alpha: Share = 0.1
    """The share of its own energy that a client keeps in propagation."""
    keep: Annotated[float, Field(gt=0, le=1)] = 0.7
    """The share of clients kept, at random, when all form one cluster."""
    suspect: Literal["highest", "lowest"] = "highest"
    """The cluster to reject: that of the `highest` or the `lowest` energies."""
    lengths: Literal["pad", "cut"] = "pad"
    """Attackers' reports are longer by their trigger nodes. `pad` shows that, and `cut` hides it."""
    steps: Annotated[int, Field(ge=0, le=100_000)] = 30
    """Steps of calibration in a round."""
    score: Literal["code", "paper"] = "code"
    """The calibration's score, as in the authors' `code` or their `paper`."""
    softening: Positive = 0.01
    """1 / E becomes E / (E² + this), since an energy can cross zero."""
    norm: Literal["local", "shared"] = "local"
    """The calibrated weights stay `local`, or are `shared` through the mean."""
    stride: Count | None = None
    """One longer step of calibration stands for so many. 1 is exact. Unset, 1 up to 500 clients in a round, and 3
    beyond."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        adapted = "FedTGE's paper classifies only nodes, so this is our adaptation, with an energy for each graph."
        self.result_notes = (adapted,) if setup.kind == "whole-graph" else ()
        if (taken := FedTGE.objective(self).steps) < self.steps:
            self.result_notes += (
                f"An approximation: fedtge calibrated in {taken} longer steps, not {self.steps}. "
                "defense.stride=1 is exact.",
            )

    def objective(self) -> NormCalibration:
        many = hasattr(self, "setup") and self.setup.participants > MOST_WITH_EVERY_STEP
        taken = math.ceil(self.steps / (self.stride or (STRIDE_BEYOND if many else 1)))
        return NormCalibration(taken, self.score, self.softening, self.steps / taken if taken else 1.0)

    @threads.limited_to(1)
    def report(self, local: Local) -> Reports:
        sizes = local.clients.ptr.diff()[local.ids]
        longest = max(1, int(sizes.max()))
        memory.require(24 * len(sizes) * longest, "Padding FedTGE's reports to the largest client")
        present = torch.arange(longest, device=sizes.device) < sizes[:, None]
        energies = local.logits.new_zeros(present.shape).masked_scatter_(present, local.logits.logsumexp(1))
        return {"energies": energies}

    def report_shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {"energies": (None,)}

    def aggregate(self, round: Round) -> Verdict:
        with threads.limited_to(1):
            energies = self._of_equal_length(round.reports["energies"].double())
            clusters = finch.first_partition(energies)
            remaining = self._outside_suspect_cluster(energies, clusters, round.number)
            degrees, weights = energies.new_zeros(2, len(energies))
            degrees[remaining], weights[remaining] = self._propagate(energies[remaining])
            features = torch.stack([energies.mean(1), degrees, clusters], 1)
        if len(energies) == 1:
            degrees = weights = torch.ones_like(weights)
        return combiners.weighted_sum(round, weights, degrees > 0, features)

    def after_aggregate(self, round: int, before: Tensor, after: Tensor) -> Tensor:
        if self.norm == "shared":
            return after
        layout = self.setup.layout
        return before.where(layout.columns(NormCalibration.parameters(layout), before.device), after)

    def _of_equal_length(self, energies: Tensor) -> Tensor:
        if self.lengths == "pad":
            return energies
        lengths = ((energies != 0) * torch.arange(1, energies.shape[1] + 1, device=energies.device)).amax(1)
        return energies[:, : int(lengths.masked_fill(lengths == 0, energies.shape[1]).min())]

    def _outside_suspect_cluster(self, energies: Tensor, clusters: Tensor, number: int) -> Tensor:
        if not clusters.any():
            order = torch.randperm(len(clusters), generator=seeds.torch_rng(self.setup.seed, "fedtge", number))
            return order[: math.ceil(round(self.keep * len(clusters), 6))].to(clusters.device)
        totals = finch.means(energies, clusters).sum(1)
        return (clusters != (totals.argmax() if self.suspect == "highest" else totals.argmin())).nonzero().flatten()

    def _propagate(self, energies: Tensor) -> tuple[Tensor, Tensor]:
        """Degrees and weights. Propagation is linear and only each vector's mean is used, so it runs on the means."""
        units, own = functional.normalize(energies, dim=1), energies.mean(1)
        degrees, received = torch.empty_like(own), torch.empty_like(own)
        for block in memory.blocks(len(units), 16 * len(units)):
            links = (units[block] @ units.T > self.tau).double()
            links.diagonal(block.start).zero_()
            degrees[block], received[block] = links.sum(1), links @ own
        shares = degrees / degrees.sum().clamp(min=1)
        propagated = self.alpha * own + (1 - self.alpha) * shares * received / degrees.clamp(min=1)
        # A negative energy would give a negative weight. If all are negative, the degrees alone decide.
        weights = shares * propagated.clamp(min=0)
        return degrees, weights / weights.sum() if weights.any() else shares
