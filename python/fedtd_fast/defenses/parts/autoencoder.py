"""Clusters a small weighted graph with a graph autoencoder and Student-t assignments (Xie et al., ICML 2016).

It takes hundreds of tiny steps in every round, where torch's overhead per operation would be nearly all of the time.
So the gradients are written out, in NumPy. bench/test_autoencoder.py measures that against autograd.
"""

from dataclasses import dataclass

import numpy as np

HIDDEN, EMBEDDING = 32, 16
ADAM_DECAYS, ADAM_EPSILON = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class Clustering:
    """Per node: its cluster, its distance to that centre, the probability of that assignment, and its embedding."""

    labels: np.ndarray
    distances: np.ndarray
    probabilities: np.ndarray
    embedding: np.ndarray


class Autoencoder:
    """Z = Â·ReLU(Â·X·W₁)·W₂, decoded as sigmoid(ZZᵀ). `edges` is symmetric, in [0, 1], with ones on its diagonal.

    `edges` may hold only its first columns, if those nodes are a random sample. Then they alone are trained on, and
    stand for all in each node's sum over its neighbours.
    """

    def __init__(self, features: np.ndarray, edges: np.ndarray, clusters: int, rng: np.random.Generator) -> None:
        count, size = edges.shape
        self._signed_edges, self._stands_for = (2 * edges[:size] - 1).astype(np.float32), count / size
        unsampled = np.arange(count) >= size
        if count > size:
            edges = edges * ((count - 1) / (size - 1 + unsampled)).astype(edges.dtype)[:, None]
            np.fill_diagonal(edges, 1)
        scale = (edges.sum(1) + unsampled.astype(edges.dtype)) ** -0.5
        mixing, features = (edges * scale[:size] * scale[:, None]).astype(np.float32), features.astype(np.float32)
        # Mixing is nearly a mean, so the error of the sample's mean would drown what tells the nodes apart.
        inputs = mixing @ (features[:size] + (features.mean(0) - features[:size].mean(0)))
        self._own_shares = np.square(scale[size:, None]).astype(np.float32)
        self._mixing, self._inputs = mixing[:size], inputs[:size]
        self._other_mixing, self._other_inputs = mixing[size:], inputs[size:] + self._own_shares * features[size:]
        shapes = [(features.shape[1], HIDDEN), (HIDDEN, EMBEDDING), (clusters, EMBEDDING)]
        stops = np.cumsum([rows * columns for rows, columns in shapes])
        self._values, self._slopes = np.zeros((2, stops[-1]), np.float32)
        self.parameters, self.gradients = (
            [part.reshape(shape) for part, shape in zip(np.split(flat, stops[:-1]), shapes, strict=True)]
            for flat in (self._values, self._slopes)
        )
        for weight in self.parameters[:2]:
            weight[:] = rng.uniform(-1, 1, weight.shape) * np.sqrt(6 / sum(weight.shape))

    @property
    def centres(self) -> np.ndarray:
        return self.parameters[2]

    def embed(self) -> np.ndarray:
        hidden, _, embedding = self._forward()
        mixed = self._other_mixing @ hidden + self._own_shares * np.maximum(self._other_inputs @ self.parameters[0], 0)
        return np.concatenate([embedding, mixed @ self.parameters[1]])

    def assign(self) -> Clustering:
        embedding = self.embed()
        squares = self._squared_distances(embedding)
        kernel = 1 / (1 + squares)
        return Clustering(squares.argmin(1), np.sqrt(squares.min(1)), kernel.max(1) / kernel.sum(1), embedding)

    def differentiate(self, clustering_weight: float) -> None:
        """Sets `gradients` for the mean binary cross-entropy + `clustering_weight`·Σ -ln q(node's nearest centre)."""
        _, second, centres = self.parameters
        hidden, mixed, embedding = self._forward()
        # 2·(sigmoid(s) - a) = tanh(s / 2) - (2a - 1), which cannot overflow.
        errors = np.tanh(embedding.dot(0.5 * embedding.T))
        errors -= self._signed_edges
        slope = errors.dot(embedding)
        slope /= errors.size
        if clustering_weight:
            kernel = 1 / (1 + self._squared_distances(embedding))
            pulls = kernel / -kernel.sum(1, keepdims=True)
            pulls[np.arange(len(pulls)), kernel.argmax(1)] += 1
            pulls *= (2 * clustering_weight * self._stands_for) * kernel
            slope += pulls.sum(1, keepdims=True) * embedding - pulls.dot(centres)
            self.gradients[2][:] = pulls.sum(0)[:, None] * centres - pulls.T.dot(embedding)
        mixed.T.dot(slope, out=self.gradients[1])
        self._inputs.T.dot(self._mixing.dot(slope).dot(second.T) * (hidden > 0), out=self.gradients[0])

    def fit(self, epochs: int, learning_rate: float, clustering_weight: float = 0) -> None:
        """Full-batch steps from a fresh Adam."""
        mean, square, scratch = np.zeros((3, len(self._values)), np.float32)
        first, second = ADAM_DECAYS
        for step in range(1, epochs + 1):
            self.differentiate(clustering_weight)
            # The running sums leave out Adam's constant factors, which the two scalars put back.
            mean *= first
            mean += self._slopes
            square *= second
            square += np.square(self._slopes, out=scratch)
            spread = ((1 - second) / (1 - second**step)) ** 0.5
            np.sqrt(square, out=scratch)
            scratch += ADAM_EPSILON / spread
            np.divide(mean, scratch, out=scratch)
            scratch *= learning_rate * (1 - first) / (1 - first**step) / spread
            self._values -= scratch

    def _forward(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        hidden = np.maximum(self._inputs.dot(self.parameters[0]), 0)
        mixed = self._mixing.dot(hidden)
        return hidden, mixed, mixed.dot(self.parameters[1])

    def _squared_distances(self, embedding: np.ndarray) -> np.ndarray:
        gaps = embedding[:, None] - self.centres
        return np.einsum("nce,nce->nc", gaps, gaps)
