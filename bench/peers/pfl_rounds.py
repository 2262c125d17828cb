"""pfl's federated averaging, on our clients' images and from our first model."""

import contextlib
import functools
import io
from collections.abc import Callable

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn


class Classifier(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def loss(self, inputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(inputs), labels)

    def metrics(self, inputs: Tensor, labels: Tensor) -> dict:
        return {}


def train(
    layers: nn.Module,
    clients: list[tuple[Tensor, Tensor]],
    cohort: int,
    epochs: int,
    rounds: int,
    tick: Callable[[Callable[[], Tensor]], None],
) -> None:
    """Calls `tick` before the first round and after each. pfl shuffles nothing, so a client's batches stay the same."""
    rng = np.random.default_rng(0)
    draws = (int(client) for _ in range(rounds) for client in rng.choice(len(clients), cohort, replace=False))
    users = FederatedDataset(lambda client: Dataset(clients[client]), lambda: next(draws, 0))

    def flat() -> Tensor:
        return nn.utils.parameters_to_vector(layers.parameters()).detach()

    class Ticks(TrainingProcessCallback):
        def on_train_begin(self, *, model):
            tick(flat)
            return Metrics()

        def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
            tick(flat)
            return False, Metrics()

    local, central = functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.SGD(layers.parameters(), lr=1)
    with contextlib.redirect_stdout(io.StringIO()):
        FederatedAveraging().run(
            NNAlgorithmParams(rounds, evaluation_frequency=rounds, train_cohort_size=cohort, val_cohort_size=None),
            SimulatedBackend(training_data=users, val_data=None),
            PyTorchModel(Classifier(layers), local, central),
            NNTrainHyperParams(local_num_epochs=epochs, local_learning_rate=0.01, local_batch_size=64),
            NNEvalHyperParams(local_batch_size=None),
            callbacks=[Ticks()],
        )
