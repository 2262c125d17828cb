"""Main accuracy and backdoor accuracy, of the global model or of the honest clients' own."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast import memory, seeds
from fedtd_fast.evaluation.history import percent
from fedtd_fast.evaluation.metrics import answers, class_metrics
from fedtd_fast.evaluation.scores import Scores
from fedtd_fast.training.samples.network import FlatModule

Cases = tuple[Tensor, Tensor]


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
    network: FlatModule, models_of: Callable[[Tensor], Tensor], inputs: Sequence[Tensor], owners: Sequence[Tensor]
) -> list[Tensor]:
    """For each set of inputs, every sample's logits by the model of its owner. Each model is made once."""
    everyone, counts = torch.cat(list(owners)).unique(return_counts=True)
    rows = torch.cat(list(owners)).argsort(stable=True).split(counts.tolist())
    joined = torch.cat(list(inputs))
    predictions = torch.empty(len(joined), network.layout.classes, device=joined.device)
    for block in memory.blocks(len(everyone), 4 * network.layout.size):
        for model, own in zip(models_of(everyone[block]), rows[block], strict=True):
            predictions[own] = network.logits(model, joined[own]).float()
    return list(predictions.split([len(part) for part in inputs]))


def scores_of(clean: Cases, triggered: Cases | None, target: int | None, count_target: bool = False) -> Scores:
    """Each pair is the model's outputs and the true labels."""
    said, labels = answers(clean[0]), clean[1]
    correct, commonest = said == labels, labels.bincount(minlength=1).argmax()
    scores = Scores(percent(correct), percent(labels == commonest), **class_metrics(*clean))
    if triggered is None or target is None:
        return scores
    fooled = answers(triggered[0]) == target
    others = fooled[triggered[1] != target]
    counted = fooled if count_target else others
    return replace(
        scores,
        target_recall=percent(correct[labels == target]),
        attack_success=percent(counted),
        victims=len(counted),
        attack_success_with_target=percent(fooled),
        attack_success_without_target=percent(others),
        target_without_trigger=percent(said[labels != target] == target),
    )
