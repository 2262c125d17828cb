"""`model.safetensors`: a plain state dict, and in the file's metadata what it takes to use it. Neither is code."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import safetensors.torch
from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor

from fedtd_fast.config import Kind
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import MAX_LENGTH
from fedtd_fast.settings import Count, Finite, Positive
from fedtd_fast.storage import checksums, migrations

FILE_NAME = "model.safetensors"
# One key, because safetensors writes several in a random order and equal runs should give equal files.
METADATA_KEY = "fedtd_fast"


@dataclass(frozen=True)
class Architecture:
    """`settings` are the `model.*` ones, and `input_shape` that of one node or sample."""

    name: str
    settings: dict[str, Any]
    input_shape: Annotated[list[Count], Field(min_length=1, max_length=3)]


@dataclass(frozen=True)
class Preparation:
    """What is done to inputs before the weights see them. `mean` and `std` are by channel or column."""

    binarize: bool = False
    row_normalize: bool = False
    mean: list[Finite] = field(default_factory=list)
    std: list[Positive] = field(default_factory=list)
    row_length: Annotated[float, Field(ge=0, le=MAX_LENGTH)] = 0.0


@dataclass(frozen=True)
class Description:
    """`data_settings` are those that `dataset` was read with. `caveats` say how the run itself predicted otherwise."""

    kind: Kind
    architecture: Architecture
    class_names: Annotated[list[str], Field(min_length=2)]
    feature_names: list[str]
    preparation: Preparation
    guard: dict[str, Any] | None
    caveats: list[str]
    dataset: str
    data_settings: dict[str, Any]
    format_version: int = migrations.FORMAT_VERSION


def encode(tensors: Mapping[str, Tensor], description: Description | None) -> bytes:
    metadata = (
        None if description is None else {METADATA_KEY: json.dumps(checksums.sealed(asdict(description), tensors))}
    )
    return safetensors.torch.save(dict(tensors), metadata)


def read(name: str | os.PathLike[str]) -> tuple[dict[str, Tensor], Description]:
    """`name` is the file, or the run's folder."""
    path = Path(os.path.expanduser(name))
    path = path / FILE_NAME if path.is_dir() else path
    if not path.is_file():
        raise InputError(f"there is no model at {path}. `fedtd run --out DIR` saves one.")
    try:
        tensors, metadata = checksums.read_safetensors(path)
    except (OSError, checksums.Damaged) as error:
        raise InputError(f"cannot read {path}: it is damaged, or no safetensors file ({error}).") from error
    return tensors, _description(path, metadata, tensors)


def _description(path: Path, metadata: Mapping[str, str], tensors: Mapping[str, Tensor]) -> Description:
    if METADATA_KEY not in metadata:
        raise InputError(f"{path} holds weights, but no description of their model. Save it again with `fedtd run`.")
    try:
        values = TypeAdapter(dict[str, Any]).validate_json(metadata[METADATA_KEY])
        if isinstance(version := values.get("format_version"), int):
            migrations.require_known_format(version, path)
        description = TypeAdapter(Description).validate_python(values)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "its JSON"
        raise InputError(f"the description in {path} is damaged: {place}: {first['msg']}.") from None
    if len(description.feature_names) not in (0, description.architecture.input_shape[0]):
        raise InputError(f"the description in {path} is damaged: it names more or fewer features than the model has.")
    try:
        checksums.unsealed(values, tensors)
    except checksums.Damaged as error:
        raise InputError(f"{path} is damaged: {error}. Restore it from a copy, or train it again.") from error
    return description
