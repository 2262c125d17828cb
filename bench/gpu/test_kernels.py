"""Each kernel against batched torch and CuPy. Every side starts from its own structure, already on the device."""

import numpy as np
import pytest
import torch

from fedtd_fast import ops
from fedtd_fast.ops import reference
from fedtd_fast.updates import DenseUpdates

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def agree(ours, theirs):
    ours, theirs = ours.double(), torch.from_dlpack(theirs).double()
    return bool((ours - theirs).abs().max() <= 1e-4 * theirs.abs().max())


def normal(hardware, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(hardware.device)


class Federated:
    """A million nodes of mean degree near 8, in equal clients, and their adjacency matrix for each peer."""

    def __init__(self, hardware, clients):
        self.size, rng = 1_000_000 // hardware.shrink // clients, np.random.default_rng(0)
        nodes = self.size * clients
        source = rng.integers(nodes, size=4 * nodes)
        target = source - source % self.size + (source + rng.integers(1, 40, len(source))) % self.size
        edges = torch.from_numpy(np.stack([source, target]))
        self.ours = g = ops.Graphs.from_edge_index(edges, nodes, self.size * torch.arange(clients + 1)).to(
            hardware.device
        )
        ones = torch.ones(len(g.neighbors), device=hardware.device)
        self.torch = torch.sparse_csr_tensor(g.offsets, g.neighbors, ones, (nodes, nodes))
        parts = tuple(map(hardware.share, (ones, g.neighbors, g.offsets)))
        self.cupy = hardware.sparse.csr_matrix(parts, shape=(nodes, nodes))
        self.degree = g.degrees().float()
        self.bytes = g.offsets.nbytes + g.neighbors.nbytes + 4 * nodes


@pytest.fixture(scope="module", params=[10, 10_000], ids=["10 clients", "10,000 clients"])
def graph(request, hardware):
    return Federated(hardware, max(10, request.param // hardware.shrink))


def test_clustering(hardware, graph, race, record_bandwidth):
    pairs = (graph.degree * (graph.degree - 1)).clamp(min=1)
    ones = torch.ones_like(pairs)
    coo = graph.torch.to_sparse_coo()  # torch's product of CSR matrices leaves rows unsorted, which `*` gets wrong
    peers = {
        "torch": lambda: (coo @ coo * coo).sum(1).to_dense() / pairs,
        "CuPy": lambda: (graph.cupy @ graph.cupy).multiply(graph.cupy) @ hardware.share(ones) / hardware.share(pairs),
    }
    race(lambda: ops.clustering(graph.ours), peers, check=agree)
    record_bandwidth(graph.bytes)


def power_iteration(adjacency, degree, size, steps):
    inverse, isolated = 1 / (degree + (degree == 0)), degree == 0
    rank = 0 * degree + 1 / size
    for _ in range(steps):
        spread = (0.85 * (rank * isolated).reshape(-1, size).sum(1)[:, None] + 0.15) / size
        rank = (0.85 * (adjacency @ (rank * inverse)).reshape(-1, size) + spread).reshape(-1)
    return rank


def test_pagerank(hardware, graph, race, record_bandwidth):
    """The peers are told how few steps pass the check, so they never wait for the device to test convergence."""
    answer = ops.pagerank(graph.ours)
    steps = next(n for n in range(100) if agree(answer, power_iteration(graph.torch, graph.degree, graph.size, n)))
    peers = {
        "torch": lambda: power_iteration(graph.torch, graph.degree, graph.size, steps),
        "CuPy": lambda: power_iteration(graph.cupy, hardware.share(graph.degree), graph.size, steps),
    }
    race(lambda: ops.pagerank(graph.ours), peers, check=agree)
    record_bandwidth(graph.bytes)  # of one pass over the graph, though it takes many


def deviations(adjacency, degree):
    return (degree * (adjacency @ degree**2) - (adjacency @ degree) ** 2) ** 0.5 / (degree + (degree == 0))


def test_neighbor_degree_std(hardware, graph, race, record_bandwidth):
    peers = {
        "torch": lambda: deviations(graph.torch, graph.degree),
        "CuPy": lambda: deviations(graph.cupy, hardware.share(graph.degree)),
    }
    race(lambda: ops.neighbor_degree_std(graph.ours), peers, check=agree)
    record_bandwidth(graph.bytes)


def test_perturbation_energies(hardware, graph, race, record_bandwidth):
    """The peers find the energies on the graph itself. Ours also draws a perturbed copy, and finds those too."""
    x = normal(hardware, len(graph.degree), 64)
    weights = [0.1 * normal(hardware, *shape) for shape in ((64, 32), (32,), (32, 8), (8,))]

    def logits(adjacency, scale, x, first, first_bias, second, second_bias):
        def mix(rows):
            scaled = scale * rows
            return scale * (adjacency @ scaled + scaled)

        return mix((mix(x @ first) + first_bias).clip(0) @ second) + second_bias

    inputs, xp = ((graph.degree[:, None] + 1).rsqrt(), x, *weights), hardware.arrays
    peers = {
        "torch": lambda: -logits(graph.torch, *inputs).logsumexp(1),
        "CuPy": lambda: -xp.log(xp.exp(logits(graph.cupy, *map(hardware.share, inputs))).sum(1)),
    }
    race(
        lambda: ops.perturbation_energies(graph.ours, x, weights),
        peers,
        check=lambda ours, theirs: agree(ours[:, 0], theirs),
    )
    record_bandwidth(graph.bytes + x.nbytes)


def cosines(x):
    unit = x / (x * x).sum(1)[:, None] ** 0.5
    return unit @ unit.T


@pytest.mark.parametrize(("clients", "width"), [(10_000, 32), (2_000, 50_000)])
def test_pairwise_cosine(hardware, clients, width, race, record_bandwidth):
    x = normal(hardware, clients // hardware.shrink, width)
    peers = {"torch": lambda: cosines(x), "CuPy": lambda: cosines(hardware.share(x))}
    race(lambda: ops.pairwise_cosine(x), peers, check=agree)
    record_bandwidth(x.nbytes + 4 * len(x) ** 2)


def test_virtual_degrees(hardware, race, record_bandwidth):
    z = normal(hardware, 10_000 // hardware.shrink, 32)
    homophily = torch.linspace(0, 1, len(z), device=hardware.device)

    def degrees(z, homophily):
        return (cosines(z) * (1 - abs(homophily[:, None] - homophily)) >= 0.1).sum(1) - 1

    def check(ours, theirs):
        assert (ours - torch.from_dlpack(theirs)).abs().max() <= 2  # pairs within rounding of the threshold

    peers = {"torch": lambda: degrees(z, homophily), "CuPy": lambda: degrees(*map(hardware.share, (z, homophily)))}
    race(lambda: ops.virtual_degrees(z, homophily, 0.1), peers, check=check)
    record_bandwidth(z.nbytes)


@pytest.mark.parametrize("keep", [108, 216])
def test_dct(hardware, keep, race, record_bandwidth):
    x = normal(hardware, 2_000 // hardware.shrink, 216, 216)
    # A matrix of one row is transformed along that row only.
    basis = reference.dct2(torch.eye(216)[:, None])[:, 0, :keep].float().to(hardware.device)
    peers = {
        "torch": lambda: basis.T @ (x @ basis),
        "CuPy": lambda: hardware.fft.dctn(hardware.share(x), norm="ortho", axes=(1, 2))[:, :keep, :keep],
    }
    race(lambda: ops.dct2(x, keep), peers, check=agree)
    record_bandwidth(x.nbytes + 4 * len(x) * keep**2)


def test_weighted_sum(hardware, race, record_bandwidth):
    rows = normal(hardware, 2_000 // hardware.shrink, 100_000)
    weights, updates = normal(hardware, len(rows)), DenseUpdates(rows)
    peers = {"torch": lambda: weights @ rows, "CuPy": lambda: hardware.share(weights) @ hardware.share(rows)}
    race(lambda: updates.weighted_sum(weights), peers, check=agree)
    record_bandwidth(rows.nbytes)
