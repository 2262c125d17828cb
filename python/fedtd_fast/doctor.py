"""What is installed, and whether each kernel agrees with its reference on this machine's processor and GPUs."""

import platform
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import ops, seeds
from fedtd_fast.ops import _extension, reference
from fedtd_fast.ops.devices import choose_device, cuda_obstacle

TOLERANCE = 1e-4
"""The largest error allowed, as a share of the largest value of the reference."""

_PACKAGES = ("fedtd-fast", "torch", "torch-geometric", "numpy", "scipy", "scikit-learn", "numba", "ray", "flwr")
# One node, either side of a warp, and more than a block's threads.
_CLIENT_SIZES = (1, 31, 33, 300)

# A kernel's name, how to run it on a device, and its reference answer.
Case = tuple[str, Callable[[torch.device], Tensor], Tensor]


def diagnose() -> dict[str, Any]:
    """Plain data, fit for JSON. `passed` is false if any kernel fails on any device that could be chosen."""
    gpus = range(torch.cuda.device_count())
    devices = [torch.device("cpu"), *(torch.device("cuda", gpu) for gpu in gpus if not cuda_obstacle(gpu))]
    checks = check_kernels(devices)
    device, reason = choose_device("auto")
    return {
        "versions": {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES},
        "instruction_set": _extension.cpu_target(),
        "instruction_sets": list(_extension.INSTRUCTION_SETS),
        "threads": torch.get_num_threads(),
        "cuda_built": "cuda" in _extension.TARGETS,
        "gpus": [torch.cuda.get_device_name(gpu) for gpu in gpus] if torch.cuda.is_available() else [],
        "device": str(device),
        "device_reason": reason,
        "checks": checks,
        "passed": all(check["passed"] for check in checks),
    }


def check_kernels(devices: list[torch.device]) -> list[dict[str, Any]]:
    cases = list(_cases())
    return [_check(case, device) for device in devices for case in cases]


def _check(case: Case, device: torch.device) -> dict[str, Any]:
    kernel, run, expected = case
    check = {"kernel": kernel, "device": str(device), "tolerance": TOLERANCE}
    try:
        error = (run(device).cpu().double() - expected).abs().max() / expected.abs().max()
    except RuntimeError as failure:
        return check | {"error": None, "passed": False, "failure": str(failure)}
    if not error.isfinite():
        return check | {"error": None, "passed": False, "failure": "the result is not finite"}
    return check | {"error": float(error), "passed": float(error) <= TOLERANCE, "failure": None}


def _cases() -> Iterator[Case]:
    rng = seeds.numpy_rng(0, "doctor")
    ptr = torch.tensor([0, *_CLIENT_SIZES]).cumsum(0)
    pairs = [
        first + rng.integers(size, size=(2, 4 * size))
        for first, size in zip(ptr[:-1].tolist(), _CLIENT_SIZES, strict=True)
    ]
    graphs = ops.Graphs.from_edge_index(torch.cat([torch.from_numpy(part) for part in pairs], 1), int(ptr[-1]), ptr)
    rows = torch.from_numpy(rng.standard_normal((70, 45), "float32"))
    homophily = torch.from_numpy(rng.random(len(rows), "float32"))

    def case(name: str, *arguments: Any) -> Case:
        def run(device: torch.device) -> Tensor:
            return getattr(ops, name)(*(value.to(device) if hasattr(value, "to") else value for value in arguments))

        return name, run, getattr(reference, name)(*arguments)

    yield case("clustering", graphs)
    yield case("pagerank", graphs)
    yield case("neighbor_degree_std", graphs)
    yield case("pairwise_cosine", rows)
    yield case("virtual_degrees", rows, homophily, 0.1)
    yield case("dct2", rows)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
