"""FEMNIST, by writer, as the LEAF benchmark (Caldas et al., 2018) writes it."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Samples, SampleSource, Split, channels_first, subset_note
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.named import locations

PUBLISHED_SAMPLES = 805_263
PARTS = ("train", "test")


@dataclass
class Femnist(SampleSource):
    """`folder` holds LEAF's `train` and `test`; a relative one lies under the data root."""

    paper: ClassVar[dict[str, Any]] = {"digits": True}

    digits: bool = False
    """Keep only the 10 digits."""
    folder: str | None = None
    """The parent of LEAF's `train` and `test`. A relative one lies under the data root."""

    def read(self, config: Config) -> Samples:
        names = [f"{self.folder}/train"] if self.folder else ["FEMNIST/train", "FEMNIST/femnist_subset.npz"]
        if not (path := locations.find(config, *names)):
            raise InputError(
                f"{locations.root(config) / names[0]} does not exist. FEMNIST has no download: make its train and "
                "test folders with LEAF's preprocess.sh, and put them there or name their parent in data.folder."
            )
        splits = _read_leaf(path.parent) if path.is_dir() else _read_npz(path)
        # LEAF's ink is dark on white, where the usual white trigger would change no pixel.
        splits = [replace(split, inputs=255 - split.inputs) for split in splits]
        train, test = (split.take(split.labels < 10) if self.digits else split for split in splits)
        with formats.reading(path.parent):
            return Samples(
                train, test, 10 if self.digits else 62, (0.0,), (1.0,), notes=subset_note(splits, PUBLISHED_SAMPLES)
            )


def _read_npz(path: Path) -> list[Split]:
    with formats.reading(path), formats.Npz(path) as arrays:
        return [
            Split(channels_first(arrays[f"x_{part}"], 28, 28), arrays[f"y_{part}"], arrays[f"writer_{part}"])
            for part in PARTS
        ]


def _read_leaf(folder: Path) -> list[Split]:
    numbers: dict[str, int] = {}
    splits = []
    for part in PARTS:
        writers = []
        for path in sorted((folder / part).glob("*.json")):
            with formats.reading(path):
                for name, data in json.loads(formats.read_bytes(path))["user_data"].items():
                    if data["y"]:
                        writers.append(_writer(data, numbers.setdefault(name, len(numbers))))
        if not writers:
            raise InputError(f"{folder / part} has no .json file with samples.")
        splits.append(Split.join(writers))
    return splits


def _writer(data: dict[str, Any], number: int) -> Split:
    pixels = np.array(data["x"], np.float32)
    if pixels.shape[1:] != (784,) or not 0 <= pixels.min() <= pixels.max() <= 1:
        raise InputError("each image must be 784 values from 0 to 1.")
    # LEAF divided bytes by 255, so this loses nothing.
    images = (pixels * 255).round().astype(np.uint8).reshape(-1, 1, 28, 28)
    return Split(images, np.array(data["y"]), np.full(len(images), number))
