"""FLShield (Kabir et al., IEEE S&P 2024), in its bijective form: validators measure what each model does to the loss
of each class, and the half whose worst class fares worst is rejected."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedtd_fast import memory, seeds, threads
from fedtd_fast.defenses.base import Defense, Needs, ReferenceData, Round, Setup, Verdict
from fedtd_fast.defenses.parts import clusters, combiners, identifiers, metrics, validation
from fedtd_fast.defenses.parts.imputation import impute
from fedtd_fast.defenses.parts.limits import Variant
from fedtd_fast.defenses.parts.numerics import median, ratio
from fedtd_fast.defenses.parts.vectors import Vectors
from fedtd_fast.settings import Count, Share

TAUS = {"original": 0.75, "study": 0.25}


@dataclass
class FLShield(Defense):
    """A client is judged by a representative: its own update, mixed with a share `tau` of those that resemble it.

    At most `validators` of the participants validate, honestly, each on at most `per_class` samples of a class. The
    study compares whole models rather than updates, and does not clip.

    A round of more clients than `group` is dealt at random into groups of at most that many. Representatives are mixed,
    and gaps in the reports filled, within each.
    """

    needs = Needs.VALIDATORS
    feature_names = ("LIPC…",)

    variant: Variant = "original"
    """`original` mixes representatives by the likeness of updates, and clips to the median norm. `study` mixes by the
    likeness of whole models, and does not clip."""
    tau: Share | None = None
    """The others' share in a client's representative. Unset, 0.75, or 0.25 under `study`."""
    validators: Count = 25
    """The most clients that validate in a round."""
    per_class: Count = 30
    """The most samples of a class that a validator uses."""
    group: Count = 1000
    """The most clients that are mixed into each other's representatives."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        if setup.participants > self.group:
            self.result_notes = (
                f"An approximation: flshield mixed representatives within random groups of up to {self.group:,} "
                f"clients. defense.group={setup.participants} is exact.",
            )

    def aggregate(self, round: Round) -> Verdict:
        assert self.setup.validator is not None
        chosen = round.clients[validation.draw_validators(round, self.setup, self.validators)].tolist()
        sites = [site for client in chosen if len((site := self.setup.validator(client, self.per_class)).labels)]
        if sites:
            impacts = self._consensus(round, sites)
            accepted = identifiers.keep_lowest(-impacts.amin(1), len(impacts) - len(impacts) // 2)
        else:
            impacts = round.model.new_zeros(len(round.clients), self.setup.layout.classes)
            accepted = torch.ones_like(round.clients, dtype=torch.bool)
        features = impacts.nan_to_num(posinf=0)
        if self.variant == "study":
            return combiners.mean(round, accepted, features)
        return combiners.clipped_mean(round, accepted, median(round.updates.norms()), features)

    def _loss_impacts(self, round: Round, sites: list[ReferenceData]) -> Tensor:
        """Validators x classes x clients: the global model's mean loss less the representative's."""
        vectors = metrics.models(round) if self.variant == "study" else metrics.updates(round)
        outputs = max(len(site.labels) for site in sites) * self.setup.layout.classes
        losses: list[Tensor] = []
        cosines = vectors.by_rows(vectors.peer_cosines)
        for block in memory.blocks(len(vectors), 8 * len(round.model) + 16 * (outputs + len(vectors))):
            models = self._representatives(round, vectors, block, cosines(block))
            # The global model rides along with the first block.
            models = models if losses else torch.cat([round.model[None], models])
            losses.append(torch.stack([self._class_losses(site, models) for site in sites]))
        whole = torch.cat(losses, 2)
        return whole[..., :1] - whole[..., 1:]

    def _representatives(self, round: Round, vectors: Vectors, rows: slice, cosines: Tensor) -> Tensor:
        """A client that resembles nobody represents itself."""
        shrinking = combiners.clip_factors(vectors.lengths, vectors.lengths[rows, None])
        likeness = cosines.clamp(min=0) * shrinking
        with threads.limited_to(1):
            tau = TAUS[self.variant] if self.tau is None else self.tau
            mixtures = tau * ratio(likeness, likeness.sum(1, keepdim=True))
            mixtures.diagonal(rows.start).copy_(1 - mixtures.sum(1))
            # So many dense sums at once are a job for BLAS.
            steps = torch.cat([mixtures.float() @ columns for _, columns in round.updates.column_blocks()], 1)
        return steps.add_(round.model)

    def _class_losses(self, site: ReferenceData, models: Tensor) -> Tensor:
        logits, labels = site.logits(models), site.labels
        with threads.limited_to(1):
            of_truth = validation.log_probabilities(logits).gather(2, labels.expand(len(models), -1)[..., None])
            return -validation.class_means(of_truth[..., 0], labels, logits.shape[2]).T

    def _groups(self, round: Round) -> Iterator[tuple[Tensor, Round]]:
        """Each group's rows, and the round as if they alone took part."""
        count = len(round.clients)
        if count <= self.group:
            yield torch.arange(count), round
            return
        order = torch.randperm(count, generator=seeds.torch_rng(self.setup.seed, "flshield groups", round.number))
        for rows in order.tensor_split(math.ceil(count / self.group)):
            own = rows.to(round.clients.device)
            yield (
                rows,
                replace(round, updates=round.updates.select(own), clients=round.clients[own], sizes=round.sizes[own]),
            )

    def _consensus(self, round: Round, sites: list[ReferenceData]) -> Tensor:
        """Clients x classes: the mean report of the larger group of validators. A class that none holds is infinite."""
        classes, seed, number = self.setup.layout.classes, self.setup.seed, round.number
        known = torch.stack([site.labels.bincount(minlength=classes) > 0 for site in sites]).cpu()
        held, generator = known.any(0), seeds.torch_rng(seed, "flshield imputation", number)
        reports = torch.empty(len(sites), int(held.sum()), len(round.clients), dtype=torch.float64)
        for rows, part in self._groups(round):
            impacts = self._loss_impacts(part, sites).cpu()
            with threads.limited_to(1):
                reports[..., rows] = impute(impacts[:, held], known[:, held], generator)
        with threads.single_threaded_numpy():
            groups = clusters.k_means(reports.flatten(1).numpy(), 2, seeds.numpy_rng(seed, "flshield", number))[1]
        consensus = torch.full((classes, len(round.clients)), torch.inf, dtype=torch.float64)
        with threads.limited_to(1):
            consensus[held] = reports[groups == np.bincount(groups).argmax()].mean(0)
        return consensus.T.to(round.model.device)
