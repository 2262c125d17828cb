"""A generated graph that resembles a citation network, so that everything runs with no dataset at hand.

Nodes form communities of unequal size, each with a leading class. Edges mostly stay inside a community, and a few
nodes collect many of them. Features are bags of words, only some of which come from the vocabulary of the node's
class, so a node's neighbours tell more about it than its own words do.
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
import scipy.sparse
from pydantic import Field

from fedtd_fast import memory, seeds
from fedtd_fast.config import Config
from fedtd_fast.data.sources import MAX_CLASSES, Graph, GraphSource
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import MAX_WIDTH
from fedtd_fast.settings import Count, Index, Share

MAX_ENTRIES = 1_000_000_000
# The share of a community's nodes that have its leading class.
PURITY = 0.9
NODES_PER_BLOCK = 2**16


@dataclass
class Synthetic(GraphSource):
    """`seed` draws the graph. The run's own seed leaves it alone, as it would a real dataset."""

    nodes: Annotated[int, Field(ge=2, le=100_000_000)] = 3000
    """Nodes in all."""
    classes: Annotated[int, Field(ge=2, le=MAX_CLASSES)] = 7
    """Classes."""
    features: Annotated[int, Field(ge=2, le=MAX_WIDTH)] = 256
    """Words in the vocabulary."""
    words: Count = 12
    """Words drawn for each node."""
    signal: Share = 0.3
    """The share of them drawn from the class's vocabulary."""
    degree: Annotated[float, Field(ge=0, le=10_000)] = 4.0
    """The mean degree, before repeats are dropped."""
    community_size: Count = 100
    """The mean size of a community."""
    mixing: Share = 0.05
    """The share of edges that go to a random community."""
    seed: Index = 0
    """Draws the graph. `--seed` leaves it alone, as it would a real one."""

    def read(self, config: Config) -> Graph:
        if self.classes > min(self.nodes, self.features):
            raise InputError(f"data.classes is {self.classes}, so data.nodes and data.features must be at least that.")
        if (entries := self.nodes * max(self.words, self.degree)) > MAX_ENTRIES:
            raise InputError(f"data.nodes times data.words or data.degree is {entries:,.0f}, past {MAX_ENTRIES:,}.")
        memory.require(int(self.nodes * (40 + 8 * self.words + 40 * self.degree)), f"a graph of {self.nodes:,} nodes")
        rng = seeds.numpy_rng(self.seed, "synthetic")

        # Until they are renamed below, the nodes of a community have consecutive numbers.
        count = max(self.classes, self.nodes // self.community_size)
        weights = rng.gamma(4, size=count)
        sizes = 1 + rng.multinomial(self.nodes - count, weights / weights.sum())
        community = np.repeat(np.arange(count), sizes)
        strays = rng.random(self.nodes) > PURITY
        strays[sizes.cumsum() - sizes] = False
        labels = np.where(strays, rng.integers(self.classes, size=self.nodes), community % self.classes)

        old_name = rng.permutation(self.nodes)
        new_name = np.empty_like(old_name)
        new_name[old_name] = np.arange(self.nodes)
        edges, labels = new_name[self._edges(community, sizes, rng)], labels[old_name]
        note = "The data are synthetic: a generated graph, which says nothing about any real dataset."
        return Graph.from_arrays(edges, self._bags_of_words(labels, rng), labels, note)

    def _edges(self, community: np.ndarray, sizes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        count = round(self.nodes * self.degree / 2)
        sources = np.arange(count) * self.nodes // max(1, count)
        away = rng.random(count) < self.mixing
        into = community[np.where(away, rng.integers(self.nodes, size=count), sources)]
        # Squaring favours the first members of a community, which gives the degrees a heavy tail.
        member = (rng.random(count) ** 2 * sizes[into]).astype(np.int64)
        return np.stack([sources, (sizes.cumsum() - sizes)[into] + member])

    def _bags_of_words(self, labels: np.ndarray, rng: np.random.Generator) -> scipy.sparse.csr_array:
        vocabulary = self.features // self.classes
        columns = np.empty((self.nodes, self.words), np.int32)
        for start in range(0, self.nodes, NODES_PER_BLOCK):
            block = labels[start : start + NODES_PER_BLOCK, None]
            topical = rng.random((len(block), self.words), np.float32) < self.signal
            own = block * vocabulary + rng.integers(vocabulary, size=topical.shape, dtype=np.int32)
            common = rng.integers(self.features, size=topical.shape, dtype=np.int32)
            columns[start : start + NODES_PER_BLOCK] = np.sort(np.where(topical, own, common))
        offsets = np.arange(0, columns.size + 1, self.words, dtype=np.int32)
        bags = scipy.sparse.csr_array(
            (np.ones(columns.size, bool), columns.ravel(), offsets), (self.nodes, self.features)
        )
        bags.sum_duplicates()
        return bags
