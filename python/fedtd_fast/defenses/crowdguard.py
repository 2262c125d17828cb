"""CrowdGuard (Rieger et al., NDSS 2024): validators compare how each model moves the hidden layers on their own data,
prune the outliers, and vote."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedtd_fast import memory, threads
from fedtd_fast.defenses.base import Defense, Needs, ReferenceData, Round, Verdict
from fedtd_fast.defenses.parts import combiners, pruning, validation
from fedtd_fast.defenses.parts.limits import Variant
from fedtd_fast.defenses.parts.numerics import ratio
from fedtd_fast.settings import Count

# The most layers that the study records, which its CNN has. Past that, the model is one of its ResNets.
STUDY_LAYERS = 4
CACHED_VALUES = 2**18


@dataclass
class CrowdGuard(Defense):
    """At most `validators` of the participants validate, honestly, on all their samples or on `per_class` of a class.

    Of a ResNet, the study records only the first layer and the logits.
    """

    needs = Needs.VALIDATORS
    feature_names = ("HLBIM, cosine", "HLBIM, Euclidean")

    variant: Variant = "original"
    """`original` compares every layer. Of a model with more than four, `study` compares only the first and the
    logits."""
    validators: Count = 25
    """The most clients that validate in a round."""
    per_class: Count | None = None
    """The most samples of a class that a validator uses. Unset, all."""

    def aggregate(self, round: Round) -> Verdict:
        assert self.setup.validator is not None
        votes, shifts, model_blocks = [], [], validation.kept_model_blocks(round)
        for own in validation.draw_validators(round, self.setup, self.validators):
            site = self.setup.validator(int(round.clients[own]), self.per_class)
            if len(site.labels):
                hlbim = self._hlbim(round, model_blocks, site, own)
                votes.append(_vote(hlbim, own))
                shifts.append(hlbim.mean(2).T)
        if not votes:
            everyone = torch.ones_like(round.clients, dtype=torch.bool)
            return combiners.mean(round, everyone, round.model.new_zeros(len(everyone), 3))
        accepted = torch.from_numpy(pruning.stacked_vote(np.stack(votes))).to(round.model.device)
        features = np.column_stack([np.median(shifts, 0), np.mean(votes, 0)])
        return combiners.mean(round, accepted, torch.from_numpy(features).to(accepted.device))

    def _hlbim(self, round: Round, model_blocks: validation.ModelBlocks, site: ReferenceData, own: int) -> np.ndarray:
        """2 distances x clients x (layers·labels): how far each model moves a layer, against the validator's own."""
        # A ResNet's activations on all of a client's images can take gigabytes.
        width = sum(layer.numel() for layer in site.activations(round.model[None], slice(1)))
        parts = []
        for samples in memory.blocks(len(site.labels), 4 * width):
            before = self._layers(site, round.model[None], samples)
            blocks = model_blocks(width * (samples.stop - samples.start))
            parts.append(torch.cat([_distances(self._layers(site, models, samples), before) for models in blocks], 1))
        distances = torch.cat(parts, 3)
        with threads.limited_to(1):
            present, labels = site.labels.unique(return_inverse=True)
            excess = validation.class_means(ratio(distances, distances[:, own, None]), labels, len(present)) - 1
            return (excess * excess.abs()).flatten(2).float().nan_to_num().double().cpu().numpy()

    def _layers(self, site: ReferenceData, models: Tensor, samples: slice) -> list[Tensor]:
        layers = site.activations(models, samples)
        return [layers[0], layers[-1]] if self.variant == "study" and len(layers) > STUDY_LAYERS else layers


@threads.limited_to(1)
def _distances(layers: list[Tensor], before: list[Tensor]) -> Tensor:
    """Cosine and Euclidean: 2 x models x layers x samples."""
    gaps = [_gaps(new, old) for new, old in zip(layers, before, strict=True)]
    lengths, old_lengths = ([layer.norm(dim=2) for layer in group] for group in (layers, before))
    apart, length, old_length = (torch.stack(group, 1).double() for group in (gaps, lengths, old_lengths))
    # 1 - cos, in a form that keeps its digits when the layer has hardly moved.
    turned = (apart.square() - (length - old_length).square()).clamp(min=0) / (2 * length * old_length)
    return torch.stack([turned.masked_fill(length * old_length == 0, 1), apart])


def _gaps(new: Tensor, old: Tensor) -> Tensor:
    """The differences of a few models at a time, which then stay in cache."""
    return torch.cat([(some - old).norm(dim=2) for some in new.split(max(1, CACHED_VALUES // old.numel()))])


def _vote(hlbim: np.ndarray, own: int) -> np.ndarray:
    """A validator accepts its own model, and any other that is pruned under neither distance."""
    others = np.delete(hlbim, own, 1)
    with threads.single_threaded_numpy():
        pruned = np.any([pruning.prune(rows, len(rows) // 2) for rows in others], 0)
    return np.insert(~pruned, own, True)
