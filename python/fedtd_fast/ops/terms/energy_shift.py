"""FedTD's term."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from fedtd_fast.ops import energy_reference as energies
from fedtd_fast.ops import ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused.batch import Batch
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.ops.passes import Group
from fedtd_fast.ops.perturbation import Perturbation
from fedtd_fast.ops.schedule import round_key
from fedtd_fast.ops.terms.base import KernelCall, Term

if TYPE_CHECKING:
    from fedtd_fast.training.graphs.step import GraphStep


@dataclass(frozen=True)
class EnergyShift(Term):
    """FedTD's L_ESC: the mean over nodes of Σ_j log(1 + ‖∇S_j‖²) + ½S_j². The defaults are FedTD's.

    S_j = (E - M_j)·E / (E² + `softening`). The paper has no logarithm. It changes most nodes little, but a LayerNorm
    gives a node whose input is empty so steep a slope that it would drown the rest of the loss.

    `features="client"` takes the slope only along features that occur on the client, which keeps updates sparse.
    `units="rms"` takes it per root mean square of the client's non-zero features, so that their scale does not matter.
    Either way it is the change in S over `step` such units. On a client with fewer than `ramp` nodes, or whole
    graphs, the step shrinks in proportion.
    """

    perturbation: Perturbation = field(default_factory=Perturbation)
    weight: float = 1.0
    softening: float = 25.0
    features: Literal["all", "client"] = "client"
    units: Literal["raw", "rms"] = "rms"
    step: float = 5.0
    ramp: int = 2200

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
            "all_features": self.touches_all_rows,
            "slope_weights": self._slope_weights(call.batch),
        }
        return {"energy_shift": fields}

    @property
    def needs_slopes(self) -> bool:
        return self.perturbation.copies > 0

    def loss(self, step: "GraphStep") -> Tensor | None:
        if not self.perturbation.copies:
            return None
        whole = step.whole.group
        if self not in step.cache:
            scale = self._slope_weights(Batch(whole.graph, whole.features, whole.member_ptr))
            step.cache[self] = self._copies(step), scale, _own_columns(whole) if self.features == "client" else None
        copies, scale, columns = step.cache[self]
        clean, total = energies.energy(step.logits), step.logits.new_zeros(len(step.clients))
        for features, graph, edge_index in copies:
            if step.members is not None and whole.member_ptr is not None:
                features, edge_index = energies.part_of(features, graph, whole.member_ptr, step.members)
            score = energies.shift_score(clean, energies.energy(step.run(edge_index, features).logits), self.softening)
            slopes = scale[step.group.nodes.owner] * step.passes.squared_slopes(score, columns)
            total = total + mean_score_loss(step, score, slopes.log1p())
        return self.weight * total

    def _slope_weights(self, batch: Batch) -> Tensor:
        """Per client, the factor on ‖∇S‖²."""
        samples = batch.fields["sample_ptr"].diff()
        shares = (samples / self.ramp).clamp(max=1) if self.ramp else torch.ones_like(samples).float()
        return (self.step * shares).square() * (batch.mean_squares if self.units == "rms" else 1)

    def _copies(self, step: "GraphStep") -> list[tuple[Features, Graphs, Tensor]]:
        """Of the clients' whole data, once a round."""
        whole, how = step.whole.group, self.perturbation
        keys = energies.client_keys(round_key(step.whole.seed, step.round), step.clients)
        copies = (
            energies.perturbed_copy(whole.graph, whole.features, how, keys, copy, whole.member_ptr)
            for copy in range(how.copies)
        )
        return [(features, graph, graph.edge_index()) for features, graph in copies]


def mean_score_loss(step: "GraphStep", score: Tensor, slopes: Tensor) -> Tensor:
    """Per client, the sum of its nodes' `slopes` and its rows' ½S², over the number of its rows."""
    return (step.group.nodes.sum(slopes) + step.sum_by_client(score.square()) / 2) / step.group.rows.sizes.clamp(min=1)


def _own_columns(group: Group) -> Tensor:
    """Clients x features: those that a client has. One with a dense row has all."""
    features, owner = group.features, group.nodes.owner
    has_dense_row = owner[features.dense_nodes].bincount(minlength=len(group.nodes)) > 0
    columns = has_dense_row[:, None].repeat(1, features.width)
    entries = owner[ragged.owners(features.offsets)], features.columns.long()
    return columns.index_put_(entries, torch.ones_like(features.values, dtype=torch.bool))
