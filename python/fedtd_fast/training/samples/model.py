"""The passes of a model on samples, by the fastest way that it has: fused kernels, stacked products, or the module."""

from dataclasses import dataclass

from torch import Tensor

from fedtd_fast.models.sample_nets import MlpNet
from fedtd_fast.ops.convnet import Sgd
from fedtd_fast.ops.passes import Pass
from fedtd_fast.training.samples import stacked_mlp
from fedtd_fast.training.samples.losses import Slopes
from fedtd_fast.training.samples.network import FlatModule
from fedtd_fast.training.samples.recipe import SampleBatch


@dataclass(frozen=True, eq=False)
class SampleModel:
    """`mlp` is the model, if it is to train by stacked products: `in_groups`, or else one client at a time."""

    network: FlatModule
    mlp: MlpNet | None = None
    in_groups: bool = True
    bfloat16: bool = False

    @property
    def is_module(self) -> bool:
        return self.mlp is None and self.network.fused is None

    def run(self, models: Tensor, inputs: Tensor) -> Pass:
        """Each model's outputs for its row of inputs, without dropout. A module takes one model at a time."""
        if self.network.fused is not None:
            return self.network.fused.forward(models, inputs).outputs
        if self.mlp is None:
            return self.network.run(models, inputs)
        return stacked_mlp.run(self.network.layout, models, inputs.flatten(2))

    def differentiate(
        self, weights: Tensor, batch: SampleBatch, loss: Slopes, out: Tensor, sgd: Sgd | None = None
    ) -> None:
        """Writes the gradients to `out`. With `sgd` the fused kernels take the step, and `out` has the velocities."""
        if (fused := self.network.fused) is not None:
            tape = fused.forward(weights, batch.inputs, trains=True)
            fused.backward(tape, weights, loss(batch, tape.outputs, True), out, sgd)
        elif self.mlp is not None:
            stacked_mlp.gradients(self.mlp, self.network.layout, weights, batch, loss, out)
        else:
            self.network.gradients(batch, loss, out, self.bfloat16)
