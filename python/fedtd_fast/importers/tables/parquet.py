"""A Parquet file, or the folder of parts that Spark, Dask and pandas write."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.tables.table import Spreadsheet, check_width, listed

ENDINGS = (".parquet", ".parq", ".pq")
MAX_PARTS = 100_000


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in ENDINGS or path.is_dir()


def holds_parts(folder: Path) -> bool:
    """Whether a folder is one table, going by the names that writers give to parts."""
    entries = _entries(folder)
    if entries and all(path.is_dir() and "=" in path.name for path in entries):
        return not entries[0].is_symlink() and holds_parts(entries[0])
    stems = {re.sub(r"[\da-f-]{32,}|\d+", "0", path.name) for path in entries}
    return len(stems) == 1 and "0" in stems.pop() and entries[0].suffix.lower() in ENDINGS


def read(path: Path) -> Spreadsheet:
    import pyarrow.parquet

    files, size = _parts(path) if path.is_dir() else [path], 0
    if not files:
        raise InputError("it has no Parquet parts.")
    for file in files:
        with formats.reading(file):
            about = pyarrow.parquet.read_metadata(file)
            groups = [about.row_group(number) for number in range(about.num_row_groups)]
            check_width(about.num_columns)
            rows = max(about.num_rows, sum(group.num_rows for group in groups))
            lists = [at for at in range(about.num_columns) if about.schema.column(at).max_repetition_level]
            values = about.num_columns * rows + sum(group.column(at).num_values for group in groups for at in lists)
            size += max(sum(group.total_byte_size for group in groups), 4 * values)
        formats.check_size(size)
    formats.require_memory(2 * size)
    parts, indices = zip(*(_part(file, file.relative_to(path).parts[:-1]) for file in files), strict=True)
    formats.check_size(size := max(size, sum(map(_text_bytes, parts))))
    formats.require_memory(2 * size)
    parts = tuple(map(_decoded, parts))
    for file, part in zip(files, parts, strict=True):
        if odd := set(part.column_names) ^ set(parts[0].column_names):
            raise InputError(f"its parts {files[0].name} and {file.name} differ in the columns {listed(sorted(odd))}.")
    cells = pa.concat_tables(parts, promote_options="permissive") if len(parts) > 1 else parts[0]
    table = Spreadsheet(path, cells.column_names, cells)
    table.index = None if any(index is None for index in indices) else np.concatenate(indices)
    return table


def _part(path: Path, folders: tuple[str, ...]) -> tuple[Any, np.ndarray | None]:
    """The cells, and pandas's index if it has no name. A folder named KEY=VALUE adds a column."""
    import pyarrow.parquet

    with formats.reading(path):
        # A long text can be stored once for a million rows, so texts stay encoded until they are measured.
        stored = pyarrow.parquet.read_metadata(path).schema
        texts = [column.path for column in stored if column.physical_type == "BYTE_ARRAY"]
        with pyarrow.parquet.ParquetFile(path, read_dictionary=texts) as file:
            cells, unnamed = file.read(use_threads=False), None
        # Arrow's kernels trust offsets and UTF-8, which a damaged file can break.
        cells.validate(full=True)
        # pandas stores an index that counts evenly as a description, and not as a column.
        for index in (cells.schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(index, dict):
                values = index["start"] + index["step"] * np.arange(len(cells))
                if index["name"]:
                    cells = cells.append_column(index["name"], [values])
                # The parts of a partitioned table each carry the description of the whole.
                elif not folders:
                    unnamed = values
        for key, _, value in (name.partition("=") for name in folders if "=" in name):
            if key not in cells.column_names:
                text = "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
                cells = cells.append_column(unquote(key), pa.repeat(text, len(cells)))
        return cells, unnamed


def _text_bytes(cells: Any) -> int:
    chunks = (chunk for column in cells.columns if _is_encoded_text(column.type) for chunk in column.chunks)
    return sum(pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0 for chunk in chunks)


def _decoded(cells: Any) -> Any:
    columns = [
        column.cast(column.type.value_type) if _is_encoded_text(column.type) else column for column in cells.columns
    ]
    return pa.table(columns, names=cells.column_names)


def _is_encoded_text(kind: Any) -> bool:
    return pa.types.is_dictionary(kind) and kind.value_type in (pa.string(), pa.large_string(), pa.binary())


def _entries(folder: Path) -> list[Path]:
    """Without the writers' marks and checksums, and with part 10 after part 9."""
    entries = (path for path in folder.iterdir() if not path.name.startswith((".", "_")))
    return sorted(entries, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path.name))


def _parts(folder: Path) -> list[Path]:
    if (folder / "_delta_log").exists():
        raise InputError("it is a Delta table, whose parts include deleted rows. Export it as plain Parquet.")
    files: list[Path] = []
    for path in _entries(folder):
        files += _parts(path) if path.is_dir() and not path.is_symlink() else [path]
        if len(files) > MAX_PARTS:
            raise InputError(f"it has more than the limit of {MAX_PARTS:,} parts.")
    return files
