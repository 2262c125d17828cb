"""What programs can name: import paths, members, arguments in their order, methods, settings and flags."""

import dataclasses
import importlib
import inspect
import pkgutil

import typer.main

import fedtd_fast
from fedtd_fast import cli
from fedtd_fast.attacks import ATTACKS
from fedtd_fast.data import PARTITIONS
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.importers import DATASETS
from fedtd_fast.models import GRAPH_MODELS, SAMPLE_MODELS
from fedtd_fast.studies import preset_names
from fedtd_fast.tasks.graphs.choices import TrainSettings as GraphTraining
from fedtd_fast.training.samples.trainer import TrainSettings as SampleTraining

# Those that the docs or the examples import from, and those whose types a hook is handed or returns.
MODULES = """
    attacks.base attacks.samples attacks.subgraphs.attack data.client_graphs data.client_samples data.sample_draws
    defenses.base defenses.parts.amplifiers defenses.parts.combiners defenses.parts.identifiers defenses.parts.limits
    defenses.parts.metrics defenses.parts.vectors errors flower memory models.guards models.layout ops ops.features
    ops.objectives ops.reference seeds settings threads updates updates.base updates.dense updates.row_sparse
""".split()  # noqa: SIM905
OTHERS = ["report.build:write_report", "studies.results:SavedStudy", "studies.results:SavedCell", "config:Config"]


def arguments(function):
    """In order, as in a signature: those after `*` go by keyword only, and `=` marks those with a default."""
    names = []
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in names:
            names.append("*")
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            names.append(name + "=" * (parameter.default is not parameter.empty))
    return " ".join(names)


def described(value):
    """By member, its arguments or None. The empty name stands for the value itself."""
    if not inspect.isclass(value):
        return {"": arguments(value) if inspect.isfunction(inspect.unwrap(value)) else None}
    ours = [base for base in value.__mro__ if base.__module__.startswith("fedtd_fast")]
    members = {name: None for base in ours for name in [*vars(base), *inspect.get_annotations(base)] if name[0] != "_"}
    for name in members:
        if inspect.isroutine(member := getattr(value, name, None)) and callable(member):
            members[name] = arguments(member)
    return members | {"": arguments(value) if any("__init__" in vars(base) for base in ours) else None}


def choices():
    """By name on the command line, what may follow it: flags, settings or presets."""
    commands = typer.main.get_command(cli.app).commands
    names = {name: [flag for entry in command.params for flag in entry.opts] for name, command in commands.items()}
    classes = {"graph training": GraphTraining, "training": SampleTraining}
    groups = {"attack": [ATTACKS], "defense": [DEFENSES], "dataset": [DATASETS], "partition": [PARTITIONS]}
    for option, registries in (groups | {"model": [GRAPH_MODELS, SAMPLE_MODELS]}).items():
        classes |= {f"--{option} {name}": each.load(name) for each in registries for name in each.names()}
    names |= {name: [field.name for field in dataclasses.fields(cls) if field.init] for name, cls in classes.items()}
    return names | {"presets": preset_names()}


def of_first_release():
    paths = [f"fedtd_fast:{name}" for name in fedtd_fast.__all__] + [f"fedtd_fast.{path}" for path in OTHERS]
    for module in (importlib.import_module(f"fedtd_fast.{name}") for name in MODULES):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        paths += [f"{module.__name__}:{name}" for name in getattr(module, "__all__", own) if name[0] != "_"]
    ranges = ("Share", "ShareBelowOne", "Finite", "Positive", "NonNegative", "Count", "Index")
    paths += [f"fedtd_fast.settings:{name}" for name in ranges]
    paths += [f"fedtd_fast.defenses.base:{name}" for name in ("Objective", "CustomLoss", "Reports")]
    names = {path: described(pkgutil.resolve_name(path)) for path in paths}
    for cls in (registry.load(name) for registry in (ATTACKS, DEFENSES) for name in registry.names()):
        names.setdefault(f"{cls.__module__}:{cls.__name__}", {"": arguments(cls)})
    names["fedtd_fast.defenses.fedtd:FedTD"]["node_features"] = "self clients"
    return {"names": names, "choices": {name: " ".join(words) for name, words in choices().items()}}
