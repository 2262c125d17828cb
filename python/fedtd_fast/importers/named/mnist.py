"""MNIST and its relatives, in LeCun's IDX format. The files may be gzipped or not."""

import contextlib
import gzip
import zipfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Samples, SampleSource, Split, channels_first, subset_note
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.named import locations

MNIST_URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
FASHION_URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
QMNIST_URL = "https://raw.githubusercontent.com/facebookresearch/qmnist/master"
EMNIST_URL = "https://biometrics.nist.gov/cs_links/EMNIST"

MNIST_MEAN, MNIST_STD = (0.1307,), (0.3081,)
MNIST_SAMPLES = 70_000
IDX_TYPES = {b"\0\0\x08": "u1", b"\0\0\x0c": ">i4"}
QMNIST_DIGIT, QMNIST_WRITER = 0, 2


class Mnist(SampleSource):
    def read(self, config: Config) -> Samples:
        train, test = (_split(config, "MNIST/raw", part, MNIST_URL) for part in ("train", "t10k"))
        if config.partition == "natural":
            train = _with_writers(train, _locate(config, "QMNIST/raw", "qmnist-train-labels-idx2-int", QMNIST_URL))
        return Samples(train, test, 10, MNIST_MEAN, MNIST_STD, notes=subset_note([train, test], MNIST_SAMPLES))


class FashionMnist(SampleSource):
    def read(self, config: Config) -> Samples:
        train, test = (_split(config, "FashionMNIST/raw", part, FASHION_URL) for part in ("train", "t10k"))
        return Samples(train, test, 10, (0.2860,), (0.3530,), notes=subset_note([train, test], MNIST_SAMPLES))


@dataclass
class Emnist(SampleSource):
    """Cohen, Afshar, Tapson and van Schaik (2017)."""

    classes_and_samples: ClassVar[dict[str, tuple[int, int]]] = {
        "digits": (10, 280_000),
        "mnist": (10, 70_000),
        "letters": (26, 145_600),
        "balanced": (47, 131_600),
        "bymerge": (47, 814_255),
        "byclass": (62, 814_255),
    }

    split: Literal["digits", "mnist", "letters", "balanced", "bymerge", "byclass"] = "digits"
    """Which of EMNIST's sets."""

    def read(self, config: Config) -> Samples:
        classes, published = self.classes_and_samples[self.split]
        train, test = (self._part(config, part) for part in ("train", "test"))
        return Samples(train, test, classes, MNIST_MEAN, MNIST_STD, notes=subset_note([train, test], published))

    def _part(self, config: Config, part: str) -> Split:
        paths = []
        for name in _names(f"emnist-{self.split}-{part}"):
            unpacked = locations.find(config, f"EMNIST/raw/{name}", f"EMNIST/raw/{name}.gz")
            paths.append(unpacked or locations.fetch(config, "EMNIST/raw", "gzip.zip", EMNIST_URL) / f"{name}.gz")
        split = _read_split(*paths)
        # The images are stored transposed, and letters are numbered from 1.
        return Split(split.inputs.swapaxes(2, 3), split.labels.astype(np.int64) - (self.split == "letters"))


def _names(prefix: str) -> tuple[str, str]:
    return f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"


def _locate(config: Config, folder: str, name: str, url: str) -> Path:
    found = locations.find(config, f"{folder}/{name}", f"{folder}/{name}.gz")
    return found or locations.fetch(config, folder, f"{name}.gz", url)


def _split(config: Config, folder: str, prefix: str, url: str) -> Split:
    return _read_split(*(_locate(config, folder, name, url) for name in _names(prefix)))


def _read_split(image_file: Path, label_file: Path) -> Split:
    with formats.reading(image_file):
        images = channels_first(_read_idx(image_file), 28, 28)
    with formats.reading(label_file):
        return Split(images, _read_idx(label_file))


def _with_writers(train: Split, path: Path) -> Split:
    """QMNIST (Yadav and Bottou, 2019) traced each digit to its writer, and lists them in MNIST's order."""
    with formats.reading(path):
        table = _read_idx(path)
        if not np.array_equal(table[:, QMNIST_DIGIT], train.labels):
            raise InputError("its digits differ from MNIST's, so its writers would be wrong.")
        return replace(train, groups=table[:, QMNIST_WRITER])


def _read_idx(path: Path) -> np.ndarray:
    """`path` may lead into EMNIST's `gzip.zip`."""
    with contextlib.ExitStack() as stack:
        file: Any
        if path.parent.suffix == ".zip":
            file = stack.enter_context(stack.enter_context(zipfile.ZipFile(path.parent)).open(f"gzip/{path.name}"))
        else:
            file = stack.enter_context(path.open("rb"))
        if path.suffix == ".gz":
            file = stack.enter_context(gzip.open(file))
        magic = file.read(4)
        if magic[:3] not in IDX_TYPES:
            raise InputError("it does not start like an IDX file.")
        shape = tuple(np.frombuffer(file.read(4 * magic[3]), ">u4", magic[3]).tolist())
        return formats.read_array(file, shape, np.dtype(IDX_TYPES[magic[:3]]))
