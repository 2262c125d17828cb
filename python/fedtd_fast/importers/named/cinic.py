"""CINIC-10 (Darlow, Crowley, Antoniou and Storkey, 2018): folders of PNG files. Its `valid` part is not used."""

import functools
import io
from pathlib import Path, PurePath

import numpy as np
import torch

from fedtd_fast import cache
from fedtd_fast.config import Config
from fedtd_fast.data.sources import Samples, SampleSource, Split, channels_first, subset_note
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.named import locations
from fedtd_fast.importers.named.cifar import PARTS, southwest

URL = "https://datashare.is.ed.ac.uk/bitstream/handle/10283/3192"
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
MEAN, STD = (0.4789, 0.4723, 0.4305), (0.2421, 0.2383, 0.2587)
PUBLISHED_SAMPLES = 180_000


class Cinic10(SampleSource):
    def read(self, config: Config) -> Samples:
        unpacked = locations.find(config, "CINIC10/train")
        path = unpacked.parent if unpacked else locations.fetch(config, "CINIC10", "CINIC-10.tar.gz", URL)
        with formats.reading(path):
            # Decoding every file takes far longer than asking whether any has changed.
            files = sorted(filter(_is_image, path.glob("*/*/*"))) if unpacked else [path]
            stamps = [(str(file.absolute()), (status := file.stat()).st_size, status.st_mtime_ns) for file in files]
            arrays = cache.cached("cinic10", {"files": stamps}, lambda: _decode_all(path), code=["importers/named"])
            train, test = (Split(arrays[f"x_{part}"].numpy(), arrays[f"y_{part}"].numpy()) for part in PARTS)
            notes = subset_note([train, test], PUBLISHED_SAMPLES)
            edge_cases = functools.partial(southwest, config)
            return Samples(train, test, len(CLASSES), MEAN, STD, augment=True, edge_cases=edge_cases, notes=notes)


def _is_image(file: PurePath) -> bool:
    in_place = file.parent.name in CLASSES and file.parent.parent.name in PARTS
    return in_place and file.suffix == ".png" and not file.name.startswith(".")


def _decode_all(path: Path) -> dict[str, torch.Tensor]:
    images = {name: _decode(path / name, content) for name, content in formats.files_in(path, _is_image)}
    arrays = {}
    for part in PARTS:
        if not (names := sorted(name for name in images if name.parent.parent.name == part)):
            raise InputError(f"it has no images such as {part}/{CLASSES[0]}/1.png.")
        arrays[f"x_{part}"] = torch.from_numpy(channels_first(np.stack([images[name] for name in names]), 32, 32, 3))
        arrays[f"y_{part}"] = torch.tensor([CLASSES.index(name.parent.name) for name in names])
    return arrays


def _decode(path: Path, content: bytes) -> np.ndarray:
    from PIL import PngImagePlugin

    with formats.reading(path), PngImagePlugin.PngImageFile(io.BytesIO(content)) as image:
        if image.size != (32, 32):
            raise InputError(f"it is {image.width} x {image.height} pixels, not 32 x 32.")
        return np.asarray(image.convert("RGB"))
