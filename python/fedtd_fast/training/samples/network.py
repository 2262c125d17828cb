"""Runs any torch module from a flat vector of weights."""

import contextlib
import copy
import functools
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.convnet import FusedConvNet
from fedtd_fast.ops.passes import Pass
from fedtd_fast.training.samples.losses import Slopes
from fedtd_fast.training.samples.recipe import SampleBatch

# How many input values pass through a model at once outside training. On a CPU the activations then stay in cache.
VALUES_PER_PASS = {"cpu": 2**16, "cuda": 2**22}
# The fused CNN keeps to the cache by itself, and prepares its filters once in each pass.
LEAST_FUSED_VALUES = 2**19


class FlatModule:
    """A private copy of the module, whose parameters and running statistics are views of the vector `weights`.

    `fused` is the same model as kernels, if it has them.
    """

    def __init__(self, module: nn.Module, layout: Layout, fused: FusedConvNet | None = None) -> None:
        self.fused = fused
        self._original, self._module = module, copy.deepcopy(module)
        self._linear_layers = [layer for layer in self._module.modules() if isinstance(layer, nn.Linear)]
        self.layout = layout
        self.weights = layout.flatten(module)
        self.trainable = layout.without_statistics().size
        tensors = dict(self._module.named_parameters()) | dict(self._module.named_buffers())
        views = layout.split(self.weights)
        for name, view in views.items():
            tensors[name].data = view
        self._parameters = [tensors[entry.name] for entry in layout.without_statistics().entries]
        self._other_buffers = [(own, own.clone()) for name, own in self._module.named_buffers() if name not in views]

    def load(self, model: Tensor) -> None:
        """Also resets the buffers that are not federated, so that nothing passes from one client to the next."""
        self.weights.copy_(model)
        for buffer, initial in self._other_buffers:
            buffer.copy_(initial)

    @contextlib.contextmanager
    def training(self, key: int) -> Iterator[None]:
        """Torch's dropout reads only the global generator, so that is keyed here and put back afterwards."""
        device = self.weights.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        before = generator.get_state()
        generator.manual_seed(key)
        self._module.train()
        try:
            with torch.enable_grad():
                yield
        finally:
            generator.set_state(before)

    def gradients(self, batch: SampleBatch, loss: Slopes, out: Tensor, bfloat16: bool = False) -> None:
        """Writes the gradient of the loss of one client's batch, and moves the running statistics."""
        with self._allowing_one_sample() if batch.labels.numel() == 1 else contextlib.nullcontext():
            if bfloat16:
                with torch.autocast(self.weights.device.type, torch.bfloat16):
                    outputs = Pass(*(part.float() for part in self._forward(batch.inputs[0])))
            else:
                outputs = self._forward(batch.inputs[0])
        slopes = loss(batch, Pass(*(part.detach() for part in outputs)), outputs.hidden.requires_grad)
        ends, slopes_there = zip(
            *(pair for pair in zip(outputs, slopes, strict=True) if pair[1] is not None), strict=True
        )
        parts = torch.autograd.grad(ends, self._parameters, slopes_there, materialize_grads=True)
        torch.cat([part.reshape(1, -1) for part in parts], 1, out=out)

    @torch.no_grad()
    def run(self, models: Tensor, inputs: Tensor) -> Pass:
        """One client's outputs without dropout, by a second copy, so that it may be called while this one trains."""
        self._twin.load(models[0])
        self._twin._module.eval()
        return self._twin._forward(inputs[0])

    @functools.cached_property
    def _twin(self) -> "FlatModule":
        return FlatModule(self._original, self.layout)

    def _forward(self, inputs: Tensor) -> Pass:
        """With an axis for the one client. The hidden units enter the last linear layer to run, or are the logits."""
        entering: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            for layer in self._linear_layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda _, given: entering.extend(given[:1])))
            logits = self._module(inputs)
        hidden = entering[-1] if entering and entering[-1].dim() > 1 and len(entering[-1]) == len(inputs) else logits
        return Pass(logits[None], hidden.flatten(1)[None])

    @torch.no_grad()
    def logits(self, model: Tensor, inputs: Tensor) -> Tensor:
        if not len(inputs):
            return inputs.new_empty(0, self.layout.classes)
        if self.fused is not None:
            tapes = (self.fused.forward(model[None], part[None]) for part in _passes(inputs, LEAST_FUSED_VALUES))
            return torch.cat([tape.outputs.logits[0] for tape in tapes])
        self.load(model)
        self._module.eval()
        return torch.cat([self._module(part) for part in _passes(inputs)])

    @torch.no_grad()
    def activations(self, model: Tensor, inputs: Tensor) -> list[Tensor]:
        """The output of every convolution and linear layer but the last, and then the logits."""
        self.load(model)
        self._module.eval()
        outputs: list[Tensor] = []
        passes = []
        with contextlib.ExitStack() as hooks:
            for layer in self._module.modules():
                if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd):
                    # A copy, because the module may go on to change the output in place.
                    hook = layer.register_forward_hook(lambda _, __, output: outputs.append(_flat_copy(output)))
                    hooks.enter_context(hook)
            for part in _passes(inputs):
                logits = self._module(part)
                passes.append([*outputs[:-1], logits])
                outputs.clear()
        return [torch.cat(layer) for layer in zip(*passes, strict=True)]

    @contextlib.contextmanager
    def _allowing_one_sample(self) -> Iterator[None]:
        norms = [layer for layer in self._module.modules() if isinstance(layer, _BatchNorm) and layer.training]
        with contextlib.ExitStack() as hooks:
            for layer in norms:
                hooks.enter_context(layer.register_forward_pre_hook(_freeze_on_one_value))
                hooks.callback(layer.train)
            yield


def _freeze_on_one_value(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    """One value per channel has no variance, so BatchNorm uses its running statistics for that batch."""
    layer.train(arguments[0].numel() > arguments[0].shape[1])


def _flat_copy(output: Tensor) -> Tensor:
    return output.clone(memory_format=torch.contiguous_format).flatten(1)


def _passes(inputs: Tensor, least: int = 0) -> tuple[Tensor, ...]:
    return inputs.split(max(1, max(least, VALUES_PER_PASS[inputs.device.type]) // inputs.shape[1:].numel()))
