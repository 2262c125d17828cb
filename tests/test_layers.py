"""The order of the packages, and that the engine names no particular method."""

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
    {"errors", "settings", "registry", "seeds", "memory", "threads", "cache", "checksums", "config"}
    | {"_native", "__version__"},
    {"ops"},
    {"updates"},
    {"data"},
    {"importers"},
    {"models"},
    {"attacks", "defenses"},
    {"engine"},
    {"studies", "flower", "doctor"},
    {"report", "about"},
    {"cli"},
    {"__init__", "__main__"},
]
RANK = {name: rank for rank, names in enumerate(LAYERS) for name in names}
# What the engine may take from the packages of methods: their registries and their interfaces.
INTERFACES = {"attacks": {"base", "samples"}, "defenses": {"base"}}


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
    """Every syntax node, with its package and its file."""
    files = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    trees = {file: ast.parse((PACKAGE / file).read_bytes()) for file in files}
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


def test_the_engine_names_no_attack_or_defense(nodes):
    methods = {*ATTACKS.names(), *DEFENSES.names()} - {"none"}
    named = []
    for file, node in ((file, node) for package, file, node in nodes if package == "engine"):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value in methods:
            named.append(f"{file} names {node.value}")
        for package, *rest in imports(node):
            if package in INTERFACES and rest and not (rest[0].isupper() or rest[0] in INTERFACES[package]):
                named.append(f"{file} imports {package}.{rest[0]}")
    assert not named
