"""Opens what earlier releases stored. A default that changes gets a row in `CHANGED`, a deleted setting one in
`DELETED`, and a method that no setting can make what it was one in `REVISED`.

Two builds wrote format 1, and both called themselves 0.1.0. The later one added the option `defaults` to its configs.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fedtd_fast.errors import InputError

# Of results, configs, models, checkpoints and studies.
FORMAT_VERSION = 2
# A config's options and dotted settings, side by side.
Options = Mapping[str, Any]


def always(saved: Options) -> bool:
    return True


def on_nodes(saved: Options) -> bool:
    on_graphs = "data.test_split" in saved or "train.upload" in saved
    return "data.largest_component" in saved or (on_graphs and "train.batch_size" not in saved)


def off_nodes(saved: Options) -> bool:
    return not on_nodes(saved)


def on_samples(saved: Options) -> bool:
    return "train.batched" in saved


def off_images(saved: Options) -> bool:
    """A folder of images has always kept its own split."""
    return "data.train_share" in saved or "data.label_column" in saved


def earlier_build(saved: Options) -> bool:
    return saved.get("defaults", 1) == 1


def later_build(saved: Options) -> bool:
    return not earlier_build(saved)


# A defense is known by its saved settings. So its subclasses count, and a defense put in afterwards does not.
def under_fedtd(saved: Options) -> bool:
    return "defense.esc_weight" in saved


def under_guard(saved: Options) -> bool:
    return "defense.median_head" in saved


def under_ugba(saved: Options) -> bool:
    return saved.get("attack") == "ugba" or saved.keys() >= {"attack.similarity", "attack.similarity_weight"}


def under_opt_gdba(saved: Options) -> bool:
    return saved.get("attack") == "opt-gdba"


def with_a_generator(saved: Options) -> bool:
    return "attack.generator_width" in saved and saved.get("attack.features") != "fixed"


def with_clustered_victims(saved: Options) -> bool:
    return saved.get("attack.victims") == "cluster"


Condition = Callable[[Options], bool]


@dataclass(frozen=True)
class Changed:
    """A config of format 1 that lacks `setting`, and meets all of `where`, ran as it now does with `was`.

    The row is passed over in a run that has no such setting.
    """

    setting: str
    was: Any
    where: tuple[Condition, ...] = ()


CHANGED = [
    Changed("attack.count_target", True, (on_nodes,)),
    Changed("attack.count_target", False, (off_nodes,)),
    Changed("data.split", "random", (off_images,)),
    Changed("data.copies", "apart"),
    Changed("train.optimizer", "adamw", (earlier_build, on_nodes)),
    Changed("train.attacker_draw", "floor", (earlier_build, on_samples)),
    Changed("train.test_nodes", "isolated", (on_nodes,)),
    Changed("defense.softening", 0.01, (earlier_build, under_fedtd)),
    Changed("defense.esc_step", 1.0, (earlier_build, under_fedtd)),
    Changed("defense.esc_ramp", 0, (earlier_build, under_fedtd)),
    Changed("defense.bias", 0.0, (earlier_build, under_fedtd)),
    Changed("defense.trust", 8.0, (earlier_build, under_guard)),
    Changed("defense.calibrate", False, (earlier_build, under_guard)),
    Changed("defense.jury", False, (under_guard,)),
    Changed("defense.own_votes", 0.0, (under_guard,)),
    Changed("attack.start_length", 0.0, (under_ugba,)),
    Changed("attack.generator_steps", 400, (under_ugba,)),
    Changed("attack.retrain_every", 1, (under_opt_gdba,)),
    Changed("attack.generator_steps", 1, (under_opt_gdba,)),
]
# Each setting that is gone, with the configs in which it was ours.
DELETED: dict[str, Condition] = {"defense.detect": under_guard} | {
    f"defense.{name}": under_fedtd
    for name in (
        *("edge_drop", "edge_add", "feature_drop", "esc_features", "esc_units"),
        *("quantiles", "estimate_size", "self_links", "topology_norm"),
    )
}
REVISED: dict[str, Condition] = {
    "UGBA's generator trains in batches": under_ugba,
    "victims are clustered by a GCN that trains for fewer steps": with_clustered_victims,
    "a trigger trains in another way on dense features, or on more than 4,096 nodes": with_a_generator,
}

# What the earlier build wrote into every config.
_SAVED_OPTIONS = {
    *("dataset", "partition", "clients", "malicious", "participation", "model", "attack", "defense", "rounds"),
    *("local_epochs", "seed", "protocol", "eval_every", "device", "engine", "keep_features"),
}
_SAVED_ON_ALL_DATA = {
    *("partition.overlap", "train.learning_rate", "train.weight_decay"),
    *("attack.target", "attack.first_round", "attack.scale", "attack.report"),
}
_SAVED_ON_GRAPHS = {
    *("data.largest_component", "data.row_normalize", "data.train_share", "data.validation_share", "data.test_share"),
    *("data.rounding", "data.test_split", "data.shared_roles", "train.optimizer", "train.upload"),
}
_SAVED_ON_SAMPLES = {
    *("train.momentum", "train.batch_size", "train.batched", "train.judge_statistics", "train.warmup_rounds"),
    *("train.validation_share", "train.ditto_lambda"),
}
_UNKNOWN_TO_IT = {"train.label_prior", "train.class_weights", "train.server_optimizer"}


@dataclass(frozen=True)
class Upgrade:
    """For a config of format 1: `values` for the settings that it lacks, those of its own that are `deleted`, and how
    its methods have been `revised`."""

    values: dict[str, Any]
    deleted: list[str]
    revised: list[str]

    def warnings(self, used: Options) -> list[str]:
        """`used` holds the run's settings."""
        filled = ", ".join(f"{name}={_typed(value)}" for name, value in self.values.items() if name in used)
        kept = (
            f"This config was saved by fedtd-fast 0.1.0, so settings that it lacks have their values of then: {filled}."
            " Corrections to a method apply all the same. For today's defaults, add "
            f"format_version = {FORMAT_VERSION} to its options."
        )
        gone = f"these settings have since been deleted: {', '.join(self.deleted)}"
        reasons = self.revised + [gone] * bool(self.deleted)
        differs = (
            "This config was saved by fedtd-fast 0.1.0, and its result may differ from what it gave then, because "
            f"{'; '.join(reasons)}."
        )
        return [kept] * bool(filled) + [differs] * bool(reasons)


def upgraded_config(options: Options) -> tuple[dict[str, Any], Upgrade | None]:
    """The options as they are spelt today, and what else they need if an earlier release saved them."""
    present = {name: value for name, value in options.items() if name not in ("format_version", "defaults")}
    if _format_of(options) == FORMAT_VERSION:
        return present, None
    if isinstance(target := present.get("attack.target"), int) and not _named_classes_by_number(options):
        present["attack.target"] = f"#{target}"
    rows = (row for row in CHANGED if row.setting not in options and all(holds(options) for holds in row.where))
    values = {row.setting: row.was for row in rows}
    deleted = [name for name, ours in DELETED.items() if (name in options or name in values) and ours(options)]
    revised = [change for change, applies in REVISED.items() if applies(options)]
    return _without(present, deleted), Upgrade(_without(values, deleted), deleted, revised)


def marked_by_result(options: Options, result: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a run's config.toml, with the format of the result beside it. Settings may have been removed."""
    is_its_config = options.keys() >= _SAVED_OPTIONS and options["dataset"] == result["config"]["dataset"]
    if not is_its_config or result["format_version"] != 1 or "defaults" in result["config"]:
        return dict(options)
    return {"format_version": 1, **options}


def counts_target(result: Mapping[str, Any]) -> bool:
    """Whether a result's `attack_success` counts the inputs that truly have the target class."""
    return bool(result["config"]["set"].get("attack.count_target", result["kind"] == "graph"))


def require_known_format(version: int, what: object) -> None:
    if version > FORMAT_VERSION:
        raise InputError(f"{what} has format {version}, from a later release. Upgrade fedtd-fast.")


def _named_classes_by_number(saved: Options) -> bool:
    """Format 1 stored a target's number. The labels in an array were those numbers, so there they are now its name."""
    is_array = str(saved.get("dataset")).lower().endswith((".npz", ".pt", ".pth"))
    return is_array and saved.get("data.no_label") is None


def _format_of(options: Options) -> int:
    """A config that people wrote names no format, and means today's."""
    if "format_version" in options:
        version = str(options["format_version"])
        if not version.isdecimal() or not int(version):
            raise InputError(f"format_version must be a whole number from 1, but got {version!r}.")
        require_known_format(int(version), "this config")
        return int(version)
    if "defaults" not in options:
        return 1 if _is_earlier_builds(options) else FORMAT_VERSION
    if not options.keys() >= _SAVED_OPTIONS:
        raise InputError(
            "the option `defaults` is gone. Remove it, and spell out any old value that you need: CHANGELOG.md has "
            "them. In a config that fedtd-fast 0.1.0 saved, add format_version = 1 to keep them all."
        )
    return 1


def _is_earlier_builds(options: Options) -> bool:
    """It has every setting that the earlier build saved, and lacks some that have been saved ever since."""
    names = options.keys()
    is_complete = names >= _SAVED_OPTIONS | _SAVED_ON_ALL_DATA
    return is_complete and (names >= _SAVED_ON_GRAPHS or names >= _SAVED_ON_SAMPLES) and not names >= _UNKNOWN_TO_IT


def _typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _without(values: Options, names: list[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name not in names}
