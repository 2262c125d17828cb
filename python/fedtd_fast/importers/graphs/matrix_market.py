"""Matrices in the Matrix Market format, through SciPy."""

import io
from pathlib import Path

import scipy.io
import scipy.sparse

from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats, tables
from fedtd_fast.importers.tables import Text
from fedtd_fast.ops.features import MAX_WIDTH

MAX_BYTES = 2**31


def is_matrix(path: Path, encoding: str) -> bool:
    """By its first line, since collections also end such files in `.edges` or `.txt`."""
    return tables.is_text(path) and Text(path, encoding).first_line().lower().lstrip("% ").startswith("matrixmarket")


def read(path: Path, encoding: str, rows: int) -> scipy.sparse.csr_array:
    """`rows` is the number of nodes."""
    formats.unpacked_size(path, MAX_BYTES)
    text = Text(path, encoding).read(growth=10)
    # SciPy's native reader runs past a last line that has no end, and past a zero byte.
    content = f"{text.strip()}\n".replace("\0", "?").encode()
    height, width, entries, layout, _, symmetry = scipy.io.mminfo(io.BytesIO(content))
    if height != rows or not 0 < width <= max(rows, MAX_WIDTH):
        raise InputError(f"its matrix is {height:,} × {width:,}, but there are {rows:,} nodes.")
    # It also writes outside a dense matrix whose symmetry it cannot mirror.
    if symmetry != "general" and (height != width or (layout == "array" and symmetry != "symmetric")):
        raise InputError(f"a {symmetry} {layout} of {height:,} × {width:,} is not read. Save it as a general matrix.")
    # A symmetric array lists half of its entries, each in two bytes or more.
    if entries > len(content):
        raise InputError(f"it declares {entries:,} entries, more than it holds: it is truncated.")
    return scipy.sparse.csr_array(scipy.io.mmread(io.BytesIO(content)))
