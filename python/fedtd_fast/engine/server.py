"""The server's step in a round, for every kind of data, in the simulator and in a deployment alike."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fedtd_fast.defenses.base import Acts, Defense, Reports, Round, Verdict
from fedtd_fast.errors import InputError
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.mirror import all_on_host
from fedtd_fast.training.server_optimizer import ServerOptimizer, State
from fedtd_fast.updates import Updates


@dataclass(frozen=True)
class Upload:
    """What the round's participants send. `sizes` counts their training samples, and `statistics` has a row of the
    running statistics that each measured.

    With `folded`, `updates` has one row: the mean of the updates that it flags. The others were not finite.
    """

    updates: Updates
    sizes: Tensor
    reports: Reports = field(default_factory=dict)
    statistics: Tensor | None = None
    folded: Tensor | None = None


@dataclass(frozen=True)
class Decision:
    """`judged` flags the participants whom the verdict covers. In a void round that is nobody, and the model stays.

    `judged` and the verdict's weights and flags may already be on the host.
    """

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
        if upload.folded is not None:
            return self._of_mean(number, model, ids, upload, upload.folded)
        rule = getattr(self._defense.aggregate, "__func__", None)
        if rule is Defense.aggregate or getattr(rule, "is_plain_sum", False):
            remembered = dict(self._defense.state)
            if decision := self._unscreened(number, model, ids, upload):
                return decision
            self._defense.state = remembered
        return self._screened(number, model, ids, upload)

    def _of_mean(self, number: int, model: Tensor, ids: Tensor, upload: Upload, folded: Tensor) -> Decision:
        """FedAvg's step is that of a single client who uploads the mean."""
        if folded.any():
            statistics = _mean_statistics(model[self._trainable :], upload, folded)[None]
            mean = Upload(upload.updates, upload.sizes.new_ones(1), statistics=statistics)
            if (decision := self._screened(number, model, ids[:1], mean)).judged.all():
                weights = torch.ones(int(folded.sum()))
                return Decision(decision.model, replace(decision.verdict, weights=weights / len(weights)), folded)
        return Decision(model, Verdict(model), torch.zeros_like(folded))

    def _unscreened(self, number: int, model: Tensor, ids: Tensor, upload: Upload) -> Decision | None:
        """A finite sum with positive weights shows that every update was finite, which spares a pass over them.

        A GPU is waited for once, when all of the round's work is queued. None if anything may not have been finite.
        """
        new, verdict, state = self._proposal(number, model, ids, upload)
        assert verdict.weights is not None
        shown = [new, *state.values(), *upload.reports.values()]
        shown += [] if verdict.features is None else [verdict.features]
        shown += [] if self._private is None and len(new) == self._trainable else [verdict.model]
        flags = [] if verdict.accepted is None else [verdict.accepted]
        weights, *rest = all_on_host(verdict.weights, *flags, *(values.sum() for values in shown))
        accepted = rest.pop(0) if flags else None
        if not ((weights > 0) if accepted is None else (weights > 0) | ~accepted).all():
            return None
        if not all(map(math.isfinite, rest)):
            return None
        self.state = state
        verdict = replace(verdict, weights=weights, accepted=accepted)
        return Decision(new, verdict, torch.ones(len(ids), dtype=torch.bool))

    def _screened(self, number: int, model: Tensor, ids: Tensor, upload: Upload) -> Decision:
        judged = _finite(upload)
        void = Decision(model, Verdict(model), torch.zeros_like(judged))
        if not judged.any():
            return void
        if not judged.all():
            ids, upload = ids[judged], _only(upload, judged.nonzero().flatten())
        new, verdict, state = self._proposal(number, model, ids, upload)
        # Finite updates can still overflow in a sum.
        if not all(torch.stack(values.aminmax()).isfinite().all() for values in (new, *state.values())):
            return void
        self.state = state
        return Decision(new, verdict, judged)

    def _proposal(self, number: int, model: Tensor, ids: Tensor, upload: Upload) -> tuple[Tensor, Verdict, State]:
        """The new model, the verdict, and the optimiser's new state."""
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
        return new, verdict, state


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
