"""Folders that the first release began, whose cells must never stand beside others that mean something else."""

from fedtd_fast.config import FIRST_DEFAULTS
from fedtd_fast.errors import InputError
from fedtd_fast.studies.cells import Cell
from fedtd_fast.studies.store import Store

# No setting gives these defenses' results as the first release computed them.
CORRECTED = ("fedtd",)


def begun_cells(store: Store) -> set[str]:
    """The keys in a folder whose study has the first release's defaults. Any other folder gives none."""
    try:
        manifest = store.manifest()
        listed = {cell["key"] for cell in manifest["cells"]}
    except (InputError, LookupError, TypeError):
        return set()
    return listed | store.finished_keys() if manifest.get("defaults", FIRST_DEFAULTS) == FIRST_DEFAULTS else set()


def refuse_mixing(cells: list[Cell], store: Store) -> None:
    for defense in CORRECTED:
        own = [cell for cell in cells if cell.get("defense") == defense and cell.get("defaults") == FIRST_DEFAULTS]
        records = [store.record(cell.key) for cell in own]
        if len({record is not None and "defaults" not in record["result"]["config"] for record in records}) > 1:
            raise InputError(
                f"{defense} has been corrected since the first release computed some of its cells in {store.folder}, "
                "so new ones cannot stand beside them. Use `--other-code rerun`, or another folder."
            )
