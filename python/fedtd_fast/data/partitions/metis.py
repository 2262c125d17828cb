"""Parts of nearly equal size that cut few edges: METIS (Karypis and Kumar, SIAM J. Sci. Comput. 1998)."""

from dataclasses import dataclass
from importlib import metadata

import numpy as np
import scipy.sparse
import torch

from fedtd_fast import cache, seeds
from fedtd_fast.data.partitions.base import Partition, Pool, even_sizes
from fedtd_fast.data.sources import digest

# Asked for smaller parts, METIS leaves some empty and complains on standard output.
SMALLEST_PART = 4


@dataclass
class Metis(Partition):
    """By recursive bisection, which with thousands of parts keeps more edges than the k-way scheme, and is faster."""

    kinds = ("graph",)

    def assign(self, pool: Pool, rng: np.random.Generator) -> np.ndarray:
        assert pool.adjacency is not None
        adjacency = pool.adjacency[pool.items][:, pool.items] if self.overlap else pool.adjacency
        part = parts(adjacency, min(pool.clients, max(1, len(pool) // SMALLEST_PART)), pool.seed)
        if len(np.unique(part)) < pool.clients:
            sizes = even_sizes(len(pool), pool.clients)
            return np.repeat(np.arange(pool.clients), sizes)[part.argsort(kind="stable").argsort()]
        return part


def parts(adjacency: scipy.sparse.csr_array, count: int, seed: int) -> np.ndarray:
    def cut() -> dict[str, torch.Tensor]:
        import pymetis

        graph = pymetis.CSRAdjacency(adjacency.indptr.astype(np.int64), adjacency.indices.astype(np.int64))
        options = pymetis.Options(seed=seeds.key(seed, "metis") % 2**31)
        found = pymetis.part_graph(count, graph, recursive=True, options=options)
        return {"part": torch.from_numpy(np.array(found.vertex_part, np.int64))}

    inputs = {"graph": digest(adjacency.indptr, adjacency.indices), "parts": count, "seed": seed}
    inputs["library"] = metadata.version("pymetis")
    return cache.cached("metis", inputs, cut, code=["data/partitions"])["part"].numpy()
