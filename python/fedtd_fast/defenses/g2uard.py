"""G²uardFL (Yu et al., arXiv:2306.04984): clusters a graph of the clients, trusts the most reputable cluster, and
steps away from the least reputable.

This follows a third party's port of the authors' code, and was not compared with the paper's text.
"""

import math
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedtd_fast import memory, seeds, threads
from fedtd_fast.defenses.base import Defense, Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import clusters, combiners, metrics
from fedtd_fast.defenses.parts.autoencoder import Autoencoder, Clustering
from fedtd_fast.defenses.parts.numerics import median, ratio, standardized, unit_interval
from fedtd_fast.defenses.parts.profiles import profiles
from fedtd_fast.defenses.parts.vectors import Vectors
from fedtd_fast.settings import Share

LEARNING_RATE = 0.01
CLUSTERING_WEIGHT = 0.1
SIZE_BONUS = 0.1
FIRST_REPUTATION = 1e-3
REPUTATION_STEP = 0.1
FEWEST_TO_CLUSTER = 3
MOST_SORTED = 100
# Rows are described in runs this many times shorter than a block, whose temporaries stay in the processor's cache.
COPIES = 20

Epochs = Annotated[int, Field(ge=0, le=100_000)]


@dataclass
class G2uard(Defense):
    """`smoothing` is the share of a client's features and edges that carries over, and `repulsion` scales the step away
    from the suspects. A fresh autoencoder is fitted in each round, for `pretrain_epochs` and then `cluster_epochs`.

    In a round of more clients than `sample`, it is fitted on that many, and all are placed by their edges to those.
    """

    needs = Needs.HISTORY
    feature_names = ("embedding 1", "embedding 2")

    smoothing: Share = 0.2
    """The share of a client's features and edges that carries over to the next round."""
    repulsion: Share = 0.01
    """Scales the step away from the suspects."""
    pretrain_epochs: Epochs = 100
    """The autoencoder's epochs before clustering."""
    cluster_epochs: Epochs = 150
    """Its epochs with the clustering loss."""
    sample: Annotated[int, Field(ge=10)] = 200
    """The most clients that the autoencoder is fitted on."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        size = 4 * setup.clients * (setup.layout.size + setup.clients)
        size += 64 * setup.participants * min(setup.participants, self.sample)
        if setup.participants > self.sample:
            size += 4 * setup.participants * setup.layout.size
            self.result_notes = (
                f"An approximation: g2uard fitted its autoencoder on {self.sample:,} of a round's clients. "
                f"defense.sample={setup.participants} is exact.",
            )
        memory.require(size, "G²uardFL's graph of clients, with their last updates,")

    def aggregate(self, round: Round) -> Verdict:
        if not self.state:
            self._start(round.model)
        features = self._smoothed_features(round)
        if len(features) <= self.sample:
            return self._judge(round, features)
        # The same clients make up the sample while they take part, so that its edges carry over.
        turns = torch.randperm(self.setup.clients, generator=seeds.torch_rng(self.setup.seed, "g2uard sample"))
        order = turns.to(features.device)[round.clients].argsort()
        shuffled = replace(round, updates=round.updates.select(order), clients=round.clients[order])
        verdict, back = self._judge(shuffled, features[order]), order.argsort()
        assert verdict.weights is not None and verdict.accepted is not None and verdict.features is not None
        return Verdict(verdict.model, verdict.weights[back], verdict.accepted[back], verdict.features[back])

    def _judge(self, round: Round, features: Tensor) -> Verdict:
        """The sample is the round's first clients."""
        models, updates = metrics.models(round), metrics.updates(round)
        edges = similarity_graph(models, updates, self.sample)
        with threads.limited_to(1):
            found = self._cluster(round.number, features, self._smoothed_edges(round, edges))
            reputation = self.state["reputation"][round.clients]
            accepted, suspect = (
                torch.from_numpy(flags).to(edges.device) for flags in sort_clients(found, reputation.cpu().numpy())
            )
            distances, probabilities = edges.new_tensor(np.stack([found.distances, found.probabilities]))
            nearness = (distances[accepted].min() - distances).exp().masked_fill(~accepted, 0)

            self.state["rounds"] += 1
            medians = median(torch.stack([updates.lengths, models.lengths], 1))
            update_norm, model_norm = self.state["median_norms"].lerp_(medians, 1 / self.state["rounds"])
            clip = combiners.clip_factors(updates.lengths, update_norm)
            blame = ratio(reputation[suspect].abs().sum(), reputation[suspect | accepted].abs().sum())
            repulsion = self.repulsion * (1 + blame) * model_norm.log1p()

            changed = reputation + REPUTATION_STEP * reputation.abs() * (nearness * probabilities - suspect.double())
            self.state["reputation"].index_copy_(0, round.clients, changed).tanh_()

        weights = combiners.shares(nearness) * clip
        step = round.updates.weighted_sum(weights)
        if suspect.any():
            away = round.updates.weighted_sum(combiners.shares(suspect) * clip)
            step = step + repulsion.float() * (step - _shrunk(away, Vectors.of(step[None]).lengths))
        step = _shrunk(step, (updates.lengths * clip)[accepted].min())
        features = torch.column_stack([edges.new_tensor(found.embedding[:, :2]), distances, reputation])
        return Verdict(round.model + step, weights, accepted, features)

    def _start(self, model: Tensor) -> None:
        clients = self.setup.clients
        reputation = FIRST_REPUTATION * seeds.numpy_rng(self.setup.seed, "g2uard reputation").standard_normal(clients)
        self.state = {
            "reputation": torch.from_numpy(reputation).to(model.device),
            "edges": model.new_zeros(clients, clients),
            "updates": model.new_zeros(clients, len(model)),
            "rounds": model.new_zeros((), dtype=torch.float64),
            "median_norms": model.new_zeros(2, dtype=torch.float64),
        }

    def _smoothed_features(self, round: Round) -> Tensor:
        described, few = [], len(round.clients) <= MOST_SORTED
        for block in memory.blocks(len(round.updates), COPIES * 4 * len(round.model)):
            ids, rows = round.clients[block], round.updates.run(block).columns(0, len(round.model))
            previous = self.state["updates"].index_select(0, ids)
            described.append(profiles(round.model, rows, previous, self.setup.layout, sort=few))
            self.state["updates"].index_copy_(0, ids, rows)
        fresh = standardized(torch.cat(described).double()).float()
        kept = self.state.setdefault("features", fresh.new_zeros(self.setup.clients, fresh.shape[1]))
        kept[round.clients] = fresh.lerp_(kept[round.clients], self.smoothing)
        return fresh

    def _smoothed_edges(self, round: Round, edges: Tensor) -> Tensor:
        among = round.clients[: len(edges), None], round.clients
        self.state["edges"][among] = smoothed = edges.float().lerp_(self.state["edges"][among], self.smoothing)
        self.state["edges"][among[::-1]] = smoothed
        return smoothed.fill_diagonal_(1)

    def _cluster(self, number: int, features: Tensor, edges: Tensor) -> Clustering:
        points, rng = features.cpu().numpy(), seeds.numpy_rng(self.setup.seed, "g2uard", number)
        with threads.single_threaded_numpy():
            sampled = points[: len(edges)]
            count = max(2, min(clusters.density_clusters(sampled).max() + 1, len(sampled) // 2 - 1))
            links = edges.T.contiguous().cpu().numpy()
            autoencoder = Autoencoder(points, links, count if len(points) >= FEWEST_TO_CLUSTER else 1, rng)
            autoencoder.fit(self.pretrain_epochs, LEARNING_RATE)
            centres = clusters.k_means(autoencoder.embed(), len(autoencoder.centres), rng)[0]
            autoencoder.centres[:] = np.resize(centres, autoencoder.centres.shape)
            autoencoder.fit(self.cluster_epochs, LEARNING_RATE, CLUSTERING_WEIGHT)
            return autoencoder.assign()


def similarity_graph(models: Vectors, updates: Vectors, sample: int | None = None) -> Tensor:
    """The mean of four similarities in [0, 1]: the cosines of models and of updates, and how close their norms are.

    It has a row for each of the first `sample` clients, or for all.
    """
    rows = slice(0, min(len(updates), sample or len(updates)))
    edges = updates.lengths.new_zeros(rows.stop, len(updates))
    if len(updates) == 1:
        return edges
    peers = ~torch.eye(*edges.shape, dtype=torch.bool, device=edges.device)
    total, gram = edges[peers], updates.updates.gram(rows)
    for vectors in (models, updates):
        shared = gram.clone() if vectors.updates is updates.updates else None
        total += _stretched(1 - vectors.cosine_distances(rows, gram=shared)[peers] / 2)
        total += 1 - _stretched((vectors.lengths[rows, None] - vectors.lengths).abs()[peers])
    return edges.masked_scatter_(peers, total / 4)


def sort_clients(found: Clustering, reputation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Who is accepted, and who is suspect. With a single cluster nobody is suspect."""
    _, labels, sizes = np.unique(found.labels, return_inverse=True, return_counts=True)
    ratings = SIZE_BONUS * sizes / len(labels) + np.bincount(labels, reputation) / sizes
    trusted = labels == ratings.argmax()
    accepted = trusted & (found.distances <= np.quantile(found.distances[trusted], 0.75))
    accepted &= reputation >= np.quantile(reputation[trusted], 0.25)
    if not accepted.any():
        accepted[np.where(trusted, found.distances, np.inf).argmin()] = True
    return accepted, (labels == ratings.argmin()) & ~trusted


@threads.limited_to(1)
def _stretched(values: Tensor) -> Tensor:
    """base^value, scaled to [0, 1]. The smaller the values, the larger the base."""
    peak = float(values.max())
    base = 1e6 if peak < 5 else 100 if peak <= 10 else math.e
    return unit_interval(((values - peak) * math.log(base)).exp())


def _shrunk(step: Tensor, bound: Tensor) -> Tensor:
    return step * combiners.clip_factors(Vectors.of(step[None]).lengths, bound).float()
