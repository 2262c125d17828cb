"""SignGuard (Xu et al., ICDCS 2022): keep updates of a usual length whose signs are shared out as most others' are."""

import warnings
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import seeds, threads
from fedtd_fast.defenses.base import Defense, Round, Verdict
from fedtd_fast.defenses.parts import combiners, numerics
from fedtd_fast.settings import Share

# Where half of the updates are equal, the estimate is 0.
SMALLEST_BANDWIDTH = 1e-6
# With fewer, each point's nearest half is itself alone.
FEWEST_TO_CLUSTER = 4


@dataclass
class SignGuard(Defense):
    feature_names = ("positive", "zero", "negative")

    shortest: Share = 0.1
    """An update must be at least this share of the median length."""
    longest: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 3.0
    """And at most this multiple of it."""
    sample: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The share of the coordinates whose signs are counted. It is one run of them, drawn in each round."""

    def aggregate(self, round: Round) -> Verdict:
        norms, signs = round.updates.norms(), self._sign_shares(round)
        median = numerics.median(norms)
        usual = (norms >= self.shortest * median) & (norms <= self.longest * median)
        return combiners.clipped_mean(round, usual & _largest_cluster(signs), median, signs)

    def _sign_shares(self, round: Round) -> Tensor:
        """Each sign's share of an update, divided by the greatest such share of any update."""
        width = round.updates.shape[1]
        length = max(1, int(self.sample * width))
        start = int(seeds.numpy_rng(self.setup.seed, "signguard", round.number).integers(width - length + 1))
        counts = torch.zeros(len(round.updates), 3, dtype=torch.float64, device=round.model.device)
        for run in numerics.cache_blocks(length, 4 * len(counts)):
            block = round.updates.columns(start + run.start, start + run.stop)
            counts += torch.stack([(block > 0).sum(1), (block == 0).sum(1), (block < 0).sum(1)], 1)
        return numerics.ratio(counts, counts.amax(0))


def _largest_cluster(points: Tensor) -> Tensor:
    from sklearn.cluster import MeanShift, estimate_bandwidth

    if len(points) < FEWEST_TO_CLUSTER:
        return torch.ones(len(points), dtype=torch.bool, device=points.device)
    on_host = points.cpu().numpy()
    with threads.single_threaded_numpy(), warnings.catch_warnings():
        # When no two points share a bin, scikit-learn says that it starts from the points themselves.
        warnings.filterwarnings("ignore", "Binning data failed")
        bandwidth = max(estimate_bandwidth(on_host, quantile=0.5), SMALLEST_BANDWIDTH)
        labels = MeanShift(bandwidth=bandwidth, bin_seeding=True, cluster_all=False).fit_predict(on_host)
    return torch.from_numpy(labels == np.bincount(labels[labels >= 0]).argmax()).to(points.device)
