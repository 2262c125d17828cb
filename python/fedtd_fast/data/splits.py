"""The training, validation and test split that comes with a dataset, as a role for each node or graph."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedtd_fast.data.client_graphs import Role
from fedtd_fast.errors import InputError

TEST = Role.CLEAN_TEST | Role.ATTACK_TEST
WORDS = {
    **dict.fromkeys(("train", "training"), Role.TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "dev"), Role.VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
    **dict.fromkeys(("", "none", "unused"), Role.UNUSED),
}
MASKS = {f"{word}_mask": role for word, role in WORDS.items() if role}


def of_words(words: Any, fault: Callable[[int, str], InputError] | None = None) -> np.ndarray:
    """`fault(i, problem)` is the error for item i."""
    found, first, places = np.unique(np.asarray(words, str), return_index=True, return_inverse=True)
    roles = [WORDS.get(word.strip().casefold()) for word in found.tolist()]
    if wrong := [int(at) for at, role in zip(first, roles, strict=True) if role is None]:
        problem = f"a split is train, validation, test or empty, but got {str(words[min(wrong)])[:40]!r}."
        raise fault(min(wrong), problem) if fault else InputError(f"item {min(wrong):,}, counted from 0: {problem}")
    return np.array(roles, np.uint8)[places]


def of_masks(masks: Mapping[str, np.ndarray], count: int) -> np.ndarray:
    """The keys are among `MASKS`. A mask has a flag for each node, or lists the nodes' numbers."""
    if not {Role.TRAIN, TEST} <= {MASKS[name] for name in masks}:
        raise InputError("data.split=given needs train_mask and test_mask, or the column data.split_column.")
    roles = np.zeros(count, np.uint8)
    for name, mask in masks.items():
        chosen = _chosen(name, mask, count)
        if len(twice := chosen[roles[chosen] != Role.UNUSED]):
            raise InputError(f"node {twice[0]:,}, counted from 0, is in {name} and in another part of the split too.")
        roles[chosen] = MASKS[name]
    return roles


def _chosen(name: str, mask: np.ndarray, count: int) -> np.ndarray:
    if mask.ndim == 2 and mask.shape[1] > 1:
        raise InputError(f"{name} holds {mask.shape[1]} splits. Keep one, as in {name}[:, 0].")
    if mask.size == count and np.isin(mask, (0, 1)).all():
        return np.flatnonzero(mask)
    if mask.dtype.kind in "iu" and ((mask >= 0) & (mask < count)).all() and len(np.unique(mask)) == mask.size:
        return mask.ravel()
    raise InputError(f"{name} must have a flag for each of the {count:,} nodes, or list distinct nodes' numbers.")
