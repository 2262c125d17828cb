"""A round's updates, which behave as a K x P matrix however they are stored."""

from fedtd_fast.updates.base import Updates
from fedtd_fast.updates.collect import collect
from fedtd_fast.updates.dense import DenseUpdates
from fedtd_fast.updates.frequencies import low_dct
from fedtd_fast.updates.row_sparse import RowSparseUpdates
from fedtd_fast.updates.spilled import SpilledUpdates

__all__ = ["DenseUpdates", "RowSparseUpdates", "SpilledUpdates", "Updates", "collect", "low_dct"]
