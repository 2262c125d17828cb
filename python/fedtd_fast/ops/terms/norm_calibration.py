"""FedTGE's term."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.ops import energy_reference as energies
from fedtd_fast.ops.adjacency import Adjacency
from fedtd_fast.ops.schedule import Phase, run_key
from fedtd_fast.ops.terms.base import KernelCall, Term
from fedtd_fast.ops.terms.energy_shift import mean_score_loss

if TYPE_CHECKING:
    from fedtd_fast.models.layout import Layout
    from fedtd_fast.training.graphs.step import GraphStep


@dataclass(frozen=True)
class NormCalibration(Term):
    """FedTGE's local phase: after training, `steps` sign-like steps on the LayerNorms alone, then an ordinary step.

    With p the log-sum-exp of a node's logits and q the same under shuffled feature columns and random edges, the loss
    is L_ESC's for the score p - q/p (`code`) or (p - q)/p (`paper`), with 1/p softened to p / (p² + `softening`).
    The steps on the LayerNorms take `stride` times the learning rate.
    """

    steps: int = 30
    score: Literal["code", "paper"] = "code"
    softening: float = 0.01
    stride: float = 1.0

    def shuffles(self, seed: int, round: int, features: int) -> Tensor:
        """For each step, where each feature column goes (int32). All clients use the same."""
        columns = torch.arange(features, dtype=torch.int32).expand(self.steps, -1).numpy()
        return torch.from_numpy(
            seeds.numpy_rng(seed, "shuffled features", round).permuted(columns, axis=1)
        ).contiguous()

    @property
    def touches_all_rows(self) -> bool:
        return True

    @property
    def reads_all_nodes(self) -> bool:
        return True

    def kernel_fields(self, call: KernelCall) -> dict[str, dict[str, Any]]:
        fields = {
            "shuffles": self.shuffles(call.seed, call.round, call.batch.features.width).to(call.ids.device),
            "softening": self.softening,
            "stride": self.stride,
            "bracketed": self.score == "paper",
            "key": run_key(call.seed),
        }
        return {"norm_calibration": fields}

    @property
    def needs_slopes(self) -> bool:
        return True

    def phases(self) -> tuple[Phase, Phase]:
        calibration = Phase(self._loss, self.steps, self.parameters, self.stride, restarts=True, full_batch=True)
        return calibration, Phase(full_batch=True)

    @staticmethod
    def parameters(layout: "Layout") -> list[str]:
        """A normalisation layer scales and shifts the units. In a model with none, the biases at least shift them."""
        trainable = layout.without_statistics().entries
        return [e.name for e in trainable if e.is_norm] or [e.name for e in trainable if "bias" in e.name]

    def _loss(self, step: "GraphStep") -> Tensor:
        if self not in step.cache:
            group, seed = step.group, step.whole.seed
            keys = energies.client_keys(run_key(seed), group.numbers)
            pairs = energies.calibration_edges(group.graph, keys, group.member_ptr)
            orders = self.shuffles(seed, step.round, group.features.width).argsort().to(group.graph.device)
            step.cache[self] = Adjacency(pairs, group.graph.num_nodes), orders
        edges, order = step.cache[self][0], step.cache[self][1][step.number]
        clean, shuffled = (
            energies.energy(step.logits),
            energies.energy(step.passes.run(edges, None, order, True).logits),
        )
        score = energies.shift_score(clean, shuffled, self.softening, bracketed=self.score == "paper")
        return mean_score_loss(step, score, step.passes.squared_slopes(score, None))
