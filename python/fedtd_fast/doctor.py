"""What is installed, and whether each kernel agrees with its reference on this machine's processor and GPUs."""

import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import ops, seeds
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.engine.graphs.native_trainer import NativeTrainer
from fedtd_fast.engine.graphs.torch_trainer import TorchTrainer
from fedtd_fast.engine.graphs.trainer import Lesson, Trainer
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops import _extension, reference
from fedtd_fast.ops.devices import choose_device, cuda_obstacle
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import EnergyShift, Schedule

TOLERANCE = 1e-4
"""The largest error allowed, as a share of the largest value of the reference."""

_PACKAGES = ("fedtd-fast", "torch", "torch-geometric", "numpy", "scipy", "scikit-learn", "numba", "ray", "flwr")
# One node, either side of a warp, and more than a block's threads.
_CLIENT_SIZES = (1, 31, 33, 300)
_NETWORK = Network("gcn", features=23, hidden=32, classes=5, dropout=0)
# Under L2 decay no gradient is pure rounding error, which Adam would turn into a whole step.
_SCHEDULE = Schedule(steps=2, optimizer="adam", weight_decay=0.1)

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
            return getattr(ops, name)(*_moved(arguments, device))

        return name, run, getattr(reference, name)(*arguments)

    yield case("clustering", graphs)
    yield case("pagerank", graphs)
    yield case("neighbor_degree_std", graphs)
    yield case("pairwise_cosine", rows)
    yield case("virtual_degrees", rows, homophily, 0.1)
    yield case("dct2", rows)

    nodes = graphs.num_nodes
    x = rng.standard_normal((nodes, _NETWORK.features), "float32") * (rng.random((nodes, _NETWORK.features)) < 0.2)
    shapes = (_NETWORK.features, 32), (32,), (32, 5), (5,)
    weights = [torch.from_numpy(rng.standard_normal(shape, "float32")) for shape in shapes]
    yield case("perturbation_energies", graphs, torch.from_numpy(x), weights)
    labels = torch.from_numpy(rng.integers(_NETWORK.classes, size=nodes)).int()
    roles = torch.full((nodes,), Role.TRAIN, dtype=torch.uint8)
    yield from _network_cases(ClientGraphs(graphs, Features.from_matrix(x), labels, roles))


def _network_cases(clients: ClientGraphs) -> Iterator[Case]:
    module = GraphNet(_NETWORK, seeds.torch_rng(0, "doctor"))
    layout = Layout.of(module, _NETWORK.classes)
    model, ids = layout.flatten(module)[None], torch.arange(len(clients))
    native, by_autograd = NativeTrainer(_NETWORK), TorchTrainer(module, layout)

    def trained(trainer: Trainer, objective: EnergyShift | None, device: torch.device) -> Tensor:
        lesson = Lesson(0, 1, _SCHEDULE, objective)
        updates, _ = trainer.train(clients.to(device), ids.to(device), model.to(device), lesson)
        return model.to(device) + updates.weighted_sum(torch.full((len(ids),), 1 / len(ids), device=device))

    for name, objective in (("train and average", None), ("train with L_ESC", EnergyShift())):
        yield name, partial(trained, native, objective), trained(by_autograd, objective, clients.device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, list | tuple):
        return [_moved(part, device) for part in value]
    return value.to(device) if hasattr(value, "to") else value


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
