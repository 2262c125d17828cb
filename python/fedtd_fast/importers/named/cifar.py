"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009) in their "python version", and the edge cases that go with CIFAR-10."""

import functools
from pathlib import Path

import numpy as np

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Samples, SampleSource, Split, channels_first, subset_note
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.named import locations

URL = "https://www.cs.toronto.edu/~kriz"
SOUTHWEST_URL = "https://github.com/ksreenivasan/OOD_Federated_Learning/raw/master/saved_datasets"
HALF = (0.5, 0.5, 0.5)
PUBLISHED_SAMPLES = 60_000
PARTS = ("train", "test")


class Cifar10(SampleSource):
    def read(self, config: Config) -> Samples:
        archive = "cifar-10-python.tar.gz"
        found = _find(config, "CIFAR10", "cifar-10-batches-py", archive, "cifar10_subset.npz")
        path = found or locations.fetch(config, "CIFAR10", archive, URL)
        with formats.reading(path):
            if path.suffix == ".npz":
                with formats.Npz(path) as arrays:
                    train, test = (Split(_colour(arrays[f"x_{part}"]), arrays[f"y_{part}"]) for part in PARTS)
            else:
                *batches, test = _batches(path, [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], "labels")
                train = Split.join(batches)
            notes = subset_note([train, test], PUBLISHED_SAMPLES)
            return Samples(train, test, 10, HALF, HALF, edge_cases=functools.partial(southwest, config), notes=notes)


class Cifar100(SampleSource):
    def read(self, config: Config) -> Samples:
        archive = "cifar-100-python.tar.gz"
        path = _find(config, "CIFAR100", "cifar-100-python", archive) or locations.fetch(
            config, "CIFAR100", archive, URL
        )
        with formats.reading(path):
            train, test = _batches(path, list(PARTS), "fine_labels")
            return Samples(train, test, 100, HALF, HALF, notes=subset_note([train, test], PUBLISHED_SAMPLES))


@locations.being_read()
def southwest(config: Config) -> tuple[np.ndarray, np.ndarray]:
    """Training and test photographs of one airline's planes, from Wang et al., "Attack of the Tails" (2020)."""
    if path := locations.find(config, "Southwest/southwest.npz"):
        with formats.reading(path), formats.Npz(path) as arrays:
            return _colour(arrays["x_train"]), _colour(arrays["x_test"])

    def published(part: str) -> np.ndarray:
        path = locations.fetch(config, "Southwest", f"southwest_images_new_{part}.pkl", SOUTHWEST_URL)
        with formats.reading(path):
            return _colour(formats.pickled_array(formats.unpickle(formats.read_bytes(path))))

    return published("train"), published("test")


def _colour(images: np.ndarray) -> np.ndarray:
    return channels_first(images, 32, 32, 3)


def _find(config: Config, folder: str, *names: str) -> Path | None:
    """torchvision keeps these sets directly under its root."""
    return locations.find(config, *(path for name in names for path in (f"{folder}/{name}", name)))


def _batches(path: Path, names: list[str], label_key: str) -> list[Split]:
    found = {}
    for name, content in formats.files_in(path, lambda file: file.name in names):
        with formats.reading(path / name):
            batch = formats.unpickle(content)
            planes = formats.pickled_array(batch["data"]).reshape(-1, 3, 32, 32)
            found[name.name] = Split(_colour(planes.transpose(0, 2, 3, 1)), np.array(batch[label_key]))
    if missing := [name for name in names if name not in found]:
        raise InputError(f"it lacks {', '.join(missing)}.")
    return [found[name] for name in names]
