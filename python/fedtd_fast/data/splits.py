"""The training, validation and test split that comes with a dataset, as a role for each item."""

from typing import Literal

import numpy as np

from fedtd_fast.data.client_graphs import Role
from fedtd_fast.errors import InputError

TEST = Role.CLEAN_TEST | Role.ATTACK_TEST
Choice = Literal["random", "given"] | None


def settled(choice: Choice, given: np.ndarray | None, labelled: np.ndarray) -> tuple[np.ndarray | None, list[str]]:
    """The roles to use, or None if they are to be drawn, and notes. Unless there is a `choice`, a given split is used.

    A split may leave out one part, as a lone `test_mask` does, or name test items that have no labels.
    """
    if choice == "random" or (choice is None and given is None):
        return None, []
    if given is None:
        raise InputError("data.split is 'given', but these data have no split of their own that we can read.")
    roles = given * labelled
    notes = ["The data's own training, validation and test split is used, and not the shares (data.split)."]
    if TEST in roles and Role.TRAIN not in roles:
        roles[labelled & (roles == Role.UNUSED)] = Role.TRAIN
        notes.append("It names nothing to train on, so all that it leaves out is trained on.")
    elif TEST not in roles and Role.TRAIN in roles:
        spare = Role.VALIDATION if Role.VALIDATION in roles else Role.UNUSED
        what = "its validation part" if spare else "the rest"
        roles[labelled & (roles == spare)] = TEST
        notes.append(f"It names nothing with a label to test on, so {what} is tested on.")
    if TEST in roles and Role.TRAIN in roles:
        return roles, notes
    cause = "the data's own split has all its labels on one side"
    if choice:
        raise InputError(f"data.split is 'given', but {cause}.")
    return None, [f"A split was drawn at random, since {cause}."]
