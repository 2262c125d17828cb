"""A plain table with a label column."""

from dataclasses import dataclass, replace

from fedtd_fast import memory
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import UNLABELLED
from fedtd_fast.data.sources import Samples, Split
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats, table_names
from fedtd_fast.importers.columns import Columns
from fedtd_fast.importers.samples.own_samples import OwnSamples
from fedtd_fast.importers.table_rows import NO_HEADER, TextRows, leave_out_summaries
from fedtd_fast.importers.tables import Header, excel, open_table


@dataclass
class PlainTable(TextRows, Columns, OwnSamples):
    """Columns are standardised by the training rows."""

    kind = "table"

    id_column: str = "id"
    """It is no feature, and need not exist."""
    header: bool = True
    """With false, the columns are named 1, 2 and so on."""
    sheet: str | None = None
    """Which sheet of a workbook."""

    def read(self, config: Config) -> Samples:
        path = folders.path_of(config.dataset)
        with formats.reading(path):
            if self.sheet and not excel.is_workbook(path):
                raise InputError("data.sheet is for Excel workbooks.")
            advice = NO_HEADER + " For a graph, name the folder with its tables of nodes and edges."
            header = Header([[self.label_column]], f"the column {self.label_column!r} (data.label_column)", advice)
            table = open_table(path / (self.sheet or ""), header if self.header else None, self.encoding)
            id_column = self.role(table, "id_column", True)
            leave_out_summaries(table, id_column, table.find(self.label_column))
            if self.repeated_rows != "refuse":
                self.leave_out_repeats(table, id_column)
            self.check_named([table])
            rows = self.rows_of(table, id_column)
            names = rows.features.names
            labels, clients, dropped = rows.labels, rows.clients, list(rows.features.dropped)
            assert labels is not None
            if not names:
                raise InputError(" ".join(["no feature is left to train on.", *dropped])[:1500])
            if id_column is not None:
                dropped.append(f"The column {self.id_column!r} is not a feature (data.id_column).")
            labelled = labels.numbers != UNLABELLED
            if not labelled.all():
                first = table.row_in_file(int(labelled.argmin()))
                dropped.append(f"{(~labelled).sum():,} rows have no label and were left out, from row {first} on.")
            memory.require(16 * len(table) * len(names), "holding its features")
            whole = Split(rows.features.matrix.toarray(), labels.numbers, clients.numbers if clients else None)
            sides = self.sides(whole, rows.split)
            features, gap_notes = self.filled(rows.features.matrix, sides.trained)
            whole = replace(whole, inputs=features.toarray()) if gap_notes else whole

        notes = list(gap_notes)
        if table_names.exactly([path], "nodes"):
            notes.append(f"{path.name} was read as a plain table. For the graph, name its folder.")
        if excel.is_workbook(path) and len(excel.sheets(path)) > 1:
            notes.append(f"{path.name} was read as a plain table. For a graph, name its sheets nodes and edges.")
        return self.assemble(whole, labels, sides, clients, columns=names, notes=notes, dropped=dropped)
