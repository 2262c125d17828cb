"""On a GPU, the fused kernels cut a long sum into parts that many threads add at once."""

from dataclasses import replace

import pytest
import torch

from fedtd_fast.ops import Graphs, _extension, ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.fused.batch import Batch
from fedtd_fast.ops.fused.kernels import FusedNetwork, Jobs
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import Schedule
from tests.raw_shift import raw_shift

LONG = 2500
# In float32, HUGE + 1 is HUGE. So a thread that starts from it, and adds ones, loses them all.
HUGE = 2.0**26
HUGE_THEN_ONES = torch.cat([torch.tensor([HUGE]), torch.ones(LONG - 1)])
ONE_STEP = Schedule(1, "sgd", learning_rate=1, weight_decay=0)


@pytest.fixture
def cuda_sources(device):
    if not _extension.runs_cuda_sources(device):
        pytest.skip("on the CPU one thread takes a whole row")
    return device


def sparse(x):
    return Features.from_csr(ragged.ptr_of((x != 0).sum(1)), x.nonzero()[:, 1], x[x != 0], x.shape[1])


def with_dense_rows(x, is_dense):
    rest = sparse(x * ~is_dense[:, None])
    return replace(rest, dense_nodes=is_dense.nonzero().flatten().int(), dense=x[is_dense])


def jobs_on(device, features, model, edges=None):
    edges = torch.zeros(2, 0, dtype=torch.long) if edges is None else edges
    batch = Batch(Graphs.from_edge_index(edges, features.num_nodes).to(device), features.to(device))
    return Jobs(batch, torch.zeros(1, dtype=torch.long, device=device), model[None].to(device))


def first_weights_update(network, jobs, labels, objective=None):
    """Of the first job, whose client must have every feature."""
    labels = labels.int().to(jobs.ids.device)
    fused = FusedNetwork(network)
    trained = fused.run(fused.prepare(jobs, labels, torch.ones_like(labels).byte(), ONE_STEP, objective))
    return trained.shared.cpu() + trained.rows[: network.features].cpu()


def assert_few_ones_were_lost(total):
    """Those in the part that starts from HUGE, and some to rounding as the parts meet."""
    assert 0.85 * LONG < float(total) - HUGE < 1.1 * LONG


@pytest.mark.parametrize("is_dense", [[False, False], [True, False], [True, True]], ids=["sparse", "trigger", "dense"])
def test_no_thread_walks_a_long_row_alone(cuda_sources, is_dense):
    network = Network("gcn", LONG, 1, 1, layers=1)
    features = with_dense_rows(torch.stack([HUGE_THEN_ONES, torch.ones(LONG)]), torch.tensor(is_dense))
    ones_and_no_bias = torch.cat([torch.ones(LONG), torch.zeros(1)])
    logits = FusedNetwork(network).predict(jobs_on(cuda_sources, features, ones_and_no_bias)).logits
    assert_few_ones_were_lost(logits[0])
    assert float(logits[1]) == LONG


@pytest.mark.parametrize("make", [sparse, Features.from_dense], ids=["sparse", "dense"])
def test_no_thread_walks_a_long_column_alone(cuda_sources, make):
    """From zero weights, each node's slope along the first of two classes is -1/2, over the number of nodes."""
    network = Network("gcn", 1, 1, 2, layers=1)
    jobs = jobs_on(cuda_sources, make(HUGE_THEN_ONES[:, None]), torch.zeros(network.size))
    assert_few_ones_were_lost(first_weights_update(network, jobs, torch.zeros(LONG))[0, 0].double() * 2 * LONG)


def test_no_thread_walks_a_hubs_neighbours_alone(cuda_sources):
    """GraphSAGE gives the hub, which is the last node, the mean of the others."""
    network, features = Network("sage", 1, 1, 1, layers=1), sparse(torch.cat([HUGE_THEN_ONES, torch.zeros(1)])[:, None])
    star = torch.stack([torch.arange(LONG), torch.full((LONG,), LONG)])
    logits = FusedNetwork(network).predict(jobs_on(cuda_sources, features, torch.tensor([1.0, 0, 0]), star)).logits
    assert_few_ones_were_lost(logits[LONG].double() * LONG)


@pytest.mark.parametrize(
    ("kind", "hidden", "nodes", "width", "objective"),
    [("gcn", 32, LONG, 300, None), ("sage", 24, 140, 131, None), ("gcn", 40, 140, 700, raw_shift(softening=1))],
)
def test_parts_add_up_to_the_cpus_step_for_any_team(cuda_sources, kind, hidden, nodes, width, objective):
    """The last nodes are a trigger's. All others have feature 0, node 1 has every feature, and node 2 is a hub."""
    generator, network = torch.Generator().manual_seed(0), Network(kind, width, hidden, 3)
    is_trigger = torch.arange(nodes) >= nodes - 5
    present = (torch.rand(nodes, width, generator=generator) < 0.02) | is_trigger[:, None]
    present[:, 0] = present[1] = True
    features = with_dense_rows(torch.rand(nodes, width, generator=generator) * present, is_trigger)
    edges = torch.stack([torch.full((nodes,), 2), torch.arange(nodes)])
    model, labels = 0.1 * torch.randn(network.size, generator=generator), torch.arange(nodes) % 3

    def update(device, copies=1):
        jobs = jobs_on(device, features, model, edges)
        return first_weights_update(network, replace(jobs, ids=jobs.ids.repeat(copies)), labels, objective)

    ours = update(cuda_sources)
    # Two jobs get half of the blocks each.
    assert torch.equal(update(cuda_sources, copies=2), ours)
    with _extension.use_cpu_target(_extension.INSTRUCTION_SETS[-1]):
        torch.testing.assert_close(ours, update(torch.device("cpu")), atol=1e-5, rtol=1e-4)
