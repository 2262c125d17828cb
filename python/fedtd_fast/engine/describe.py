"""What a saved model must say about itself."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedtd_fast.data.client_graphs import GraphFederation
from fedtd_fast.data.client_samples import SampleFederation
from fedtd_fast.defenses.base import Defense
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.models import guards
from fedtd_fast.models.model_file import Architecture, Description, Preparation

GRAPH_PREPARATION = ("data.binarize", "data.row_normalize", "data.row_length")
DIFFERS = "The saved model does not give the run's predictions:"


class Describer:
    """Keeps the few facts about the data that a description needs."""

    def __init__(self, data: GraphFederation | SampleFederation) -> None:
        self._kind, self._classes, self._features = data.kind, list(data.class_names), list(data.feature_names)
        self._on_graphs = isinstance(data, GraphFederation)
        if isinstance(data, GraphFederation):
            self._shape = [data.clients.features.width]
            binarize, normalize, length = (data.settings.get(name, 0) for name in GRAPH_PREPARATION)
            self._preparation = Preparation(bool(binarize), bool(normalize), row_length=length)
        else:
            self._shape = list(data.clients.inputs.shape[1:])
            mean, std = (part.flatten().tolist() for part in (data.clients.mean, data.clients.std))
            self._preparation = Preparation(mean=mean, std=std)

    def describe(self, config: Mapping[str, Any], defense: Chain, private: bool) -> Description:
        """`config` is the resolved one."""
        return Description(
            self._kind,
            Architecture(config["model"], _section(config, "model"), self._shape),
            self._classes,
            self._features,
            self._preparation,
            described_guard(defense.predictor) if self._on_graphs else None,
            [*self._caveats(config, defense, private)],
            config["dataset"],
            _section(config, "data"),
        )

    def _caveats(self, config: Mapping[str, Any], defense: Chain, private: bool) -> Iterator[str]:
        if method := config["set"].get("train.personalize") or (private and defense.name):
            yield f"{DIFFERS} under {method} clients use models of their own, and it is the global one."
        elif self._on_graphs or defense.client_models() is not None:
            yield from caveats_of(defense)


def described_guard(defense: Defense) -> dict[str, Any] | None:
    guard = defense.guard()
    return guards.describe(guard) if guard is not None and _is_restorable(guard) else None


def predicts_by_own_rule(defense: Defense) -> bool:
    """Whether `described_guard` falls short of how the defense predicts."""
    return "predict" in defense.hooks or not _is_restorable(defense.guard())


def caveats_of(defense: Chain) -> Iterator[str]:
    if defense.client_models() is not None:
        yield f"{DIFFERS} under {defense.name} each client has a model of its own, and it is their mean."
    elif predicts_by_own_rule(defense.predictor):
        yield f"{DIFFERS} {defense.name} predicts by a rule of its own, which the file does not hold."


def saving_notes(description: Description) -> list[str]:
    """For whoever is about to use the saved file."""
    steps = ["its guard"] * (description.guard is not None)
    steps += ["binary features"] * description.preparation.binarize
    steps += ["the normalisation of rows"] * description.preparation.row_normalize
    steps += [f"rows scaled to length {description.preparation.row_length:g}"] * bool(
        description.preparation.row_length
    )
    bare = (
        f"The saved weights give the run's predictions only with {' and '.join(steps)}. `fedtd predict` and "
        "`load_model` see to that; a plain `load_state_dict` does not."
    )
    return description.caveats + [bare] * bool(steps)


def _is_restorable(guard: guards.Guard | None) -> bool:
    """A guard of the user's own is code, which a file never holds."""
    return guard is None or type(guard) in guards.GUARDS.values()


def _section(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    return {key.partition(".")[2]: value for key, value in config["set"].items() if key.startswith(f"{name}.")}
