"""FedTD: clients train with L_ESC and report a summary of their energies and topology; the server favours the clients
whose summaries resemble many others'.

From "Topology- and Distribution-Aware Backdoor Defense Against Federated Graph Learning". docs/fedtd.md gives our
reading of what the paper leaves open.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize, pad

from fedtd_fast import ops, seeds, threads
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs
from fedtd_fast.defenses.base import Defense, Local, Needs, Objective, Reports, Round, Setup, Verdict
from fedtd_fast.defenses.parts import numerics, summaries
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.energy_reference import energy
from fedtd_fast.ops.objectives import MAX_COPIES, EnergyShift, Perturbation
from fedtd_fast.ops.similarity import unchecked_virtual_degrees
from fedtd_fast.settings import Finite, Index, NonNegative, Positive

# Reports must be finite, so an unknown homophily travels as this.
UNKNOWN = -1.0
# Keeps equal estimates from all becoming zero, which would link none of them.
LEAST_SPREAD = 1e-4
ESTIMATE_SIZE = 32
PATTERNS = 4093
# The summaries' weights in the estimate, beside 1 for the repeated patterns.
CROWDING_WEIGHT, SKEWNESS_WEIGHT = 0.09, 0.005
ADAPTED = (
    "FedTD's paper classifies only nodes, so this is our adaptation: an energy for each graph, and homophily measured "
    "on the nodes' features."
)


@dataclass
class FedTD(Defense):
    """`topology`, `energies`, `esc` and `homophily` switch off one part each: the paper's four ablations."""

    kinds = ("graph", "whole-graph")
    needs = Needs.REPORTS | Needs.LAYER_NORM_BY_DEFAULT
    feature_names = ("estimate…", "homophily")

    tau: Finite = 0.5
    """τ: two clients are linked when their similarity is at least this."""
    gamma: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    """γ: a client's weight is softmax(γ · degree / greatest degree)."""
    topology: bool = True
    """False leaves the topology out of the estimate, an ablation of the paper's."""
    energies: bool = True
    """False leaves the energies out of the estimate, an ablation of the paper's."""
    esc: bool = True
    """False trains without L_ESC, an ablation of the paper's."""
    homophily: bool = True
    """False leaves homophily out of the similarity, an ablation of the paper's."""
    perturbations: Annotated[int, Field(ge=1, le=MAX_COPIES)] = Perturbation.copies
    """N, the perturbed copies of a client's graph, drawn anew each round."""
    softening: Positive = EnergyShift.softening
    """1 / E becomes E / (E² + this), since an energy can cross zero."""
    esc_weight: NonNegative = EnergyShift.weight
    """The weight of L_ESC beside cross-entropy."""
    esc_step: NonNegative = EnergyShift.step
    """∇S is the change over so many times the root mean square of the client's non-zero features."""
    esc_ramp: Index = EnergyShift.ramp
    """On a client with fewer nodes, or whole graphs, that step shrinks in proportion."""
    bias: Annotated[float, Field(ge=0, le=1e6)] = 2.0
    """The server moves the median z to so many times the estimates' median distance from it. 0 leaves z as it is."""

    _described: tuple[ClientGraphs, Tensor, Tensor] | None = field(init=False, repr=False, default=None)

    def prepare(self, setup: Setup) -> None:
        if not (self.topology or self.energies):
            raise InputError("fedtd needs defense.topology or defense.energies: without both there is no estimate.")
        super().prepare(setup)
        self.result_notes = (ADAPTED,) if setup.kind == "whole-graph" else ()

    def objective(self) -> Objective | None:
        copies = Perturbation(self.perturbations)
        shift = EnergyShift(copies, self.esc_weight, self.softening, step=self.esc_step, ramp=self.esc_ramp)
        return shift if self.esc else None

    def node_features(self, clients: ClientGraphs) -> Tensor:
        """One row of topology features per node. Override this to add your own."""
        return torch.as_tensor(ops.node_features(clients.graph))

    def report(self, local: Local) -> Reports:
        # One thread, because torch's vector and scalar code round differently and threads move the seam between them.
        with threads.limited_to(1):
            topology, homophily = self._describe(local.clients)
            ptr = ragged.ptr_of(local.clients.ptr.diff()[local.ids])
            crowding = summaries.crowding(energy(local.logits), ptr)
            energies = CROWDING_WEIGHT * crowding @ self._weights("energies", summaries.SLICES)
            mapped = energies * self.energies + topology[local.ids] * self.topology
            # The first output has only a bias, so that no summary can point along what all estimates share.
            return {"estimate": pad(mapped, (1, 0), value=1), "homophily": homophily[local.ids]}

    def report_shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {"estimate": (ESTIMATE_SIZE,), "homophily": ()}

    def aggregate(self, round: Round) -> Verdict:
        features = torch.cat([round.reports["estimate"], round.reports["homophily"][:, None]], 1)
        degrees = unchecked_virtual_degrees(*self._compared(features), self.tau)
        weights = (self.gamma * degrees.double() / degrees.max().clamp(min=1)).softmax(0)
        return Verdict(round.model + round.updates.weighted_sum(weights), weights, features=features)

    def links(self, features: Tensor) -> Tensor:
        """The K x K virtual graph of a verdict's `features`, for drawing. `aggregate` counts links without it."""
        estimates, homophily = self._compared(features)
        likeness = 1 - (homophily[:, None] - homophily).abs().nan_to_num(0)
        return (torch.as_tensor(ops.pairwise_cosine(estimates)) * likeness >= self.tau).fill_diagonal_(False)

    def _compared(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The estimates with their bias, and the homophilies with NaN for those that do not count."""
        estimates, homophily = features[:, :-1], features[:, -1]
        ignored = (homophily < 0) | (homophily > 1) | (not self.homophily)
        return self._biased(estimates) if self.bias else estimates, homophily.masked_fill(ignored, math.nan)

    def _biased(self, estimates: Tensor) -> Tensor:
        """With the MLP's bias, which takes away most of what the estimates share. They otherwise all point one way.

        Their median moves to `bias` times their median distance from it, so two are linked when both are typical.
        """
        centre = numerics.median(estimates.double())
        offsets = estimates - centre
        spread = numerics.median(offsets.norm(dim=1)).clamp(min=LEAST_SPREAD * centre.norm())
        return (offsets + self.bias * spread * normalize(centre, dim=0)).float()

    def _describe(self, clients: ClientGraphs) -> tuple[Tensor, Tensor]:
        """Every client's topology's part in its estimate, and its homophily. Both change only when the graphs do."""
        if self._described is None or self._described[0] is not clients:
            skewness = summaries.skewness(self.node_features(clients), clients.graph.ptr)
            topology = summaries.repeats(clients.graph, self._weights("patterns", PATTERNS))
            topology += SKEWNESS_WEIGHT * skewness @ self._weights("skewness", skewness.shape[1])
            of_nodes = clients.member_ptr is None
            homophily = label_homophily(clients, of_all_edges=True) if of_nodes else feature_homophily(clients)
            self._described = clients, topology, homophily
        return self._described[1:]

    def _weights(self, summary: str, length: int) -> Tensor:
        """The paper gives its one-layer MLP no loss, so it stays a random linear map, the same for all clients."""
        return _random_rows(summary, length, self.setup.seed, self.setup.device)


@functools.lru_cache(maxsize=6)
def _random_rows(purpose: str, count: int, seed: int, device: torch.device) -> Tensor:
    rows = torch.randn(count, ESTIMATE_SIZE - 1, generator=seeds.torch_rng(seed, f"estimate of {purpose}"))
    return normalize(rows).to(device)


def label_homophily(clients: ClientGraphs, *, of_all_edges: bool = False) -> Tensor:
    """Per client, the share of edges with one label at both ends: among those whose labels it knows, or among all."""
    source, target = clients.labels[clients.graph.edge_index()]
    known, edge_ptr = (source != UNLABELLED) & (target != UNLABELLED), clients.graph.offsets[clients.ptr]
    alike = ragged.count(known & (source == target), edge_ptr)
    counted = edge_ptr.diff() if of_all_edges else ragged.count(known, edge_ptr)
    return torch.where(counted > 0, alike / counted, UNKNOWN)


def feature_homophily(clients: ClientGraphs) -> Tensor:
    """Per client, the mean positive cosine of an edge's ends: for one-hot categories, the share of edges within one."""
    alike, edge_ptr = clients.features.cosines(*clients.graph.edge_index()), clients.graph.offsets[clients.graph.ptr]
    totals = torch.nn.functional.pad(alike.clamp(min=0).double().cumsum(0), (1, 0))[edge_ptr].diff()
    return torch.where(edge_ptr.diff() > 0, (totals / edge_ptr.diff()).float(), UNKNOWN)
