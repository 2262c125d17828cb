"""The fused trainer on the CPU, a step at a time, so that a loss outside it can add its slopes to each step."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.ops import _extension, ragged
from fedtd_fast.ops.fused.buffers import Recycler
from fedtd_fast.ops.fused.kernels import TrainingCall
from fedtd_fast.ops.fused.packing import LANES, packing_of
from fedtd_fast.ops.network import Network
from fedtd_fast.ops.passes import Pass

# The memory of the jobs that take their steps together, for each thread. It should stay in the last-level cache from
# one step to the next, but each run of jobs pays Python's cost again.
RUN_BYTES = 8 * 2**20


class LossSlopes(NamedTuple):
    """Of a loss, along a step's logits, its hidden units, and each job's squared distance. None stands for zeros."""

    logits: Tensor | None = None
    hidden: Tensor | None = None
    distances: Tensor | None = None


def can_take_steps(network: Network) -> bool:
    """On nodes, with a hidden layer that needs no padding, and no dropout but that of hidden units."""
    return not network.pools and network.kind != "gat" and len(network.stack) > 1 and network.hidden % LANES == 0


class SteppedCall:
    """A training of the task's loss that uploads its last step. Each of `runs()` must take all its steps in turn."""

    def __init__(self, call: TrainingCall, network: Network, workspaces: Recycler) -> None:
        self.call, self.network, self._workspaces = call, network, workspaces
        self._exported = {name: _extension.export(value) for name, value in call.fields.items()}
        self._zeros = torch.zeros(torch.get_num_threads(), call.fields["most_rows"], call.packing.row_width)

    def runs(self) -> list[slice]:
        """Of the jobs, each with about the same memory."""
        words = self.memory_ptr
        limit = min(RUN_BYTES * torch.get_num_threads(), memory.budget() // 8) // 4
        total = int(words[-1])
        each = -(-total // -(-total // max(1, limit)))
        middles = (words[:-1] + words[1:]) // 2
        bounds = ragged.ptr_of((middles // each).unique_consecutive(return_counts=True)[1]).tolist()
        return list(map(slice, bounds, bounds[1:]))

    @functools.cached_property
    def memory_ptr(self) -> Tensor:
        words = torch.empty(len(self.call.fields["clients"]), dtype=torch.long)
        _extension.call("stepped_memory", words, **self._exported)
        return ragged.ptr_of(words)

    def begin(self, run: slice, *, shows_weights: bool = False) -> "Run":
        """To show their weights, the jobs must hold all rows of W₁."""
        words = int(self.memory_ptr[run.stop] - self.memory_ptr[run.start])
        memory.require(4 * words, "The working memory of the largest client")
        costs = self.call.fields["costs"][run]
        own = {
            "jobs_from": run.start,
            "zeros": self._zeros,
            "weights": torch.empty(len(costs), self.call.packing.size) if shows_weights else None,
            "memory_ptr": self.memory_ptr,
            "workspace": self._workspaces.empty(words, device=costs.device),
            "run_order": costs.argsort(descending=True, stable=True) + run.start,
            "run_total_cost": float(costs.sum()),
        }
        first, end = self.call.fields["job_sample_ptr"][[run.start, run.stop]].tolist()
        return Run(self._exported, own, self.network, len(costs), end - first)


class Run:
    """Some jobs, with `rows` nodes in all, between two of their steps."""

    _OPTIONAL = dict.fromkeys(
        ["logits", "hidden", "last_hidden", "logit_slopes", "hidden_slopes", "pulls", "distances", "idle_squares"]
    )

    def __init__(self, training: dict[str, Any], own: dict[str, Any], network: Network, jobs: int, rows: int) -> None:
        self._training, self._network, self._jobs, self._rows = training, network, jobs, rows
        self._fields = self._OPTIONAL | {name: _extension.export(value) for name, value in own.items()}
        self._step, self._weights, self._is_open = 0, own["weights"], False
        self._hidden: Tensor | None = None

    def advance(self, slopes: LossSlopes, dropout_keys: Sequence[int]) -> Pass:
        """Ends any open step with these slopes, and gives the next one's outputs, with a key for each layer."""
        outputs = Pass(torch.empty(self._rows, self._network.classes), torch.empty(self._rows, self._network.hidden))
        self._end_step(slopes, logits=outputs.logits, hidden=outputs.hidden, dropout_keys=list(dropout_keys))
        self._step, self._hidden, self._is_open = self._step + 1, outputs.hidden, True
        return outputs

    @contextmanager
    def stepped_weights(self, slopes: LossSlopes) -> Iterator[Tensor]:
        """Ends the step with these slopes, and lends each job's flat model, which may be changed in place."""
        self._end_step(slopes, begins=False)
        packing, self._is_open = packing_of(self._network, self._weights.device), False
        first, tails = self._weights.split([packing.size - packing.tail_size, packing.tail_size], 1)
        yield (weights := torch.cat([first, packing.unpack_tails(tails)], 1))
        first.copy_(weights[:, : first.shape[1]])
        tails.copy_(packing.pack_tails(weights[:, first.shape[1] :]))

    def finish(self, slopes: LossSlopes) -> None:
        """Ends the last step, and writes the jobs' updates."""
        self._end_step(slopes)

    def squared_distances(self, idle_squares: Tensor | None) -> Tensor:
        """From the received models. `idle_squares` (float64) stands in for each row of W₁ that a job does not hold."""
        distances = torch.empty(self._jobs, dtype=torch.float64)
        self._call(distances=distances, idle_squares=idle_squares)
        return (distances if idle_squares is None else distances + idle_squares.sum()).clamp_(min=0).float()

    def _end_step(self, slopes: LossSlopes, **outputs: Any) -> None:
        logits, hidden, distances = (None if part is None else part.to_dense().contiguous() for part in slopes)
        pulls = None if distances is None else 2 * distances
        self._call(logit_slopes=logits, hidden_slopes=hidden, pulls=pulls, last_hidden=self._hidden, **outputs)

    def _call(self, **fields: Any) -> None:
        usual = {"step": self._step, "ends": self._is_open, "begins": True, "dropout_keys": []}
        _extension.call("train_step", self._training, **self._fields | usual | fields)
