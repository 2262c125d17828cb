"""The device that these benchmarks run on. `--rehearse` runs them small on the CPU, to test the benchmarks alone."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
import pytest
import scipy.fft
import scipy.sparse
import torch

from bench import ratios
from fedtd_fast.ops import devices


def pytest_addoption(parser):
    parser.addoption("--rehearse", action="store_true", help="small inputs on the CPU, with NumPy and SciPy as CuPy")


@dataclass(eq=False)
class Hardware:
    """`arrays`, `sparse` and `fft` are CuPy's modules. Sizes are divided by `shrink`."""

    device: torch.device
    arrays: ModuleType
    sparse: ModuleType
    fft: ModuleType
    shrink: int = 1

    def share(self, tensor):
        return self.arrays.from_dlpack(tensor)


@pytest.fixture(scope="session")
def hardware(request):
    if request.config.getoption("--rehearse", False):
        return Hardware(torch.device("cpu"), np, scipy.sparse, scipy.fft, shrink=50)
    if obstacle := devices.cuda_obstacle():
        pytest.skip(obstacle)
    modules = map(pytest.importorskip, ("cupy", "cupyx.scipy.sparse", "cupyx.scipy.fft"))
    return Hardware(devices.choose_device("cuda")[0], *modules)


@pytest.fixture(scope="session")
def bandwidth(hardware):
    """Bytes read and written per second by a copy that is far larger than the cache."""
    source, target = torch.ones(2, 2**27 // hardware.shrink, device=hardware.device)
    (timing,) = ratios.take_turns([ratios.Peer(lambda: target.copy_(source))], 1)
    return 2 * source.nbytes / min(timing.turns)


@pytest.fixture
def record_bandwidth(benchmark, bandwidth, capsys):
    """After a race: saves and prints the share of the bandwidth reached, given the bytes that must move."""

    def record(moved):
        seconds = next(iter(benchmark.extra_info["ratios"].values()))["ours"]
        share = benchmark.extra_info["share of bandwidth"] = moved / seconds / bandwidth
        with capsys.disabled():
            print(f"\n{benchmark.name}: {share:.1%} of {bandwidth / 1e9:,.0f} GB/s", end=" ")

    return record
