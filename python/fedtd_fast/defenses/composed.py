"""A detector put together in the config: any metric, amplifier, identifier and combiner go with any other."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from fedtd_fast.defenses.base import Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import amplifiers, combiners, identifiers, metrics, numerics, validation
from fedtd_fast.defenses.parts.limits import CountingDefense
from fedtd_fast.defenses.parts.pairwise import Pairwise, require_room
from fedtd_fast.defenses.parts.vectors import Vectors
from fedtd_fast.errors import InputError
from fedtd_fast.settings import Count, Finite
from fedtd_fast.updates import DenseUpdates

Metric = Literal["update", "model", "last-layer", "low-frequency"]
Amplifier = Literal[
    "peer-distances", "neighbors", "nearest-peer", "median-reference", "multi-metrics", "length", "root-update"
]
Identifier = Literal["hdbscan", "top-k", "threshold", "2-means"]
Combiner = Literal["mean", "size-weighted", "clipped"]


@dataclass
class Composed(CountingDefense):
    """A client's score is the mean of its latest `window`. `root_size` samples train the `root-update`."""

    metric: Metric = "update"
    """A client's vector: its `update`, its whole `model`, the change in its `last-layer` weights, or its model's
    `low-frequency` DCT coefficients."""
    amplifier: Amplifier = "peer-distances"
    """Its score: the mean cosine distance to the others (`peer-distances`), Krum's (`neighbors`), the largest cosine to
    another (`nearest-peer`), minus FL-Defender's cosine (`median-reference`), that of `multi-metrics`, the vector's
    `length`, or its cosine distance to the server's own `root-update`."""
    identifier: Identifier = "hdbscan"
    """Accepts the scores' majority cluster (`hdbscan`), the K − f lowest (`top-k`), those below `threshold`, or the
    lower group of `2-means`. With `peer-distances` and a window of 1, `hdbscan` clusters by the distances
    themselves."""
    combiner: Combiner = "mean"
    """Takes the accepted updates' `mean`: plain, `size-weighted`, or `clipped` to the median norm of all."""
    threshold: Finite | None = None
    """For the identifier of that name."""
    window: Count = 1
    """A score is averaged over so many of the client's latest rounds."""
    root_size: Count = 100
    """Clean samples that train the `root-update`."""

    def __post_init__(self) -> None:
        if self.amplifier == "root-update":
            self.needs = self.needs | Needs.ROOT_DATA  # type: ignore[misc]

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        if (self.identifier == "threshold") != (self.threshold is not None):
            raise InputError("defense.identifier=threshold and a value for defense.threshold go together.")
        if self.identifier == "top-k":
            self.require_participants("the identifier top-k", 1, 1)
        if self.amplifier == "median-reference" or self.identifier == "hdbscan":
            require_room(setup.participants, "the composed defense")
        if self.metric == "last-layer":
            metrics.require_last_layer(setup)
            self.result_warnings = metrics.last_layer_warnings(setup)
        self._root = setup.root(self.root_size) if setup.root else None
        self.state = amplifiers.score_window(setup.clients, self.window, setup.device)

    def aggregate(self, round: Round) -> Verdict:
        vectors = self._vectors(round)
        if (self.amplifier, self.identifier, self.window) == ("peer-distances", "hdbscan", 1):
            distances = vectors.pairwise(vectors.cosine_distances)
            accepted, features = identifiers.majority_cluster(distances), distances.principal_components()
        else:
            features = amplifiers.recent_mean(self.state, round.clients, self._scores(round, vectors))[round.clients]
            accepted = self._identify(features)
        if self.combiner == "clipped":
            return combiners.clipped_mean(round, accepted, numerics.median(round.updates.norms()), features)
        return (combiners.mean if self.combiner == "mean" else combiners.size_weighted_mean)(round, accepted, features)

    def _vectors(self, round: Round) -> Vectors:
        match self.metric:
            case "update":
                return metrics.updates(round)
            case "model":
                return metrics.models(round)
            case "last-layer":
                return metrics.last_layer(round, self.setup.layout)
            case "low-frequency":
                return metrics.low_frequencies(round)

    def _scores(self, round: Round, vectors: Vectors) -> Tensor:
        match self.amplifier:
            case "peer-distances":
                return amplifiers.distance_sum(vectors) / max(1, len(vectors) - 1)
            case "neighbors":
                return amplifiers.neighbor_distances(vectors, max(1, len(vectors) - self.assumed_attackers - 2))
            case "nearest-peer":
                return amplifiers.nearest_peer(vectors)
            case "median-reference":
                return amplifiers.median_reference(vectors.pairwise(vectors.cosine_distances))[0]
            case "multi-metrics":
                return amplifiers.whitened_lengths(amplifiers.peer_sums(vectors))
            case "length":
                return vectors.lengths
            case "root-update":
                assert self._root is not None
                update = validation.root_update(self._root, round, self.state)
                clean = self._vectors(replace(round, updates=DenseUpdates(update[None])))
                vector = clean.updates.rows(torch.zeros_like(round.clients[:1]))[0]
                return 1 - vectors.cosines_to(vector if clean.origin is None else clean.origin + vector)

    def _identify(self, scores: Tensor) -> Tensor:
        match self.identifier:
            case "hdbscan":

                def gaps(rows: slice, first: int) -> Tensor:
                    return (scores[rows, None] - scores[first:]).abs_()

                return identifiers.majority_cluster(Pairwise(len(scores), scores.device, gaps))
            case "top-k":
                return identifiers.keep_lowest(scores, len(scores) - self.tolerated(len(scores)))
            case "threshold":
                assert self.threshold is not None
                return identifiers.below(scores, self.threshold)
            case "2-means":
                return identifiers.two_means(scores)
