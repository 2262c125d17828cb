"""What the readers of a user's images and tables share: the split into training and test samples."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field

from fedtd_fast.data import copies, splits
from fedtd_fast.data.client_graphs import UNLABELLED, Role
from fedtd_fast.data.copies import Copies
from fedtd_fast.data.roles import drawn_test_set
from fedtd_fast.data.sources import SampleSource, Split
from fedtd_fast.errors import InputError
from fedtd_fast.importers.own_split import OwnSplit


@dataclass
class OwnSamples(OwnSplit, SampleSource):
    own: ClassVar[bool] = True

    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Held out of each class, the same for every seed, unless the data have a split of their own."""
    copies: Copies = "together"
    """Samples with equal inputs stay `together` on one side of a split that is drawn. `apart` splits them as any."""

    def sides(self, whole: Split, given: np.ndarray | None) -> tuple[np.ndarray, np.ndarray, list[str]]:
        """Masks of the training and the test samples, and notes. Fills in `split`."""
        labelled, first = whole.labels != UNLABELLED, copies.first_rows(whole.inputs)
        roles, notes = splits.settled(self.split, given, labelled)
        self.split = "random" if roles is None else "given"
        if roles is not None:
            trained, tested = roles == Role.TRAIN, roles == splits.TEST
            if idle := np.count_nonzero(labelled & ~trained & ~tested):
                notes.append(f"{idle:,} samples that it gives neither to training nor to test were left out.")
            return trained, tested, notes + copies.shared_by_split(first, trained, tested, "samples")
        tested = np.zeros(len(labelled), bool)
        tested[labelled], said = drawn_test_set(
            whole.labels[labelled], copies.first_alike(first[labelled]), self.test_share, self.copies, "own split"
        )
        if not tested.any():
            raise InputError(f"no class is large enough to give a test sample at data.test_share={self.test_share:g}.")
        return labelled & ~tested, tested, notes + said
