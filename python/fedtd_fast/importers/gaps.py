"""Features that are missing. Their value is the user's to choose."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import scipy.sparse
from pydantic import BeforeValidator

from fedtd_fast.data.sources import checked_features
from fedtd_fast.errors import InputError

LARGEST = float(np.finfo(np.float32).max)


def _filling(value: Any) -> Any:
    if value is None or (word := str(value).strip().lower()) in ("mean", "median"):
        return value and word
    try:
        number = 0.0 if word == "zero" else float(word)
    except ValueError:
        number = math.nan
    if not abs(number) <= LARGEST:
        raise ValueError(f"data.fill_gaps must be mean, median or a finite number, but got {value!r}.")
    return number


@dataclass
class Gaps:
    """While a dataset is read, a gap is NaN."""

    fill_gaps: Annotated[str | float | None, BeforeValidator(_filling)] = None
    """What replaces a missing feature: a number, or the column's `mean` or `median`, taken without the test data. By
    default a missing feature is an error."""

    @property
    def keeps_gaps(self) -> bool:
        return self.fill_gaps is not None

    def checked(self, features: Any, rows: int) -> scipy.sparse.csr_array:
        return checked_features(features, rows, gaps=self.keeps_gaps)

    def filled(
        self, features: scipy.sparse.csr_array, known: np.ndarray | None = None
    ) -> tuple[scipy.sparse.csr_array, tuple[str, ...]]:
        """With a note, if there were gaps. Means and medians are those of the rows that `known` marks."""
        if not self.keeps_gaps or not (count := int(np.isnan(features.data).sum())):
            return features, ()
        by_column, columns = features.tocsc(), np.unique(features.indices[np.isnan(features.data)])
        known = np.ones(features.shape[0], bool) if known is None else known
        for column in columns:
            entries = slice(by_column.indptr[column], by_column.indptr[column + 1])
            stored = by_column.data[entries]
            stored[np.isnan(stored)] = self._value(stored[known[by_column.indices[entries]]], int(known.sum()), column)
        by_column.eliminate_zeros()
        value = f"their column's {self.fill_gaps}" if isinstance(self.fill_gaps, str) else f"{self.fill_gaps:g}"
        return by_column.tocsr(), (
            f"{count:,} gaps in {len(columns):,} features were filled with {value} (data.fill_gaps).",
        )

    def _value(self, stored: np.ndarray, rows: int, column: int) -> Any:
        if not isinstance(self.fill_gaps, str):
            return self.fill_gaps
        known = np.r_[stored[~np.isnan(stored)], np.zeros(rows - len(stored))]
        if not len(known):
            raise InputError(f"feature {column + 1:,} has only gaps, and so no {self.fill_gaps} (data.fill_gaps).")
        return np.mean(known) if self.fill_gaps == "mean" else np.median(known)
