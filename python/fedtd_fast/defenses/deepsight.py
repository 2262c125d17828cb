"""DeepSight (Rieger et al., NDSS 2022): clusters models by their output layers and their answers to noise, and rejects
the clusters in which many seem to have been trained on few labels."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import memory, threads
from fedtd_fast.defenses.base import Defense, Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import clusters, combiners, pairwise, validation
from fedtd_fast.defenses.parts.numerics import median, ratio
from fedtd_fast.defenses.parts.vectors import Vectors
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Count, Share

# A node's noise is as wide as the graph's features, and dense.
NOISE_INPUTS = {"graph": 1000, "whole-graph": 1000, "image": 20_000, "table": 20_000, "links": 1000}
# Ratios of probabilities are capped at e to this power, so that distances between them stay finite.
LARGEST_LOG_RATIO = 80
# Past so many clients, HDBSCAN is given the links of a spanning tree, and not whole matrices to copy.
MOST_IN_MATRICES = 256


@dataclass
class DeepSight(Defense):
    """A cluster is accepted if its share of suspicious models is under `tau`. A model in no cluster stands alone.

    Models answer `draws` sets of `noise_inputs` random inputs: by default 20,000, or on graphs 1,000 isolated nodes.
    """

    needs = Needs.NOISE_INPUTS
    feature_names = ("threshold exceedings", "cluster")

    tau: Share = 1 / 3
    """A cluster is accepted if its share of suspicious models is lower."""
    noise_inputs: Count | None = None
    """Random inputs in a draw. Unset, 20,000, or on graphs 1,000 isolated nodes."""
    draws: Annotated[int, Field(ge=1, le=100)] = 3
    """Sets of random inputs."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        if setup.head_is_private:
            raise InputError("deepsight judges the output layer, which clients keep under train.personalize=fedper.")
        pairwise.require_room(setup.participants, "deepsight")
        self._weights, self._bias = setup.layout.head, setup.layout.head_bias
        if self._weights.shape[0] != setup.layout.classes:
            raise InputError(
                f"deepsight reads each class's weights, so it needs an output layer with {setup.layout.classes} rows, "
                f"but the model's has shape {self._weights.shape}."
            )
        self._inputs = self.noise_inputs or NOISE_INPUTS[setup.kind]
        memory.require(32 * self._inputs * setup.layout.classes, "deepsight's answers to defense.noise_inputs")

    def aggregate(self, round: Round) -> Verdict:
        classes = self.setup.layout.classes
        weights = round.updates.columns(self._weights.start, self._weights.stop)
        bias = round.updates.columns(self._bias.start, self._bias.stop) if self._bias else None
        with threads.limited_to(1):
            energies = weights.double().abs().unflatten(1, (classes, -1)).sum(2) + (0 if bias is None else bias.abs())
            neups = ratio(energies.square(), energies.square().sum(1, keepdim=True))
        exceedings = (neups > max(0.01, 1 / classes) * neups.amax(1, keepdim=True)).sum(1).double()
        suspicious = exceedings <= median(exceedings) / 2

        changes = Vectors.of(weights if bias is None else bias)
        model_blocks = validation.kept_model_blocks(round)
        ddifs = [self._division_differences(round, model_blocks, draw) for draw in range(self.draws)]
        labels = _ensemble(ddifs, neups, changes)
        sizes = labels.bincount()
        accepted = (labels[suspicious].bincount(minlength=len(sizes)).double() / sizes < self.tau)[labels]
        features = torch.column_stack([exceedings, labels, neups])
        return combiners.clipped_mean(round, accepted, median(round.updates.norms()), features)

    def _division_differences(self, round: Round, model_blocks: validation.ModelBlocks, draw: int) -> Tensor:
        """Clients x classes: the mean over random inputs of a model's probability divided by the global model's."""
        assert self.setup.noise is not None
        site = self.setup.noise(self._inputs, draw)
        before = site.logits(round.model[None])
        blocks = model_blocks(before.numel())
        return torch.cat([_mean_ratios(site.logits(models), before) for models in blocks])


@threads.limited_to(1)
def _mean_ratios(logits: Tensor, before: Tensor) -> Tensor:
    # With the classes on the middle axis, the softmax runs along the many inputs and not the few classes.
    own, theirs = (part.mT.contiguous().nan_to_num().double().log_softmax(1) for part in (logits, before))
    return own.sub_(theirs).clamp_(max=LARGEST_LOG_RATIO).exp_().mean(2)


def _ensemble(ddifs: list[Tensor], neups: Tensor, changes: Vectors) -> Tensor:
    """Clusters by how many of the three views put two clients apart."""
    count = len(neups)

    def merged(rows: slice) -> np.ndarray:
        apart = views[:, rows, None] != views[:, None]
        return (apart[:-2].sum(0, np.int16) / len(ddifs) + apart[-2] + apart[-1]) / 3

    with threads.single_threaded_numpy():
        by_points = [clusters.density_clusters(rows.cpu().numpy()) for rows in (*ddifs, neups)]
        if count <= MOST_IN_MATRICES:
            cosine_distances = changes.matrix(changes.cosine_distances).cpu().numpy()
            views = np.array([*by_points, clusters.density_clusters(cosine_distances, precomputed=True)], np.int8)
            labels = clusters.density_clusters(merged(slice(None)), precomputed=True)
        else:
            row_of = changes.pairwise(changes.cosine_distances).__getitem__
            views = np.array([*by_points, clusters.density_clusters_by_rows(count, row_of)], np.int8)
            labels = clusters.density_clusters_by_rows(count, lambda row: merged(slice(row, row + 1))[0])
    alone = labels < 0
    labels[alone] = labels.max() + 1 + np.arange(alone.sum())
    return torch.from_numpy(labels).long().to(neups.device)
