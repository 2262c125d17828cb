"""Reads a delimited UTF-8 file as people save it: any usual separator, a title above the header, empty rows."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedtd_fast.errors import InputError

SEPARATORS = ",;\t|"
# The header must start within so many characters, and the decimal mark is told from the rows within them.
HEAD_CHARACTERS = 50_000
# A comma before exactly three digits may separate thousands instead.
_DECIMAL_COMMA = re.compile(r"[-+]?(0,\d+|\d+,(\d{1,2}|\d{4,}))([eE][-+]?\d+)?")

Types = Mapping[str, type]


def folded(name: str) -> str:
    """The form in which names of columns are compared."""
    return "_".join(unicodedata.normalize("NFKC", name).lower().split())


def read_table(path: Path, types_of: Callable[[list[str]], Types | None], wanted: str) -> Any:
    """A pandas table of the columns that `types_of(header)` maps to `str` or `float`, without empty rows.

    The header is the first row for which that is not None, and `wanted` tells the user what it must hold. Names and
    texts come stripped and in lower case, and names with underscores for spaces. What is missing is "" or NaN.
    Types are stated, never guessed, so a stray word among numbers is an error and not a category.
    """
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            head = file.read(HEAD_CHARACTERS) + file.readline(HEAD_CHARACTERS)
    except UnicodeDecodeError as error:
        raise InputError("it is not UTF-8 text. Save it again as CSV in UTF-8.") from error
    for separator in SEPARATORS:
        rows = csv.reader(io.StringIO(head, newline=""), delimiter=separator)
        for row in rows:
            header = list(map(folded, row))
            if (types := types_of(header)) is None:
                continue
            if repeated := [name for name in types if header.count(name) > 1]:
                raise InputError(f"it has two columns named {repeated[0]!r}.")
            skipped, numeric = rows.line_num, [types.get(name) is float for name in header]
            numbers = (cell.strip() for cells in rows for cell in itertools.compress(cells, numeric))
            mark = "," if any(map(_DECIMAL_COMMA.fullmatch, numbers)) else "."
            return _read_rows(path, header, types, skipped, separator, mark)
    raise InputError(
        f"no line near its top names the columns {wanted}, separated by commas, semicolons, tabs or bars. "
        "It must be UTF-8 text."
    )


def _read_rows(path: Path, header: list[str], types: Types, skipped: int, separator: str, mark: str) -> Any:
    import pyarrow.csv

    def skip_if_empty(row: Any) -> str:
        return "error" if row.text.replace(separator, "").strip() else "skip"

    try:
        table = pyarrow.csv.read_csv(
            path,
            # Errors name their row only on one thread.
            pyarrow.csv.ReadOptions(use_threads=False, skip_rows=skipped, column_names=header),
            pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True, invalid_row_handler=skip_if_empty),
            pyarrow.csv.ConvertOptions(
                column_types={
                    name: pyarrow.string() if kind is str else pyarrow.float64() for name, kind in types.items()
                },
                include_columns=list(types),
                null_values=[*pyarrow.csv.ConvertOptions().null_values, " "],
                strings_can_be_null=True,
                decimal_point=mark,
            ),
        ).to_pandas()
    except pyarrow.ArrowInvalid as error:
        cause = re.sub(r"column #(\d+)", lambda found: f"column {header[int(found[1])]!r}", str(error), count=1)
        raise InputError(f"{cause[:200]}. Rows must be whole, and numbers plain, as in 1234{mark}5.") from error
    texts = [name for name, kind in types.items() if kind is str]
    for name in texts:
        table[name] = table[name].fillna("").str.normalize("NFKC").str.strip().str.lower()
    filled = (table[texts] != "").any(axis=1) | table.drop(columns=texts).notna().any(axis=1)
    return table if filled.all() else table[filled].reset_index(drop=True)
