"""One graph federation's clients, spread over Ray actors that keep their graphs from round to round.

Models travel out and updates back, and kept moments both ways, so that a shard that dies loses nothing. Random numbers
are keyed by client number, so shards change no bit of a native run's result.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
import torch
from torch import Tensor

from fedtd_fast import memory, threads
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.engine.federation import Federation
from fedtd_fast.errors import InputError
from fedtd_fast.ops.schedule import Moments
from fedtd_fast.studies.ray_cluster import Cluster, Surroundings, deaths
from fedtd_fast.tasks.graphs.task import GraphTask
from fedtd_fast.training.phases import Hooks
from fedtd_fast.training.trainer import Outputs, Trainer, Training
from fedtd_fast.updates import Updates
from fedtd_fast.updates.spill_file import Part, in_memory
from fedtd_fast.updates.spilled import join_rows

DEATHS_ALLOWED = 2

Trained = tuple[Part, Outputs | None, Moments | None]


class Shard:
    """The actor. It holds the clients from number `first` on."""

    def __init__(self, surroundings: Surroundings, thread_count: int, budget: int) -> None:
        surroundings.enter()
        self._threads, self._budget = thread_count, budget

    def hold(self, trainer: Trainer, clients: ClientGraphs, first: int) -> None:
        self._trainer, self._clients, self._first = trainer, clients, first

    def train(self, numbers: Tensor, models: Tensor, training: Training) -> Trained:
        """The training's moments, and those returned, have a row for each of `numbers`."""
        ids, sent = numbers - self._first, training.moments
        if sent is not None:
            # The rows of those who do not take part are never touched, so they take no memory.
            whole = (rows.new_empty(len(self._clients), *rows.shape[1:]) for rows in (sent.values, sent.steps))
            training = replace(training, moments=Moments(*whole))
            _put(training.moments, ids, sent)
        with threads.limited_to(self._threads), memory.limited_to(self._budget):
            updates, outputs = self._trainer.train(self._clients, ids, models, training, numbers)
        return in_memory(updates), outputs, _take(training.moments, ids)


class Shards:
    """The actors, which serve one federation after another. `federation` builds one that trains on them."""

    def __init__(self, cluster: Cluster, count: int, budget: int) -> None:
        if count > cluster.slots:
            raise InputError(f"shards is {count}, but the Ray cluster has room for {cluster.slots} workers.")
        remote = ray.remote(**cluster.resources)(Shard)
        self._start: Callable[[], Any] = lambda: remote.remote(
            cluster.surroundings, cluster.resources["num_cpus"], budget
        )
        self.actors = [self._start() for _ in range(count)]

    def federation(self, config: Config) -> Federation:
        federation = Federation(config)
        task = federation.task
        if not isinstance(task, GraphTask):
            raise InputError("only graph federations can be sharded. Leave out `--shards` to spread the cells.")
        # A method's own loss may keep state, which would stay behind on the actors.
        if callable(task.defense.objective()) or any(map(Hooks.names_of, (*task.defense.stages, federation.attack))):
            task.engine_reason = "not sharded, since the defense or the attack has a loss of its own"
        elif isinstance(config.model, str) and ".py:" in config.model:
            task.engine_reason = "not sharded, since workers cannot import a model from a file"
        else:
            task.trainer = ShardedTrainer(task.trainer, self, config.clients)
            task.engine_reason = f"clients sharded over {len(self.actors)} Ray workers"
        return federation

    def replace(self, index: int) -> None:
        ray.kill(self.actors[index])
        self.actors[index] = self._start()

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)


class ShardedTrainer:
    """Sends the federation's local training to the shards. Prediction and the server's own training stay here."""

    def __init__(self, local: Trainer, shards: Shards, clients: int) -> None:
        self.name, self.update_bytes, self.run = local.name, local.update_bytes, local.run
        self._local, self._shards, count = local, shards, len(shards.actors)
        self._stored_trainer = ray.put(local)
        self._bounds = [clients * index // count for index in range(count + 1)]
        self._held: list[ClientGraphs | None] = [None] * count

    @property
    def moments_width(self) -> int:
        return self._local.moments_width

    def train(
        self, clients: ClientGraphs, ids: Tensor, models: Tensor, training: Training, numbers: Tensor | None = None
    ) -> tuple[Updates, Outputs | None]:
        if len(clients) != self._bounds[-1] or numbers is not None or not bool((ids.diff() > 0).all()):
            return self._local.train(clients, ids, models, training, numbers)
        cuts = torch.searchsorted(ids, ids.new_tensor(self._bounds)).tolist()
        runs = {shard: slice(*run) for shard, run in enumerate(itertools.pairwise(cuts)) if run[0] < run[1]}

        def submit(shard: int) -> list[Any]:
            # Clones, because pickling a view copies all that it is a view of.
            starts = (models[runs[shard]] if len(models) > 1 else models).clone()
            sent, own = self._send(shard, clients), replace(training, moments=_take(training.moments, ids[runs[shard]]))
            return [*sent, self._shards.actors[shard].train.remote(ids[runs[shard]].clone(), starts, own)]

        submitted = {shard: submit(shard) for shard in runs}
        parts = [self._fetch(shard, calls, submit) for shard, calls in submitted.items()]
        for run, (_, _, moments) in zip(runs.values(), parts, strict=True):
            _put(training.moments, ids[run], moments)
        outputs = [outputs for _, outputs, _ in parts if outputs]
        return join_rows([updates for updates, _, _ in parts]), Outputs.joined(outputs) if outputs else None

    def _send(self, shard: int, clients: ClientGraphs) -> list[Any]:
        """Only if the shard is new or an attack has changed the graphs."""
        if self._held[shard] is clients:
            return []
        first, stop = self._bounds[shard : shard + 2]
        self._held[shard], own = clients, clients.select(torch.arange(first, stop, device=clients.device))
        return [self._shards.actors[shard].hold.remote(self._stored_trainer, own, first)]

    def _fetch(self, shard: int, calls: list[Any], submit: Callable[[int], list[Any]]) -> Trained:
        for _ in range(DEATHS_ALLOWED + 1):
            try:
                return ray.get(calls)[-1]
            except deaths():
                self._shards.replace(shard)
                self._held[shard] = None
                calls = submit(shard)
        raise InputError(f"a Ray worker died {DEATHS_ALLOWED + 1} times in one round, perhaps for lack of memory.")


def _take(moments: Moments | None, ids: Tensor) -> Moments | None:
    return None if moments is None else Moments(moments.values[ids], moments.steps[ids])


def _put(moments: Moments | None, ids: Tensor, rows: Moments | None) -> None:
    if moments is not None and rows is not None:
        moments.values[ids], moments.steps[ids] = rows.values, rows.steps
