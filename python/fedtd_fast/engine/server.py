"""The server's step in a round, for every kind of data, in the simulator and in a deployment alike."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fedtd_fast.defenses.base import Acts, Defense, Reports, Round, Verdict
from fedtd_fast.engine.server_optimizer import ServerOptimizer, State
from fedtd_fast.errors import InputError
from fedtd_fast.models.layout import Layout
from fedtd_fast.updates import Updates


@dataclass(frozen=True)
class Upload:
    """What the round's participants send. `sizes` counts their training samples, and `statistics` has a row of the
    running statistics that each measured."""

    updates: Updates
    sizes: Tensor
    reports: Reports = field(default_factory=dict)
    statistics: Tensor | None = None


@dataclass(frozen=True)
class Decision:
    """`judged` flags the participants whom the verdict covers. In a void round that is nobody, and the model stays."""

    model: Tensor
    verdict: Verdict
    judged: Tensor


class Server:
    """Screens the uploads, has the defense aggregate them, takes the optimiser's step and adopts running statistics.

    `first` is the model that the first round starts from. The columns `private` never change.
    """

    def __init__(
        self, defense: Defense, optimizer: ServerOptimizer, layout: Layout, first: Tensor, private: Tensor | None = None
    ) -> None:
        self._defense, self._private, self._trainable = defense, private, layout.without_statistics().size
        self._first_statistics = first[self._trainable :].clone()
        self._optimizer, self.state = optimizer, State()
        self.notes: list[str] = []
        if Acts.ON_CLIENT_MODELS in defense.acts and not optimizer.takes_aggregate:
            self._optimizer = ServerOptimizer()
            self.notes.append("The server's optimiser was not used: under this defense there is no global model.")

    def step(self, number: int, model: Tensor, ids: Tensor, upload: Upload) -> Decision:
        judged = _finite(upload)
        void = Decision(model, Verdict(model), torch.zeros_like(judged))
        if not judged.any():
            return void
        if not judged.all():
            ids, upload = ids[judged], _only(upload, judged.nonzero().flatten())
        seen, trainable = model[: upload.updates.shape[1]], self._trainable
        verdict = self._defense.aggregate(Round(number, seen, upload.updates, ids, upload.sizes, upload.reports))
        if verdict.model.shape != seen.shape:
            raise InputError(f"the defense returned a model of shape {tuple(verdict.model.shape)}, not ({len(seen)},).")
        weights, statistics, state = verdict.model[:trainable].float(), self._first_statistics, State()
        if not verdict.restart:
            weights, state = self._optimizer.stepped(model[:trainable], weights, self.state)
            statistics = _mean_statistics(model[trainable:], upload, verdict.weights)
        new = torch.cat([weights, statistics])
        if self._private is not None:
            new[self._private] = model[self._private]
        # Finite updates can still overflow in a sum.
        if not all(torch.stack(values.aminmax()).isfinite().all() for values in (new, *state.values())):
            return void
        self.state = state
        return Decision(new, verdict, judged)


def _finite(upload: Upload) -> Tensor:
    finite = upload.updates.norms().isfinite()
    for values in upload.reports.values():
        finite &= values.reshape(len(finite), -1).isfinite().all(1)
    return finite


def _only(upload: Upload, rows: Tensor) -> Upload:
    reports = {name: values[rows] for name, values in upload.reports.items()}
    statistics = None if upload.statistics is None else upload.statistics[rows]
    return Upload(upload.updates.select(rows), upload.sizes[rows], reports, statistics)


def _mean_statistics(present: Tensor, upload: Upload, weights: Tensor | None) -> Tensor:
    """A convex combination of what clients with training data measured, by the verdict's weights if it has any.

    The defense never sets them, since noise, clipping or a flipped sign could make a variance negative.
    """
    if upload.statistics is None or not len(present):
        return present
    measured = upload.statistics.double()
    shares = measured.new_ones(len(measured)) if weights is None else weights.to(measured)
    usable = measured.isfinite().all(1) & (shares > 0) & (upload.sizes > 0)
    return ((shares[usable] / shares[usable].sum()) @ measured[usable]).float() if usable.any() else present
