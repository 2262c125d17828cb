import pytest
import torch

from fedtd_fast.errors import InputError
from fedtd_fast.ops import Graphs, _extension, devices
from fedtd_fast.ops.features import Features


@pytest.fixture
def torch_sees_one_gpu(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)


def test_without_a_gpu_auto_says_why_and_cuda_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.choose_device("auto") == (torch.device("cpu"), "torch finds no CUDA GPU or driver")
    with pytest.raises(InputError, match="no CUDA GPU"):
        devices.choose_device("cuda")


def test_a_build_without_cuda_is_named(torch_sees_one_gpu, monkeypatch):
    monkeypatch.setattr(_extension, "TARGETS", _extension.INSTRUCTION_SETS)
    device, reason = devices.choose_device("auto")
    assert device.type == "cpu" and "built without CUDA" in reason


def test_a_gpu_that_cannot_run_the_kernels_is_passed_over(torch_sees_one_gpu, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no kernel image is available\nmore")

    monkeypatch.setattr(_extension, "TARGETS", (*_extension.TARGETS, "cuda"))
    monkeypatch.setattr(_extension, "call", refuse)
    monkeypatch.setattr(devices, "_cuda_device", lambda index: torch.device("cpu"))
    assert devices.choose_device("auto")[1] == "a trial kernel failed on the GPU (no kernel image is available)"


def test_auto_leaves_a_small_job_on_the_cpu_without_starting_the_gpu(torch_sees_one_gpu, monkeypatch):
    tried = []
    monkeypatch.setattr(devices, "cuda_obstacle", tried.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a card")
    device, reason = devices.choose_device("auto", is_small=True)
    assert device.type == "cpu" and "small" in reason and not tried
    assert devices.choose_device("auto")[0] == devices.choose_device("cuda", is_small=True)[0] == torch.device("cuda:0")


@pytest.mark.parametrize(("participants", "width", "is_small"), [(999, 8, True), (1000, 8, False), (2, 10_000, False)])
def test_a_job_is_small_with_few_clients_and_few_values(participants, width, is_small):
    graph, features = Graphs.from_edge_index([[0], [1]], 1000), Features.from_dense(torch.ones(1000, width))
    assert devices.is_small_graph_job(graph, features, participants) == is_small


def test_a_gpu_number_out_of_range(torch_sees_one_gpu):
    with pytest.raises(InputError, match="finds 1 GPU"):
        devices.choose_device("cuda:1")


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:-1", "", "mps"])
def test_unknown_names(name):
    with pytest.raises(InputError, match="unknown device"):
        devices.choose_device(name)


def test_a_gpu_run_asks_torch_for_fixed_sums_and_then_puts_its_settings_back(monkeypatch):
    def settings():
        return torch.are_deterministic_algorithms_enabled(), torch.utils.deterministic.fill_uninitialized_memory

    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":16:8")
    with devices.repeatable(torch.device("cpu")):
        assert settings() == (False, True)
    with devices.repeatable(torch.device("cuda")):
        assert settings() == (True, False)
    assert settings() == (False, True)
