"""The study behind `fedtd compare`: every defense against every attack on one dataset, with the controls."""

from collections.abc import Sequence
from typing import Any

from fedtd_fast.attacks import ATTACKS_BY_KIND
from fedtd_fast.config import Config, share_of
from fedtd_fast.defenses import DEFENSES, NO_DEFENSE, ON_THE_SUM, ORACLE, stages
from fedtd_fast.engine import preflight
from fedtd_fast.engine.federation import Federation
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import implied_options, kind_of
from fedtd_fast.studies.definition import Definition, Level, Options, Search
from fedtd_fast.studies.places import attackers

NO_ATTACK, GUARD = "none", "fedtd-guard"
LEVEL_FIELD = f"Like its rivals, {GUARD} has only the data.row_length and train.label_prior that are set for all."
UNEVEN_FIELD = f"The field is not level: defense.length and defense.label_prior apply to {GUARD} alone."
# Methods of different families, none of which needs a least number of clients or a particular dataset.
_PATTERNS = ("badnets", "dba", "model-replacement", "neurotoxin", "badnets-shared", "badnets-alie")
_DETECTORS = ("flame", "multi-metrics", "freqfed", "foolsgold", "fltrust", "median", "norm-clip")
_INFORMED: dict[str, Options] = {
    "renyi-lying": {"attack": "renyi", "attack.report": "clean"},
    "renyi-adaptive": {
        "attack": "renyi",
        "attack.features": "fixed",
        "attack.adaptive": True,
        "attack.attachments": 4,
        "attack.report": "inflate",
    },
}
# Attackers who adapt to a defense. A comparison without them would flatter every one.
VARIANTS: dict[str, Options] = _INFORMED | {
    f"{attack}-{craft}": {"attack": attack, "attack.craft": craft}
    for attack in ("renyi", "own-features", "badnets", "single-node")
    for craft in ("shared", "alie")
}
USUAL_ATTACKS = {
    "graph": (
        "renyi",
        "gta",
        "ugba",
        "opt-gdba",
        "own-features",
        "renyi-lying",
        "renyi-adaptive",
        "renyi-shared",
        "own-features-shared",
        "own-features-alie",
    ),
    "whole-graph": ("renyi", "ws", "gta", "opt-gdba", "renyi-shared", "renyi-alie"),
    "image": _PATTERNS,
    "table": _PATTERNS,
    "links": ("single-node", "single-node-shared", "single-node-alie"),
}
USUAL_DEFENSES = {
    "graph": (GUARD, "prune", "no-edges", "fedtd", "flame", "fltrust", "median"),
    "whole-graph": ("fedtd", "flame", "fltrust", "multi-krum", "foolsgold", "median", "norm-clip"),
    "image": _DETECTORS,
    "table": _DETECTORS,
    "links": ("prune", "flame", "fltrust", "multi-krum", "foolsgold", "median", "norm-clip"),
}


def comparison(options: Options, attacks: Sequence[str], defenses: Sequence[str], seeds: int) -> Definition:
    """`options` are flat and hold in every run. No attacks, or no defenses, stands for the usual ones."""
    for name in ("attack", "defense", "seed"):
        if name in options:
            raise InputError(f"a comparison varies {name} itself: use --{name}s.")
    config = Config.from_options(options)
    preflight.check_names(config)
    kind = kind_of(config)
    on_the_sum = [name for name in ON_THE_SUM if name not in (NO_DEFENSE, ORACLE) and kind in DEFENSES.load(name).kinds]
    usual = on_the_sum if config.secure_aggregation else USUAL_DEFENSES[kind]
    axes: dict[str, Sequence[Any]] = {
        "attack": [*(attacks or USUAL_ATTACKS[kind]), NO_ATTACK],
        "defense": [NO_DEFENSE, *(defenses or usual), ORACLE],
        "seed": range(seeds),
    }
    grid = {axis: [Level(value, {axis: value}) for value in values] for axis, values in axes.items()}
    grid["attack"] = [Level(name, VARIANTS.get(name, {"attack": name})) for name in axes["attack"]]
    clients = Config.from_options(options | implied_options(options)).clients
    attacking = f"{attackers({share_of(clients, config.malicious)})} among {clients:,} clients"
    description = f"Defenses on {config.dataset}, ranked by their worst case against {attacking}."
    if guarded := [name for name in axes["defense"] if GUARD in stages.split(name)]:
        # The guard scales rows and corrects for class shares by itself. Here it has only what its rivals have.
        shared = {"length": 0, "label_prior": options.get("train.label_prior", False)}
        prefix = f"defense.{stages.keys([GUARD])[0]}."
        given = {name.removeprefix(prefix).removeprefix("defense.") for name in options}
        kept = {prefix + name: value for name, value in shared.items() if name not in given}
        grid["defense"] = [Level(at, {"defense": at} | (kept if at in guarded else {})) for at in axes["defense"]]
        description += f" {LEVEL_FIELD if len(kept) == len(shared) else UNEVEN_FIELD}"
    for option, registry in (("attack", ATTACKS_BY_KIND[kind]), ("defense", DEFENSES)):
        for name in (part for level in grid[option] for part in stages.split(level.options[option])):
            if kind not in getattr(registry.load(name), "kinds", ()):
                raise InputError(f"the {option} {name!r} does not work on {kind} data.")
    return Definition("Comparison", description, False, options, [grid], Search())


def try_data(options: Options) -> None:
    """Sets up one clean run, so that a mistake in the data or the model is one error and not one for every cell."""
    plain = {name: value for name, value in options.items() if not name.startswith(("attack.", "defense."))}
    plain |= {name: value for name, value in options.items() if name == "attack.target"}
    Federation(Config.from_options(plain | implied_options(plain) | {"attack": NO_ATTACK, "defense": NO_DEFENSE}))
