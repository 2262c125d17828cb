"""Trains all clients in one call of the fused kernel."""

import weakref

from torch import Tensor

from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.ops.fused.batch import Batch
from fedtd_fast.ops.fused.kernels import FusedNetwork, Jobs, Prediction, Trained, TrainingCall
from fedtd_fast.ops.fused.reach import features_that_reach
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.objectives import terms_of
from fedtd_fast.training.trainer import Outputs, Training
from fedtd_fast.updates import RowSparseUpdates, Updates


class NativeTrainer:
    name = "native"

    def __init__(self, network: Network) -> None:
        self._fused = FusedNetwork(network)
        self._batches: weakref.WeakKeyDictionary[ClientGraphs, dict[int, Batch]] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[Network]]:
        """A copy for another process leaves the caches behind."""
        return NativeTrainer, (self._fused.network,)

    @property
    def moments_width(self) -> int:
        return self._fused.moments_width

    def update_bytes(self, clients: ClientGraphs, ids: Tensor, models: Tensor, training: Training) -> Tensor:
        assert not callable(training.objective)
        network = self._fused.network
        rows = self._fused.rows_held(
            Jobs(self._batch(clients, training), ids, models), training.schedule, training.objective
        )
        return 4 * (network.size - network.features * network.row_width) + 4 * (network.row_width + 1) * rows

    def train(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, training: Training, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        return results_of(self._fused.run(self.prepare(clients, ids, models, training, numbers)), training)

    def prepare(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, training: Training, numbers: Tensor | None
    ) -> TrainingCall:
        assert not callable(training.objective)
        call = self._fused.prepare(
            Jobs(self._batch(clients, training), ids, models, training.seed, training.round, numbers),
            clients.labels,
            clients.roles,
            training.schedule,
            training.objective,
            logits=training.outputs,
            hidden=training.hidden,
            moments=training.moments,
            all_rows="after_local_step" in training.hook_names,
        )
        if training.task_loss:
            call.fields.update(training.task_loss(clients).kernel_fields(training))
        return call

    def run(self, clients: ClientGraphs, ids: Tensor, models: Tensor, *, hidden: bool = False) -> Outputs:
        return _outputs(self._fused.predict(Jobs(self._batch(clients), ids, models), hidden=hidden))

    def _batch(self, clients: ClientGraphs, training: Training | None = None) -> Batch:
        """For a training that reads only the outputs of labelled nodes, without the features that cannot reach them."""
        read = 0
        if training and clients.member_ptr is None and not _reads_all_nodes(training):
            read = Role.TRAIN | (Role.VALIDATION if training.schedule.upload == "best" else 0)
        batches = self._batches.setdefault(clients, {})
        if read not in batches:
            network, graph, features = self._fused.network, clients.graph, clients.features
            if read:
                features = features_that_reach(clients.has_role(read), network, graph, features)
            batches[read] = Batch(graph, features, clients.member_ptr)
        return batches[read]


def _reads_all_nodes(training: Training) -> bool:
    by_terms = any(term.reads_all_nodes for term in terms_of(training.objective))
    return bool(training.outputs or "local_loss" in training.hook_names or training.task_loss or by_terms)


def results_of(trained: Trained, training: Training) -> tuple[Updates, Outputs | None]:
    whole = trained.tails.new_ones(len(trained.tails))
    parts = trained.shared, whole, trained.row_ptr, trained.row_ids, trained.rows, trained.tails
    return RowSparseUpdates(*parts, trusted=True), _outputs(trained.prediction) if training.outputs else None


def _outputs(prediction: Prediction) -> Outputs:
    assert prediction.logits is not None
    return Outputs(prediction.logits, prediction.hidden)
