"""A3FL (Zhang et al., NeurIPS 2023): a patch tuned to work even on a model that has been trained to ignore it."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedtd_fast.attacks.badnets import BadNets
from fedtd_fast.attacks.samples import LocalTrainer, Recipe, SampleBatch
from fedtd_fast.settings import Count, Finite, Index, NonNegative, Positive, Share

UNLEARNING = Recipe(learning_rate=0.01, momentum=0.9, weight_decay=5e-4)


@dataclass
class A3fl(BadNets):
    """The patch moves by -`step`·sign(∇) of CE(G, target) + `weight`·s·CE(G', target), within ±`bound`.

    G' is G trained on patched inputs with their true labels, anew before each of the `passes` but the first, and s the
    mean cosine between the two models' convolution gradients. The round's first attacker does this for all.
    """

    kinds = ("image",)

    target: Index | None = 2
    """The class that triggered inputs should get, by number or name."""
    poison_rate: Share = 0.25
    extra_poisoned: Index = 0
    offset: Index = 2
    value: Finite = 0.5
    passes: Index = 200
    """Passes of tuning over the attacker's data, in each round."""
    step: Positive = 0.01
    """The size of a step along the gradient's sign."""
    bound: Positive = 2.0
    """The patch stays within plus and minus this."""
    weight: NonNegative = 0.01
    """The weight of the loss on the model that ignores the patch."""
    unlearning_epochs: Count = 5
    """The epochs that train that model, before each pass but the first."""

    @torch.enable_grad()
    def adapt(self, round: int, model: Tensor, clients: Tensor, trainer: LocalTrainer) -> None:
        module = self.module_at(model)
        unlearned, kernels = copy.deepcopy(module), _kernels(module)
        toward_target = [torch.zeros_like(kernel) for kernel in kernels]
        for number in range(self.passes):
            batches = list(trainer.batches(int(clients[0]), round, number, "a3fl"))
            if number and batches:
                recipe = replace(
                    UNLEARNING, poison=self._patched, epochs=self.unlearning_epochs, stream=f"a3fl {number}"
                )
                self.setup.layout.load(unlearned, trainer.train(model[None], clients[:1], round, recipe)[0])
                similarity = _similarity(unlearned, self._patched(batches[-1]), toward_target)
            for batch in batches:
                pattern = self.state["pattern"].detach().requires_grad_()
                inputs = pattern.where(self.mask, batch.inputs[0])
                loss = self.target_loss(module(inputs))
                if number:
                    loss = loss + self.weight * similarity * self.target_loss(unlearned(inputs))
                gradient, *parts = torch.autograd.grad(loss, [pattern, *kernels], materialize_grads=True)
                toward_target = [total + part for total, part in zip(toward_target, parts, strict=True)]
                self.state["pattern"] = (pattern.detach() - self.step * gradient.sign()).clamp(-self.bound, self.bound)

    def _patched(self, batch: SampleBatch) -> SampleBatch:
        return replace(batch, inputs=self.trigger(batch.inputs))


def _similarity(unlearned: nn.Module, batch: SampleBatch, others: list[Tensor]) -> Tensor:
    loss = functional.cross_entropy(unlearned(batch.inputs[0]), batch.labels[0])
    pairs = zip(torch.autograd.grad(loss, _kernels(unlearned), materialize_grads=True), others, strict=True)
    return torch.stack([functional.cosine_similarity(own.flatten(), other.flatten(), 0) for own, other in pairs]).mean()


def _kernels(module: nn.Module) -> list[Tensor]:
    """The convolutions' weights, or all parameters of a model that has none."""
    trainable: list[Tensor] = [parameter for parameter in module.parameters() if parameter.requires_grad]
    return [parameter for parameter in trainable if parameter.dim() > 2] or trainable
