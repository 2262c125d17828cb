import pytest
import torch

from fedtd_fast.errors import InputError
from fedtd_fast.ops import _extension


@pytest.mark.parametrize("size", [0, 1, 127, 129])
def test_a_kernel_writes_into_the_callers_memory(device, size):
    x = torch.arange(size, dtype=torch.float32, device=device)
    padded = torch.zeros(size + 2, device=device)
    _extension.call("probe", x, padded[1:-1])
    assert padded.tolist() == [0, *range(1, size + 1), 0]


def test_each_instruction_set_can_be_chosen(instruction_set):
    out = torch.zeros(3)
    _extension.call("probe", torch.ones(3, requires_grad=True), out)
    assert (_extension.cpu_target(), out.tolist()) == (instruction_set, [2, 2, 2])


def test_the_environment_picks_the_instruction_set(monkeypatch):
    monkeypatch.setenv("FEDTD_INSTRUCTION_SET", _extension.INSTRUCTION_SETS[0])
    assert _extension.cpu_target() == _extension.INSTRUCTION_SETS[0]
    monkeypatch.setenv("FEDTD_INSTRUCTION_SET", "shim")
    with pytest.raises(InputError, match="FEDTD_INSTRUCTION_SET"):
        _extension.cpu_target()


@pytest.mark.native
@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (torch.zeros(4, dtype=torch.float64), TypeError, "float32, not float64"),
        (torch.zeros(4, dtype=torch.int32), TypeError, "float32, not int32"),
        (torch.zeros(8)[::2], ValueError, "contiguous"),
        (torch.zeros(1).expand(4), ValueError, "contiguous"),
        (torch.zeros(2, 2).T, ValueError, "contiguous"),
        (torch.zeros(5), ValueError, "differ in size"),
        (None, ValueError, "differ in size"),
        (torch.zeros(4, device="meta"), InputError, "one device"),
        ([0.0] * 4, TypeError, "incompatible"),
    ],
)
def test_unfit_arrays_are_refused(x, error, message):
    with pytest.raises(error, match=message):
        _extension.call("probe", x, torch.zeros(4))


@pytest.mark.skipif("cuda" not in _extension.TARGETS, reason="built without CUDA")
def test_a_failure_of_cuda_becomes_an_exception():
    """There is no such device, or no driver at all."""
    context = _extension._native.Context(_extension._native.targets["cuda"], 1, 9999, 0)
    with pytest.raises(RuntimeError, match=r"CUDA failed in cuda[GS]etDevice"):
        _extension._native.probe(context, *map(_extension.export, torch.zeros(2, 1)))
