"""Which saved results still answer the question. Settings are in a cell's key; this looks at code and data."""

import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import fedtd_fast
from fedtd_fast.config import Config
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import federate
from fedtd_fast.settings import canonical
from fedtd_fast.storage import fingerprints
from fedtd_fast.studies.cells import Cell
from fedtd_fast.studies.store import Record, Store

OtherCode = Literal["keep", "rerun"] | None
# A change to a table or a message alters no result.
PRESENTING = ("about", "audit", "cli", "doctor.py", "flower", "report", "studies")


@functools.cache
def code_version() -> str:
    """The release, and a fingerprint of the Python and the compiled code that results depend on."""
    package = Path(fedtd_fast.__file__).parent
    sources = (path for path in package.rglob("*.py") if path.relative_to(package).parts[0] not in PRESENTING)
    files = sorted([*sources, *package.glob("_native*.so"), *package.glob("_native*.pyd")])
    return f"{fedtd_fast.__version__}+{fingerprints.of_files(files)[:12]}"


def refuse_earlier_release(store: Store, other_code: OtherCode) -> None:
    if store.is_of_earlier_release() and other_code != "rerun":
        raise InputError(
            f"the study in {store.folder} comes from an earlier release. `fedtd report` and `load_study` read it, but "
            "it takes no new cells. Use another folder, or add `--other-code rerun` to move it to earlier/ and start "
            "again."
        )


def stale_cells(cells: list[Cell], store: Store, machine: Mapping[str, Any], other_code: OtherCode) -> list[Cell]:
    """The cells whose saved record must go: it is damaged, its data have changed, or its code has and may not stay."""
    saved = store.finished_keys()
    stale, foreign, by_data = [], [], dict[str, list[tuple[Cell, Record]]]()
    for cell in (cell for cell in cells if cell.key in saved):
        record = store.record(cell.key)
        if record is None or not record.keys() >= {"code", "data"} or store.is_damaged(cell.key):
            logging.getLogger(__name__).warning("Cell %s in %s is damaged, and must run again.", cell.key, store.folder)
            stale.append(cell)
        elif record["code"] != code_version() and other_code == "rerun":
            stale.append(cell)
        else:
            source = {name: value for name, value in cell.options.items() if name.startswith("data")}
            by_data.setdefault(canonical([source, record["data"]]), []).append((cell, record))
    for group in by_data.values():
        if _data_changed(*group[0], machine):
            stale += [cell for cell, _ in group]
        else:
            foreign += [record["code"] for _, record in group if record["code"] != code_version()]
    if foreign and other_code is None:
        raise InputError(
            f"{len(foreign):,} finished cells in {store.folder} come from other code ({foreign[0]}; this is "
            f"{code_version()}). Add `--other-code keep` to use them or `--other-code rerun` to compute them again."
        )
    return stale


def _data_changed(cell: Cell, record: Record, machine: Mapping[str, Any]) -> bool:
    config = Config.from_options({**machine, **cell.options})
    try:
        return bool(federate(config).fingerprint != record["data"])
    except InputError as error:
        raise InputError(f"cannot check that finished cells still match their data: {error}") from error
