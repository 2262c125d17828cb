"""Images or rows as the arrays of an `.npz`, as MedMNIST and Keras save them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedtd_fast import memory
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import UNLABELLED, Role
from fedtd_fast.data.sources import Samples, Split, checked_features
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats
from fedtd_fast.importers.bookkeeping import SPLIT_WORDS, words
from fedtd_fast.importers.labels import Labelling, refuse_unless_classes, texts_of
from fedtd_fast.importers.own_split import Given
from fedtd_fast.importers.samples.images import OwnImages
from fedtd_fast.importers.samples.own_samples import OwnSamples
from fedtd_fast.importers.tables import listed

CONTENTS = {
    **dict.fromkeys(("x", "images", "image", "imgs", "inputs", "features", "data"), "inputs"),
    **dict.fromkeys(("y", "labels", "label", "targets", "target"), "labels"),
    **dict.fromkeys(("client", "clients"), "clients"),
}


def arrays_by_content(names: Iterable[str]) -> dict[str, dict[int, str]]:
    """For inputs, labels and clients, the array of each part of the split. Without a split, that is `Role.UNUSED`."""
    found: dict[str, dict[int, str]] = {content: {} for content in CONTENTS.values()}
    for name in sorted(names):
        parts = words(name).split("_")
        roles, others = [SPLIT_WORDS[word] for word in parts if word in SPLIT_WORDS], set(parts) - SPLIT_WORDS.keys()
        if len(others) == 1 and len(roles) < 2 and (content := CONTENTS.get(others.pop())):
            found[content].setdefault(roles[0] if roles else Role.UNUSED, name)
    return found


@dataclass
class RowArrays(Labelling, OwnSamples):
    kind = "table"

    def read(self, config: Config) -> Samples:
        path = folders.path_of(config.dataset)
        with formats.reading(path), formats.Npz(path) as file:
            named = arrays_by_content(file.names())
            parts = {role: file[name] for role, name in sorted(named["inputs"].items())}
            if len({part.shape[1:] for part in parts.values()}) > 1:
                raise InputError(f"the samples in {listed(named['inputs'].values())} differ in shape.")
            formats.require_memory(sum(6 * part.size + 2 * part.nbytes for part in parts.values()))
            inputs, notes = self.prepared(np.concatenate(list(parts.values())))

            def joined(content: str) -> np.ndarray:
                values: list[Any] = [
                    file.value(named[content][role]) if role in named[content] else [] for role in parts
                ]
                for (role, part), own in zip(parts.items(), values, strict=True):
                    if np.shape(own)[:1] != part.shape[:1]:
                        raise InputError(
                            f"it lacks {content} for the {len(part):,} samples in {named['inputs'][role]}."
                        )
                return np.concatenate(values)

            refuse_unless_classes(labels := self.classes_of_array(joined("labels")))
            if unlabelled := np.count_nonzero(labels.numbers == UNLABELLED):
                notes.append(f"{unlabelled:,} samples have no label and were left out.")
            clients = self.values_of_texts(texts_of(joined("clients")), "clients") if named["clients"] else None
            if clients and clients.numbers.min(initial=0) < 0:
                raise InputError(f"sample {clients.numbers.argmin():,}, counted from 0, has no client.")
            split = Given(np.repeat(list(parts), list(map(len, parts.values()))).astype(np.uint8))
            if len(parts) == 1:
                split = self.split_of_arrays(file.names(), file.value, len(inputs))
            used = {*split.used, *(arrays[role] for arrays in named.values() for role in arrays.keys() & parts)}
            unused = [name for name in file.names() if name not in used]
            dropped = [f"These arrays are unused: {listed(unused, 30)}."] * bool(unused)
            whole = Split(inputs, labels.numbers, clients.numbers if clients else None)
            return self.assemble(whole, labels, self.sides(whole, split), clients, notes=notes, dropped=dropped)

    def prepared(self, inputs: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """As `Split` stores them, with notes."""
        return checked_features(inputs, len(inputs)).toarray(), []


@dataclass
class ImageArrays(OwnImages, RowArrays):
    kind = "image"

    def prepared(self, inputs: np.ndarray) -> tuple[np.ndarray, list[str]]:
        from PIL import Image

        images = inputs[..., None] if inputs.ndim == 3 else inputs
        if images.ndim == 4 and images.shape[3] not in (1, 3):
            images = images.transpose(0, 2, 3, 1)
        if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size:
            raise InputError(f"images must be flat, with 1 or 3 channels, but their array has shape {inputs.shape}.")
        if images.dtype.kind in "fb" and 0 <= images.min() <= images.max() <= 1:
            images = images * np.float32(255)
        if not 0 <= images.min() <= images.max() <= 255:
            raise InputError(f"pixels must run from 0 to 1 or to 255, but run from {images.min()} to {images.max()}.")
        images = (images.round() if images.dtype.kind == "f" else images).astype(np.uint8, copy=False)
        size, notes = self.size_for({images.shape[2:0:-1]})
        if notes:
            memory.require(7 * len(images) * images.shape[3] * size[0] * size[1], f"holding {len(images):,} images")
            pictures = (Image.fromarray(image if image.shape[2] == 3 else image[..., 0]) for image in images)
            resized = (picture.resize(size, Image.Resampling.BICUBIC) for picture in pictures)
            images = np.stack([np.atleast_3d(np.asarray(picture)) for picture in resized])
        return np.ascontiguousarray(images.transpose(0, 3, 1, 2)), notes
