"""FedTD: clients train with L_ESC and report a summary of their energies and topology; the server favours the clients
whose summaries resemble many others'.

From "Topology- and Distribution-Aware Backdoor Defense Against Federated Graph Learning". docs/fedtd.md lists what the
paper leaves open; each of those choices is a setting here.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from fedtd_fast import ops, seeds, threads
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs
from fedtd_fast.defenses.base import Defense, Local, Needs, Objective, Reports, Round, Setup, Verdict
from fedtd_fast.defenses.parts import numerics
from fedtd_fast.errors import InputError
from fedtd_fast.ops import ragged
from fedtd_fast.ops.energy_reference import energy
from fedtd_fast.ops.objectives import MAX_COPIES, MAX_EDGE_ADD, EnergyShift, Perturbation
from fedtd_fast.ops.similarity import unchecked_virtual_degrees
from fedtd_fast.settings import Finite, Index, NonNegative, Positive, Share

# Reports must be finite, so an unknown homophily travels as this.
UNKNOWN = -1.0
# Keeps equal estimates from all becoming zero, which would link none of them.
LEAST_SPREAD = 1e-4
ADAPTED = (
    "FedTD's paper classifies only nodes, so this is our adaptation: an energy for each graph, and homophily measured "
    "on the nodes' features."
)


@dataclass
class FedTD(Defense):
    """`topology`, `energies`, `esc` and `homophily` switch off one part each: the paper's four ablations."""

    kinds = ("graph", "whole-graph")
    needs = Needs.REPORTS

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
    perturbations: Annotated[int, Field(ge=1, le=MAX_COPIES)] = 1
    """N, the perturbed copies of a client's graph, drawn anew each round."""
    edge_drop: Share = 0.2
    """The share of its edges that a copy loses."""
    edge_add: Annotated[float, Field(ge=0, le=MAX_EDGE_ADD)] = 0.2
    """The random pairs that a copy gains, per max(edges, nodes)."""
    feature_drop: Share = 0.2
    """The share of its non-zero features that a copy loses."""
    softening: Positive = 25.0
    """1 / E becomes E / (E² + this), since an energy can cross zero."""
    esc_weight: NonNegative = 1.0
    """The weight of L_ESC beside cross-entropy."""
    esc_features: Literal["all", "client"] = "client"
    """∇S is taken along `all` features, or those that occur on the `client`."""
    esc_units: Literal["raw", "rms"] = "rms"
    """∇S is in `raw` units, or per `rms` of the client's non-zero features."""
    quantiles: Annotated[int, Field(ge=2, le=1024)] = 16
    """How many summarise the energies and each topology feature."""
    estimate_size: Annotated[int, Field(ge=1, le=1024)] = 32
    """The length of the estimate z."""
    self_links: bool = False
    """Whether a client counts as its own neighbour."""
    esc_step: NonNegative = 2.0
    """∇S is the change over so many units."""
    esc_ramp: Index = 2200
    """On a client with fewer nodes, or whole graphs, that step shrinks in proportion."""
    bias: Annotated[float, Field(ge=0, le=1e6)] = 3.0
    """The server moves the median z to so many times the estimates' median distance from it."""
    topology_norm: Literal["joint", "each"] = "each"
    """The topology's quantiles are layer-normalised for `each` feature, or in one `joint` row."""

    _described: tuple[ClientGraphs, Tensor, Tensor] | None = field(init=False, repr=False, default=None)

    def prepare(self, setup: Setup) -> None:
        if not (self.topology or self.energies):
            raise InputError("fedtd needs defense.topology or defense.energies: without both there is no estimate.")
        super().prepare(setup)
        self.result_notes = (ADAPTED,) if setup.kind == "whole-graph" else ()

    def objective(self) -> Objective | None:
        perturbation = Perturbation(self.perturbations, self.edge_drop, self.edge_add, self.feature_drop)
        shift = EnergyShift(
            perturbation,
            self.esc_weight,
            self.softening,
            self.esc_features,
            self.esc_units,
            self.esc_step,
            self.esc_ramp,
        )
        return shift if self.esc else None

    def node_features(self, clients: ClientGraphs) -> Tensor:
        """One row of topology features per node. Override this to add your own."""
        return torch.as_tensor(ops.node_features(clients.graph))

    def report(self, local: Local) -> Reports:
        # One thread, because torch's vector and scalar code round differently and threads move the seam between them.
        with threads.limited_to(1):
            topology, homophily = self._describe(local.clients)
            ptr = ragged.ptr_of(local.clients.ptr.diff()[local.ids])
            energies = _normalised(ragged.quantiles(energy(local.logits), ptr, self.quantiles))
            summary = torch.cat([energies * self.energies, topology[local.ids] * self.topology], 1)
            return {"estimate": summary @ self._projection(summary), "homophily": homophily[local.ids]}

    def report_shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {"estimate": (self.estimate_size,), "homophily": ()}

    def aggregate(self, round: Round) -> Verdict:
        estimates, homophily = round.reports["estimate"], round.reports["homophily"]
        estimates = self._biased(estimates) if self.bias else estimates
        known = homophily.masked_fill((homophily < 0) | (homophily > 1) | (not self.homophily), math.nan)
        degrees = unchecked_virtual_degrees(estimates, known, self.tau) + self.self_links
        weights = (self.gamma * degrees.double() / degrees.max().clamp(min=1)).softmax(0)
        features = torch.cat([estimates, homophily[:, None]], 1)
        return Verdict(round.model + round.updates.weighted_sum(weights), weights, features=features)

    def _biased(self, estimates: Tensor) -> Tensor:
        """With the MLP's bias, which takes away most of what the estimates share. They otherwise all point one way.

        Their median moves to `bias` times their median distance from it, so two are linked when both are typical.
        """
        centre = numerics.median(estimates.double())
        offsets = estimates - centre
        spread = numerics.median(offsets.norm(dim=1)).clamp(min=LEAST_SPREAD * centre.norm())
        return (offsets + self.bias * spread * normalize(centre, dim=0)).float()

    def _describe(self, clients: ClientGraphs) -> tuple[Tensor, Tensor]:
        """Every client's topology summary and homophily, which change only when the graphs do."""
        if self._described is None or self._described[0] is not clients:
            columns = self.node_features(clients).float().unbind(1)
            parts = [ragged.quantiles(column, clients.graph.ptr, self.quantiles) for column in columns]
            groups = parts if self.topology_norm == "each" else [torch.cat(parts, 1)]
            of_nodes = clients.member_ptr is None
            homophily = label_homophily(clients, of_all_edges=True) if of_nodes else feature_homophily(clients)
            self._described = clients, torch.cat([_normalised(group) for group in groups], 1), homophily
        return self._described[1:]

    def _projection(self, summary: Tensor) -> Tensor:
        """The paper gives its one-layer MLP no loss, so it stays a random linear map, the same for all clients."""
        shape = (summary.shape[1], self.estimate_size)
        return _random_map(shape, self.setup.seed, summary.device)


@functools.lru_cache(maxsize=4)
def _random_map(shape: tuple[int, int], seed: int, device: torch.device) -> Tensor:
    return (torch.randn(shape, generator=seeds.torch_rng(seed, "estimate")) / shape[0] ** 0.5).to(device)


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


def _normalised(rows: Tensor) -> Tensor:
    return torch.nn.functional.layer_norm(rows, rows.shape[1:])
