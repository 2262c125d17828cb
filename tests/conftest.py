"""Fixtures for every test."""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--extension", metavar="FOLDER", help="test the extension built there, not the installed one")
    parser.addoption("--mock-gpu", action="store_true", help="stand in for a GPU with tests/shim/mock_gpu.py")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU (automatic with the `gpu` and `device` fixtures)")
    if folder := config.getoption("--extension"):
        import torch  # noqa: F401  (its OpenMP runtime must load first)

        spec = importlib.machinery.PathFinder.find_spec("fedtd_fast._native", [folder])
        if spec is None or spec.name in sys.modules:
            raise pytest.UsageError(f"cannot load the extension in {folder}")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    if config.getoption("--mock-gpu"):
        from tests.shim import mock_gpu

        mock_gpu.install()


def pytest_collection_modifyitems(items):
    for item in items:
        if {"device", "instruction_set"} & set(getattr(item, "fixturenames", ())):
            item.add_marker(pytest.mark.native)
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        if "gpu" in getattr(item, "fixturenames", ()) or parameters.get("device") == "cuda":
            item.add_marker(pytest.mark.gpu)


@pytest.fixture(scope="session")
def data_root():
    """The folder of real datasets."""
    if not os.environ.get("FEDTD_DATA"):
        pytest.skip("FEDTD_DATA is not set")
    return Path(os.environ["FEDTD_DATA"])


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    """Keeps fixtures of wider scope than one test out of the user's cache too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDTD_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """An empty cache for each test."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEDTD_CACHE", str(folder))
    return folder


@pytest.fixture
def gpu():
    """A real GPU, or under --mock-gpu the mock one."""
    from fedtd_fast.ops import devices

    if obstacle := devices.cuda_obstacle():
        pytest.skip(obstacle)
    return devices.choose_device("cuda")[0]


@pytest.fixture
def waits(gpu):
    """`with waits() as found:` lists the places where the host has waited for the GPU."""
    from tests.shim import mock_gpu, real_gpu

    return (mock_gpu if gpu.type == "mock" else real_gpu).counting_waits


@pytest.fixture(params=["cpu", "shim", "cuda"])
def device(request):
    """One test body for every back end. Under `shim` the tensors are on the CPU and the CUDA sources run on them."""
    import torch

    if request.param == "cuda":
        yield request.getfixturevalue("gpu")
    elif request.param == "shim":
        with _target_or_skip("shim"):
            yield torch.device("cpu")
    else:
        yield torch.device("cpu")


@pytest.fixture(params=["baseline", "avx2", "avx512"])
def instruction_set(request):
    """Runs the test once for each instruction set."""
    with _target_or_skip(request.param):
        yield request.param


def _target_or_skip(name):
    from fedtd_fast.ops import _extension

    if name not in _extension.TARGETS:
        pytest.skip(f"this build or processor lacks {name}")
    return _extension.use_cpu_target(name)


@pytest.fixture
def at_thread_counts():
    """Asserts that a function of no arguments returns the same bits on 1, 2 and 3 threads."""
    import torch

    def check(compute):
        results, before = [], torch.get_num_threads()
        try:
            for threads in (1, 2, 3):
                torch.set_num_threads(threads)
                results.append(compute())
        finally:
            torch.set_num_threads(before)
        assert all(torch.equal(result, results[0]) for result in results[1:])

    return check
