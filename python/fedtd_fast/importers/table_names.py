"""Which of the files in a folder, or of the sheets in a workbook, hold the nodes, the edges and the features."""

import os
import re
from pathlib import Path

from fedtd_fast.importers import TABLE_ENDINGS, formats
from fedtd_fast.importers.tables import excel, listed, parquet

EDGE_ENDINGS = (".edges", ".edgelist", ".el", ".edges.gz", ".edgelist.gz", ".mtx", ".mtx.gz")
ARRAY_ENDINGS = (".npy", ".npz", ".json", ".mtx")
ID_NAMES = ("id", "node_id", "nodeid", "node", "vertex", "name")
# The words that give a role away. Of the two sets for nodes, the first is preferred.
EDGES = {"edge", "edges", "edgelist", "link", "links"}
NODES = (
    {"node", "nodes", "nodelist", "vertex", "vertices"},
    {"target", "targets", "label", "labels", "class", "classes"},
)
FEATURES = {"feature", "features", "feat", "feats"}
_NO_DATA = re.compile(
    r"(.*[_. -])?(read_?me|licen[cs]e|citation|copying|changelog|requirements|notes)([_. -].*)?", re.I
)


def is_about_the_data(path: Path) -> bool:
    return bool(_NO_DATA.fullmatch(path.name))


def is_table(path: Path) -> bool:
    if excel.is_workbook(path.parent):
        return True
    if path.is_dir():
        return path.suffix.lower() in parquet.ENDINGS or parquet.holds_parts(path)
    return path.name.lower().removesuffix(".zip").endswith(TABLE_ENDINGS + EDGE_ENDINGS) and not is_about_the_data(path)


def edge_tables(tables: list[Path]) -> list[Path]:
    """`edge_features.csv` is not the edges, if anything else could be."""
    named = [path for path in tables if _words(path) & EDGES or path.name.lower().endswith(EDGE_ENDINGS)]
    return exactly(named, "edges") or [path for path in named if not _words(path) & (FEATURES | NODES[1])] or named


def node_tables(tables: list[Path]) -> list[Path]:
    others = [path for path in tables if not _words(path) & (EDGES | FEATURES)]
    named = ([path for path in others if _words(path) & words] for words in NODES)
    return exactly(others, "nodes") or next(filter(None, named), [])


def exactly(tables: list[Path], stem: str) -> list[Path]:
    return [path for path in tables if path.name.lower().strip().partition(".")[0] == stem]


def chosen(
    place: Path, entries: list[Path], nodes: str | None, edges: str | None, features: str | None
) -> tuple[Path, Path, Path | None]:
    """The names that the user gives come first. Of two tables, one that is not known has the role that is left."""
    given = [name and place / os.path.expanduser(name) for name in (nodes, edges, features)]
    tables = [path for path in entries if is_table(path) and path not in given]
    arrays = [path for path in entries if path.suffix.lower() in ARRAY_ENDINGS and path not in given]
    found = {
        "nodes": [given[0]] if given[0] else node_tables(tables),
        "edges": [given[1]] if given[1] else edge_tables(tables),
    }
    described = [
        [path for path in paths if _words(path) & FEATURES and not _words(path) & EDGES] for paths in (arrays, tables)
    ]
    rest = [path for path in tables if path not in (*found["nodes"], *found["edges"])]
    rest = [path for path in rest if path not in described[1]] or rest
    if len(rest) == 1 and any(found.values()):
        found = {role: paths or rest for role, paths in found.items()}
    node_file, edge_file = (_one(place, role, paths, tables) for role, paths in found.items())
    if features:
        return node_file, edge_file, None if features.lower() == "none" else place / os.path.expanduser(features)
    beside = [path for path in described[0] if path.stem.lower().endswith("features")] or described[0]
    beside = beside or [path for path in described[1] if path not in (node_file, edge_file)]
    return node_file, edge_file, _one(place, "features", beside, tables) if beside else None


def _one(place: Path, role: str, paths: list[Path], tables: list[Path]) -> Path:
    if len(paths) > 1:
        raise formats.unreadable(
            place, f"it has both {paths[0].name} and {paths[1].name}. Name one in data.{role}_file."
        )
    if not paths:
        among = f" It has {listed(path.name for path in tables)}." if tables else ""
        raise formats.unreadable(
            place, f"it has no table named {role}.{among} Name a graph's tables in data.nodes_file and data.edges_file."
        )
    return paths[0]


def _words(path: Path) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", path.name).lower()))
