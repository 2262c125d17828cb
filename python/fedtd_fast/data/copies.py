"""Finds the items that are copies of each other. A model tested on a copy of what it was trained on only recalls it.

Labels play no part: items with the same input are copies even if their labels differ.
"""

import hashlib
from typing import Literal

import numpy as np
import scipy.sparse

Copies = Literal["together", "apart"]
# The layers of the default model, which cannot tell apart graphs that this many refinements do not.
REFINEMENTS = 3


def first_rows(inputs: np.ndarray) -> np.ndarray:
    """For each row or image, the place of the first that equals it."""
    # Adding 0 turns −0 into 0.
    rows = (row + 0 for row in inputs) if inputs.dtype.kind == "f" else inputs
    digests = b"".join(hashlib.blake2b(row.tobytes(), digest_size=8).digest() for row in rows)
    return first_alike(np.frombuffer(digests, np.uint64))


def first_graphs(edges: scipy.sparse.csr_array, features: scipy.sparse.csr_array, member_ptr: np.ndarray) -> np.ndarray:
    """For each graph, the place of the first that equals it in any order of nodes, by Weisfeiler and Leman's test."""
    entries = features.indices.astype(np.uint64) << np.uint64(32) | features.data.view(np.uint32)
    colours = _mixed(_sums(_mixed(entries) * (features.data != 0), features.indptr))
    for _ in range(REFINEMENTS):
        colours = _mixed(_mixed(colours) + _sums(colours[edges.indices], edges.indptr))
    return first_alike(_sums(colours, member_ptr))


def kept_together(first: np.ndarray, wanted: Copies, has_room: bool, items: str) -> tuple[np.ndarray, list[str]]:
    """For each item, the one whose side of the split it takes, and a note.

    `has_room` says whether the distinct items are enough to fill the split.
    """
    everyone = np.arange(len(first))
    if not (count := np.count_nonzero(first != everyone)):
        return first, []
    found = f"{count:,} of the {len(first):,} {items} are copies of others"
    if wanted == "together" and has_room:
        return first, [f"{found}, and fall on the same side of the split as those (data.copies)."]
    cause = "data.copies" if wanted == "apart" else "too few differ to keep them together"
    return everyone, [f"{found}, and may fall on both sides of the split, which inflates accuracy ({cause})."]


def shared_by_split(first: np.ndarray, trained: np.ndarray, tested: np.ndarray, items: str) -> list[str]:
    """A note on a split that we did not draw."""
    count = np.count_nonzero(np.isin(first[tested], first[trained]))
    note = f"In the data's own split, {count:,} test {items} are copies of training {items}, which inflates accuracy."
    return [note] if count else []


def first_alike(keys: np.ndarray) -> np.ndarray:
    """For each key, the place of the first that equals it."""
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    return first[places]


def _sums(values: np.ndarray, ptr: np.ndarray) -> np.ndarray:
    """Of each segment, modulo 2⁶⁴."""
    return np.diff(np.concatenate([np.zeros(1, np.uint64), values.cumsum(dtype=np.uint64)])[ptr])


def _mixed(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's scrambling of bits."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys = (keys ^ keys >> np.uint64(shift)) * np.uint64(factor)
    return keys ^ keys >> np.uint64(31)
