"""What is installed, and whether each kernel agrees with its reference on this machine's processor and GPUs."""

import platform
from collections.abc import Iterator
from importlib import metadata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedtd_fast import ops, seeds
from fedtd_fast.engine import trial
from fedtd_fast.engine.trial import TOLERANCE as TOLERANCE
from fedtd_fast.engine.trial import Case
from fedtd_fast.ops import _extension, ragged, reference
from fedtd_fast.ops.devices import cuda_obstacle
from fedtd_fast.updates import RowSparseUpdates

_PACKAGES = ("fedtd-fast", "torch", "torch-geometric", "numpy", "scipy", "scikit-learn", "numba", "ray", "flwr")
# One node, either side of a warp, and more than a block's threads.
_CLIENT_SIZES = (1, 31, 33, 300)


def diagnose() -> dict[str, Any]:
    """Plain data, fit for JSON. `passed` is false if any kernel fails on any device that could be chosen."""
    gpus = range(torch.cuda.device_count())
    devices = [torch.device("cpu"), *(torch.device("cuda", gpu) for gpu in gpus if not cuda_obstacle(gpu))]
    checks = check_kernels(devices)
    device, reason = trial.choose_trusted_device("auto")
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
    return [trial.check(case, device) for device in devices for case in cases]


def _cases() -> Iterator[Case]:
    rng, clients = seeds.numpy_rng(0, "doctor"), trial.random_clients(_CLIENT_SIZES)
    graphs = clients.graph
    rows = torch.from_numpy(rng.standard_normal((70, 45), "float32"))
    homophily = torch.from_numpy(rng.random(len(rows), "float32"))

    def case(name: str, *arguments: Any) -> Case:
        def run(device: torch.device) -> Tensor:
            return getattr(ops, name)(*_moved(arguments, device))

        return name, run, getattr(reference, name)(*arguments)

    yield case("clustering", graphs)
    yield case("pagerank", graphs)
    yield case("neighbor_degree_std", graphs)
    yield case("pairwise_cosine", rows)
    yield case("virtual_degrees", rows, homophily, 0.1)
    yield case("dct2", rows)

    x = clients.features.to_dense()
    shapes = (x.shape[1], 32), (32,), (32, 5), (5,)
    weights = [torch.from_numpy(rng.standard_normal(shape, "float32")) for shape in shapes]
    yield case("perturbation_energies", graphs, x, weights)
    yield from _update_cases(rng)
    yield from trial.trainer_cases(clients)


def _update_cases(rng: np.random.Generator) -> Iterator[Case]:
    """More clients than a block has threads, of which few hold any one feature."""
    count, features, width = 261, 40, 33
    held = torch.from_numpy(rng.random((count, features)) < 0.05)
    shapes = (count, features, width), (features, width), (count, 7), (count,)
    own, shared, tail, weights = (torch.from_numpy(rng.standard_normal(shape, "float32")) for shape in shapes)
    parts = shared, torch.ones(count), ragged.ptr_of(held.sum(1)), held.nonzero()[:, 1].int(), own[held], tail
    matrix = torch.cat([(shared + own * held[..., None]).flatten(1), tail], 1).double()

    def case(name: str, expected: Tensor, *arguments: Any) -> Case:
        def run(device: torch.device) -> Tensor:
            return getattr(RowSparseUpdates(*_moved(parts, device)), name)(*_moved(arguments, device))

        return f"updates.{name}", run, expected

    yield case("weighted_sum", weights.double() @ matrix, weights)
    yield case("norms", matrix.norm(dim=1))
    yield case("gram", matrix[:3] @ matrix.T, slice(3))
    yield case("trimmed_mean", matrix.sort(0).values[9:-9].mean(0), 9)
    yield case("sign_votes", matrix.sign().sum(0))


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list | tuple):
        return [_moved(part, device) for part in value]
    return value.to(device) if hasattr(value, "to") else value


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
