"""A plain table with a label column, and what it shares with a folder of images."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from fedtd_fast import memory, seeds
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import UNLABELLED
from fedtd_fast.data.partitions.base import ranks_within
from fedtd_fast.data.sources import Samples, SampleSource, Split
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats, table_names
from fedtd_fast.importers.columns import Columns
from fedtd_fast.importers.labels import first_class_note
from fedtd_fast.importers.samples.table_rows import NO_HEADER, TextRows, leave_out_summaries
from fedtd_fast.importers.tables import Header, excel, open_table


@dataclass
class OwnSamples(SampleSource):
    own: ClassVar[bool] = True

    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Held out of each class, the same for every seed, unless images have a `test` or `val` folder."""

    def split(self, whole: Split) -> tuple[Split, Split]:
        """Training and test samples: a share of each class, the same for every seed."""
        labels = whole.labels
        counts = np.floor(self.test_share * np.bincount(labels) + 1e-9)
        tested = ranks_within(labels, seeds.numpy_rng(0, "own split")) < counts[labels]
        if not tested.any():
            raise InputError(f"no class is large enough to give a test sample at data.test_share={self.test_share:g}.")
        return whole.take(~tested), whole.take(tested)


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
            rows = self.rows_of(table, [id_column])
            names = rows.features.names
            labels, clients, dropped = rows.labels, rows.clients, list(rows.features.dropped)
            assert labels is not None
            if len(labels.names) < 2 or not names:
                found = f"{len(labels.names)} and {len(names):,}"
                raise InputError(f"training needs at least 2 classes and 1 column of features, but it has {found}.")
            if id_column is not None:
                dropped.append(f"The column {self.id_column!r} is not a feature (data.id_column).")
            labelled = labels.numbers != UNLABELLED
            if not labelled.all():
                first = table.row_in_file(int(labelled.argmin()))
                dropped.append(f"{(~labelled).sum():,} rows have no label and were left out, from row {first} on.")
            memory.require(16 * len(table) * len(names), "holding its features")
            features, gap_notes = self.filled(rows.features.matrix)
            whole = Split(features.toarray(), labels.numbers, clients.numbers if clients else None)
            train, test = self.split(whole.take(labelled))

        notes = [first_class_note(labels), *labels.notes, *gap_notes]
        if table_names.exactly([path], "nodes"):
            notes.append(f"{path.name} was read as a plain table. For the graph, name its folder.")
        if excel.is_workbook(path) and len(excel.sheets(path)) > 1:
            notes.append(f"{path.name} was read as a plain table. For a graph, name its sheets nodes and edges.")
        mean, std = train.inputs.mean(0, dtype=float), train.inputs.std(0, dtype=float)
        return Samples(
            train,
            test,
            len(labels.names),
            tuple(mean.tolist()),
            tuple(np.where(std > np.finfo(np.float32).tiny, std, 1).tolist()),
            names,
            notes=tuple(notes),
            class_names=labels.names,
            group_names=clients.names if clients else (),
            dropped=tuple(dropped),
        )
