"""A program: `mat_to_npz.py IN OUT LIMIT MEMORY`. It prints why it fails, and to start fast imports none of ours."""

import math
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse


class Refusal(Exception): ...


def convert(source: str, target: str, limit: int) -> None:
    if scipy.io.matlab.matfile_version(source, appendmat=False)[0] == 2:
        raise Refusal("it has MATLAB's format 7.3, which is HDF5. Save it again with -v7.")
    too_large = Refusal(f"its arrays are past the limit of {limit // 2**30} GiB.")
    # MATLAB stores small numbers in one byte. A sparse matrix of flags is listed as logical.
    listing = scipy.io.whosmat(source, appendmat=False)
    widths = {"double": 8, "int64": 8, "cell": 8, "single": 4, "int32": 4, "sparse": 0, "logical": 0}
    if sum(math.prod(shape) * widths.get(kind, 1) for _, shape, kind in listing) > limit:
        raise too_large
    loaded = scipy.io.loadmat(source, appendmat=False)
    named = (pair for name, value in loaded.items() if not name.startswith("__") for pair in _plain(name, value))
    arrays: dict[str, Any] = dict(named)
    if sum(array.nbytes for array in arrays.values()) > limit:
        raise too_large
    np.savez(target, **arrays)


def _plain(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """A sparse matrix goes unchecked, as its parts. What is neither numbers nor texts keeps only its name."""
    name = f"{name}_" if name in ("file", "allow_pickle") else name
    if scipy.sparse.issparse(value):
        value = value if value.format == "csc" else value.tocsc()
        for part in ("data", "indices", "indptr", "shape", "format"):
            yield f"{name}.{part}", np.asarray(getattr(value, part))
    elif value.dtype.kind in "biufU":
        yield name, np.asarray(value)
    elif value.dtype.kind == "O" and all(cell.dtype.kind == "U" and cell.size <= 1 for cell in value.flat):
        yield name, np.array(["".join(cell.ravel()) for cell in value.flat], str)
    else:
        yield name, np.zeros(0)


def main(source: str, target: str, limit: str, memory: str) -> None:
    if sys.platform == "linux":
        import resource

        # Room for the interpreter, and for an array beside its packed form.
        most = 2**28 + min(int(memory), 2 * int(limit))
        if not 0 <= resource.getrlimit(resource.RLIMIT_DATA)[0] <= most:
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
    try:
        with warnings.catch_warnings(action="ignore"):
            convert(source, target, int(limit))
        return
    except Refusal as error:
        print(error)
    except MemoryError:
        print("its arrays do not fit in the memory that is free.")
    except Exception as error:
        print(f"it is truncated or not in the expected format ({type(error).__name__}: {str(error)[:200]!a}).")
    sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
