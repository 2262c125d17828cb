"""The one reader of tables: delimited text, Parquet and Excel, as cells that stay as typed."""

from pathlib import Path

from fedtd_fast.importers import formats
from fedtd_fast.importers.tables import excel, parquet
from fedtd_fast.importers.tables.delimited import Delimited
from fedtd_fast.importers.tables.table import Header, NoHeader, Spreadsheet, as_text, folded, listed
from fedtd_fast.importers.tables.text import Text

__all__ = [
    "Delimited",
    "Header",
    "NoHeader",
    "Spreadsheet",
    "Text",
    "as_text",
    "folded",
    "is_text",
    "listed",
    "open_table",
]


def open_table(path: Path, header: Header | None, encoding: str = "utf-8") -> Spreadsheet:
    """Without a `header`, every row is data, and the columns are named 1, 2 and so on. Parquet names its own.

    A path may lead into a workbook, as `book.xlsx/nodes` does.
    """
    with formats.reading(path):
        if parquet.is_parquet(path):
            return parquet.read(path)
        if not is_text(path):
            return excel.read(path, header)
        text = Text(path, encoding)
        return Delimited.under_header(text, header) if header else Delimited.headless(text).numbered()


def is_text(path: Path) -> bool:
    return not (parquet.is_parquet(path) or excel.is_workbook(path) or excel.is_workbook(path.parent))
