"""What the readers of a user's images and tables share: their split, and their scale."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from fedtd_fast import memory
from fedtd_fast.data import copies, splits
from fedtd_fast.data.client_graphs import UNLABELLED, Role
from fedtd_fast.data.copies import Copies
from fedtd_fast.data.roles import drawn_test_set
from fedtd_fast.data.sources import Samples, SampleSource, Split
from fedtd_fast.errors import InputError
from fedtd_fast.importers.labels import Coded, first_class_note
from fedtd_fast.importers.own_split import Given, OwnSplit


class Sides(NamedTuple):
    """Masks of the training and the test samples."""

    trained: np.ndarray
    tested: np.ndarray
    notes: list[str]


@dataclass
class OwnSamples(OwnSplit, SampleSource):
    own: ClassVar[bool] = True

    test_share: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """Held out of each class, the same for every seed, unless the data have a split of their own."""
    copies: Copies = "together"
    """Samples with equal inputs stay `together` on one side of a split that is drawn. `apart` splits them as any."""

    def sides(self, whole: Split, given: Given) -> Sides:
        """Fills in `split`."""
        labelled, first = whole.labels != UNLABELLED, copies.first_rows(whole.inputs)
        if (classes := len(np.unique(whole.labels[labelled]))) < 2:
            raise InputError(f"training needs labels of at least 2 classes, but it has {classes}.")
        roles, notes = splits.settled(self.split, given.roles, labelled)
        self.split = "random" if roles is None else "given"
        if roles is not None:
            trained, tested = roles == Role.TRAIN, roles == splits.TEST
            if idle := np.count_nonzero(labelled & ~trained & ~tested):
                notes.append(f"{idle:,} samples that it gives neither to training nor to test were left out.")
            notes += [*given.notes, *copies.shared_by_split(first, trained, tested, "samples")]
            return Sides(trained, tested, notes)
        tested = np.zeros(len(labelled), bool)
        tested[labelled], said = drawn_test_set(
            whole.labels[labelled], copies.first_alike(first[labelled]), self.test_share, self.copies, "own split"
        )
        if not tested.any():
            raise InputError(f"no class is large enough to give a test sample at data.test_share={self.test_share:g}.")
        return Sides(labelled & ~tested, tested, notes + said)

    def assemble(
        self,
        whole: Split,
        labels: Coded,
        sides: Sides,
        clients: Coded | None = None,
        *,
        columns: tuple[str, ...] = (),
        notes: list[str],
        dropped: list[str],
    ) -> Samples:
        """Columns and channels are standardised by the training samples."""
        train, test = whole.take(sides.trained), whole.take(sides.tested)
        mean, std = (_channel_moments if self.kind == "image" else _column_moments)(train.inputs)
        return Samples(
            train,
            test,
            len(labels.names),
            tuple(mean.tolist()),
            tuple(np.where(std > np.finfo(np.float32).tiny, std, 1).tolist()),
            columns,
            notes=(first_class_note(labels, is_target=self.kind == "table"), *labels.notes, *notes, *sides.notes),
            class_names=labels.names,
            group_names=clients.names if clients else (),
            dropped=tuple(dropped),
        )


def _column_moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return rows.mean(0, dtype=float), rows.std(0, dtype=float)


def _channel_moments(images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From each channel's histogram, so that no image is copied as floats."""
    counts, levels = np.zeros((images.shape[1], 256)), np.arange(256) / 255
    for block in memory.blocks(len(images), 8 * images[0].size):
        counts += [np.bincount(channel.ravel(), minlength=256) for channel in images[block].swapaxes(0, 1)]
    shares = counts / counts.sum(1, keepdims=True)
    mean = shares @ levels
    return mean, np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
