"""Tensors, arrays and lists from the user's objects, as NumPy and SciPy values."""

from typing import Any

import numpy as np
import scipy.sparse
import torch

from fedtd_fast.errors import InputError


def array_of(values: Any) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InputError(f"needed an array, but got rows of different lengths: {error}") from error
    if array.dtype.kind not in "biufUS":
        raise InputError(f"needed an array of numbers or texts, but got one of {array.dtype}.")
    return array


def matrix_of(x: Any) -> Any:
    if isinstance(x, torch.Tensor) and x.layout != torch.strided:
        entries = x.detach().cpu().to_sparse_coo().coalesce()
        return scipy.sparse.coo_array((array_of(entries.values().float()), tuple(entries.indices().numpy())), x.shape)
    matrix = x.copy() if scipy.sparse.issparse(x) else array_of(x)
    return matrix[:, None] if matrix.ndim == 1 else matrix
