"""The fused trainer against autograd on a tiny case, which a GPU must pass before `auto` chooses it."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops import Graphs, devices, ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import TRIAL_TERMS, Schedule, Term
from fedtd_fast.training.graphs.native_trainer import NativeTrainer
from fedtd_fast.training.graphs.torch_trainer import TorchTrainer
from fedtd_fast.training.trainer import Trainer, Training

TOLERANCE = 1e-4
"""The largest error allowed, as a share of the largest value of the reference."""

# On a GPU the first gets one block, and the second several.
_CLIENT_SIZES = (3, 40)
_NETWORK = Network("gcn", features=23, hidden=32, classes=5, dropout=0)
# Under L2 decay no gradient is pure rounding error, which Adam would turn into a whole step.
_SCHEDULE = Schedule(steps=2, optimizer="adam", weight_decay=0.1)

# A kernel's name, how to run it on a device, and its reference answer.
Case = tuple[str, Callable[[torch.device], Tensor], Tensor]


def choose_trusted_device(name: str, *, is_small: bool = False) -> tuple[torch.device, str]:
    """As `devices.choose_device`. A GPU that was asked for by name is taken at the user's word."""
    device, reason = devices.choose_device(name, is_small=is_small)
    if name == "auto" and device.type != "cpu" and (fault := trainer_fault(device)):
        return torch.device("cpu"), f"{reason}, but the trainer failed its trial there ({fault}): run `fedtd doctor`"
    return device, reason


@functools.cache
def trainer_fault(device: torch.device) -> str | None:
    for case in trainer_cases(random_clients(_CLIENT_SIZES)):
        if not (found := check(case, device))["passed"]:
            return found["failure"].splitlines()[0] if found["failure"] else f"an error of {found['error']:.1e}"
    return None


def check(case: Case, device: torch.device) -> dict[str, Any]:
    kernel, run, expected = case
    found = {"kernel": kernel, "device": str(device), "tolerance": TOLERANCE}
    try:
        error = (run(device).cpu().double() - expected).abs().max() / expected.abs().max()
    except RuntimeError as failure:
        return found | {"error": None, "passed": False, "failure": str(failure) or repr(failure)}
    if not error.isfinite():
        return found | {"error": None, "passed": False, "failure": "the result is not finite"}
    return found | {"error": float(error), "passed": float(error) <= TOLERANCE, "failure": None}


def random_clients(sizes: Sequence[int]) -> ClientGraphs:
    rng, ptr = seeds.numpy_rng(0, "trial"), ragged.ptr_of(torch.tensor(sizes))
    pairs = [first + rng.integers(size, size=(2, 4 * size)) for first, size in zip(ptr.tolist(), sizes, strict=False)]
    shape = sum(sizes), _NETWORK.features
    graphs = Graphs.from_edge_index(torch.cat([torch.from_numpy(part) for part in pairs], 1), shape[0], ptr)
    x = rng.standard_normal(shape, "float32") * (rng.random(shape) < 0.2)
    labels = torch.from_numpy(rng.integers(_NETWORK.classes, size=shape[0])).int()
    return ClientGraphs(graphs, Features.from_matrix(x), labels, torch.full(shape[:1], Role.TRAIN, dtype=torch.uint8))


def trainer_cases(clients: ClientGraphs) -> Iterator[Case]:
    module = GraphNet(_NETWORK, seeds.torch_rng(0, "trial"))
    layout = Layout.of(module, _NETWORK.classes)
    model, ids = layout.flatten(module)[None], torch.arange(len(clients))
    native, by_autograd = NativeTrainer(_NETWORK), TorchTrainer(module, layout)

    def trained(trainer: Trainer, objective: Term | None, device: torch.device) -> Tensor:
        training = Training(0, 1, _SCHEDULE, objective)
        updates, _ = trainer.train(clients.to(device), ids.to(device), model.to(device), training)
        return model.to(device) + updates.weighted_sum(torch.full((len(ids),), 1 / len(ids), device=device))

    for name, objective in {"train and average": None, **TRIAL_TERMS}.items():
        yield name, functools.partial(trained, native, objective), trained(by_autograd, objective, clients.device)
