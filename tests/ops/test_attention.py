"""The CPU's route through GAT, by messages and dropout's flags, against the CUDA sources, which draw as they go.

tests/engine/test_native_trainer.py holds both to autograd.
"""

from dataclasses import replace

import pytest
import torch

from fedtd_fast import threads
from fedtd_fast.ops import Graphs, _extension, ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused.batch import Batch
from fedtd_fast.ops.fused.kernels import FusedNetwork, Jobs
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import Perturbation, Schedule
from tests.raw_shift import raw_shift

WIDTH = 150
needs_shim = pytest.mark.skipif("shim" not in _extension.TARGETS, reason="built without the shim")


def random_batch(sizes):
    """A client's first node is a hub and its last is alone. Rows run from empty to full, and node 3 is dense."""
    generator, ptr = torch.Generator().manual_seed(0), ragged.ptr_of(torch.tensor(sizes))
    edges = [torch.zeros(2, 0, dtype=torch.long)]
    for first, size in zip(ptr.tolist(), sizes, strict=False):
        if size > 2:
            pairs = torch.randint(size - 1, (2, 2 * size), generator=generator)
            pairs[0, : size // 2] = 0
            edges.append(first + pairs)
    nodes = sum(sizes)
    shares = torch.linspace(0, 1, nodes)[:, None] ** 3
    x = torch.randn(nodes, WIDTH, generator=generator) * (torch.rand(nodes, WIDTH, generator=generator) < shares)
    x[3] = 0
    dense = {"dense_nodes": torch.tensor([3]).int(), "dense": torch.randn(1, WIDTH, generator=generator)}
    return Batch(Graphs.from_edge_index(torch.cat(edges, 1), nodes, ptr), replace(Features.from_matrix(x), **dense))


def results(network, batch, objective=None, scale=0.1):
    model = scale * torch.randn(1, network.size, generator=torch.Generator().manual_seed(1))
    jobs, fused = Jobs(batch, torch.arange(batch.graph.num_graphs), model), FusedNetwork(network)
    labels = torch.arange(batch.graph.num_nodes).int() % network.classes
    trained = fused.run(
        fused.prepare(jobs, labels, (labels > 0).byte(), Schedule(2, "sgd", learning_rate=0.1), objective)
    )
    return trained.rows, trained.tails, fused.predict(jobs, energies=Perturbation(1)).energies


def assert_as_on_the_shim(*arguments, **options):
    ours = results(*arguments, **options)
    with _extension.use_cpu_target("shim"):
        torch.testing.assert_close(ours, results(*arguments, **options), atol=1e-5, rtol=1e-4)


@needs_shim
@pytest.mark.parametrize(("heads", "hidden"), [(1, 7), (2, 32), (4, 112), (8, 64), (8, 8), (16, 48)])
def test_every_count_of_heads(instruction_set, heads, hidden):
    assert_as_on_the_shim(Network("gat", WIDTH, hidden, 3, heads, dropout=0.6), random_batch([23, 0, 1, 9]))


@needs_shim
def test_a_copy_that_was_thinned_meets_dropout_too(instruction_set):
    assert_as_on_the_shim(Network("gat", WIDTH, 16, 3, 2, dropout=0.3), random_batch([12]), raw_shift(softening=1))


def test_scores_far_past_the_range_of_an_exponential_stay_finite(instruction_set):
    found = results(Network("gat", WIDTH, 16, 3, 8), random_batch([30]), scale=5)
    assert all(values.isfinite().all() for values in found)


@pytest.mark.native
def test_threads_that_share_a_client_change_no_bit():
    network, batch, found = Network("gat", WIDTH, 64, 3, 8, dropout=0.6), random_batch([1500]), []
    for count in (1, 2):
        with threads.limited_to(count):
            found.append(results(network, batch))
    torch.testing.assert_close(*found, atol=0, rtol=0)
