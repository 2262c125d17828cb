"""Which format a path holds, and where its files are."""

import fnmatch
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fedtd_fast.importers import FORMATS, GRAPH_ENDINGS, IMAGE_ENDINGS, archives, formats, table_names
from fedtd_fast.importers.bookkeeping import part_of
from fedtd_fast.importers.labels import in_order
from fedtd_fast.importers.tables import excel, listed, parquet

# The files that give a format away.
SIGNS = {
    "linqs": ["*.content", "*.cites"],
    "geom-gcn": ["out1_*.txt"],
    "ogb-graphs": ["graph-label.csv*"],
    "ogb": ["node-feat.csv*", "node-label.csv*", "num-node-list.csv*"],
    "tu": ["*_graph_indicator.txt", "*_graph_labels.txt"],
}
# Images can come with a model or with annotations in these.
_ANY_ARRAYS = (".npz", ".mat", ".pt", ".pth")


def path_of(dataset: Any) -> Path:
    """An archive gives the folder or the one dataset in it. A path may lead into one, as `all.zip/town.gml` does."""
    path = Path(os.path.expanduser(dataset))
    if not (archive := _archive_of(path)):
        return path
    if (inner := archives.unpacked(archive) / path.relative_to(archive)) != archives.unpacked(archive):
        return inner
    while len(inside := _data_in(inner)) == 1 and inside[0].is_dir() and "=" not in inside[0].name:
        inner = inside[0]
    files = _graph_files(inner) or list(filter(table_names.is_table, inside))
    alone = len(files) == 1 and not _graph_format(inner) and not any(entry.is_dir() for entry in inside)
    return files[0] if alone or (len(inside) == len(files) == 1) else inner


def visible(folder: Path) -> list[Path]:
    """Without what systems and editors leave behind."""
    with formats.reading(folder):
        return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX", "~$")))


def entries(place: Path) -> list[Path]:
    return excel.sheets(place) if excel.is_workbook(place) else visible(place)


def unused(place: Path, used: Iterable[Path | None]) -> tuple[str, ...]:
    """A note that names the other files of a folder, or sheets of a workbook."""
    known = {str(path).casefold() for path in used}
    names = [path.name for path in entries(place) if str(path).casefold() not in known]
    return (f"Unused in {place.absolute().name}: {listed(names, 100)}.",) if names else ()


def unused_in_archive(dataset: Any) -> tuple[str, ...]:
    """Notes of what lies beside the dataset that `path_of` chose."""
    if not isinstance(dataset, str | os.PathLike) or not archives.is_archive(
        given := Path(os.path.expanduser(dataset))
    ):
        return ()
    top, chosen = archives.unpacked(given), path_of(dataset)
    steps = [path for path in (chosen, *chosen.parents) if top in path.parents]
    return tuple(note for path in steps for note in unused(path.parent, [path]))


def format_of(path: Path) -> str | None:
    """A name in `FORMATS`. A file goes by its ending, and a folder by what it holds."""
    if not os.path.isdir(path):
        if excel.is_workbook(path) and table_names.edge_tables(sheets := excel.sheets(path)) and len(sheets) > 1:
            return "tables"
        return next((name for name in FORMATS.names() if name[0] == "." and path.name.lower().endswith(name)), None)
    with formats.reading(path):
        if name := _graph_format(graph_folder(path)):
            return name
        if path.suffix.lower() in parquet.ENDINGS or parquet.holds_parts(path):
            return ".parquet"
        if _other_datasets(path) or not _holds_images(path):
            # Settings may name a graph's tables, whatever else is there. Their reader refuses the rest.
            return ".pt" if saved_files(path) else "tables"
        return "images"


def refuse_unless_tables(folder: Path) -> None:
    """Says what a folder holds instead, if its files' names show no tables of nodes and edges."""
    if not folder.is_dir() or _graph_format(folder):
        return
    tables, graphs = list(filter(table_names.is_table, visible(folder))), _other_datasets(folder)
    if not graphs and len(tables) > 1:
        return
    if not graphs and not tables:
        raise formats.unreadable(
            folder,
            "a folder must hold the tables nodes and edges, or those that data.nodes_file and data.edges_file name, "
            "LINQS, Geom-GCN, OGB, TU or PyG files, the parts of a Parquet table, or images in a folder per class.",
        )
    names = listed((graph.relative_to(folder).as_posix() for graph in graphs or tables), 20)
    what = f"{len(graphs)} graphs" if len(graphs) > 1 else "a graph" if graphs else "a table"
    raise formats.unreadable(folder, f"it holds {what}, {names}. A dataset is one such, so add its name to the path.")


def saved_files(folder: Path) -> list[Path]:
    """The files of PyG's `processed` folder, or those that differ only in a number, as `data_0.pt` does."""
    folder = folder / "processed" if (folder / "processed").is_dir() else folder
    files = [path for path in _matching(visible(folder), "*.pt", "*.pth") if not path.name.startswith("pre_")]
    files = [path for path in files if not part_of(path.stem)]
    patterns = {re.sub(r"\d+", "0", path.name.lower()) for path in files}
    is_dataset = len(patterns) == 1 and (len(files) > 1 or folder.resolve().name == "processed")
    return sorted(files, key=lambda path: in_order(path.name)) if is_dataset else []


def graph_folder(folder: Path) -> Path:
    """OGB and PyTorch Geometric keep their files one level down."""
    return folder / "raw" if (folder / "raw").is_dir() and not _graph_format(folder) else folder


def optional_file(folder: Path, *patterns: str) -> Path | None:
    """Letter case is ignored."""
    found = _matching(visible(folder), *patterns)
    if len(found) > 1:
        raise formats.unreadable(folder, f"it has both {found[0].name} and {found[1].name}. Keep one of them there.")
    return found[0] if found else None


def one_file(folder: Path, *patterns: str) -> Path:
    if not (path := optional_file(folder, *patterns)):
        raise formats.unreadable(folder, f"it has no file {' or '.join(patterns)}.")
    return path


def _archive_of(path: Path) -> Path | None:
    return next(filter(archives.is_archive, (path, *path.parents)), None)


def _other_datasets(folder: Path) -> list[Path]:
    """The graphs that lie in a folder, or one level down."""
    folders = [entry for entry in visible(folder) if entry.is_dir()]
    graphs = [file for file in _graph_files(folder) if not (folders and file.suffix.lower() in _ANY_ARRAYS)]
    for inner in folders:
        graphs += [inner] if _graph_format(graph_folder(inner)) else _graph_files(inner)
    return graphs


def _holds_images(folder: Path) -> bool:
    below = (path for inner in visible(folder) if inner.is_dir() for path in inner.rglob("*"))
    return any(path.suffix.lower() in IMAGE_ENDINGS or path.is_symlink() for path in below)


def _data_in(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if not table_names.is_about_the_data(path)]


def _graph_files(folder: Path) -> list[Path]:
    """Not those that annotate an image of the same name."""
    inside = visible(folder)
    images = {path.stem for path in inside if path.suffix.lower() in IMAGE_ENDINGS}
    files = (path for path in inside if path.name.lower().endswith(GRAPH_ENDINGS))
    return [path for path in files if not (path.stem in images and path.suffix.lower() in _ANY_ARRAYS)]


def _graph_format(folder: Path) -> str | None:
    inside = [path for path in visible(folder) if path.suffix.lower() not in IMAGE_ENDINGS]
    named = table_names.edge_tables(inside) + table_names.node_tables(inside)
    tables = list(filter(table_names.is_table, named))
    if table_names.exactly(tables, "nodes") or table_names.exactly(tables, "edges"):
        return "tables"
    if name := next((name for name, patterns in SIGNS.items() if _matching(inside, *patterns)), None):
        return name
    # Beside folders of images, a lone list of links is not a graph.
    if table_names.edge_tables(tables) and (len(tables) > 1 or not any(path.is_dir() for path in inside)):
        return "tables"
    return "tu" if _matching(inside, "*_a.txt") and not any(path.is_dir() for path in inside) else None


def _matching(paths: list[Path], *patterns: str) -> list[Path]:
    files = (path for path in paths if any(fnmatch.fnmatchcase(path.name.lower(), each) for each in patterns))
    return [path for path in files if path.is_file()]
