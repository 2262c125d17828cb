import pytest
import torch

from fedtd_fast import ops
from fedtd_fast.ops.mirror import all_on_host, mirrored, on_host


def test_values_sent_to_the_gpu_and_their_slices_are_read_with_no_wait(gpu, waits):
    values = torch.arange(30).view(5, 6)[1:]
    with waits() as found:
        there = mirrored(values, gpu)
        copies = on_host(there), on_host(there[1:3, ::2]), on_host(there.T)
    assert found == [] and there.device == gpu
    assert [copy.tolist() for copy in copies] == [values.tolist(), values[1:3, ::2].tolist(), values.T.tolist()]


def test_a_tensor_is_fetched_once_and_again_after_a_change(gpu, waits):
    there = torch.ones(3, device=gpu)
    with waits() as found:
        assert on_host(there).tolist() == on_host(there).tolist() == [1, 1, 1]
        there[1:] += 1
        assert on_host(there).tolist() == [1, 2, 2]
    assert len(found) == 2


def test_tensors_of_any_type_and_shape_come_back_in_one_wait(gpu, waits):
    sent = [torch.tensor([True, False, True]), torch.rand(3, 2).T, torch.tensor(0.5).double(), torch.zeros(0, 2).int()]
    there = [tensor.to(gpu) for tensor in sent]
    with waits() as found:
        back = all_on_host(*there, sent[0])
    assert len(found) == 1
    torch.testing.assert_close(back, [*sent, sent[0]], atol=0, rtol=0)


@pytest.mark.parametrize(
    "use",
    [
        lambda x: bool(x.any()),
        lambda x: x.tolist(),
        lambda x: x.nonzero(),
        lambda x: x[x > 1],
        lambda x: x[[0, -1]],
        lambda x: x.repeat_interleave(x),
        lambda x: x.bincount(),
        lambda x: torch.ones(2).to(x.device),
    ],
)
def test_what_counts_as_a_wait(gpu, waits, use):
    """A real GPU must agree with the mock one."""
    x = torch.arange(4, device=gpu)
    with waits() as found:
        (x[x.flip(0)] * 2).cumsum(0).sort()
        assert found == []
        use(x)
    assert found


def test_kernels_run_under_inference_mode(device):
    if device.type == "mock":
        pytest.skip("the mock GPU cannot make views under inference mode")
    graphs, x = ops.Graphs.from_edge_index([[0], [1]], 2).to(device), torch.eye(2, device=device)
    weights = [torch.ones(shape, device=device) for shape in ((2, 3), (3,), (3, 2), (2,))]
    with torch.inference_mode():
        energies = ops.perturbation_energies(graphs, x, weights)
        assert on_host(mirrored(torch.arange(3), device)).tolist() == [0, 1, 2]
    assert torch.equal(energies, ops.perturbation_energies(graphs, x, weights))
