"""A run's defenses, one or several, as the engine and a deployment use them.

The last one's rule aggregates, and each earlier one filters the round. Clients do the work of all of them, and at most
one predicts. What cannot work together is refused.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fedtd_fast import settings
from fedtd_fast.config import Kind
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.defenses import stages as naming
from fedtd_fast.defenses.base import (
    Acts,
    Defense,
    Filtered,
    Local,
    Mechanism,
    Needs,
    Objective,
    Reports,
    Round,
    Setup,
    Verdict,
)
from fedtd_fast.defenses.rule_as_filter import passed_on, sums_whole_updates
from fedtd_fast.errors import InputError
from fedtd_fast.models.layout import Layout
from fedtd_fast.ops.objectives import Term, terms_of
from fedtd_fast.training.hooks import checked_updates, forked, refuse_lost_hooks
from fedtd_fast.updates import Updates

GRANTED = {
    Needs.ATTACKER_COUNT: "attacker_count",
    Needs.ROOT_DATA: "root",
    Needs.VALIDATORS: "validator",
    Needs.NOISE_INPUTS: "noise",
    Needs.TRUE_ATTACKERS: "true_attackers",
}


class Chain:
    """`stages` are the defenses in their order. `predictor` is the one that predicts, or else the last."""

    def __init__(self, stages: Sequence[Defense], names: Sequence[str] | None = None) -> None:
        self.stages = tuple(stages)
        self.names = [type(stage).__name__ for stage in stages] if names is None else list(names)
        self.name, self.keys = "+".join(self.names), naming.keys(self.names)
        self.by_key = dict(zip(self.keys, self.stages, strict=True))
        self.needs: Needs = functools.reduce(operator.or_, (stage.needs for stage in stages))
        self.acts: Acts = functools.reduce(operator.or_, (stage.acts for stage in stages))
        self.kinds: list[Kind] = [kind for kind in stages[0].kinds if all(kind in stage.kinds for stage in stages)]
        self.feature_names: tuple[str, ...] = ()
        for stage in stages:
            refuse_lost_hooks(type(stage))
        predictors = [(name, stage) for name, stage in self._named() if stage.hooks & {"guard", "predict"}]
        if len(predictors) > 1:
            raise self._refusal(f"{predictors[0][0]} and {predictors[1][0]} each have their own way to predict")
        self.predictor = predictors[0][1] if predictors else stages[-1]
        for name, stage in [*self._named()][:-1]:
            if "client_models" in stage.hooks:
                raise self._refusal(f"{name} gives each client a model of its own, so it must come last")

    def __repr__(self) -> str:
        return " + ".join(map(repr, self.stages))

    def __getitem__(self, place: int) -> Defense:
        return self.stages[place]

    def forked(self) -> "Chain":
        """A copy on which rules can be tried, with no effect on this one's history."""
        return Chain([forked(stage) for stage in self.stages], self.names)

    def prepare(self, offered: Setup) -> None:
        """Each stage is given only what it needs of `offered`."""
        for place, (name, stage) in enumerate(self._named()):
            withheld: dict[str, Any] = {field: None for need, field in GRANTED.items() if need not in stage.needs}
            setup = replace(offered, **withheld)
            for earlier in self.stages[:place]:
                setup = earlier.for_later_stage(setup, stage)
            stage.prepare(setup)
            if stage is not self.stages[-1] and "aggregate" in stage.hooks and not sums_whole_updates(stage):
                raise self._refusal(
                    f"the rule of {name} is no weighted sum of whole updates, by the weights in its verdict, so it has "
                    "nothing to pass on and must come last"
                )
        self.objective()

    @property
    def public(self) -> "Defense | Chain":
        """What a user is shown: a single defense as itself."""
        return self if len(self.stages) > 1 else self.stages[0]

    # What is stored

    @property
    def settings(self) -> dict[str, Any]:
        """The `defense.*` settings, without that prefix."""
        return {
            prefix + name: value
            for prefix, stage in self._prefixed(".")
            for name, value in settings.values_of(stage).items()
        }

    @property
    def state(self) -> dict[str, Tensor]:
        return {prefix + name: value for prefix, stage in self._prefixed() for name, value in stage.state.items()}

    @state.setter
    def state(self, tensors: Mapping[str, Tensor]) -> None:
        for stage, own in zip(self.stages, self.by_stage(tensors), strict=True):
            stage.state = own

    # On clients

    @property
    def keeps_previous_model(self) -> bool:
        return any(stage.keeps_previous_model for stage in self.stages)

    @property
    def reads_hidden_units(self) -> bool:
        return Needs.HIDDEN_UNITS in self.needs or any("local_parameters" in stage.hooks for stage in self.stages)

    def training_graphs(self, clients: ClientGraphs) -> ClientGraphs:
        return functools.reduce(lambda graphs, stage: stage.training_graphs(graphs), self.stages, clients)

    def objective(self, asked: Sequence[Term] = ()) -> Objective | None:
        """The stages' terms, and those `asked` for by the `train.*` settings. A term that several want counts once."""
        found = [(name, own) for name, stage in self._named() if (own := stage.objective()) is not None]
        if replacing := next((name for name, own in found if callable(own)), None):
            if asked:
                raise InputError(
                    "train.label_prior and train.class_weights change cross-entropy, "
                    f"but the objective of {replacing} replaces it. See local_loss."
                )
            if len(found) > 1:
                raise self._refusal(f"the objective of {replacing} replaces the loss that another adds to")
            return found[0][1]
        terms = tuple(dict.fromkeys((*(term for _, own in found for term in terms_of(own)), *asked)))
        if len(found) > 1 and len(set(map(type, terms))) < len(terms):
            raise self._refusal("two of its defenses ask for the same term of the loss, with different settings")
        return terms_of(terms) or None

    def broadcast(self) -> dict[str, Tensor]:
        return {prefix + name: own for prefix, stage in self._prefixed() for name, own in stage.broadcast().items()}

    def by_stage(self, tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        """Each stage's part of the state, the reports or the broadcast, under its own names."""
        return [_under(prefix, tensors) for prefix, _ in self._prefixed()]

    def private_parameters(self, layout: Layout) -> list[str]:
        return [name for stage in self.stages for name in layout.named(stage.private_parameters(layout))]

    def wants_outputs(self, *, received: bool) -> bool:
        """Whether a report reads the outputs of the model as received, or else as trained."""
        reporting = (stage.needs for stage in self.stages if Needs.REPORTS in stage.needs)
        return any((Needs.RECEIVED_OUTPUTS in needs) == received for needs in reporting)

    def report(self, local: Callable[[bool], Local], sent: Mapping[str, Tensor]) -> Reports:
        """`local(received)` has the outputs of the model as received, or else as trained. `sent` was broadcast."""
        reports: Reports = {}
        for prefix, stage in self._prefixed():
            if Needs.REPORTS in stage.needs:
                known = replace(local(Needs.RECEIVED_OUTPUTS in stage.needs), sent=_under(prefix, sent))
                own = stage.report(known if Needs.HIDDEN_UNITS in stage.needs else replace(known, hidden=None))
                reports |= {prefix + name: values for name, values in own.items()}
        return reports

    def report_shapes(self) -> dict[str, tuple[int | None, ...]]:
        shapes: dict[str, tuple[int | None, ...]] = {}
        for name, (prefix, stage) in zip(self.names, self._prefixed(), strict=True):
            if Needs.REPORTS in stage.needs and "report" in stage.hooks:
                if (own := stage.report_shapes()) is None:
                    raise InputError(f"{name} must declare report_shapes(), against which replies are checked.")
                shapes |= {prefix + report: shape for report, shape in own.items()}
        return shapes

    def before_upload(self, round: int, clients: Tensor, updates: Updates) -> Updates:
        for name, stage in self._named():
            updates = checked_updates(stage.before_upload(round, clients, updates), updates, f"before_upload of {name}")
        return updates

    # On the server

    @property
    def needs_only_the_sum(self) -> bool:
        return all(stage.needs_only_the_sum for stage in self.stages)

    @property
    def mechanism(self) -> Mechanism | None:
        return next(filter(None, (stage.mechanism() for stage in self.stages)), None)

    @property
    def adds_noise_to_the_sum(self) -> bool:
        """For privacy, which needs it in a round without updates too."""
        return self.mechanism is not None and not self.mechanism.local

    def mean_shares(self, sizes: Tensor) -> Tensor:
        """As in `aggregate`, each stage that weighs passes the updates on times their number and its shares."""
        weighing = [stage for stage in self.stages if "mean_shares" in stage.hooks] or self.stages[-1:]
        return functools.reduce(lambda one, other: one * other * len(sizes), (at.mean_shares(sizes) for at in weighing))

    def aggregate(self, round: Round) -> Verdict:
        """The verdict is on the rows of `round`, whatever the filters made of them."""
        filters: list[tuple[Defense, Filtered]] = []
        left: Round | None = round
        verdict = Verdict(round.model)
        for name, (prefix, stage) in zip(self.names, self._prefixed(), strict=True):
            if left is not None and "filter_round" in stage.hooks:
                filters.append((stage, _filtered(name, prefix, stage, left)))
                left = filters[-1][1].round
            is_last = stage is self.stages[-1]
            if left is None or not (is_last or stage.hooks & {"aggregate", "mean_shares"}):
                continue
            found = stage.aggregate(replace(left, reports=_under(prefix, left.reports)))
            if not isinstance(found, Verdict) or found.model.shape != round.model.shape:
                what = f"a model of shape {tuple(found.model.shape)}" if isinstance(found, Verdict) else repr(found)
                raise InputError(f"the defense {name} returned {what}, not a Verdict on ({len(round.model)},).")
            if is_last or found.restart:
                verdict = found
                break
            filters.append((stage, passed_on(left, found)))
            left = filters[-1][1].round
        self.feature_names = stage.feature_names
        return self._traced_back(verdict, filters, round) if filters else verdict

    def after_aggregate(self, round: int, before: Tensor, after: Tensor) -> Tensor:
        return functools.reduce(lambda model, stage: stage.after_aggregate(round, before, model), self.stages, after)

    def client_models(self) -> Tensor | None:
        return self.stages[-1].client_models()

    def _traced_back(self, verdict: Verdict, filters: list[tuple[Defense, Filtered]], round: Round) -> Verdict:
        """The features are those of the first stage that has any, as long as it saw every row."""
        model, weights, accepted, features = verdict.model, verdict.weights, verdict.accepted, verdict.features
        received = [round, *(filtered.round for _, filtered in filters)]
        for (stage, filtered), before in zip(filters[::-1], received[-2::-1], strict=True):
            assert before is not None
            if filtered.round is None:
                weights = torch.zeros_like(before.sizes, dtype=torch.float64)
                accepted = weights > 0
            else:
                weights = None if weights is None else filtered.sources(weights.double())
                accepted = filtered.accepted if accepted is None else filtered.sources(accepted.double()) != 0
            if accepted is not None and filtered.accepted is not None:
                accepted = accepted & filtered.accepted
            if filtered.features is not None:
                features, self.feature_names = filtered.features, stage.feature_names
            elif features is not None and len(features) != len(before.sizes):
                features = None
            if filtered.added is not None and not verdict.restart:
                model = model + filtered.added
        return Verdict(model, weights, accepted, features, verdict.restart)

    def _named(self) -> Iterator[tuple[str, Defense]]:
        return zip(self.names, self.stages, strict=True)

    def _prefixed(self, separator: str = "/") -> Iterator[tuple[str, Defense]]:
        """A single defense's settings, state and reports keep their own names."""
        prefixes = [key + separator for key in self.keys] if len(self.stages) > 1 else [""]
        return zip(prefixes, self.stages, strict=True)

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"the chain {self.name} cannot work: {reason}.")


def _filtered(name: str, prefix: str, stage: Defense, round: Round) -> Filtered:
    """A filter finds its own reports under their own names, and passes the other stages' on."""
    full_names = {report.removeprefix(prefix): report for report in round.reports}
    found = stage.filter_round(replace(round, reports={own: round.reports[full] for own, full in full_names.items()}))
    if not isinstance(found, Filtered):
        raise InputError(f"filter_round of {name} must return a Filtered, but returned a {type(found).__name__}.")
    if found.round is None:
        return found
    reports = {full_names.get(own, prefix + own): values for own, values in found.round.reports.items()}
    return replace(found, round=replace(found.round, reports=reports))


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): values for name, values in tensors.items() if name.startswith(prefix)}
