"""The SHA-256 inside each stored file. The earliest files have none, and are taken as they are found."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

KEY, PREFIX = "checksum", "sha256:"
Tensors = Mapping[str, "Tensor"]


class Damaged(ValueError):
    """A stored file is not as it was written."""


def sealed(record: Mapping[str, Any], tensors: Tensors | None = None) -> dict[str, Any]:
    """The JSON record with a checksum of its values, and of the tensors that are stored with it."""
    return {**record, KEY: _checksum(record, tensors or {})}


def unsealed(record: Mapping[str, Any], tensors: Tensors | None = None) -> dict[str, Any]:
    """The record without its checksum, which must match if it has one."""
    content = {name: value for name, value in record.items() if name != KEY}
    # Damage to the key alone must not make a file pass for one that never had a checksum.
    has_one = KEY in record or any(value.startswith(PREFIX) for value in record.values() if isinstance(value, str))
    if has_one and record.get(KEY) != _checksum(content, tensors or {}):
        raise Damaged("it does not match its checksum")
    return content


def encode_tensors(tensors: Tensors) -> bytes:
    import safetensors.torch

    return safetensors.torch.save(dict(tensors), sealed({}, tensors))


def read_tensors(path: Path) -> tuple[dict[str, "Tensor"], bool]:
    """What `encode_tensors` wrote, and whether it had a checksum. Raises `Damaged` or `OSError`."""
    tensors, metadata = read_safetensors(path)
    if unsealed(metadata, tensors):
        raise Damaged("its checksum is unreadable")
    return tensors, bool(metadata)


def read_safetensors(path: Path) -> tuple[dict[str, "Tensor"], dict[str, str]]:
    import safetensors

    try:
        with safetensors.safe_open(path, "pt") as file:
            # Copies, so that the tensors outlive a change to the file.
            return {key: file.get_tensor(key).clone() for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (safetensors.SafetensorError, RuntimeError, ValueError) as error:
        raise Damaged(str(error)) from error


def _checksum(record: Mapping[str, Any], tensors: Tensors) -> str:
    hasher = hashlib.sha256(json.dumps(record).encode())
    for name, tensor in sorted(tensors.items()):
        import torch

        hasher.update(json.dumps([name, str(tensor.dtype), list(tensor.shape)]).encode())
        if tensor.numel():
            hasher.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return PREFIX + hasher.hexdigest()
