"""Allocates for the fused kernels and calls them."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.ops import _extension
from fedtd_fast.ops.fused.batch import Batch
from fedtd_fast.ops.fused.buffers import Recycler
from fedtd_fast.ops.fused.packing import Packing, packing_of, padded
from fedtd_fast.ops.fused.plan import JobPlan
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.perturbation import Perturbation
from fedtd_fast.ops.schedule import Moments, Schedule, round_key
from fedtd_fast.ops.terms.base import KernelCall, Term, terms_of

UNPERTURBED = Perturbation(copies=0)
# More teams than any GPU keeps resident.
MOST_GPU_TEAMS = 2048

Objective = Term | tuple[Term, ...] | None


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
    """For the jobs' samples end to end, without dropout. What was not asked for is None."""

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


@dataclass(frozen=True)
class TrainingCall:
    """The trainer's arguments and outputs, as `fields`. `shared` is that of `Trained`, but padded."""

    fields: dict[str, Any]
    plan: JobPlan
    packing: Packing
    shared: Tensor

    def result(self) -> Trained:
        """Once the kernel has run."""
        fields, packing, tails = self.fields, self.packing, self.fields["tail_updates"]
        self.plan.kept_bits["bits_are_packed"] |= not _extension.runs_cuda_sources(tails.device)
        if fields["steps"] is not None:
            # Moments that are not finite would stay so. A count of 0 starts the client's optimiser afresh.
            fields["steps"][fields["clients"]] *= tails.sum(1).isfinite()
        return Trained(
            packing.unpack_rows(self.shared),
            fields["row_ptr"],
            fields["row_ids"],
            packing.unpack_rows(fields["row_updates"]),
            packing.unpack_tails(tails),
            Prediction(fields["out_logits"], fields["out_hidden"]),
        )


class FusedNetwork:
    """The kernels for one architecture. It keeps its largest buffers and its latest plans from call to call."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self._workspaces, self._updates = Recycler(), Recycler()
        self._plans: weakref.WeakKeyDictionary[Batch, dict[int | None, JobPlan]] = weakref.WeakKeyDictionary()

    @property
    def moments_width(self) -> int:
        return packing_of(self.network, torch.device("cpu")).size

    def predict(self, jobs: Jobs, *, hidden: bool = False, energies: Perturbation | None = None) -> Prediction:
        """With `energies`, column 0 is each sample's energy, and column j its energy on the j-th perturbed copy."""
        plan = self._plan(jobs, 0)
        fields = self._common(jobs, plan, logits=True, hidden=hidden)
        found = jobs.models.new_empty(plan.samples, 1 + energies.copies) if energies else None
        fields |= {"energies": found, "perturbation": jobs.batch.perturbation_fields(energies or UNPERTURBED)}
        self._call("predict", fields)
        return Prediction(fields["out_logits"], fields["out_hidden"], found)

    def rows_held(self, jobs: Jobs, schedule: Schedule, objective: Objective) -> Tensor:
        """How many rows of W₁ each job trains and uploads, on the host."""
        return self._plan(jobs, self._rows(jobs, schedule, objective)).held

    def run(self, call: TrainingCall) -> Trained:
        self._call("train", call.fields)
        return call.result()

    def prepare(
        self,
        jobs: Jobs,
        labels: Tensor,
        roles: Tensor,
        schedule: Schedule,
        objective: Objective = None,
        *,
        logits: bool = False,
        hidden: bool = False,
        moments: Moments | None = None,
        all_rows: bool = False,
    ) -> TrainingCall:
        """A training, to `run` or to take in steps. `labels` (int32), `roles` (uint8) and `moments` cover the batch."""
        device, packing = jobs.models.device, packing_of(self.network, jobs.models.device)
        held = self.network.features if all_rows else self._rows(jobs, schedule, objective)
        plan, moments = self._plan(jobs, held), moments if schedule.keeps_moments else None
        if moments and plan.repeats_a_client:
            raise InputError("a client that keeps its optimiser's moments can train only once in a call.")
        descent = _schedule_fields(schedule)
        fields = self._common(jobs, plan, logits=logits or hidden, hidden=hidden) | descent | jobs.batch.column_index
        fields |= jobs.batch.dense_factors | plan.kept_bits
        call = KernelCall(jobs.batch, jobs.ids, labels, roles, padded(self.network.classes), jobs.seed, jobs.round)
        for term in terms_of(objective):
            for name, own in term.kernel_fields(call).items():
                fields |= {f"{name}.{key}": value for key, value in own.items()}

        allocate = jobs.models.new_empty if held is None else jobs.models.new_zeros
        shared = allocate(self.network.features, packing.row_width)
        if held is None:
            _extension.call("idle_update", fields["first_weights"], shared, **descent)
        row_ids = torch.empty(plan.rows, dtype=torch.int32, device=device)
        rows = self._updates.empty(plan.rows, packing.row_width, device=device)
        tails = jobs.models.new_empty(len(jobs.ids), packing.tail_size)
        fields |= {"labels": labels, "roles": roles, "shared": shared if held is None else None}
        fields |= {"moments": moments and moments.values, "steps": moments and moments.steps}
        fields |= {"row_ids": row_ids, "row_updates": rows, "tail_updates": tails}
        return TrainingCall(fields, plan, packing, shared)

    def _rows(self, jobs: Jobs, schedule: Schedule, objective: Objective) -> int | None:
        """None if each job need hold only the rows of W₁ that it touches.

        The others change alike only if all jobs start from one model and one state, and take the same steps.
        """
        alike = (
            len(jobs.models) == 1 and schedule.upload == "last" and not (schedule.keeps_moments or self.network.pools)
        )
        return (
            None if alike and not any(term.touches_all_rows for term in terms_of(objective)) else self.network.features
        )

    def _plan(self, jobs: Jobs, rows: int | None) -> JobPlan:
        plans = self._plans.setdefault(jobs.batch, {})
        if rows not in plans or not plans[rows].serves(jobs.ids):
            plans[rows] = JobPlan(jobs.batch, jobs.ids, rows)
        return plans[rows]

    def _common(self, jobs: Jobs, plan: JobPlan, *, logits: bool, hidden: bool) -> dict[str, Any]:
        network, packing = self.network, packing_of(self.network, jobs.models.device)
        self._check(jobs)
        return {
            **jobs.batch.fields,
            **plan.fields,
            **packing.pack(jobs.models),
            "shape": packing.shape,
            "numbers": (jobs.ids if jobs.numbers is None else jobs.numbers).contiguous(),
            "round_key": round_key(jobs.seed, jobs.round),
            "out_logits": jobs.models.new_empty(plan.samples, network.classes) if logits else None,
            "out_hidden": jobs.models.new_empty(plan.samples, network.hidden_units) if hidden else None,
        }

    def _check(self, jobs: Jobs) -> None:
        network, batch, models = self.network, jobs.batch, jobs.models
        if batch.features.width != network.features:
            raise InputError(f"the model takes {network.features} features, but the data have {batch.features.width}.")
        if models.dtype != torch.float32 or models.shape not in ((1, network.size), (len(jobs.ids), network.size)):
            raise InputError(
                f"needed 1 or {len(jobs.ids)} float32 models of {network.size} values, not {models.shape}."
            )
        if network.pools != batch.has_members:
            raise InputError("a network with a readout classifies whole graphs, and one without classifies nodes.")
        # FedTGE's calibration rewires too, by no more than this.
        batch.perturbation_fields(UNPERTURBED)

    def _call(self, kernel: str, fields: dict[str, Any]) -> None:
        device = fields["tails"].device

        def allocate(words: int) -> Any:
            """Memory for as many teams as can work at once, or as the budget allows."""
            memory.require(4 * words, "The working memory of the largest client")
            most = MOST_GPU_TEAMS if _extension.runs_cuda_sources(device) else torch.get_num_threads()
            teams = max(1, min(most, len(fields["clients"]), memory.budget() // 4 // (4 * words)))
            return _extension.export(self._workspaces.empty(teams * words, device=device))

        _extension.call(kernel, allocate, **fields)


def _schedule_fields(schedule: Schedule) -> dict[str, Any]:
    return vars(schedule) | {
        "epochs": schedule.steps,
        "sgd": schedule.optimizer == "sgd",
        "decoupled": schedule.decouples_decay,
        "keep_best": schedule.upload == "best",
    }
