"""Writes DIR/report.html, and the files of its tables and figures in DIR/report."""

import base64
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedtd_fast import __version__
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.report import estimates, labels, latex, local_paths, plotting
from fedtd_fast.report.document import Figure, Section, Table, has_long_word
from fedtd_fast.report.grid import Grid
from fedtd_fast.report.sections import (
    clients,
    curves,
    features,
    heat_maps,
    means,
    papers,
    records,
    summary,
    sweeps,
    verdicts,
    worst_case,
)
from fedtd_fast.storage.files import write_atomically, writing
from fedtd_fast.studies.results import SavedStudy, open_study, write_csv

FILES = "report"
MAIN_FILES = {
    "All tables (LaTeX)": f"{FILES}/tables.tex",
    "Means (CSV)": f"{FILES}/means.csv",
    "Every run (CSV)": "results.csv",
}
# Lists what the last report wrote, so that the next can clear away its leftovers and nothing of the user's.
INDEX = ".written"
SECTIONS = (
    worst_case.worst_case,
    summary.summary,
    records.unfinished,
    means.results,
    verdicts.verdicts,
    verdicts.recall_by_class,
    sweeps.sweeps,
    heat_maps.heat_maps,
    means.differences,
    papers.beside_published,
    curves.curves,
    means.detection,
    clients.weights,
    features.virtual_graphs,
    features.detectors,
    clients.label_shares,
    sweeps.scaling,
    records.search,
    records.times,
    records.settings,
)


def write_report(
    folder: str | os.PathLike[str],
    *,
    where: Mapping[str, Sequence[str]] | None = None,
    png: bool = False,
    metrics: Sequence[str] = (),
) -> Path:
    """Returns the page. `where` maps axes to the values to keep, and `png` adds that format of each figure.

    `metrics` names the columns, of which the first orders the rows.
    """
    chosen = estimates.named(metrics.split(",") if isinstance(metrics, str) else metrics)
    study = _narrowed(open_study(folder), where or {})
    hide = local_paths.path_hider(study)
    study, where = local_paths.without_paths(study, hide), hide({axis: [*at] for axis, at in (where or {}).items()})
    grid, painter = Grid(study, chosen), plotting.Painter(("svg", "pdf", "png") if png else ("svg", "pdf"))
    with plotting.style():
        sections = [section for make in SECTIONS if (section := make(grid, painter)).blocks]
    heading = {"facts": summary.facts(grid), "alerts": summary.alerts(grid), "reading": grid.reading}
    return write_page(study, sections, FILES, files=MAIN_FILES, where=where, **heading)


def write_page(
    study: SavedStudy, sections: list[Section], name: str, *, files: Mapping[str, str], **heading: Any
) -> Path:
    """Writes NAME.html in the study's folder, and the files of its sections in NAME/.

    Those of `files` that exist are linked by their titles. `heading` has the `facts` and the `reading` under the title.
    """
    _write_files(study.folder / name, sections)
    present = {title: path for title, path in files.items() if (study.folder / path).is_file()}
    text = _page({"alerts": {}, "where": {}} | heading | {"study": study, "sections": sections, "files": present}, name)
    write_atomically(page := study.folder / f"{name}.html", text.encode())
    return page


def _narrowed(study: SavedStudy, where: Mapping[str, Sequence[str]]) -> SavedStudy:
    """A cell that an axis does not affect, as FedAvg under defense.tau, is kept."""
    wanted = {}
    for axis, values in where.items():
        if axis not in study.axes:
            raise unknown_name("axis", axis, study.axes)
        known = {labels.written(value).lower() for value in study.axes[axis]}
        wanted[axis] = {value.lower() for value in values}
        if unknown := sorted(wanted[axis] - known):
            raise unknown_name(f"value of {axis}", unknown[0], known)

    def kept(axes: Mapping[str, object]) -> bool:
        return all(labels.written(axes[axis]).lower() in values for axis, values in wanted.items() if axis in axes)

    if not (cells := [cell for cell in study.cells if kept(cell.axes)]):
        raise InputError(f"no cell of the study in {study.folder} has all of those values.")
    return dataclasses.replace(study, cells=cells, search=[entry for entry in study.search if kept(entry["axes"])])


def _page(content: Mapping[str, Any], folder: str) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["plain"] = labels.plain
    environment.filters["long"] = lambda text: " long" * has_long_word(labels.plain(text))
    return environment.get_template("page.html").render(
        content, packages=latex.PACKAGES, folder=folder, version=__version__
    )


def _write_files(folder: Path, sections: list[Section]) -> None:
    files = dict(_files(sections))
    sheets = {f"{name}.csv": rows for section in sections for name, rows in section.data.items()}
    names, index = [*files, *sheets], folder / INDEX
    with writing(folder):
        earlier = set(index.read_text(encoding="utf-8", errors="replace").split()) if index.is_file() else set()
        for path in folder.glob("*"):
            if path.name in earlier and path.name not in names:
                path.unlink()
    write_atomically(index, "\n".join(names).encode())
    for name, content in files.items():
        write_atomically(folder / name, content)
    for name, rows in sheets.items():
        write_csv(folder / name, rows)


def _files(sections: list[Section]) -> Iterator[tuple[str, bytes]]:
    blocks = [block for section in sections for block in section.blocks]
    for figure in (block for block in blocks if isinstance(block, Figure)):
        for sheet in figure.sheets:
            yield from ((f"{sheet.name}.{suffix}", content) for suffix, content in sheet.files.items())
    if tables := [block for block in blocks if isinstance(block, Table) and block.name]:
        yield from ((f"{table.name}.tex", latex.table_source(table).encode()) for table in tables)
        yield "tables.tex", latex.document_source(tables).encode()
