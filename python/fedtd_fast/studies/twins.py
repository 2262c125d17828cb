"""Cells that need not be played, because the study already holds the same run under another name."""

from fedtd_fast.defenses.base import Needs
from fedtd_fast.engine.federation import Federation
from fedtd_fast.studies.cells import Cell, Planner
from fedtd_fast.studies.store import Record, Store

REPORT = "attack.report"
# The other lies also change the triggers, or what attackers know.
ONLY_IN_REPORTS = ("clean", "inflate")


def from_twin(cell: Cell, federation: Federation, store: Store, origin: Record) -> tuple[Record, Record] | None:
    """The record and details of attackers who lie to a defense that asks nothing, from those of honest reporters."""
    attack = federation.attack
    # A user's attack might do anything with the setting.
    is_ours = type(attack).__module__.startswith("fedtd_fast.")
    if cell.trial or not is_ours or attack.report not in ONLY_IN_REPORTS or Needs.REPORTS in federation.chain.needs:
        return None
    by_default = {name: value for name, value in cell.options.items() if name != REPORT}
    for options in (by_default, by_default | {REPORT: "honest"}):
        twin = Planner().cell(options, {}).key
        if (record := store.record(twin)) and origin.items() <= record.items() and (details := store.details(twin)):
            record["result"]["config"]["set"][REPORT] = attack.report
            return record, details
    return None
