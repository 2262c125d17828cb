"""The order of the packages, and that the general ones name no particular method."""

import ast
import graphlib
from pathlib import Path

import pytest

import fedtd_fast
from fedtd_fast.attacks import ATTACKS
from fedtd_fast.defenses import DEFENSES

PACKAGE = Path(fedtd_fast.__file__).parent
# A package imports only from earlier lines, and from itself. The plain modules of the first line may use each other.
LAYERS = [
    {"errors", "settings", "registry", "seeds", "memory", "threads", "cache", "storage", "config", "user_code"}
    | {"_native", "__version__"},
    {"ops"},
    {"updates"},
    {"data"},
    {"importers"},
    {"models"},
    {"training"},
    {"attacks", "defenses"},
    {"evaluation"},
    {"tasks"},
    {"engine"},
    {"studies", "flower", "doctor"},
    {"about"},
    {"report"},
    {"audit"},
    {"cli"},
    {"__init__", "__main__"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
GENERAL = ("training", "evaluation", "tasks", "engine", "report")
# What those may take from the packages of methods: their registries and their interfaces.
INTERFACES = {"attacks": {"base", "samples", "knowledge", "victims", "links"}, "defenses": {"base", "chain", "stages"}}
# Terms of the loss that are one defense's own.
OWN_TERMS = {"EnergyShift", "NormCalibration", "Perturbation", "energy_shift", "norm_calibration", "energy_reference"}
CONTROLS = {"none", "fedavg", "oracle"}
PUBLISHED_TABLES = {Path("report/published.py"), Path("report/sections/papers.py")}


def imports(node):
    """Each imported name of ours, as its parts after `fedtd_fast`."""
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        names = [f"{node.module}.{alias.name}" for alias in node.names]
    else:
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
    return [name.split(".")[1:] for name in names if name.startswith("fedtd_fast.")]


@pytest.fixture(scope="module")
def nodes():
    """Every syntax node, with its package and its file. An import that serves only annotations never runs."""
    files = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    trees = {file: ast.parse((PACKAGE / file).read_bytes()) for file in files}
    for tree in trees.values():
        tree.body = [at for at in tree.body if not (isinstance(at, ast.If) and ast.unparse(at.test) == "TYPE_CHECKING")]
    return [(file.with_suffix("").parts[0], file, node) for file, tree in trees.items() for node in ast.walk(tree)]


def test_every_package_has_a_layer(nodes):
    assert {package for package, _, _ in nodes} <= RANK.keys()


def test_packages_import_only_from_those_above(nodes):
    uses = ((package, file, name[0]) for package, file, node in nodes for name in imports(node))
    assert not [f"{file} imports {used}" for own, file, used in uses if used != own and RANK[used] >= max(1, RANK[own])]


def test_the_files_of_updates_import_each_other_in_one_direction(nodes):
    order = graphlib.TopologicalSorter()
    for package, file, node in nodes:
        if package == "updates":
            order.add(file.stem, *(name[1] for name in imports(node) if name[0] == "updates"))
    assert next(order.static_order()) == "base"


def test_only_ops_imports_the_extension(nodes):
    assert {package for package, _, node in nodes for name in imports(node) if name[0] == "_native"} <= {"ops"}


def test_the_general_packages_name_no_attack_or_defense(nodes):
    methods, named = {*ATTACKS.names(), *DEFENSES.names()} - CONTROLS, []
    classes = {registry.load(name).__name__ for registry in (ATTACKS, DEFENSES) for name in methods if name in registry}
    for file, node in ((file, node) for package, file, node in nodes if package in GENERAL):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and file not in PUBLISHED_TABLES:
            named += [f"{file} names {node.value}"] * (node.value in methods | classes)
        if isinstance(node, ast.Attribute) and node.attr in OWN_TERMS | classes:
            named.append(f"{file} uses {node.attr}")
        for package, *rest in imports(node):
            particular = package in INTERFACES and rest and not (rest[0].isupper() or rest[0] in INTERFACES[package])
            if particular or OWN_TERMS.intersection(rest):
                named.append(f"{file} imports {package}.{'.'.join(rest)}")
    assert not named
