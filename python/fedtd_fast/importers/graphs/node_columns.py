"""What the readers share whose nodes come as the rows of a table: files of nodes, and NetworkX's attributes."""

from dataclasses import dataclass

import numpy as np

from fedtd_fast.data import splits
from fedtd_fast.importers import formats
from fedtd_fast.importers.columns import Columns, Rows
from fedtd_fast.importers.graphs.graph import OwnGraph
from fedtd_fast.importers.tables import Table
from fedtd_fast.importers.tables.numbers import number_blocks


@dataclass
class NodeColumns(Columns, OwnGraph):
    split_column: str = "split"
    """For `data.split=given`: it says `train`, `validation`, `test` or nothing."""

    def nodes_of(self, table: Table, id_column: int | None = None) -> tuple[Rows, np.ndarray | None]:
        """With each node's role, under `data.split=given`."""
        columns, split = self._given_split(table) if self.split == "given" and self.needs_labels else ([], None)
        return self.rows_of(table, (id_column, *columns), needs_labels=self.needs_labels), split

    def _given_split(self, table: Table) -> tuple[list[int], np.ndarray]:
        if (words := self.role(table, "split_column", True)) is not None:
            texts = table.text(words).to_pylist()
            return [words], splits.of_words(texts, lambda row, problem: table.error(row, words, problem))
        named = {name: column for name in splits.MASKS if (column := table.find(name)) is not None}
        flags = np.concatenate(list(number_blocks(table, list(named.values()), None)))
        with formats.reading(table.path):
            return list(named.values()), splits.of_masks(dict(zip(named, flags.T, strict=True)), len(table))
