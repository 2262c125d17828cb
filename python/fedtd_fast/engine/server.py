"""The server's step in a round, for every kind of data, in the simulator and in a deployment alike."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedtd_fast.defenses.base import Acts, Reports, Round, Verdict
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.mirror import all_on_host, positions
from fedtd_fast.training.server_optimizer import ServerOptimizer, State
from fedtd_fast.updates import Updates


@dataclass(frozen=True)
class Sum:
    """Of the updates that `finite` (on the host) flags, each times its entry of `shares`."""

    values: Tensor
    shares: Tensor
    finite: Tensor


@dataclass(frozen=True)
class Upload:
    """What the round's `clients` send. `sizes` counts their training samples, and `statistics` has a row of the
    running statistics that each measured.

    With a `total`, the server reads that and not `updates`, which may then be None.
    """

    clients: Tensor
    sizes: Tensor
    updates: Updates | None
    reports: Reports = field(default_factory=dict)
    statistics: Tensor | None = None
    total: Sum | None = None


@dataclass(frozen=True)
class Decision:
    """`judged` flags the participants whom the verdict covers. In a void round that is nobody, and the model stays
    but for any noise that privacy needs.

    `judged` and the verdict's weights and flags are on the host.
    """

    model: Tensor
    verdict: Verdict
    judged: Tensor


class Server:
    """Screens the uploads, has the defense aggregate them, takes the optimiser's step and adopts running statistics.

    `first` is the model that the first round starts from. The columns `private` never change.
    """

    def __init__(
        self, defense: Chain, optimizer: ServerOptimizer, judged: Layout, first: Tensor, private: Tensor | None = None
    ) -> None:
        self._defense, self._private = defense, private
        self._width, self._trainable = judged.size, judged.without_statistics().size
        self._first_statistics = first[self._trainable :].clone()
        self._optimizer, self.state = optimizer, State()
        self.notes: list[str] = []
        if Acts.ON_CLIENT_MODELS in defense.acts and not optimizer.takes_aggregate:
            self._optimizer = ServerOptimizer()
            self.notes.append("The server's optimiser was not used: under this defense there is no global model.")

    def step(self, number: int, model: Tensor, upload: Upload) -> Decision:
        judged = finite_rows(upload) if upload.total is None else upload.total.finite
        void = Decision(model, Verdict(model), torch.zeros_like(judged))
        if not (judged.any() or self._defense.adds_noise_to_the_sum):
            return void
        rows = slice(None) if judged.all() else positions(judged, model.device)
        seen, trainable = model[: self._width], self._trainable
        verdict = self._verdict(number, seen, upload, rows) if judged.any() else Verdict(seen)
        weights, statistics, state = verdict.model[:trainable].float(), self._first_statistics, State()
        if not verdict.restart:
            aggregate = self._defense.after_aggregate(number, seen, verdict.model)[:trainable].float()
            weights, state = self._optimizer.stepped(model[:trainable], aggregate, self.state)
            measured = None if upload.statistics is None else upload.statistics[rows]
            statistics = _mean_statistics(model[trainable:], measured, verdict.weights)
        new = torch.cat([weights, statistics])
        if self._private is not None:
            new[self._private] = model[self._private]
        # Finite updates can still overflow in a sum. A GPU is waited for once, for this and for the verdict.
        extremes = torch.stack([end for values in (new, *state.values()) for end in values.aminmax()])
        given = {name: own for name in ("weights", "accepted") if (own := getattr(verdict, name)) is not None}
        extremes, *on_host = all_on_host(extremes, *given.values())
        if not extremes.isfinite().all():
            return void
        self.state = state
        return Decision(new, replace(verdict, **dict(zip(given, on_host, strict=True))), judged)  # type: ignore[arg-type]

    def _verdict(self, number: int, model: Tensor, upload: Upload, rows: Tensor | slice) -> Verdict:
        if upload.total is not None:
            return Verdict(model + upload.total.values, upload.total.shares)
        assert upload.updates is not None
        round = Round(number, model, upload.updates, upload.clients, upload.sizes, upload.reports)
        return self._defense.aggregate(round if isinstance(rows, slice) else round.select(rows))


def finite_rows(upload: Upload) -> Tensor:
    if upload.updates is None or not len(upload.clients):
        return torch.zeros(len(upload.clients), dtype=torch.bool)
    finite = upload.updates.norms().isfinite()
    for values in upload.reports.values():
        finite &= values.reshape(len(finite), -1).isfinite().all(1)
    return all_on_host(finite)[0]


def _mean_statistics(present: Tensor, measured: Tensor | None, weights: Tensor | None) -> Tensor:
    """A convex combination of what the clients measured, by the verdict's weights if it has any.

    The defense never sets them, since noise, clipping or a flipped sign could make a variance negative.
    """
    if measured is None or not len(present):
        return present
    measured = measured.double()
    shares = measured.new_ones(len(measured)) if weights is None else weights.to(measured)
    usable = measured.isfinite().all(1) & (shares > 0)
    return ((shares[usable] / shares[usable].sum()) @ measured[usable]).float() if usable.any() else present
