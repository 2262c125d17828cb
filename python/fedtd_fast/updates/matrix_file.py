"""A square float64 matrix in a temporary file, which has no name and so vanishes with the process."""

import tempfile
import weakref

import numpy as np

from fedtd_fast.updates.spill_file import disk_errors


class MatrixFile:
    """Reads and writes, not a mapping: mapped pages would count as the process's memory."""

    def __init__(self, size: int) -> None:
        self._size = size
        with disk_errors("comparisons"):
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def write(self, top: int, left: int, tile: np.ndarray) -> None:
        with disk_errors("comparisons"):
            for row, values in enumerate(np.ascontiguousarray(tile, np.float64), top):
                self._file.seek(8 * (row * self._size + left))
                self._file.write(values.data)
            self._file.flush()

    def read(self, rows: slice) -> np.ndarray:
        values = np.empty((rows.stop - rows.start, self._size))
        with disk_errors("comparisons"):
            self._file.seek(8 * rows.start * self._size)
            if self._file.readinto(values.data) < values.nbytes:
                raise OSError("the file ends early")
        return values
