"""FLTrust (Cao et al., NDSS 2021): trusts an update as far as it points the way of the server's own."""

from dataclasses import dataclass

import torch

from fedtd_fast.defenses.base import Defense, Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import combiners, metrics, validation
from fedtd_fast.defenses.parts.limits import Variant
from fedtd_fast.defenses.parts.numerics import ratio
from fedtd_fast.defenses.parts.vectors import Vectors
from fedtd_fast.settings import Count

ROOT_SIZES = {"original": 100, "study": 200}


@dataclass
class FLTrust(Defense):
    """Rescales each update to the length of the server's, and weighs it by their cosine if that is positive.

    The study only shrinks, and gives equal weights to all whose cosine is not negative. Its root data are test samples;
    here they are always training samples.
    """

    needs = Needs.ROOT_DATA
    feature_names = ("cosine to the root's update", "length")

    variant: Variant = "original"
    """`study` only shrinks, and averages equally all whose cosine is not negative."""
    root_size: Count | None = None
    """Samples in the root data. Unset, 100, or 200 under `study`."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        assert setup.root is not None
        self._root = setup.root(self.root_size or ROOT_SIZES[self.variant])

    def aggregate(self, round: Round) -> Verdict:
        own, updates = validation.root_update(self._root, round, self.state), metrics.updates(round)
        cosines, length = updates.cosines_to(own), Vectors.of(own[None]).lengths
        features = torch.stack([cosines, updates.lengths], 1)
        if self.variant == "study":
            return combiners.clipped_mean(round, cosines >= 0, length, features)
        weights = combiners.shares(cosines.clamp(min=0)) * ratio(length, updates.lengths)
        return combiners.weighted_sum(round, weights, cosines > 0, features)
