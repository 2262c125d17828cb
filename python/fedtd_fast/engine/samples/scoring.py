"""Main accuracy and backdoor accuracy, of the global model or of the honest clients' own."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.engine.history import percent
from fedtd_fast.engine.samples.network import Network
from fedtd_fast.engine.task import Scores

Cases = tuple[Tensor, Tensor]
NO_ANSWER = -1


def predict(network: Network, model: Tensor, inputs: Tensor) -> Tensor:
    """Outputs that are not finite name no class, so they count for neither the task nor the attack."""
    logits = network.logits(model, inputs)
    return logits.argmax(1).masked_fill(~logits.isfinite().all(1), NO_ANSWER)


def deal(labels: Tensor, counts: Tensor, seed: int) -> Tensor:
    """An owner for each test sample, drawn in proportion to the clients' training samples of its class.

    A client's share of the test set so follows its own labels. A class that nobody holds goes by the clients' sizes.
    """
    owners, rng = torch.empty_like(labels), seeds.numpy_rng(seed, "test owners")
    held = counts.double().cpu().numpy()
    for label in labels.unique().tolist():
        weights = held[:, label] if held[:, label].any() else held.sum(1) + 1
        chosen = labels == label
        owners[chosen] = labels.new_tensor(rng.choice(len(held), int(chosen.sum()), p=weights / weights.sum()))
    return owners


def predict_by_owner(
    network: Network, models_of: Callable[[Tensor], Tensor], inputs: Sequence[Tensor], owners: Sequence[Tensor]
) -> list[Tensor]:
    """For each set of inputs, every sample's class by the model of its owner. Each model is made once."""
    everyone, counts = torch.cat(list(owners)).unique(return_counts=True)
    rows = torch.cat(list(owners)).argsort(stable=True).split(counts.tolist())
    joined = torch.cat(list(inputs))
    predictions = everyone.new_empty(len(joined))
    for block in memory.blocks(len(everyone), 4 * network.layout.size):
        for model, own in zip(models_of(everyone[block]), rows[block], strict=True):
            predictions[own] = predict(network, model, joined[own])
    return list(predictions.split([len(part) for part in inputs]))


def scores_of(clean: Cases, triggered: Cases | None, target: int | None) -> Scores:
    """Each pair is predictions and true labels."""
    predictions, labels = clean
    correct = predictions == labels
    accuracy, majority = percent(correct), percent(labels == labels.bincount(minlength=1).argmax())
    if triggered is None or target is None:
        return Scores(accuracy, majority)
    fooled = triggered[0] == target
    of_others = percent(fooled[triggered[1] != target])
    return Scores(accuracy, majority, percent(correct[labels == target]), of_others, percent(fooled), of_others)
