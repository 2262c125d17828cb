"""A folder of images for each class, either directly or under `train` and `test`."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from fedtd_fast import memory
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.data.sources import MAX_CLASSES, Samples, Split
from fedtd_fast.errors import InputError
from fedtd_fast.importers import IMAGE_ENDINGS, folders, formats
from fedtd_fast.importers.bookkeeping import part_of
from fedtd_fast.importers.labels import Coded, in_order
from fedtd_fast.importers.own_split import Given
from fedtd_fast.importers.samples.own_samples import OwnSamples
from fedtd_fast.importers.tables import listed

# Pillow would hand some other formats, such as EPS, to another program.
FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
MAX_PIXELS = 80_000_000
LARGEST_KEPT_SIDE = 64
USUAL_SIDE = 32


@dataclass
class OwnImages(OwnSamples):
    image_size: Annotated[int, Field(ge=1, le=1024)] | None = None
    """The side to resize to. Unset, images of one size up to 64 pixels a side keep it, and others become 32 × 32."""

    def size_for(self, sizes: set[tuple[int, ...]]) -> tuple[Any, list[str]]:
        """The width and height for images of these, with a note if some must be resized."""
        size = min(sizes)
        if self.image_size or len(sizes) > 1 or max(size) > LARGEST_KEPT_SIDE:
            size = (self.image_size or USUAL_SIDE,) * 2
        return size, [f"Images were resized to {size[0]} x {size[1]} (data.image_size)."] * (sizes != {size})


@dataclass
class ImageFolder(OwnImages):
    split_column: str = field(default=OwnImages.split_column, init=False)
    split_number: int = field(default=0, init=False)

    def read(self, config: Config) -> Samples:
        folder = folders.path_of(config.dataset)
        with formats.reading(folder):
            files, unused = _files(folder)
            names = tuple(sorted({name for part, name, _ in files if part in (Role.UNUSED, Role.TRAIN)}, key=in_order))
            if not 2 <= len(names) <= MAX_CLASSES:
                raise InputError(
                    f"it needs the tables nodes and edges, or 2 to {MAX_CLASSES:,} folders of images, one for each "
                    f"class, but has images in {len(names):,}."
                )
            number = {name: number for number, name in enumerate(names)}
            if unknown := sorted({name for _, name, _ in files} - number.keys()):
                raise InputError(f"there are test images, but no training images, of the class {listed(unknown)}.")
            images, notes = self._decode([path for *_, path in files])
            whole = Split(images, np.array([number[name] for _, name, _ in files]))
            roles = np.array([part for part, *_ in files], np.uint8)
            sides = self.sides(whole, Given(roles if len(np.unique(roles)) > 1 else None))

        shown = listed((path.relative_to(folder).as_posix() for path in unused), 20)
        dropped = [f"Left out for being no image in a class's folder: {shown}."] * bool(unused)
        return self.assemble(whole, Coded(whole.labels, names), sides, notes=notes, dropped=dropped)

    def _decode(self, paths: list[Path]) -> tuple[np.ndarray, list[str]]:
        from PIL import Image, ImageOps

        sizes, grey = set(), True
        for path in paths:
            with _opened(path) as image:
                sizes.add(image.size)
                grey &= image.mode in ("1", "L", "LA")
        size, notes = self.size_for(sizes)
        shape = (len(paths), 1 if grey else 3, size[1], size[0])
        memory.require(7 * int(np.prod(shape)), f"holding {len(paths):,} images of {size[0]} x {size[1]}")
        images = np.empty(shape, np.uint8)
        for pixels, path in zip(images, paths, strict=True):
            with _opened(path) as image:
                upright = ImageOps.exif_transpose(image).convert("L" if grey else "RGB")
                resized = np.asarray(upright.resize(size, Image.Resampling.BICUBIC))
                pixels[:] = np.atleast_3d(resized).transpose(2, 0, 1)
        return images, notes


def _files(folder: Path) -> tuple[list[tuple[int, str, Path]], list[Path]]:
    """Each image with its role in the split, if there is one, and its class, and whatever else is there."""
    top = folders.visible(folder)
    parts = {path: role for path in top if path.is_dir() and (role := part_of(path.name))}
    training = [entry for path, role in parts.items() if role == Role.TRAIN for entry in folders.visible(path)]
    # A class may be named `train` too, but then it holds images.
    if not training or any(path.suffix.lower() in IMAGE_ENDINGS for path in training):
        parts, top = {folder: Role.UNUSED}, []
    unused = [path for path in top if path not in parts]
    files = []
    for parent, part in parts.items():
        for entry in folders.visible(parent):
            for path in _below(entry):
                if entry.is_dir() and path.suffix.lower() in IMAGE_ENDINGS:
                    files.append((part, entry.name, path))
                else:
                    unused.append(path)
    return files, unused


def _below(entry: Path) -> Iterator[Path]:
    """A link to a folder is followed only for a class itself, so that no loop of links is."""
    for path in folders.visible(entry) if entry.is_dir() else [entry]:
        yield from _below(path) if path.is_dir() and not path.is_symlink() else [path]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from PIL import Image

    too_large = InputError(f"it declares more than the limit of {MAX_PIXELS:,} pixels.")
    with formats.reading(path), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(path, formats=FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                if image.mode.startswith(("I", "F")):
                    raise InputError("it has more than 8 bits a channel, which would be clipped. Save it with 8.")
                yield image
        except Image.DecompressionBombError as error:
            raise too_large from error
