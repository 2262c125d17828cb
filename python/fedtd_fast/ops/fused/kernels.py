"""Allocates for the fused kernels and calls them."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.ops import _extension, objectives, ragged
from fedtd_fast.ops.fused.batch import COST_OF_ROW, Batch
from fedtd_fast.ops.fused.buffers import Recycler
from fedtd_fast.ops.fused.packing import packing_of, padded
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import EnergyShift, FusedObjective, LabelPrior, NormCalibration, Perturbation, Schedule

MIXINGS = ("gcn", "sage", "gat")
TRAIN_ROLE = 1
UNPERTURBED = Perturbation(copies=0)
# More teams than any GPU keeps resident.
MOST_GPU_TEAMS = 1024


@dataclass(frozen=True)
class Jobs:
    """Job j runs client `ids[j]` of the batch from row j of `models`, or from its only row.

    Random draws are keyed by `seed`, `round` and the client's number in `numbers` (by default, its id).
    """

    batch: Batch
    ids: Tensor
    models: Tensor
    seed: int = 0
    round: int = 0
    numbers: Tensor | None = None


@dataclass(frozen=True)
class Prediction:
    """For the jobs' nodes end to end, without dropout. What was not asked for is None."""

    logits: Tensor | None
    hidden: Tensor | None
    energies: Tensor | None = None


@dataclass(frozen=True)
class Trained:
    """Job j's update of W₁ is `shared`, plus `rows[row_ptr[j]:row_ptr[j + 1]]` at `row_ids`. The rest is `tails[j]`."""

    shared: Tensor
    row_ptr: Tensor
    row_ids: Tensor
    rows: Tensor
    tails: Tensor
    prediction: Prediction


class FusedNetwork:
    """The kernels for one architecture. It keeps its largest buffers from call to call."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._workspaces, self._updates = Recycler(), Recycler()

    def predict(self, jobs: Jobs, *, hidden: bool = False, energies: Perturbation | None = None) -> Prediction:
        """With `energies`, column 0 is each node's energy, and column j its energy on the j-th perturbed copy."""
        fields = self._common(jobs, torch.zeros_like(jobs.ids), energies or UNPERTURBED, logits=True, hidden=hidden)
        found = jobs.models.new_empty(len(fields["out_logits"]), 1 + energies.copies) if energies else None
        self._call("predict", jobs, fields | {"energies": found, "most_rows": 0})
        return Prediction(fields["out_logits"], fields["out_hidden"], found)

    def rows_held(self, jobs: Jobs, schedule: Schedule, objective: FusedObjective | None) -> Tensor:
        """How many rows of W₁ each job trains and uploads."""
        if self._shares_idle_rows(jobs, schedule, objective):
            return jobs.batch.touched_rows[jobs.ids]
        return torch.full_like(jobs.ids, self.network.features)

    def train(
        self,
        jobs: Jobs,
        labels: Tensor,
        roles: Tensor,
        schedule: Schedule,
        objective: FusedObjective | None = None,
        *,
        logits: bool = False,
        hidden: bool = False,
    ) -> Trained:
        """`labels` (int32) and `roles` (uint8) cover the whole batch."""
        device, packing = jobs.models.device, packing_of(self.network, jobs.models.device)
        held = self.rows_held(jobs, schedule, objective)
        perturbation = objective.perturbation if isinstance(objective, EnergyShift) else UNPERTURBED
        fields = self._common(jobs, held, perturbation, logits=logits or hidden, hidden=hidden)
        row_ptr = ragged.ptr_of(held)
        total_rows, most_rows = torch.stack([row_ptr[-1], torch.nn.functional.pad(held, (0, 1)).max()]).tolist()
        optimizer = {
            "steps": schedule.steps,
            "decoupled": schedule.optimizer == "adamw",
            "learning_rate": schedule.learning_rate,
            "weight_decay": schedule.weight_decay,
        }
        shares = self._shares_idle_rows(jobs, schedule, objective)
        shared = jobs.models.new_zeros(self.network.features, packing.row_width)
        if shares:
            _extension.call("idle_update", fields["models"][0, : shared.numel()], shared, **optimizer)
        row_ids = torch.empty(total_rows, dtype=torch.int32, device=device)
        rows = self._updates.empty(total_rows, packing.row_width, device=device)
        tails = jobs.models.new_empty(len(jobs.ids), packing.tail_size)
        fields |= jobs.batch.column_index | optimizer | self._objective_fields(jobs, objective)
        fields |= {"labels": labels, "roles": roles, "keep_best": schedule.upload == "best", "most_rows": most_rows}
        fields |= {"row_ptr": row_ptr, "row_ids": row_ids, "row_updates": rows, "tail_updates": tails}
        fields["logit_offsets"] = self._prior(jobs, labels, roles) if isinstance(objective, LabelPrior) else None
        self._call("train", jobs, fields | {"shared": shared if shares else None})
        return Trained(
            packing.unpack_rows(shared),
            row_ptr,
            row_ids,
            packing.unpack_rows(rows),
            packing.unpack_tails(tails),
            Prediction(fields["out_logits"], fields["out_hidden"]),
        )

    @staticmethod
    def _shares_idle_rows(jobs: Jobs, schedule: Schedule, objective: FusedObjective | None) -> bool:
        """Untouched rows change alike only if all jobs start from one model and take the same steps without them."""
        is_local = isinstance(objective, LabelPrior | None) or (
            isinstance(objective, EnergyShift) and objective.features == "client"
        )
        return is_local and schedule.upload == "last" and len(jobs.models) == 1

    def _prior(self, jobs: Jobs, labels: Tensor, roles: Tensor) -> Tensor:
        nodes, ptr = ragged.gather(jobs.batch.graph.ptr, jobs.ids)
        shape = len(jobs.ids), padded(self.network.classes)
        return LabelPrior.offsets(labels[nodes], (roles[nodes] & TRAIN_ROLE) != 0, ragged.owners(ptr), shape)

    def _objective_fields(self, jobs: Jobs, objective: FusedObjective | None) -> dict[str, Any]:
        fields: dict[str, Any] = {
            "run_key": objectives.run_key(jobs.seed),
            "shuffles": None,
            "shift_weight": 1.0,
            "bracketed": True,
        }
        fields["slope_weights"] = None
        if isinstance(objective, EnergyShift):
            if objective.units == "rms":
                fields["slope_weights"] = jobs.batch.mean_squares[jobs.ids]
            return fields | {"shift_weight": objective.weight, "softening": objective.softening}
        if isinstance(objective, NormCalibration):
            shuffles = objective.shuffles(jobs.seed, jobs.round, self.network.features).to(jobs.models.device)
            return fields | {
                "shuffles": shuffles,
                "bracketed": objective.score == "paper",
                "softening": objective.softening,
            }
        return fields | {"softening": 0.0}

    def _common(self, jobs: Jobs, held: Tensor, how: Perturbation, *, logits: bool, hidden: bool) -> dict[str, Any]:
        network, batch, ids = self.network, jobs.batch, jobs.ids.contiguous()
        self._check(jobs, how)
        node_ptr, costs = ragged.ptr_of(batch.nodes[ids]), (batch.costs[ids] + COST_OF_ROW * held).float()
        nodes = int(node_ptr[-1]) if logits else 0
        return batch.fields | {
            "mixing": MIXINGS.index(network.kind),
            **{
                name: getattr(network, name)
                for name in ("features", "hidden", "classes", "heads", "layer_norm", "dropout")
            },
            **{name: getattr(how, name) for name in ("copies", "edge_drop", "edge_add", "feature_drop")},
            "clients": ids,
            "numbers": ids if jobs.numbers is None else jobs.numbers.contiguous(),
            "node_ptr": node_ptr,
            "costs": costs,
            "order": costs.argsort(descending=True, stable=True),
            "models": packing_of(network, jobs.models.device).pack(jobs.models),
            "round_key": objectives.round_key(jobs.seed, jobs.round),
            "out_logits": jobs.models.new_empty(nodes, network.classes) if logits else None,
            "out_hidden": jobs.models.new_empty(nodes, network.hidden) if hidden else None,
        }

    def _check(self, jobs: Jobs, how: Perturbation) -> None:
        network, batch, models = self.network, jobs.batch, jobs.models
        if batch.features.width != network.features:
            raise InputError(f"the model takes {network.features} features, but the data have {batch.features.width}.")
        if models.dtype != torch.float32 or models.shape not in ((1, network.size), (len(jobs.ids), network.size)):
            raise InputError(
                f"needed 1 or {len(jobs.ids)} float32 models of {network.size} values, not {models.shape}."
            )
        if ((jobs.ids < 0) | (jobs.ids >= batch.graph.num_graphs)).any():
            raise InputError(f"a client's number is outside 0 to {batch.graph.num_graphs - 1}.")
        neighbors = batch.largest["most_neighbors"]
        if neighbors + 2 * max(neighbors, how.edge_add * max(neighbors, batch.largest["most_nodes"])) >= 2**31:
            raise InputError("a client's perturbed graph could pass the limit of 2^30 edges. Use more clients.")

    def _call(self, kernel: str, jobs: Jobs, fields: dict[str, Any]) -> None:
        device = jobs.models.device

        def allocate(words: int) -> Any:
            """Memory for as many teams as can work at once, or as the budget allows."""
            memory.require(4 * words, "The working memory of the largest client")
            most = MOST_GPU_TEAMS if _extension.runs_cuda_sources(device) else torch.get_num_threads()
            teams = max(1, min(most, len(jobs.ids), memory.budget() // 4 // (4 * words)))
            return _extension.export(self._workspaces.empty(teams * words, device=device))

        _extension.call(kernel, allocate, **fields)
